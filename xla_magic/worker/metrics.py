"""The numbers from log(), on their way to the kernel.

Reading a lazy XLA scalar would run its graph early, so it waits for the step that computes it.
"""

from __future__ import annotations

import collections
import itertools
import math
import numbers
import sys
import time
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic.backends.scalars import Scalar, Scalars
from xla_magic.diagnostics import suppress
from xla_magic.protocol.events import Logged

_READ_EVERY_SECONDS = 0.4
_MOST_WAITING = 1024
_MOST_IN_A_MESSAGE = 20_000


Point = tuple[str, float, int, int]
"""A name, a value, and the call and the step that Logged describes."""
History = dict[str, tuple["array[float]", "array[int]", "array[int]"]]


class Metrics:
    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._ready: collections.deque[Point] = collections.deque()
        self._waiting: list[tuple[str, Scalar, int, int]] = []
        self._old = 0
        """How many of those waiting were logged before the last step but one."""
        self._read_at = 0.0
        self.calls = 0
        self.history: History | None = None
        """All that has been taken, while a Checkpoint wants it."""
        self.is_muted = False

    def add(self, values: Mapping[str, Any], step: int) -> None:
        self.calls += 1
        for name, value in values.items():
            number = value if type(value) is float else as_number(name, value)
            if self.is_muted:
                continue
            if number is not None and not self._waiting:
                self._ready.append((str(name), number, self.calls, step))
                continue
            scalar = self._scalars.keep(value.detach()) if number is None else Scalar(number)
            self._waiting.append((str(name), scalar, self.calls, step))
            if len(self._waiting) % _MOST_WAITING == 0:  # A loop with no step, as on CUDA.
                self.collect()

    def replay(self, history: History) -> None:
        """Add an earlier run's points."""
        before = self.calls
        for name, (values, calls, steps) in history.items():
            later = (call + before for call in calls)
            self._ready.extend(zip(itertools.repeat(name), values, later, steps, strict=False))
            self.calls = max(self.calls, calls[-1] + before)

    def stepped(self) -> None:
        """Read what earlier steps computed. Reading this step's would wait for the device."""
        if self._old and time.monotonic() - self._read_at > _READ_EVERY_SECONDS:
            self.collect(self._old)
        self._old = len(self._waiting)

    def collect(self, count: int | None = None, *, at_end: bool = False) -> None:
        self._read_at = time.monotonic()
        done = []
        for point in self._waiting[:count]:
            if self._scalars.is_computed(point[1]):
                done.append(point)
            elif not at_end:
                break
        del self._waiting[: len(done)]
        self._old = 0
        with suppress(RuntimeError):  # The step failed, and says so by itself.
            self._scalars.read([point[1] for point in done])
            self._ready.extend((name, own.value, call, step) for name, own, call, step in done)

    def take(self) -> Iterator[Logged]:
        for start in range(len(self._ready), 0, -_MOST_IN_A_MESSAGE):
            logged = Logged(*(collections.defaultdict[str, Any](list) for _ in range(3)))
            for _ in range(min(start, _MOST_IN_A_MESSAGE)):
                name, value, call, step = self._ready.popleft()
                logged.values[name].append(value)
                logged.calls[name].append(call)
                logged.steps[name].append(step)
            if self.history is not None:
                for name, values in logged.values.items():
                    own = self.history.setdefault(name, (array("d"), array("q"), array("q")))
                    own[0].extend(values)
                    own[1].extend(logged.calls[name])
                    own[2].extend(logged.steps[name])
            yield logged


def as_number(name: str, value: Any) -> float | None:
    """The value as a float, or None for a scalar on an accelerator."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            return float(value.detach()) if value.is_cpu else None
        kind = f"tensor of shape {list(value.shape)}"
    elif isinstance(value, numbers.Real):
        return float(value)
    elif getattr(value, "size", None) == 1 and isinstance(value.item(), numbers.Real):
        return float(value.item())
    else:
        kind = type(value).__name__
    fix = "Log its .mean()" if hasattr(value, "mean") else "Give each number its own name"
    raise TypeError(f"log() takes single numbers, but `{name}` is a {kind}. {fix}.")


def first_not_finite(name: str, values: list[float]) -> int | None:
    """A best score so far may well begin as infinite."""
    if math.isfinite(sum(values)):
        return None
    is_wrong = math.isnan if "best" in name else lambda value: not math.isfinite(value)
    return next((index for index, value in enumerate(values) if is_wrong(value)), None)
