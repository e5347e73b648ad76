"""Where a nest of loops stands. The position has a *level* for each loop that is running."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xla_magic.checkpoint.generators import States
from xla_magic.checkpoint.loaders import Bookmark


@dataclass
class Level:
    """Saves hold its fields and not the class, so that it can be renamed."""

    ordinal: int
    """How many loops began before it, within the same item of the loop around it."""
    length: int | None
    at_start: States
    """The random generators as the loop began."""
    done: int = 0
    at_item: States | None = None
    """The random generators as the current item began."""
    bookmark: Bookmark | None = None
    is_over: bool = False
    inner_loops: int = 0
    """How many have begun within the current item."""


def describe(levels: list[Level]) -> str:
    counts = []
    for level in levels:
        total = "" if level.length is None else f" of {level.length:,}"
        counts.append(f"{level.done:,}{total} items")
    if len(counts) < 2:
        return f"after {counts[0]}" if counts else "outside any loop"
    within = "".join(f", and {text} of the loop within it" for text in counts[1:])
    return f"after {counts[0]} of the outer loop{within}"


def length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except TypeError:
        return None
