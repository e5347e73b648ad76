"""The numbers from log(), on their way to the kernel.

Reading a lazy XLA scalar would run its graph early, so it waits for the step that computes it.
"""

from __future__ import annotations

import collections
import numbers
import sys
import time
from collections.abc import Iterator
from typing import Any

from xla_magic.backends.scalars import Scalar, Scalars
from xla_magic.diagnostics import suppress

_READ_EVERY_SECONDS = 0.4
_MOST_WAITING = 1024
_MOST_IN_A_MESSAGE = 20_000


class Metrics:
    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._ready: collections.deque[tuple[str, float]] = collections.deque()
        self._waiting: list[tuple[str, Scalar]] = []
        self._old = 0
        """How many of those waiting were logged before the last step but one."""
        self._read_at = 0.0

    def add(self, name: str, value: Any) -> None:
        number = value if type(value) is float else as_number(name, value)
        if number is not None and not self._waiting:
            self._ready.append((name, number))
            return
        scalar = self._scalars.keep(value.detach()) if number is None else Scalar(number)
        self._waiting.append((name, scalar))
        if len(self._waiting) % _MOST_WAITING == 0:  # A loop with no step, as on CUDA.
            self.collect()

    def stepped(self) -> None:
        """Read what earlier steps computed. Reading this step's would wait for the device."""
        if self._old and time.monotonic() - self._read_at > _READ_EVERY_SECONDS:
            self.collect(self._old)
        self._old = len(self._waiting)

    def collect(self, count: int | None = None, *, at_end: bool = False) -> None:
        self._read_at = time.monotonic()
        done: list[tuple[str, Scalar]] = []
        for name, scalar in self._waiting[:count]:
            if self._scalars.is_computed(scalar):
                done.append((name, scalar))
            elif not at_end:
                break
        del self._waiting[: len(done)]
        self._old = 0
        with suppress(RuntimeError):  # The step failed, and says so by itself.
            self._scalars.read([scalar for _, scalar in done])
            self._ready.extend((name, scalar.value) for name, scalar in done)

    def take(self) -> Iterator[dict[str, list[float]]]:
        for start in range(len(self._ready), 0, -_MOST_IN_A_MESSAGE):
            values = collections.defaultdict(list)
            for _ in range(min(start, _MOST_IN_A_MESSAGE)):
                name, value = self._ready.popleft()
                values[name].append(value)
            yield values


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
