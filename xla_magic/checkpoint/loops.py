"""What `checkpoint.loop()` gives, and its dealings with the `for` statement around it."""

from __future__ import annotations

import dis
import gc
import inspect
import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from xla_magic import origins

T = TypeVar("T")
OnSkip = Callable[[int], str]
"""Hears how many items were skipped, just before the first of the others. May give a warning."""


class Loop(Generic[T]):
    """It has its iterable's length, for a progress bar around it."""

    def __init__(self, iterable: Iterable[T], run: Callable[[OnSkip], Iterator[T]]) -> None:
        self._iterable, self._run = iterable, run

    def __iter__(self) -> Iterator[T]:
        return _Items(self._run)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


class _Items(Generic[T]):
    def __init__(self, run: Callable[[OnSkip], Iterator[T]]) -> None:
        self._is_counting = False
        own = weakref.ref(self)  # With a cycle, `break` would not close the items at once.
        self._items = run(lambda count: own()._catch_up(count))  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> Any:
        return None if self._is_counting else next(self._items)

    def _catch_up(self, skipped: int) -> str:
        """Bring an enumerate() or a tqdm around the loop to the right count."""
        counters = [own for own in gc.get_referrers(self) if type(own) is enumerate]
        self._is_counting = True
        for counter in counters * skipped:
            next(counter)
        self._is_counting = False
        frame: FrameType | None = sys._getframe(1)
        while frame and (origins.is_ours(frame.f_code.co_filename) or _is_bar(frame)):
            if _is_bar(frame) and (bar := frame.f_locals["self"]).total:
                bar.total -= skipped
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
        if counters or not re.search(r"\benumerate\(", line.partition(".loop(")[0]):
            return ""
        return (
            "This enumerate() counts from 0 again, although items were skipped. If the count "
            f"matters, write checkpoint.loop(enumerate(...)): {line.strip()}"
        )


def is_breaking(frame: FrameType | None) -> bool:
    """Whether this frame drops its iterator for `break` or `return`, and not for an error."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR and not _is_at_pop(frame):
        frame = frame.f_back
    return frame is not None and _is_at_pop(frame)


def _is_at_pop(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def _is_bar(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("tqdm.")
