"""One metric over all ranks of an attempt, kept up to date so that drawing it costs little.

A slot is one place on the x axis. It has the mean, the least and the greatest of the values that
the ranks logged there. If rank 0 logs 1 at step 10 and rank 1 logs 3 there, that slot has 2, 1
and 3. A span sums up neighbouring slots. A block is a span of a fixed size that is computed
as values arrive, so that a chart of a million points reads only a few thousand blocks.
"""

from __future__ import annotations

import bisect
import math
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from xla_magic.protocol.events import Logged

AXES = ("step", "epoch")
"""A value of one of these names is the x of the others in its call."""
_BLOCK = 256


class Span(NamedTuple):
    """A summary of neighbouring slots."""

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
        self._xs = array("d")
        self.steps = array("d")
        self._sums = array("d")
        self._counts = array("d")
        self.means = array("d")
        self._lows = array("d")
        self._highs = array("d")
        self._next: dict[int, int] = {}
        """By rank, the slot after the last that it logged to."""
        self._is_ordered = self._is_distinct = True
        """Whether x has never gone back, and whether it has never repeated either."""
        self._blocks: list[Span] = []

    @property
    def axis(self) -> str:
        """The name of the x axis. If the logged x repeats or goes back, another stands in."""
        if self._is_ordered and (self._is_distinct or self._axis == "step"):
            return self._axis
        return "optimizer step" if self.steps[-1] > self.steps[0] else "point"

    def x(self, slot: int, axis: str) -> float:
        if axis == self._axis and self._is_ordered:
            return self._xs[slot]
        return self.steps[slot] if axis.endswith("step") else slot + 1

    def settled(self, finished: Collection[int]) -> int:
        """Count the slots that have the values of all ranks that will log there."""
        waiting = (slot for rank, slot in self._next.items() if rank not in finished)
        return min(waiting, default=len(self.means))

    def add(self, rank: int, points: Iterable[tuple[float, float, float]]) -> None:
        """Add a rank's next points, each an x, the optimizer's step and a value."""
        slot = first = self._next.get(rank, 0)
        xs = self._xs
        has_shifted = False
        for x, step, value in points:
            if slot and x <= xs[slot - 1]:
                self._is_distinct = False
                self._is_ordered = self._is_ordered and x == xs[slot - 1]
            if slot == len(xs):
                self._insert(slot, x, step)
            elif xs[slot] != x and self._is_ordered:
                slot = bisect.bisect_left(xs, x, slot)
                if slot == len(xs) or xs[slot] != x:
                    has_shifted |= slot < len(xs)
                    self._insert(slot, x, step)
            self._sums[slot] += value
            self._counts[slot] += 1
            self.means[slot] = self._sums[slot] / self._counts[slot]
            if -math.inf < value < self._lows[slot]:
                self._lows[slot] = value
            if self._highs[slot] < value < math.inf:
                self._highs[slot] = value
            slot += 1
        self._next[rank] = slot
        changed_until = len(xs) if has_shifted else slot
        start = first // _BLOCK
        end = min(math.ceil(changed_until / _BLOCK), len(xs) // _BLOCK)
        blocks = [self._span(index * _BLOCK, (index + 1) * _BLOCK) for index in range(start, end)]
        self._blocks[start:end] = blocks

    def spans(self, end: int, most: int) -> list[Span]:
        """Sum up the slots before `end` in about `most` spans."""
        size = max(math.ceil(end / most), 1)
        if size < _BLOCK // 4:
            return [self._span(start, min(start + size, end)) for start in range(0, end, size)]
        blocks = self._blocks[: end // _BLOCK]
        if end % _BLOCK:
            blocks.append(self._span(end - end % _BLOCK, end))
        together = math.ceil(size / _BLOCK)
        return [self.joined(blocks[n : n + together]) for n in range(0, len(blocks), together)]

    def joined(self, spans: Sequence[Span]) -> Span:
        mean = self.means.__getitem__
        return Span(
            spans[0].first,
            min((span.lowest for span in spans if span.lowest >= 0), key=mean, default=-1),
            max((span.highest for span in spans if span.highest >= 0), key=mean, default=-1),
            min(span.floor for span in spans),
            max(span.ceiling for span in spans),
            sum(span.not_finite for span in spans),
        )

    def _span(self, start: int, end: int) -> Span:
        means = self.means[start:end]
        finite: Sequence[float] = means
        if not math.isfinite(sum(means)):
            finite = list(filter(math.isfinite, means))
        lowest = highest = -1
        if finite:
            lowest = start + means.index(min(finite))
            highest = start + means.index(max(finite))
        floor = min(self._lows[start:end])
        ceiling = max(self._highs[start:end])
        return Span(start, lowest, highest, floor, ceiling, len(means) - len(finite))

    def _insert(self, slot: int, x: float, step: float) -> None:
        if slot < len(self._xs):
            self._next |= {rank: later + 1 for rank, later in self._next.items() if later > slot}
        self._xs.insert(slot, x)
        self.steps.insert(slot, step)
        self._sums.insert(slot, 0)
        self._counts.insert(slot, 0)
        self.means.insert(slot, 0)
        self._lows.insert(slot, math.inf)
        self._highs.insert(slot, -math.inf)


class Points:
    """All that one rank has logged: by name, the values and the call and step of each."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.series: dict[str, array[float]] = {}
        self._calls: dict[str, array[int]] = {}
        self._steps: dict[str, array[int]] = {}

    def add(self, logged: Logged, curves: dict[str, Curve]) -> None:
        """Keep the new points, and add them to the attempt's curves."""
        x_by_call = {}
        for axis in AXES:
            if axis in logged.calls and math.isfinite(sum(logged.values[axis])):
                x_by_call[axis] = dict(zip(logged.calls[axis], logged.values[axis], strict=True))
        for name, values in logged.values.items():
            series = self.series.setdefault(name, array("d"))
            # The first releases stored neither calls nor steps, so their points go by count.
            calls = logged.calls.get(name, range(len(series) + 1, len(series) + 1 + len(values)))
            steps = logged.steps.get(name, [0] * len(values))
            series.extend(values)
            self._calls.setdefault(name, array("q")).extend(calls)
            self._steps.setdefault(name, array("q")).extend(steps)
            if not values or name in AXES:
                continue
            given = (axis for axis in x_by_call if calls[0] in x_by_call[axis])
            axis = next(given, "optimizer step")
            xs = map(x_by_call.get(axis, {}).get, calls, steps)  # The step is the default.
            if name not in curves:
                curves[name] = Curve(axis)
            curves[name].add(self._rank, zip(xs, steps, values, strict=True))

    def calls(self) -> Iterator[dict[str, float]]:
        """Give each call's values. Its `step` is the optimizer's, unless the call gave one."""
        rows: dict[int, dict[str, float]] = {}
        for name, values in self.series.items():
            for call, step, value in zip(self._calls[name], self._steps[name], values, strict=True):
                rows.setdefault(call, {"step": step})[name] = value
        return (rows[call] for call in sorted(rows))
