"""Finds the user's line in a stack, and describes it."""

import os
from types import FrameType

from xla_magic import origins
from xla_magic.protocol.profiles import Line
from xla_magic.worker.inspection.frames import CodeStack
from xla_magic.worker.inspection.stacks import Cells

NOWHERE: Line = ("", 0)


class UsersLines:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._is_users: dict[str, bool] = {}

    def is_users(self, path: str) -> bool:
        if path not in self._is_users:
            is_file = os.path.isabs(path) and not origins.is_ours(path) and origins.is_users(path)
            self._is_users[path] = path in self._cells.labels or is_file
        return self._is_users[path]

    def above(self, frame: FrameType | None) -> Line:
        """Give the innermost of the user's lines that led to this frame."""
        while frame and not self.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else NOWHERE

    def within(self, stack: CodeStack) -> Line:
        for code, number in stack:
            if self.is_users(code.co_filename):
                return code.co_filename, number or 0
        return NOWHERE

    def first_of(self, lines: tuple[Line, ...]) -> Line | None:
        """Give the first of these that is the user's. XLA may name a file by its base name."""
        files = filter(self.is_users, list(self._is_users))
        paths = [self._cells.running, *self._cells.labels, *files]
        for name, number in lines:
            path = next((path for path in paths if name in (path, os.path.basename(path))), name)
            if self.is_users(path):
                return path, number
        return None

    def describe(self, line: Line) -> tuple[str, str]:
        """Say where the line is, and give its code."""
        if line == NOWHERE:
            return "the cell's end", ""
        place = self._cells.place(*line)
        return place.where(), place.text
