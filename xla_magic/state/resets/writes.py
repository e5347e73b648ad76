"""What the notebook has written since the last kept cell, and the warning for what is in doubt.

The notebook sends a digest of each value in doubt. A rank compares that with the digest of its own.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magic.state import process_state
from xla_magic.state.digests import UNREAD, RankDigests
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import EVERYTHING, Change
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.graph import Graph, Routes
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Route, Step

Doubt = tuple[Route, str]
"""The way to a value, and the digest that it has in the notebook."""
ANY_VALUE = object()
ANY_VARIABLE = Step("variable", ...)
EMPTY = object()
"""What `clear()` writes."""


class Write(NamedTuple):
    step: Step
    """A variable, a setting, or a part. A setting such as "$MODE" is in the environment."""
    is_sure: bool
    value: object = ANY_VALUE
    """The number or text that is written, if that is known."""
    owner: int = 0
    """For a part, the id of its object."""
    within: frozenset[int] = frozenset()
    """If its object is not known, the ids of those that it may be, or may lie within."""


@dataclass
class Writes:
    names: set[str] = field(default_factory=set)
    places: dict[int, set[Step]] = field(default_factory=dict)
    settings: set[str] = field(default_factory=set)
    doubts: set[Write] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    """The names in the user's code that may have run."""
    is_complete: bool = False
    """Whether the notebook's statements are being read. In a script they are not."""

    def note(self, write: Write) -> None:
        if not write.is_sure:
            self.doubts.add(write)
        elif write.step.how == "variable":
            self.names.add(write.step.key)
        elif write.step.how == "setting":
            self.settings.add(write.step.key)
        else:
            self.places.setdefault(write.owner, set()).add(write.step)

    def add(self, later: Writes) -> None:
        for name in ("names", "settings", "doubts", "mentioned"):
            getattr(self, name).update(getattr(later, name))
        for key, steps in later.places.items():
            self.places.setdefault(key, set()).update(steps)

    def may_have_used(self, root: Step) -> bool:
        return root.how == "module" or not self.mentioned.isdisjoint([root.key, "globals"])

    def surroundings(self) -> dict[str, Any]:
        """The parts of the process's state that otherwise travel only when they differ."""
        again: dict[str, Any] = {}
        if names := {name[1:] for name in self.settings if name[0] == "$"} & os.environ.keys():
            again["environment"] = {name: os.environ[name] for name in names}
        if "directory" in self.settings:
            again["directory"] = os.getcwd()
        return again


def find_doubts(
    writes: Writes, graph: Graph, edits: list[Edit], current: Mapping[str, Any]
) -> list[Doubt]:
    """List the notebook's values that are in doubt.

    `current` are the variables that the ranks will not be sent again.
    """
    values: dict[Route, object] = {}
    routes = Routes(graph)
    changes = {edit.key: edit.change for edit in edits}
    # The objects that the digests cover so far. To read them again could take quadratic time.
    covered: set[int] = set()
    for write in writes.doubts:
        how, name = write.step
        if how == "setting" and name not in writes.settings:
            values[(write.step,)] = _setting(name)
        for variable in _variables_meant(write.step, current):
            if _may_have_run(write, current[variable]):
                values[(Step("variable", variable),)] = current[variable]
        for key, step, value in _candidates(write, graph):
            is_sent = key in changes and _covers(changes[key], step)
            last = () if step == EVERYTHING else (step,)
            if key in covered or is_sent:
                continue
            for route in routes.to(key)[:1]:
                values[(*route, *last)] = value
                covered.update(graph.reachable([value], lambda part: not kinds.is_code(part)))
    return list(zip(values, map(RankDigests().of, values.values()), strict=True))


def doubt_warnings(doubts: Iterable[Doubt], namespace: Mapping[str, Any]) -> Iterator[str]:
    """Warn once of each variable that differs in this rank, after the edits have been made."""
    follower = RouteFollower(namespace)
    digests = RankDigests()
    named = set()
    for route, digest in sorted(doubts, key=str):
        how, name = route[0]
        if route[0] in named or (how == "variable" and name not in namespace):
            continue
        if how == "setting":
            value = _setting(name)
            what = name[1:] if name[0] == "$" else process_state.setter_name(name)
        else:
            value = follower.follow(route)
            what = parts.describe(route)
        in_rank = UNREAD if digest == UNREAD else digests.of(value)
        if in_rank == UNREAD:
            state = "It is too large to compare, and the kept ranks keep their own value."
        elif in_rank != digest:
            state = "The kept ranks have moved on from the notebook's value, and keep their own."
        else:
            continue
        named.add(route[0])
        fix = "repeat that in this cell"
        if how == "variable":
            fix = f"add --in {name}, which sends them the notebook's `{name}`"
        yield (
            f"Code in the notebook may have reset `{what}`, but xla_magic cannot tell whether it "
            f"ran. {state} If it did, {fix}."
        )


def _variables_meant(step: Step, current: Mapping[str, Any]) -> list[str]:
    if step == ANY_VARIABLE:  # Any other value would be a new object, which is seen.
        return [name for name in current if kinds.is_plain_key(current[name])]
    return [step.key] if step.how == "variable" and step.key in current else []


def _candidates(write: Write, graph: Graph) -> Iterator[tuple[int, Step, Any]]:
    """Give the id of each object that may be meant, the step to its part, and that part's value."""
    step = write.step
    named = {key: graph.nodes[key] for key in graph.nodes.keys() & {write.owner, *write.within}}
    nodes = graph.reachable(node.value for node in named.values()) if write.within else named
    for key, node in nodes.items():
        is_data = node.kind is ObjectKind.DATA
        if step == EVERYTHING:
            has_items = key in named or is_data or node.parts.items is not None
            if has_items and _may_have_run(write, node.value):
                yield key, step, node.value
        elif key in named and is_data and step.how == "item" and type(step.key) is not str:
            yield key, EVERYTHING, node.value  # As in `table[0][1] = 0`.
        else:
            try:
                part = node.parts.take(step)
            except (LookupError, TypeError):
                if write.within:
                    continue
                part = None  # It may have been deleted again.
            if _may_have_run(write, part):
                yield key, step, part


def _may_have_run(write: Write, value: Any) -> bool:
    """If the notebook's value is not the one that the code writes, the code has not run."""
    if write.value is EMPTY:
        return not parts.read(value).items
    return write.value is ANY_VALUE or (type(value), value) == (type(write.value), write.value)


def _covers(change: Change, step: Step) -> bool:
    steps = change.steps()
    return change.is_whole or step in steps or (EVERYTHING in steps and step.how != "attribute")


def _setting(name: str) -> object:
    if name[0] == "$":
        return os.environ.get(name[1:])
    state = process_state.capture() | {"directory": os.getcwd()}
    return process_state.comparable(state.get(name))
