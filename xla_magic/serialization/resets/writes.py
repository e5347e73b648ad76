"""The record of what the notebook has written since the last kept cell."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from xla_magic.serialization.graph.parts import Step

ANY_VALUE = object()
EMPTY = object()
"""What `clear()` writes."""


class Write(NamedTuple):
    target: Literal["variable", "setting", "environment", "part", "some part"]
    """A "part" belongs to the owner. "Some part" belongs to anything that the owner leads to."""
    key: Any
    """A name, or for a part its Step."""
    owner: int = 0
    """The id of an object."""
    value: object = ANY_VALUE
    """The number or text that is written, if that is known."""
    is_sure: bool = False


@dataclass
class Writes:
    names: set[str] = field(default_factory=set)
    places: dict[int, set[Step]] = field(default_factory=dict)
    settings: set[str] = field(default_factory=set)
    environment: set[str] = field(default_factory=set)
    doubts: set[Write] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    """The names in the user's code that may have run."""
    is_complete: bool = False
    """Whether the notebook's statements are being read. In a script they are not."""

    def note(self, write: Write) -> None:
        if not write.is_sure:
            self.doubts.add(write)
        elif write.target == "variable":
            self.names.add(write.key)
        elif write.target == "setting":
            self.settings.add(write.key)
        elif write.target == "environment":
            self.environment.add(write.key)
        else:
            self.places.setdefault(write.owner, set()).add(write.key)

    def add(self, later: Writes) -> None:
        for name in ("names", "settings", "environment", "doubts", "mentioned"):
            getattr(self, name).update(getattr(later, name))
        for key, steps in later.places.items():
            self.places.setdefault(key, set()).update(steps)

    def may_have_used(self, root: Step) -> bool:
        return root.how == "module" or root.key in self.mentioned or "globals" in self.mentioned

    def surroundings(self) -> dict[str, Any]:
        """The parts of the process's state that otherwise travel only when they differ."""
        names = self.environment & os.environ.keys()
        again: dict[str, Any] = {"environment": {name: os.environ[name] for name in names}}
        if "directory" in self.settings:
            again["directory"] = os.getcwd()
        return again
