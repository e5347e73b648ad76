"""Tells the controller what to compare between the ranks, at a few steps and at the end.

Weights on a device are read only right after the cell has itself waited for that device, as it
does in `loss.item()`, and at the cell's end.
"""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.checks import samples
from xla_magic.checks.batches import BatchChecks
from xla_magic.integrations.hub import SAFETENSORS
from xla_magic.patches.catalog import TORCH, XLA
from xla_magic.protocol.ranks import Observed
from xla_magic.state.payload import Payload
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

TORCH_SAVE = TORCH.monitor("see what is saved to a file", "torch", "save")
SAFETENSORS_SAVE = SAFETENSORS.monitor("see what is saved", "safetensors.torch", "save_file")
_XM = "torch_xla.core.xla_model"
_FIRST_STEP = 2
_MOST_FILES = 200
_MOST_GROUPS = 16
_OF_THE_PROCESS = re.compile("time|seconds|elapsed|duration|pid", re.IGNORECASE)
"""The names of results that differ between processes by their nature."""


class Observations(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self.files: dict[str, str] = {}
        self.weight_files: dict[str, str] = {}
        self.unwritten: dict[str, str] = {}
        self.shards_saved_at = ""
        self.reduces = False
        self._weights: list[Any] = []
        self._groups: list[dict[str, Any]] = []
        self._first_rates: list[float] = []
        self._steps = 0
        self._due = _FIRST_STEP
        self._digest = ""
        """It is empty unless the weights have been read since the last message."""

    def optimized(self, optimizer: Any, count: int) -> None:
        self._steps = max(self._steps, count)
        if count == 1 and len(self._groups) < _MOST_GROUPS:
            if hasattr(optimizer, "base_optimizer"):  # ZeRO's inner optimizer has only shards.
                self._weights.clear()
            weights = list(containers.parameters(optimizer))
            if not any(map(samples.is_shard, weights)):
                self._weights += sorted(weights, key=lambda weight: weight.numel())[:2]
            self._groups += optimizer.param_groups
            self._first_rates += _rates(optimizer.param_groups)

    def stepped(self) -> None:
        if self._steps >= self._due:
            self._send(self._due)
            self._due = max(2 * self._due, 16)

    def device_read(self) -> None:
        if self._digest or not self._weights or not samples.are_compared(self._rank):
            return
        if self._rank.runtime.is_computed(self._weights):
            self._read_weights(self._steps)

    def job_ended(self, error: BaseException | None) -> None:
        if not error:
            self._send(None)
        self._weights = []
        self._groups = []

    def note_file(self, files: dict[str, str], target: Any) -> None:
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        if isinstance(path, str | os.PathLike) and len(files) < _MOST_FILES:
            files[phrases.nearby(os.path.abspath(os.fsdecode(path)))] = self._rank.place()

    def _read_weights(self, moment: object) -> None:
        if weights := samples.smallest(dict(enumerate(self._weights))):
            self._digest = f"{moment} {samples.digest(weights.values())}"

    def _send(self, step: int | None) -> None:
        rank = self._rank
        if not samples.are_compared(rank):
            return
        if step is None:
            self._read_weights("end")
        elif all(weight.is_cpu for weight in self._weights):
            self._read_weights(self._steps)
        gathered = containers.walk(list(map(rank.namespace.get, rank.job.gathers)), 20, depth=3)
        observed = Observed(
            step,
            self._digest,
            self._first_rates + _rates(self._groups),
            self.reduces,
            rank.runtime.waiting_reads(),
            self.files,
            self.weight_files,
            self.unwritten,
            gathers_weights=any(samples.weights(part) for _, part in gathered),
            shards_saved_at=self.shards_saved_at,
        )
        if step is None:
            self._add_results(observed)
        rank.channel.send(observed)
        self._digest = ""

    def _add_results(self, observed: Observed) -> None:
        for name in self._rank.job.outs:
            value = self._rank.namespace.get(name)
            if weights := samples.smallest(samples.weights(value)):
                observed.models[name] = samples.digest(weights.values())
                continue
            leaves = samples.leaves(value)
            has_arrays = any(getattr(leaf, "ndim", 0) for leaf in leaves)
            if has_arrays or (leaves and not self._may_differ(name)):
                observed.results[name] = samples.digest(leaves)

    def _may_differ(self, name: str) -> bool:
        """After training, a rank's own loss or list of losses is what people mean to return."""
        is_score = self._rank.hooks.find(BatchChecks).has_evaluated_a_shard() and "loss" not in name
        return bool(_OF_THE_PROCESS.search(name)) or (self._steps > 0 and not is_score)


def _rates(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group["lr"]) for group in groups if isinstance(group.get("lr"), int | float)]


@TORCH_SAVE.observes()
@SAFETENSORS_SAVE.observes()
def _note_save(
    rank: RankContext, saved: Any = None, target: Any = None, /, *_: Any, **kw: Any
) -> None:
    target = target or kw.get("f") or kw.get("filename")
    notes = rank.hooks.find(Observations)
    notes.note_file(notes.files, target)
    if any(samples.weights(part) for _, part in containers.walk(saved, most=20, depth=2)):
        notes.note_file(notes.weight_files, target)
    # torch_xla's FSDP marks the name of each weight of which a rank has only a part.
    parts = containers.walk(saved, most=200, depth=3)
    if any("_fsdp_shard" in f"{key} {list(samples.weights(part))}" for key, part in parts):
        notes.shards_saved_at = rank.place()


@XLA.monitor("notice an xm.save that writes nothing", _XM).observes("save")
def _note_lost_save(
    rank: RankContext,
    data: Any,
    file_or_path: Any,
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    if master_only and not sys.modules[_XM].is_master_ordinal(local=not global_master):
        notes = rank.hooks.find(Observations)
        notes.note_file(notes.unwritten, file_or_path)


@XLA.monitor("see that gradients are averaged", _XM).observes("reduce_gradients")
def _note_reduction(rank: RankContext, *_: Any, **__: Any) -> None:
    rank.hooks.find(Observations).reduces = True
