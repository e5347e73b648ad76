"""The numbers from log(), on their way to the kernel.

Reading a lazy XLA scalar would run its graph early, so it waits for the step that computes it.
"""

import collections
import itertools
import numbers
import sys
import time
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic.backends.runtime import Runtime, Scalar
from xla_magic.protocol.events import Logged
from xla_magic.watching import asking_device

_READ_EVERY_SECONDS = 0.4
_MOST_WAITING = 1024
_MOST_IN_A_MESSAGE = 5000


Call = tuple[int, int, dict[str, Any]]
"""One call of log(): its number, the step, and its values. One of them may be the others' x."""
History = dict[str, tuple["array[float]", "array[int]", "array[int]"]]
"""For each curve: its values, the numbers of their calls, and their steps."""


class Metrics:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ready: collections.deque[Call] = collections.deque()
        self._waiting: list[Call] = []
        """The calls with a value that is still on the device, and all that came after one."""
        self._old = 0
        """How many of those waiting were logged before the last step but one."""
        self._read_at = 0.0
        self._calls = itertools.count(1)
        self.history: History | None = None
        """All that has been taken, while a Checkpoint wants it."""
        self.is_muted = False

    def add(self, values: Mapping[str, Any], step: int) -> None:
        kept: dict[str, Any] = {}
        waits = bool(self._waiting)
        for name, value in values.items():
            number = value if type(value) is float else as_number(name, value)
            if number is None:
                kept[str(name)] = self._runtime.keep(value.detach())
                waits = True
            else:
                kept[str(name)] = number
        if self.is_muted:
            return
        if not waits:
            self._ready.append((next(self._calls), step, kept))
            return
        self._waiting.append((next(self._calls), step, kept))
        if len(self._waiting) % _MOST_WAITING == 0:  # A loop with no step, as on CUDA.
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
        """Read the first `count` waiting calls, or all, as far as they have been computed."""
        self._read_at = time.monotonic()
        done = []
        skipped = []
        scalars = []
        for call in self._waiting[:count]:
            unread = list(filter(_is_unread, call[2].values()))
            if self._runtime.is_computed([scalar.value for scalar in unread]):
                done.append(call)
                scalars += unread
            elif at_end:
                skipped.append(call)
            else:
                break
        self._waiting[: len(done) + len(skipped)] = skipped
        self._old = 0
        if scalars:
            with asking_device:
                self._runtime.read(scalars)
        self._ready.extend(done)

    def take(self) -> Iterator[Logged]:
        """Give the calls that are ready as messages. The cell may add more meanwhile."""
        for left in range(len(self._ready), 0, -_MOST_IN_A_MESSAGE):
            logged = Logged(*(collections.defaultdict[str, Any](list) for _ in range(3)))
            for _ in range(min(left, _MOST_IN_A_MESSAGE)):
                call, step, values = self._ready.popleft()
                for name, value in values.items():
                    logged.values[name].append(value.value if type(value) is Scalar else value)
                    logged.calls[name].append(call)
                    logged.steps[name].append(step)
            if self.history is not None:
                _extend(self.history, logged)
            yield logged


def _is_unread(value: object) -> bool:
    return type(value) is Scalar and type(value.value) is not float


def _extend(history: History, logged: Logged) -> None:
    for name in logged.values:
        values, calls, steps = history.setdefault(name, (array("d"), array("q"), array("q")))
        values.extend(logged.values[name])
        calls.extend(logged.calls[name])
        steps.extend(logged.steps[name])


def as_number(name: str, value: Any) -> float | None:
    """Give the value as a float, or None for a scalar on an accelerator."""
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
