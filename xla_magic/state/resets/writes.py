"""What the notebook has written since the last kept cell, and the warning for what is in doubt.

The notebook sends an *outline* of each value in doubt: enough of it to tell it from another. A
rank compares that with the outline of its own.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from xla_magic.state import process_state
from xla_magic.state.edits import fingerprints, kinds, parts
from xla_magic.state.edits.changes import EVERYTHING, Change
from xla_magic.state.edits.editing import RouteFollower
from xla_magic.state.edits.graph import Graph, Routes
from xla_magic.state.edits.parts import Route, Step

_OUTLINED_ITEMS = 1000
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
        again: dict[str, Any] = {}
        if names := [name for name in self.environment if name in os.environ]:
            again["environment"] = {name: os.environ[name] for name in names}
        if "directory" in self.settings:
            again["directory"] = os.getcwd()
        return again


class Doubt(NamedTuple):
    where: Route | str
    """The way to a value, or the name of a setting, or `$` and that of an environment variable."""
    outline: str


def find_doubts(
    writes: Writes, graph: Graph, changes: Mapping[int, Change], current: Mapping[str, Any]
) -> list[Doubt]:
    """Outline the notebook's values that are in doubt.

    `current` are the variables that the ranks will not be sent again.
    """
    outlines: dict[Route | str, str] = {}
    routes = Routes(graph)
    for write in writes.doubts:
        if write.target == "variable":
            if write.key in current and _may_have_run(write, current[write.key]):
                outlines[(Step("variable", write.key),)] = _outline(current[write.key])
        elif write.target == "setting" and write.key not in writes.settings:
            outlines[write.key] = _outline_of_setting(write.key)
        elif write.target == "environment" and write.key not in writes.environment:
            outlines[f"${write.key}"] = _outline_of_setting(f"${write.key}")
        elif write.owner:
            for key, value in _candidates(write, graph):
                is_sent = key in changes and _covers(changes[key], write.key)
                last = () if write.key == EVERYTHING else (write.key,)
                if not is_sent and _may_have_run(write, value):
                    outlines |= {(*route, *last): _outline(value) for route in routes.to(key)[:1]}
    return [Doubt(*pair) for pair in outlines.items()]


def doubt_warnings(doubts: Iterable[Doubt], namespace: Mapping[str, Any]) -> Iterator[str]:
    """Warn of each variable whose outline differs in this rank, once the edits have been made."""
    follower = RouteFollower(namespace)
    named = set()
    for where, outline in sorted(doubts, key=str):
        if isinstance(where, str):
            if _outline_of_setting(where) != outline:
                what = where[1:] if where[0] == "$" else process_state.setter_name(where)
                yield _warning(what, "If it did, repeat that in this cell.")
            continue
        how, root = where[0]
        if root in named or (how == "variable" and root not in namespace):
            continue
        if _outline(follower.follow(where)) != outline:
            named.add(root)
            fix = f"If it did, add --in {root}, which sends them the notebook's `{root}`."
            if how == "module":
                fix = "If it did, repeat that in this cell."
            yield _warning(parts.describe(where), fix)


def _warning(what: str, fix: str) -> str:
    return (
        f"Code in the notebook may have reset `{what}`, but xla_magic cannot tell whether it ran. "
        f"The kept ranks have moved on from the notebook's value, and keep their own. {fix}"
    )


def _candidates(write: Write, graph: Graph) -> Iterator[tuple[int, Any]]:
    """Give the id of each object that may be meant, and the notebook's value of the part."""
    if write.owner not in graph.nodes:
        return
    owner = graph.nodes[write.owner]
    nodes = graph.reachable([owner.value]) if write.target == "some part" else {write.owner: owner}
    for key, node in nodes.items():
        is_data = node.kind is kinds.Kind.DATA
        if write.key == EVERYTHING:
            if node is owner or is_data or node.parts.items is not None:
                yield key, node.value
            continue
        try:
            yield key, node.parts.take(write.key)
        except (LookupError, TypeError):
            if write.target == "part":  # It may have been deleted again.
                yield key, None


def _may_have_run(write: Write, value: Any) -> bool:
    """If the notebook's value is not the one that the code writes, the code has not run."""
    if write.value is EMPTY:
        return not parts.read(value).items
    return write.value is ANY_VALUE or _outline(write.value) == _outline(value)


def _covers(change: Change, step: Step) -> bool:
    steps = change.steps()
    return change.is_whole or step in steps or (EVERYTHING in steps and step.how != "attribute")


def _outline_of_setting(name: str) -> str:
    if name[0] == "$":
        return _outline(os.environ.get(name[1:]))
    state = process_state.capture() | {"directory": os.getcwd()}
    return _digest(repr(process_state.comparable(state.get(name))).encode())


def _outline(value: Any, depth: int = 3) -> str:
    kind = kinds.of(value)
    if type(value) in kinds.ATOMS:
        return _digest(repr(value).encode())
    if kind is kinds.Kind.DATA:
        data = value.detach().cpu() if kinds.is_tensor(value) else value
        return _digest(fingerprints.memory(data))
    if kind is kinds.Kind.OPAQUE:
        return _digest(fingerprints.pickled(value))
    held = parts.read(value)
    items: Any = held.items or ()
    members = [*held.attributes.values(), *(items.values() if isinstance(items, dict) else items)]
    if not depth or callable(value):
        return f"{type(value).__name__} {len(items)}"
    inner = [_outline(member, depth - 1) for member in itertools.islice(members, _OUTLINED_ITEMS)]
    return _digest(f"{type(value).__name__} {len(items)} {inner}".encode())


def _digest(data: bytes | memoryview) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
