"""Tells the controller what to compare between the ranks, at a few steps and at the end.

Weights on a device are read only right after the cell has itself waited for that device, as it
does in `loss.item()`, and at the cell's end.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.checks import samples
from xla_magic.checks.batches import BatchChecks
from xla_magic.integrations import safetensors
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.ranks import Observed
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.frontend.progress import Progress
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_FIRST_STEP = 2
_MOST_FILES = 200
_MOST_GROUPS = 16
_OF_THE_PROCESS = re.compile("time|seconds|elapsed|duration|pid", re.IGNORECASE)
"""The names of results that differ between processes by their nature."""


class Observations(Hook):
    _due: int

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._reset()

    @staticmethod
    def install(patcher: Patcher) -> None:
        patcher.wrap(catalog.SAVED_FILES, _save)
        patcher.wrap(safetensors.SAVED_FILES, _save)
        patcher.wrap(catalog.XLA_SAVE, _save_on_master)
        patcher.wrap(catalog.XLA_REDUCTION, _reduce)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._reset()

    def optimized(self, optimizer: Any, count: int) -> None:
        if count == 1 and len(self._groups) < _MOST_GROUPS:
            if hasattr(optimizer, "base_optimizer"):  # ZeRO's inner optimizer has only shards.
                self._weights.clear()
            self._weights |= _shared_weights(optimizer, len(self._weights))
            self._groups += optimizer.param_groups
            self._first_rates += _rates(optimizer.param_groups)

    def stepped(self) -> None:
        if self._rank.hooks.find(Progress).updates >= self._due:
            self._send(self._due)
            self._due = max(2 * self._due, 16)

    def device_read(self) -> None:
        if self._digest or not self._weights or not samples.are_compared(self._rank):
            return
        if self._rank.runtime.is_computed(list(self._weights.values())):
            self._read_weights()

    def job_ended(self, error: BaseException | None) -> None:
        if not error:
            self._send(None)
        self._reset()

    def note_file(self, files: dict[str, str], target: Any) -> None:
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        if isinstance(path, str | os.PathLike) and len(files) < _MOST_FILES:
            files[phrases.nearby(os.path.abspath(os.fsdecode(path)))] = self._rank.place()

    def _reset(self) -> None:
        self.files: dict[str, str] = {}
        self.weight_files: dict[str, str] = {}
        self.unwritten: dict[str, str] = {}
        self.shards_saved_at = ""
        self.reduces = False
        self.saves = 0
        self._weights: dict[str, Any] = {}
        self._groups: list[dict[str, Any]] = []
        self._first_rates: list[float] = []
        self._due = _FIRST_STEP
        self._digest = ""
        """It is empty unless the weights have been read since the last message."""

    def _read_weights(self, *, is_end: bool = False) -> None:
        moment = "end" if is_end else self._rank.hooks.find(Progress).updates
        if weights := samples.smallest(self._weights):
            self._digest = f"{moment} {samples.digest(weights.values())}"

    def _send(self, step: int | None) -> None:
        rank = self._rank
        if not samples.are_compared(rank):
            return
        if step is None or all(weight.is_cpu for weight in self._weights.values()):
            self._read_weights(is_end=step is None)
        observed = Observed(
            step,
            self._digest,
            self._first_rates + _rates(self._groups),
            self.reduces,
            rank.runtime.waiting_reads(),
            self.files,
            self.weight_files,
            self.unwritten,
            gathers_weights=self._gathers_weights(),
            shards_saved_at=self.shards_saved_at,
        )
        if step is None:
            self._add_results(observed)
        rank.channel.send(observed)
        self._digest = ""

    def _gathers_weights(self) -> bool:
        gathered = [self._rank.namespace.get(name) for name in self._rank.job.gathers]
        parts = containers.walk(gathered, most=20, depth=3)
        return any(samples.weights(part) for _, part in parts)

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
        hooks = self._rank.hooks
        if _OF_THE_PROCESS.search(name):
            return True
        is_score = hooks.find(BatchChecks).has_evaluated_a_shard and "loss" not in name
        return hooks.find(Progress).updates > 0 and not is_score


def _shared_weights(optimizer: Any, start: int) -> dict[str, Any]:
    """Give the two smallest weights, numbered from `start`, unless the ranks hold shards."""
    weights = list(containers.parameters(optimizer))
    for weight in weights:
        if samples.is_shard(weight):
            return {}
    weights.sort(key=lambda weight: weight.numel())
    return {str(number): weight for number, weight in enumerate(weights[:2], start)}


def _rates(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group["lr"]) for group in groups if isinstance(group.get("lr"), int | float)]


def _save(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    with harmlessly:
        _note_save(*args[:2], **kwargs)
    return result


def _note_save(saved: object = None, target: object = None, **options: object) -> None:
    if rank := context.find_unforked():
        target = target or options.get("f") or options.get("filename")
        notes = rank.hooks.find(Observations)
        notes.saves += 1
        notes.note_file(notes.files, target)
        if any(samples.weights(part) for _, part in containers.walk(saved, most=20, depth=2)):
            notes.note_file(notes.weight_files, target)
        if _has_shards(saved):
            notes.shards_saved_at = rank.place()


def _save_on_master(
    original: Original, data: Any, file_or_path: Any, *args: Any, **kwargs: Any
) -> None:
    notes = context.current().hooks.find(Observations)
    before = notes.saves
    original(data, file_or_path, *args, **kwargs)
    with harmlessly:
        if notes.saves == before:
            notes.note_file(notes.unwritten, file_or_path)


def _has_shards(saved: object) -> bool:
    """torch_xla's FSDP marks the name of each weight of which a rank has only a part."""
    parts = containers.walk(saved, most=200, depth=3)
    return any("_fsdp_shard" in f"{key} {list(samples.weights(part))}" for key, part in parts)


def _reduce(original: Original, *args: Any, **kwargs: Any) -> Any:
    context.current().hooks.find(Observations).reduces = True
    return original(*args, **kwargs)
