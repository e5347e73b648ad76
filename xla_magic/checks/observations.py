"""Tells the controller what to compare between the ranks, at a few steps and at the end.

Weights on a device are read only right after the cell has itself waited for that device, as it
does in `loss.item()`, and at the cell's end.
"""

import re
from typing import Any

from xla_magic.checks import samples
from xla_magic.checks.batches import BatchChecks
from xla_magic.checks.saves import Saves
from xla_magic.patches.catalog import XLA
from xla_magic.protocol.ranks import Observed
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_REDUCTION = XLA.monitor("see that gradients are averaged", "torch_xla.core.xla_model")
_FIRST_STEP = 2
_MOST_GROUPS = 16
_OF_THE_PROCESS = re.compile("time|seconds|elapsed|duration|pid", re.IGNORECASE)
"""The names of results that differ between processes by their nature."""


class Observations(Hook):
    def cell_started(self, *_: object) -> None:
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
        observed = Observed(
            step,
            self._digest,
            self._first_rates + _rates(self._groups),
            self.reduces,
            rank.runtime.waiting_reads(),
            rank.hooks.find(Saves).saved,
            samples.hold_weights(map(rank.namespace.get, rank.job.gathers)),
        )
        if step is None:
            self._add_results(observed)
        rank.channel.send(observed)
        self._digest = ""

    def _add_results(self, observed: Observed) -> None:
        has_evaluated = self._rank.hooks.find(BatchChecks).has_evaluated_a_shard()
        for name in self._rank.job.outs:
            value = self._rank.namespace.get(name)
            if weights := samples.smallest(samples.weights(value)):
                observed.models[name] = samples.digest(weights.values())
                continue
            # After training, a rank's own loss or list of losses is what people mean to return.
            is_own_loss = self._steps and ("loss" in name or not has_evaluated)
            may_differ = is_own_loss or _OF_THE_PROCESS.search(name)
            leaves = samples.leaves(value)
            if any(getattr(leaf, "ndim", 0) or not may_differ for leaf in leaves):
                observed.results[name] = samples.digest(leaves)


def _rates(groups: list[dict[str, Any]]) -> list[float]:
    return [float(group["lr"]) for group in groups if isinstance(group.get("lr"), int | float)]


@_REDUCTION.observes("reduce_gradients")
def _note_reduction(rank: RankContext, *_: Any, **__: Any) -> None:
    rank.hooks.find(Observations).reduces = True
