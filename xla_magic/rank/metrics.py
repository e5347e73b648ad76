"""The numbers from log(), on their way to the kernel.

Reading a lazy XLA scalar would run its graph early, so it waits for the step that computes it.
"""

from __future__ import annotations

import collections
import contextlib
import numbers
import sys
import time
from collections.abc import Iterator
from typing import Any

from xla_magic.devices.backend import Backend

_READ_EVERY_SECONDS = 0.2
_MOST_WAITING = 1024
_MOST_IN_A_MESSAGE = 20_000


class Metrics:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._ready: collections.deque[tuple[str, float]] = collections.deque()
        self._waiting: list[tuple[str, Any]] = []
        self._old = 0
        """How many of those waiting were logged before the last step but one."""
        self._read_at = 0.0

    def add(self, name: str, value: Any) -> None:
        if type(value) is not float:
            value = self._checked(name, value)
        if type(value) is float and not self._waiting:
            self._ready.append((name, value))
            return
        self._waiting.append((name, value))
        if len(self._waiting) % _MOST_WAITING == 0:  # A loop with no step, as on CUDA.
            self.collect()

    def stepped(self) -> None:
        """Read what earlier steps computed. Reading this step's would wait for the device."""
        if self._old and time.monotonic() - self._read_at > _READ_EVERY_SECONDS:
            self.collect(self._old)
        self._old = len(self._waiting)

    def collect(self, count: int | None = None, *, at_end: bool = False) -> None:
        self._read_at = time.monotonic()
        done: list[tuple[str, Any]] = []
        for name, value in self._waiting[:count]:
            if type(value) is float or self._backend.is_computed(value):
                done.append((name, value))
            elif not at_end:
                break
        del self._waiting[: len(done)]
        self._old = 0
        tensors = [value for _, value in done if type(value) is not float]
        with contextlib.suppress(RuntimeError):  # The step failed, and says so by itself.
            read = iter(self._backend.read(tensors) if tensors else ())
            self._ready.extend((n, v if type(v) is float else next(read)) for n, v in done)

    def take(self) -> Iterator[dict[str, list[float]]]:
        for start in range(len(self._ready), 0, -_MOST_IN_A_MESSAGE):
            values = collections.defaultdict(list)
            for _ in range(min(start, _MOST_IN_A_MESSAGE)):
                name, value = self._ready.popleft()
                values[name].append(value)
            yield values

    def _checked(self, name: str, value: Any) -> Any:
        number = as_number(name, value)
        if number is not None:
            return number
        if not value.is_xla or not self._backend.is_computed(value):
            return value.detach().clone()  # A running total may change in place later.
        # A copy of a computed tensor would be a graph of its own. A loss is not changed in place.
        return value.detach() if value.grad_fn else self._backend.read([value.detach()])[0]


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
    raise TypeError(f"log() takes single numbers, but `{name}` is a {kind}. Try its .mean().")
