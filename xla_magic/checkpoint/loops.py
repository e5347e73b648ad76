"""A nest of loops: what `checkpoint.loop()` gives, and the position that a resume goes back to."""

from __future__ import annotations

import dis
import gc
import inspect
import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Generic, TypeVar

from xla_magic import origins
from xla_magic.checkpoint import generators, loaders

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


@dataclass
class Randomness:
    host: generators.States
    workers: dict[str, loaders.WorkerStates]
    device_type: str
    device: Any

    @classmethod
    def now(cls, found: Mapping[str, Any], device_type: str) -> Randomness:
        host, workers = generators.on_host(found), loaders.lasting_workers(found)
        return cls(host, workers, device_type, generators.on_device(device_type))

    def restore(self, found: Mapping[str, Any], device_type: str) -> None:
        generators.restore_on_host(self.host, found)
        if device_type == self.device_type:
            generators.restore_on_device(device_type, self.device)


@dataclass
class Level:
    """One loop that is running, or that was when the checkpoint was saved."""

    ordinal: int
    """How many loops began before it, within the same item of the loop around it."""
    length: int | None
    at_start: Randomness
    done: int = 0
    at_item: Randomness | None = None
    """As the current item began."""
    bookmark: loaders.Bookmark | None = None
    is_over: bool = False
    inner_loops: int = field(default=0, compare=False)
    """Begun within the current item."""

    def describe(self) -> str:
        of = "" if self.length is None else f" of {self.length:,}"
        return f"{self.done:,}{of} items"


def describe(levels: list[Level]) -> str:
    if not levels:
        return "outside any loop"
    outer, *inner = (level.describe() for level in levels)
    within = "".join(f", and {text} of the loop within it" for text in inner)
    return f"after {outer} of the outer loop{within}" if inner else f"after {outer}"


def to_plain(value: Any) -> Any:
    """Stored without our classes, so that they can be renamed."""
    if isinstance(value, Level | Randomness | loaders.Bookmark):
        return {name: to_plain(part) for name, part in vars(value).items()}
    return value


def level_from(plain: dict[str, Any]) -> Level:
    kinds: dict[str, Any] = {
        "at_start": Randomness,
        "at_item": Randomness,
        "bookmark": loaders.Bookmark,
    }
    made = {name: kind(**plain[name]) for name, kind in kinds.items() if plain[name]}
    return Level(**plain | made)
