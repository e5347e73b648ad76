"""One metric over all ranks of an attempt, kept up to date so that drawing it costs little.

A slot is one place on the x axis. It has the mean, the least and the greatest of the values that
the ranks logged there.
"""

from __future__ import annotations

import bisect
import math
from array import array
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from xla_magic.protocol.events import Logged

AXES = ("step", "epoch")
"""A value of one of these names is the x of the others in its call."""
_BLOCK = 256


class Span(NamedTuple):
    """Of some slots in a row."""

    first: int
    lowest: int
    highest: int
    """The slots of the extreme finite means, or -1 if there is none."""
    floor: float
    ceiling: float
    """The extremes of any one rank."""
    not_finite: int


class Curve:
    def __init__(self, axis: str) -> None:
        self._axis = axis
        self._xs, self.steps, self._sums, self._counts = (array("d") for _ in range(4))
        self.means, self.lows, self.highs = (array("d") for _ in range(3))
        self._next: dict[int, int] = {}
        """By rank, the slot after its last."""
        self._is_ordered = self._is_distinct = True
        self._blocks: list[Span] = []

    @property
    def axis(self) -> str:
        """Where the logged x repeats or goes back, the optimizer's step or a count stands in."""
        if self._is_ordered and (self._is_distinct or self._axis == "step"):
            return self._axis
        return "optimizer step" if self.steps[-1] > self.steps[0] else "point"

    def x(self, slot: int, axis: str = "") -> float:
        axis = axis or self.axis
        if axis == self._axis and self._is_ordered:
            return self._xs[slot]
        return self.steps[slot] if axis.endswith("step") else slot + 1

    def count(self, rank: int) -> int:
        return self._next.get(rank, 0)

    def settled(self, finished: Collection[int] = ()) -> int:
        """How many slots have the values of all ranks that will log there."""
        waiting = (slot for rank, slot in self._next.items() if rank not in finished)
        return min(waiting, default=len(self.means))

    def add(
        self, rank: int, xs: Sequence[float], steps: Sequence[float], values: Sequence[float]
    ) -> None:
        slot = first = self._next.get(rank, 0)
        own, sums, counts, means = self._xs, self._sums, self._counts, self.means
        lows, highs, is_moved = self.lows, self.highs, False
        for x, step, value in zip(xs, steps, values, strict=True):
            if slot and x <= own[slot - 1]:
                self._is_distinct, self._is_ordered = False, self._is_ordered and x == own[slot - 1]
            if slot < len(own) and own[slot] != x and self._is_ordered:
                slot = bisect.bisect_left(own, x, slot)
            if slot == len(own) or (own[slot] != x and self._is_ordered):
                is_moved |= slot < len(own)
                self._insert(slot, x, step)
            sums[slot] += value
            counts[slot] += 1
            means[slot] = sums[slot] / counts[slot]
            if -math.inf < value < lows[slot]:
                lows[slot] = value
            if highs[slot] < value < math.inf:
                highs[slot] = value
            slot += 1
        self._next[rank] = slot
        last = len(own) if is_moved else slot
        start, end = first // _BLOCK, min(-(-last // _BLOCK), len(own) // _BLOCK)
        self._blocks[start:end] = [
            self._span(n * _BLOCK, (n + 1) * _BLOCK) for n in range(start, end)
        ]

    def spans(self, end: int, most: int) -> list[Span]:
        """The slots before `end`, in about `most` parts."""
        size = max(-(-end // most), 1)
        if size < _BLOCK // 4:
            return [self._span(start, min(start + size, end)) for start in range(0, end, size)]
        whole, together = end // _BLOCK, -(-size // _BLOCK)
        blocks = self._blocks[:whole] + [self._span(whole * _BLOCK, end)] * (end % _BLOCK > 0)
        return [self.joined(blocks[n : n + together]) for n in range(0, len(blocks), together)]

    def joined(self, spans: Sequence[Span]) -> Span:
        mean = self.means.__getitem__
        return Span(
            spans[0].first,
            min((own.lowest for own in spans if own.lowest >= 0), key=mean, default=-1),
            max((own.highest for own in spans if own.highest >= 0), key=mean, default=-1),
            min(own.floor for own in spans),
            max(own.ceiling for own in spans),
            sum(own.not_finite for own in spans),
        )

    def _span(self, start: int, end: int) -> Span:
        means = self.means[start:end]
        finite: Sequence[float] = means
        if not math.isfinite(sum(means)):
            finite = list(filter(math.isfinite, means))
        places = [start + means.index(pick(finite)) if finite else -1 for pick in (min, max)]
        floor, ceiling = min(self.lows[start:end]), max(self.highs[start:end])
        return Span(start, places[0], places[1], floor, ceiling, len(means) - len(finite))

    def _insert(self, slot: int, x: float, step: float) -> None:
        if slot < len(self._xs):
            self._next = {rank: own + (own > slot) for rank, own in self._next.items()}
        self._xs.insert(slot, x)
        self.steps.insert(slot, step)
        self._sums.insert(slot, 0)
        self._counts.insert(slot, 0)
        self.means.insert(slot, 0)
        self.lows.insert(slot, math.inf)
        self.highs.insert(slot, -math.inf)


class Points:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.series: dict[str, array[float]] = {}
        self._calls: dict[str, array[int]] = {}
        self._steps: dict[str, array[int]] = {}

    def add(self, logged: Logged, curves: dict[str, Curve]) -> None:
        """Points from the first releases have neither call nor step, and go by their count."""
        axes = {
            axis: dict(zip(logged.calls[axis], logged.values[axis], strict=True))
            for axis in AXES
            if axis in logged.calls and math.isfinite(sum(logged.values[axis]))
        }
        for name, values in logged.values.items():
            before = len(self.series.get(name, ()))
            count = range(before + 1, before + 1 + len(values))
            calls, steps = logged.calls.get(name, count), logged.steps.get(name, [0] * len(values))
            self.series.setdefault(name, array("d")).extend(values)
            self._calls.setdefault(name, array("q")).extend(calls)
            self._steps.setdefault(name, array("q")).extend(steps)
            if not values or name in AXES:
                continue
            given = next((axis for axis, xs in axes.items() if calls[0] in xs), "")
            xs = (
                [axes[given].get(*pair) for pair in zip(calls, steps, strict=True)]
                if given
                else steps
            )
            curve = curves.setdefault(name, Curve(given or "optimizer step"))
            curve.add(self._rank, xs, steps, values)

    def calls(self) -> Iterator[dict[str, float]]:
        """Each call's values, after the optimizer's `step` unless the call gave one."""
        rows: dict[int, dict[str, float]] = {}
        for name, values in self.series.items():
            for call, step, value in zip(self._calls[name], self._steps[name], values, strict=True):
                rows.setdefault(call, {"step": step})[name] = value
        return (rows[call] for call in sorted(rows))
