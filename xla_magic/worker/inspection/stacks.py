"""Turns frames into the user's lines, and into places that the kernel can show, without ours."""

from __future__ import annotations

import contextlib
import linecache
import os
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from xla_magic import diagnostics, origins, phrases
from xla_magic.origins import OURS
from xla_magic.protocol import places
from xla_magic.protocol.places import THIS_CELL, Place, code_at, from_first_own, outside_cells
from xla_magic.protocol.profiles import Line
from xla_magic.protocol.ranks import Raised, Source
from xla_magic.worker.inspection import frames

_MOST_FRAMES = 400
NOWHERE: Line = ("", 0)
Stack = list[tuple[CodeType, int]]
"""With the numbers of the lines, the innermost first."""


class Cells:
    """The notebook cells whose code is in this rank."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.running = ""
        self.folder = ""
        """The notebook's, which is left out of paths."""

    def add(self, path: str, source: Source) -> None:
        self.labels[path], text = source.label, source.text
        lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
        linecache.cache[path] = len(text), None, lines, path  # With no time, it is never checked.

    def places(self, frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
        places = [self._place(frame, line or 0) for frame, line in frames]
        found = from_first_own(list(filter(None, places)))
        half = _MOST_FRAMES // 2
        return found if len(found) <= _MOST_FRAMES else found[:half] + found[-half:]

    def _place(self, frame: FrameType, line: int) -> Place | None:
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        if path.startswith((OURS, "<frozen", "<string>", contextlib.__file__)):
            return None
        if path not in self.labels:
            return outside_cells(path, line, function, self.folder)
        label = THIS_CELL if path == self.running else self.labels[path]
        return Place(label, line, function, code_at(path, line), "cell")

    def raised(self, chain: list[BaseException]) -> list[Raised]:
        return [
            Raised(
                type(error).__name__,
                _text(error),
                self.places(traceback.walk_tb(error.__traceback__)),
                caused_next=later is not None and later.__cause__ is error,
            )
            for error, later in zip(chain, [*chain[1:], None], strict=True)
        ]


def chain_of(error: BaseException) -> list[BaseException]:
    """The exception and those that led to it, oldest first."""
    chain = [error]
    while True:
        last = chain[0]
        earlier = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if earlier is None or any(earlier is link for link in chain):
            return chain
        chain.insert(0, earlier)


def _text(error: BaseException) -> str:
    try:
        lines = [str(error), *getattr(error, "__notes__", ())]
        if type(error).__name__.endswith("ExceptionGroup"):
            lines += [
                f"  {type(inner).__name__}: {inner}" for inner in getattr(error, "exceptions", ())
            ]
        return phrases.shortened("\n".join(lines), 20_000)
    except BaseException as problem:  # A __str__ may raise anything.
        diagnostics.note_error(problem)
        return "<its message could not be read>"


def every_stack(only: int | None = None) -> dict[int, Stack]:
    """By thread. A frame that we kept would keep its tensors, and so change the next graph."""
    return {
        thread: [(own.f_code, number) for own, number in stack]
        for thread, stack in frames.by_thread(only).items()
    }


class Lines:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._known: dict[str, bool] = {}

    def is_users(self, path: str) -> bool:
        if path not in self._known:
            is_file = os.path.isabs(path) and not origins.is_ours(path) and origins.is_users(path)
            self._known[path] = path in self._cells.labels or is_file
        return self._known[path]

    def innermost(self, frame: FrameType | None) -> Line:
        while frame and not self.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else NOWHERE

    def first(self, stack: Stack) -> Line:
        lines = ((code.co_filename, number or 0) for code, number in stack)
        return next((own for own in lines if self.is_users(own[0])), NOWHERE)

    def resolved(self, line: Line) -> Line | None:
        """XLA's graphs may name a file by its base name."""
        known = [
            self._cells.running,
            *self._cells.labels,
            *filter(self.is_users, list(self._known)),
        ]
        fits = (own for own in known if line[0] in (own, os.path.basename(own)))
        path = next(fits, line[0])
        return (path, line[1]) if self.is_users(path) else None

    def describe(self, line: Line) -> tuple[str, str]:
        """Its place, and its code."""
        path, number = line
        if line == NOWHERE:
            return "the cell's end", ""
        if path not in self._cells.labels:
            place = places.outside_cells(path, number, "", self._cells.folder)
            return place.where(), place.text
        cell = "" if path == self._cells.running else f"{self._cells.labels[path]}, "
        return f"{cell}line {number}", places.code_at(path, number)
