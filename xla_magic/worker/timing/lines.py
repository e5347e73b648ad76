"""Finds the user's line in a stack, quickly enough to do so several times in each step."""

from __future__ import annotations

import os
from types import CodeType, FrameType

from xla_magic import origins
from xla_magic.protocol import places
from xla_magic.protocol.profiles import Line
from xla_magic.worker import frames
from xla_magic.worker.stacks import Cells

NOWHERE: Line = ("", 0)
Stack = list[tuple[CodeType, int]]
"""With the numbers of the lines, the innermost first."""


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
