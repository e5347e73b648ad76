"""Adds up a rank's seconds, by their cause and by step."""

import collections
import math
import statistics
import time
from typing import NamedTuple

from xla_magic.protocol.profiles import NOWHERE, PARTS, Kind, Line

Cause = tuple[Line, Kind]
_PARTS = {Kind.READ: "device", Kind.HOST: "python"}
_MOST_COSTS = 16
_MOST_EXTRA_COSTS = 4
_MOST_STEPS = 100
_RARE = 0.09
"""The share of the steps whose length may be an exception."""


class Total(NamedTuple):
    seconds: float = 0
    times: int = 0
    detail: str = ""


class Account(dict[Cause, Total]):
    def add(self, cause: Cause, seconds: float, times: int = 1, detail: str = "") -> None:
        total = self.get(cause) or Total()
        self[cause] = Total(total.seconds + seconds, total.times + times, total.detail or detail)

    def seconds(self) -> float:
        return sum(total.seconds for total in self.values())

    def scaled_to(self, seconds: float) -> "Account":
        """Share out these seconds among the causes, in proportion to what they have now."""
        scaled = Account(self)  # Another thread may be adding to this one.
        scale = seconds / (scaled.seconds() or 1)
        for cause, total in scaled.items():
            scaled[cause] = total._replace(seconds=total.seconds * scale)
        return scaled

    def by_part(self) -> dict[str, float]:
        """Give the seconds of each part of the dashboard's bar."""
        parts: dict[str, float] = collections.defaultdict(float)
        for (_, kind), total in self.items():
            part = _PARTS.get(kind, kind.value)
            parts[part if part in PARTS else "compiling"] += total.seconds
        return parts

    def costliest(self) -> list[Cause]:
        """Give the costliest causes, and a few reads and fallbacks, which matter even if brief."""
        causes = sorted(self, key=self.__getitem__)
        extra = [(line, kind) for line, kind in causes if kind in (Kind.READ, Kind.FALLBACK)]
        return list(dict.fromkeys(causes[-_MOST_COSTS:] + extra[-_MOST_EXTRA_COSTS:]))


class StepTimes:
    """Tells how long a training step takes after warm-up.

    Steps are often uneven. MpDeviceLoader hands over four batches at a time, so with slow input
    three steps take 30 ms and the fourth takes 4 s. A median would say 30 ms, so we take a mean.
    That in turn would be misled by an evaluation between epochs, so the few longest steps count as
    no longer than the next one, apart from their wait for their own batches.
    """

    def __init__(self) -> None:
        self.warm: collections.deque[tuple[float, float]] = collections.deque(maxlen=_MOST_STEPS)
        """The latest steps that compiled nothing: the wait for input, and the other seconds."""
        self._began = 0.0
        self._compilations: int | None = None
        """How many there had been when this step began. It is None if the step does not count."""
        self._loop = NOWHERE
        self._waited = 0.0

    def note_section(self, line: Line, kind: Kind, seconds: float) -> None:
        """A step's own batches come from the last loop that it waited for."""
        if kind is Kind.PROMPT:
            self._compilations = None
        elif kind is Kind.INPUT and line == self._loop:
            self._waited += seconds
        elif kind is Kind.INPUT:
            self._loop = line
            self._waited = seconds

    def end_step(self, compilations: int) -> None:
        now = time.perf_counter()
        if compilations == self._compilations:
            self.warm.append((self._waited, now - self._began - self._waited))
        self._began = now
        self._compilations = compilations
        self._waited = 0

    def seconds(self) -> float:
        """Give a step's time, or 0 if there have been too few. Any thread may call this."""
        if len(self.warm) < 3:
            return 0
        waits, rests = zip(*self.warm.copy(), strict=True)
        limit = sorted(rests, reverse=True)[math.ceil(_RARE * len(rests))]
        return statistics.fmean(waits) + statistics.fmean(min(rest, limit) for rest in rests)
