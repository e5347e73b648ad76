"""Turns frames and exceptions into places that the kernel can show, without our own frames."""

import contextlib
import linecache
import os
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType, TracebackType

from xla_magic import diagnostics, origins, phrases
from xla_magic.origins import OURS
from xla_magic.protocol.places import THIS_CELL, Place, code_at, from_first_own, outside_cells
from xla_magic.protocol.profiles import NOWHERE, Line
from xla_magic.protocol.ranks import Raised, Source

_MOST_FRAMES = 400
_HIDDEN = (OURS, "<frozen", "<string>", contextlib.__file__)


class Cells:
    """The notebook cells whose code is in this rank."""

    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.running = ""
        self.folder = ""
        """The notebook's folder, which is left out of paths."""
        self._is_users_file: dict[str, bool] = {}

    def add(self, path: str, source: Source) -> None:
        self.labels[path] = source.label
        lines = [f"{line}\n" for line in source.text.removesuffix("\n").split("\n")]
        # An entry that has no time is never checked against a file.
        linecache.cache[path] = len(source.text), None, lines, path

    def places(self, frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
        return self.places_of_code((frame.f_code, line) for frame, line in frames)

    def places_of_code(self, frames: Iterable[tuple[CodeType, int]]) -> list[Place]:
        stack = []
        for code, line in frames:
            if not code.co_filename.startswith(_HIDDEN):
                stack.append(self.place(code.co_filename, line or 0, code.co_name))
        stack = from_first_own(stack)
        half = _MOST_FRAMES // 2
        return stack if len(stack) <= _MOST_FRAMES else stack[:half] + stack[-half:]

    def place(self, path: str, line: int, function: str = "") -> Place:
        if path not in self.labels:
            return outside_cells(path, line, function, self.folder)
        label = THIS_CELL if path == self.running else self.labels[path]
        return Place(label, line, function, code_at(path, line), "cell")

    def is_users(self, path: str) -> bool:
        if path in self.labels:
            return True
        if path not in self._is_users_file:
            is_other = origins.is_ours(path) or not os.path.isabs(path)
            self._is_users_file[path] = not is_other and origins.is_users(path)
        return self._is_users_file[path]

    def users_line(self, stack: Iterable[tuple[CodeType, int]]) -> Line:
        """Give the innermost of the user's lines in a stack."""
        for code, number in stack:
            if self.is_users(code.co_filename):
                return code.co_filename, number or 0
        return NOWHERE

    def first_users_line(self, lines: Iterable[Line]) -> Line | None:
        """Give the first of these that is the user's. XLA may name a file by its base name."""
        paths = [self.running, *self.labels, *filter(self.is_users, list(self._is_users_file))]
        for name, number in lines:
            path = next((path for path in paths if name in (path, os.path.basename(path))), name)
            if self.is_users(path):
                return path, number
        return None

    def describe(self, line: Line) -> tuple[str, str]:
        """Say where the line is, and give its code."""
        if line == NOWHERE:
            return "the cell's end", ""
        place = self.place(*line)
        return place.where(), place.text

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


def after_ours(trace: TracebackType | None) -> TracebackType | None:
    """Skip the frames of xla_magic that led to the user's code."""
    while trace and origins.is_ours(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace


def chain_of(error: BaseException) -> list[BaseException]:
    """Give the exception and those that led to it, oldest first."""
    chain = [error]
    while True:
        last = chain[0]
        earlier = last.__cause__
        if earlier is None and not last.__suppress_context__:
            earlier = last.__context__
        if earlier is None or any(earlier is link for link in chain):
            return chain
        chain.insert(0, earlier)


def _text(error: BaseException) -> str:
    try:
        lines = [str(error), *getattr(error, "__notes__", ())]
        if type(error).__name__.endswith("ExceptionGroup"):
            for inner in getattr(error, "exceptions", ()):
                lines.append(f"  {type(inner).__name__}: {inner}")
        return phrases.shortened("\n".join(lines), 20_000)
    except BaseException as problem:  # A __str__ may raise anything.
        diagnostics.note_error(problem)
        return "<its message could not be read>"
