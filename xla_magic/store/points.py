"""All that one rank has logged."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator

from xla_magic.protocol.events import Logged
from xla_magic.store.curves import AXES, Curve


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
