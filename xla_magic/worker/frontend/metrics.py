"""The numbers from log(), on their way to the kernel.

Reading a lazy XLA scalar would run its graph early, so it waits for the step that computes it.
"""

from __future__ import annotations

import collections
import math
import numbers
import sys
import time
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic.backends.runtime import Scalar, Scalars
from xla_magic.protocol.events import Logged
from xla_magic.watching import asking_device

_READ_EVERY_SECONDS = 0.4
_MOST_WAITING = 1024
_MOST_IN_A_MESSAGE = 5000


Call = tuple[int, int, dict[str, Any]]
"""Its number, the step, and the values. It stays whole, since one of them may be the others' x."""
History = dict[str, tuple["array[float]", "array[int]", "array[int]"]]


class Metrics:
    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._ready: collections.deque[Call] = collections.deque()
        self._waiting: list[Call] = []
        """Some of their values are Scalars."""
        self._old = 0
        """How many of those waiting were logged before the last step but one."""
        self._read_at = 0.0
        self.calls = 0
        self.history: History | None = None
        """All that has been taken, while a Checkpoint wants it."""
        self.is_muted = False

    def add(self, values: Mapping[str, Any], step: int) -> None:
        kept: dict[str, Any] = {}
        waits = bool(self._waiting)
        for name, value in values.items():
            number = value if type(value) is float else as_number(name, value)
            kept[str(name)] = self._scalars.keep(value.detach()) if number is None else number
            waits |= number is None
        if self.is_muted:
            return
        self.calls += 1
        (self._waiting if waits else self._ready).append((self.calls, step, kept))
        if waits and len(self._waiting) % _MOST_WAITING == 0:  # A loop with no step, as on CUDA.
            self.collect()

    def replay(self, history: History) -> None:
        """Add an earlier run's points."""
        calls: dict[tuple[int, int], dict[str, Any]] = {}
        for name, columns in history.items():
            for value, call, step in zip(*columns, strict=True):
                calls.setdefault((call, step), {})[name] = value
        for (_, step), values in sorted(calls.items()):
            self.add(values, step)

    def stepped(self) -> None:
        """Read what earlier steps computed. Reading this step's would wait for the device."""
        if self._old and time.monotonic() - self._read_at > _READ_EVERY_SECONDS:
            self.collect(self._old)
        self._old = len(self._waiting)

    def collect(self, count: int | None = None, *, at_end: bool = False) -> None:
        self._read_at = time.monotonic()
        done, scalars = [], []
        for call in self._waiting[:count]:
            own = [value for value in call[2].values() if type(value) is Scalar]
            if all(map(self._scalars.is_computed, own)):
                done.append(call)
                scalars += own
            elif not at_end:
                break
        del self._waiting[: len(done)]
        self._old = 0
        with asking_device:
            self._scalars.read(scalars)
        self._ready.extend(done)

    def take(self) -> Iterator[Logged]:
        for start in range(len(self._ready), 0, -_MOST_IN_A_MESSAGE):
            logged = Logged(*(collections.defaultdict[str, Any](list) for _ in range(3)))
            for _ in range(min(start, _MOST_IN_A_MESSAGE)):
                call, step, own_values = self._ready.popleft()
                for name, value in own_values.items():
                    logged.values[name].append(value.value if type(value) is Scalar else value)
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
