"""What `checkpoint.loop()` gives, and how the wrappers around it learn of skipped items."""

import gc
import itertools
import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from xla_magic import origins
from xla_magic.checkpoint import frames, notices

T = TypeVar("T")
OnSkip = Callable[[int], None]
"""Hears how many items were skipped, just before the first of the others."""


class Loop(Generic[T]):
    """It has its iterable's length, for a progress bar around it."""

    def __init__(self, iterable: Iterable[T], run: Callable[[OnSkip], Iterator[T]]) -> None:
        self._iterable = iterable
        self._run = run

    def __iter__(self) -> Iterator[T]:
        return _Items(self._run)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


class _Items(Iterator[T]):
    def __init__(self, run: Callable[[OnSkip], Iterator[T]]) -> None:
        self._is_counting = False
        items = weakref.proxy(self)  # With a cycle, `break` would not close the items at once.
        self._items = run(lambda skipped: items._catch_up(skipped))

    def __next__(self) -> Any:
        return None if self._is_counting else next(self._items)

    def _catch_up(self, skipped: int) -> None:
        """Bring an enumerate() or a tqdm around the loop to the right count. Warn of others."""
        wrappers = gc.get_referrers(self)
        frame: FrameType = sys._getframe(1)
        while frame.f_back and not origins.is_users(frame.f_code.co_filename):
            if frame.f_globals.get("__name__") == "tqdm.std" and "last_print_n" in frame.f_locals:
                bar = frame.f_locals["self"]
                bar.n = bar.last_print_n = bar.initial = bar.initial + skipped
                frames.assign(frame, {"n": bar.n, "last_print_n": bar.n})
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        behind = set(re.findall(r"\b(enumerate|islice|zip)\(", line.partition("loop(")[0]))
        self._is_counting = True
        for wrapper in wrappers:
            if type(wrapper) is enumerate:
                behind.discard("enumerate")
                for _ in range(skipped):
                    next(wrapper)
            elif type(wrapper) is itertools.islice:
                behind.add("islice")
        self._is_counting = False
        for name in sorted(behind):
            notices.warn(
                f"This {name}() counts from 0 again, although items were skipped. If the count "
                f"matters, write checkpoint.loop({name}(...)): {line}"
            )
