"""One metric over all ranks of an attempt, kept up to date so that drawing it costs little.

A slot is one place on the x axis. It has the mean, the least and the greatest of the values that
the ranks logged there. If rank 0 logs 1 at step 10 and rank 1 logs 3 there, that slot has 2, 1
and 3. A span sums up neighbouring slots. A block is a span of a fixed size that is computed
as values arrive, so that a chart of a million points reads only a few thousand blocks.

A slot keeps the `step` and the `epoch` of its call, and the optimizer's step. Each of the three is
an axis of the curve only if every slot has it, and it never goes back.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from xla_magic.protocol.events import Logged

AXES = ("step", "epoch")
"""A value of one of these names is the x of the others in its call."""
OPTIMIZER = "optimizer step"
COUNT = "point"
"""This axis numbers the slots from 1. Every curve has it."""
_PLACES = (*AXES, OPTIMIZER)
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
    """The ranks' points share a slot if they are at the same place on `first_axis`."""

    def __init__(self, first_axis: str) -> None:
        self.first_axis = first_axis
        self._keys = array("d")
        self._places = {axis: array("d") for axis in _PLACES}
        self._sums = array("d")
        self._counts = array("d")
        self.means = array("d")
        self._lows = array("d")
        self._highs = array("d")
        self._next: dict[int, int] = {}
        """By rank, the slot after the last that it logged to."""
        self._is_ordered = True
        """Whether the keys have never gone back. Once they have, points share slots by count."""
        self._rising = set(_PLACES)
        self._never_falling = set(_PLACES)
        self._blocks: list[Span] = []

    @classmethod
    def mean_of(cls, curves: Sequence[Curve], axis: str) -> Curve:
        """Average the curves of several items, each of which counts as a rank of the new one.

        Curves of one length are paired point by point. Otherwise each counts with its latest value,
        so that an item which has stopped early stays in the mean.
        """
        longest = max(curves, key=lambda curve: curve.x(len(curve.means) - 1, axis))
        xs = longest._xs(axis)
        slots: list[Sequence[int]] = [range(len(xs))] * len(curves)
        if any(len(curve.means) != len(xs) for curve in curves):
            slots = [[bisect.bisect(curve._xs(axis), x) - 1 for x in xs] for curve in curves]
        start = max(bisect.bisect_left(column, 0) for column in slots)
        places = list(zip(*longest._places.values(), strict=True))[start:]
        mean = cls(axis)
        for index, (curve, column) in enumerate(zip(curves, slots, strict=True)):
            values = map(curve.means.__getitem__, column[start:])
            mean.add(index, zip(itertools.count(), places, values))
        return mean

    @property
    def axes(self) -> list[str]:
        """The axes on which it can be drawn, the best first. `step` may repeat, but not `epoch`."""
        axes = [axis for axis in AXES if axis in self._rising]
        for axis in ("step", OPTIMIZER):
            xs = self._places[axis]
            if axis in self._never_falling and (xs[-1] > xs[0] or len(xs) == 1):
                axes.append(axis)
        return [*axes, COUNT]

    @property
    def axis(self) -> str:
        return self.axes[0]

    @property
    def ranks(self) -> Collection[int]:
        return self._next.keys()

    def x(self, slot: int, axis: str) -> float:
        """Give the slot's place on the axis, which is NaN if its call did not name that."""
        return self._xs(axis)[slot]

    def settled(self, finished: Collection[int]) -> int:
        """Count the slots that have the values of all ranks that will log there."""
        waiting = (slot for rank, slot in self._next.items() if rank not in finished)
        return min(waiting, default=len(self.means))

    def add(self, rank: int, points: Iterable[tuple[float, Sequence[float], float]]) -> None:
        """Add a rank's next points, each a key to its slot, its three places and a value."""
        slot = first = self._next.get(rank, 0)
        keys = self._keys
        has_shifted = False
        for key, places, value in points:
            if slot and key < keys[slot - 1]:
                self._is_ordered = False
            if slot == len(keys):
                self._insert(slot, key, places)
            elif keys[slot] != key and self._is_ordered:
                slot = bisect.bisect_left(keys, key, slot)
                if slot == len(keys) or keys[slot] != key:
                    has_shifted |= slot < len(keys)
                    self._insert(slot, key, places)
            self._sums[slot] += value
            self._counts[slot] += 1
            self.means[slot] = self._sums[slot] / self._counts[slot]
            if -math.inf < value < self._lows[slot]:
                self._lows[slot] = value
            if self._highs[slot] < value < math.inf:
                self._highs[slot] = value
            slot += 1
        self._next[rank] = slot
        changed_until = len(keys) if has_shifted else slot
        self._check_axes(max(first - 1, 0), changed_until)
        start = first // _BLOCK
        end = min(math.ceil(changed_until / _BLOCK), len(keys) // _BLOCK)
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

    def _xs(self, axis: str) -> Sequence[float]:
        return range(1, len(self.means) + 1) if axis == COUNT else self._places[axis]

    def _check_axes(self, start: int, end: int) -> None:
        for axis in list(self._never_falling):
            xs = self._places[axis][start:end]
            if not (math.isfinite(sum(xs)) and all(map(operator.le, xs, xs[1:]))):
                self._never_falling.remove(axis)
            if axis not in self._never_falling or len(set(xs)) < len(xs):
                self._rising.discard(axis)

    def _insert(self, slot: int, key: float, places: Sequence[float]) -> None:
        if slot < len(self._keys):
            self._next |= {rank: later + 1 for rank, later in self._next.items() if later > slot}
        self._keys.insert(slot, key)
        for column, x in zip(self._places.values(), places, strict=True):
            column.insert(slot, x)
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
        x_by_call: dict[str, dict[int, float]] = {axis: {} for axis in AXES}
        for axis in logged.calls.keys() & AXES:
            pairs = zip(logged.calls[axis], logged.values[axis], strict=True)
            x_by_call[axis] = {call: x for call, x in pairs if math.isfinite(x)}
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
            if name not in curves:
                given = (axis for axis in AXES if calls[0] in x_by_call[axis])
                curves[name] = Curve(next(given, OPTIMIZER))
            keys: Iterable[float] = steps
            if (first_axis := curves[name].first_axis) in AXES:
                # A point without that axis goes last, where one after the loop belongs.
                keys = map(x_by_call[first_axis].get, calls, itertools.repeat(math.inf))
            xs = (map(x_by_call[axis].get, calls, itertools.repeat(math.nan)) for axis in AXES)
            places = zip(*xs, steps, strict=True)
            curves[name].add(self._rank, zip(keys, places, values, strict=True))

    def as_logged(self) -> Logged:
        return Logged(
            {name: values.tolist() for name, values in self.series.items()},
            {name: calls.tolist() for name, calls in self._calls.items()},
            {name: steps.tolist() for name, steps in self._steps.items()},
        )

    def calls(self) -> Iterator[dict[str, float]]:
        """Give each call's values. Its `step` is the optimizer's, unless the call gave one."""
        rows: dict[int, dict[str, float]] = {}
        for name, values in self.series.items():
            for call, step, value in zip(self._calls[name], self._steps[name], values, strict=True):
                rows.setdefault(call, {"step": step})[name] = value
        return (rows[call] for call in sorted(rows))
