"""Tells how long a training step takes after warm-up.

Steps are often uneven. MpDeviceLoader hands over four batches at a time, so with slow input three
steps take 30 ms and the fourth takes 4 s. A median would say 30 ms, so we take a mean. That in turn
would be misled by an evaluation between epochs, so the few longest steps count as no longer than
the next one, apart from their wait for their own batches.
"""

import collections
import math
import statistics
import time

from xla_magic.protocol.profiles import Line
from xla_magic.worker.timing.lines import NOWHERE

_MOST_STEPS = 100
_RARE = 0.09
"""The share of the steps whose length may be an exception."""


class StepTimes:
    def __init__(self) -> None:
        self.warm: collections.deque[tuple[float, float]] = collections.deque(maxlen=_MOST_STEPS)
        """The latest steps that compiled nothing: the wait for input, and the other seconds."""
        self._began = 0.0
        self._compilations: int | None = None
        """How many there had been when this step began. It is None if the step does not count."""
        self._loop = NOWHERE
        self._waited = 0.0

    def note_input(self, loop: Line, seconds: float) -> None:
        """A step's own batches come from the last loop that it waited for."""
        if loop != self._loop:
            self._loop = loop
            self._waited = 0
        self._waited += seconds

    def skip_step(self) -> None:
        self._compilations = None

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
