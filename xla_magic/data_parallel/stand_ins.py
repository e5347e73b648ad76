"""What takes the place of CUDA's own classes in a cell that runs on another device."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch


class Timeline(contextlib.nullcontext[None]):
    """A stream or an event. The device runs its work in order, so neither has to wait."""

    def __init__(self, wait: Callable[[], None], *, is_timed: bool) -> None:
        super().__init__()
        self.synchronize = wait
        self._is_timed = is_timed

    def record(self, *_: object, **__: object) -> "Timeline":
        if self._is_timed:
            self.synchronize()
        self.time = time.perf_counter()
        return self

    record_event = wait = wait_event = wait_stream = query = record

    def elapsed_time(self, end_event: "Timeline") -> float:
        return 1000 * (end_event.time - self.time)


class _AnyGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if str(device).startswith(("cuda", "xla")) else device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, torch._C.Generator)


class Generator(metaclass=_AnyGenerator):
    """For a GPU it makes a generator on the host, which torch_xla accepts for its device too."""
