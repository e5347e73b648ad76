"""A stack as a list of places, which ranks send and reports show."""

import itertools
import linecache
import os
from collections.abc import Sequence
from typing import Literal

from xla_magic import origins, phrases
from xla_magic.protocol.messages import Message

THIS_CELL = "this cell"


class Place(Message):
    """One frame of a stack. Cells go by their label, other code by its path."""

    file: str
    line: int
    function: str
    text: str
    kind: Literal["cell", "user", "library"]

    def where(self) -> str:
        return f"line {self.line}" if self.file == THIS_CELL else f"{self.file}, line {self.line}"


def outside_cells(path: str, line: int, function: str, folder: str) -> Place:
    """Give the place of a line in a file. The notebook's `folder` is left out of its path."""
    if origins.is_users(path):
        short = path.removeprefix(folder + os.sep) if folder else path
        return Place(short, line, function, code_at(path, line), "user")
    return Place(origins.within_library(path), line, function, code_at(path, line), "library")


def code_at(path: str, line: int) -> str:
    return phrases.shortened(linecache.getline(path, line).strip(), 200)


def from_first_own(stack: list[Place]) -> list[Place]:
    """Drop the frames that only led up to the user's code."""
    return list(itertools.dropwhile(lambda place: place.kind == "library", stack)) or stack


def innermost_own(stack: Sequence[Place]) -> Place | None:
    """Give the innermost place in the user's own code."""
    return next((place for place in reversed(stack) if place.kind != "library"), None)


def describe(stack: Sequence[Place]) -> str:
    place = innermost_own(stack)
    return f"{place.where()}: {place.text}" if place else "an unknown line"
