"""Remembers the state of all objects that some roots lead to, to tell later what has changed."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from xla_magic.state.edits import changes, fingerprints, kinds, parts
from xla_magic.state.edits.changes import EVERYTHING, Change
from xla_magic.state.edits.fingerprints import Fingerprint
from xla_magic.state.edits.kinds import Kind
from xla_magic.state.edits.parts import Parts, Route, Step

Writes = Mapping[int, Collection[Step]]
"""The places that were written to, by the id of their object."""
_MOST_ROUTES = 4


@dataclass(slots=True)
class Node:
    value: Any
    kind: Kind
    parts: Parts
    children: list[tuple[Step | None, Any]]
    """With no step where only the object's pickle leads to it."""
    fingerprint: Fingerprint | None = None


@dataclass
class Graph:
    reads_data: bool = True
    """Whether to notice changes that torch does not count, and those within opaque objects."""
    nodes: dict[int, Node] = field(default_factory=dict)
    """By the id of the object, which stays its own as long as the node holds it."""
    roots: dict[Step, Any] = field(default_factory=dict)
    is_passive: bool = False
    """Whether to run none of the user's own pickling methods while reading."""

    def copy(self) -> Graph:
        return Graph(self.reads_data, dict(self.nodes), dict(self.roots), self.is_passive)

    def add(self, values: Iterable[object], limit: float = math.inf) -> list[int]:
        """Record what these lead to and is not yet recorded. Gives the new ids, nearest first."""
        waiting, new = collections.deque(values), list[Node]()
        while waiting and len(new) < limit:
            value = waiting.popleft()
            is_module = issubclass(type(value), ModuleType)  # Only as a root.
            if id(value) not in self.nodes and (is_module or kinds.of(value) is not Kind.VALUE):
                node = self.nodes[id(value)] = self.read(value)
                new.append(node)
                waiting.extend(child for _, child in node.children)
        self._add_fingerprints(new)
        return [id(node.value) for node in new]

    def add_roots(self, roots: Mapping[Step, Any], limit: float = math.inf) -> list[int]:
        self.roots.update(roots)
        own = [
            v for (how, _), v in roots.items() if how == "module" or not isinstance(v, ModuleType)
        ]
        return self.add(own, limit)

    def reread(self, ids: Iterable[int]) -> list[Node]:
        """These as they are now. The graph stays as it was."""
        fresh = [self.read(self.nodes[key].value) for key in ids]
        self._add_fingerprints(fresh)
        return fresh

    def update(self, fresh: Collection[Node]) -> list[int]:
        """Take on what was reread. Gives the ids that are new to the graph."""
        self.nodes.update((id(node.value), node) for node in fresh)
        return self.add(child for node in fresh for _, child in node.children)

    def changes(
        self, writes: Writes | None = None, skip: Callable[[Node], bool] = lambda node: False
    ) -> list[tuple[Node, Change]]:
        """Each object that differs from its record, as it is now."""
        writes = writes or {}
        suspects = [
            key
            for key, node in self.nodes.items()
            if node.kind is not Kind.HOLDER
            and (key in writes or not _is_plainly_same(node, self.is_passive))
            and not skip(node)
        ]
        found = []
        for key, new in zip(suspects, self.reread(suspects), strict=True):
            old, written = self.nodes[key], writes.get(key, ())
            change = changes.between(old.parts, new.parts, written)
            if old.fingerprint and new.fingerprint:
                is_written = new.kind is not Kind.PLAIN and EVERYTHING in written
                change.has_content = is_written or old.fingerprint != new.fingerprint
                change.is_recast = old.fingerprint.layout != new.fingerprint.layout
            if change:
                found.append((new, change))
        return found

    def reachable(
        self, values: Iterable[object], enters: Callable[[Node], bool] = lambda node: True
    ) -> dict[int, Node]:
        """By the record. Nearest first."""
        waiting, found = collections.deque(values), dict[int, Node]()
        while waiting:
            key = id(waiting.popleft())
            if key not in found and (node := self.nodes.get(key)) and enters(node):
                found[key] = node
                waiting.extend(child for _, child in node.children)
        return found

    def routes(self) -> Routes:
        return Routes(self)

    def read(self, value: Any) -> Node:
        """Give one object as it is now. The graph stays as it was."""
        kind = Kind.PLAIN if issubclass(type(value), ModuleType) else kinds.of(value)
        held = parts.read(value, is_passive=self.is_passive)
        children: list[tuple[Step | None, Any]] = [
            edge for edge in held.edges() if kinds.of(edge[1]) is not Kind.VALUE
        ]
        node = Node(value, kind, held, children)
        if self.reads_data and (kind is Kind.OPAQUE or held.derived):
            node.fingerprint, within = fingerprints.of_pickle(
                held.derived or value, is_passive=self.is_passive
            )
            children += [(None, child) for child in within]
        held.derived = None
        return node

    def _add_fingerprints(self, nodes: Iterable[Node]) -> None:
        data = [node for node in nodes if node.kind is Kind.DATA]
        found = fingerprints.of_data([node.value for node in data], reads=self.reads_data)
        for node, fingerprint in zip(data, found, strict=True):
            node.fingerprint = fingerprint


def _is_plainly_same(node: Node, is_passive: bool) -> bool:
    if type(node.value) is dict or type(node.value) is list:
        return parts.are_same(node.parts.items, node.value)
    if type(node.value) is collections.OrderedDict and not node.value and node.parts.items == {}:
        return True  # Each layer of a model has a dozen, for its hooks.
    if node.fingerprint is not None:
        return False
    return node.parts.is_same(parts.read(node.value, is_passive=is_passive))


class Routes:
    """The ways from a graph's roots to its objects, by the record."""

    def __init__(self, graph: Graph) -> None:
        self.places: dict[int, list[tuple[int | None, Step]]] = {}
        """For each object, where it is held: in which object, if it is no root. Nearest first."""
        waiting = collections.deque[tuple[int | None, Step | None, Any]](
            (None, step, value) for step, value in graph.roots.items()
        )
        while waiting:
            parent, step, value = waiting.popleft()
            node = graph.nodes.get(id(value))
            if node is None or step is None:
                continue
            places = self.places.setdefault(id(value), [])
            if not places and not isinstance(value, set | frozenset):  # Their order is their own.
                waiting.extend((id(value), *edge) for edge in node.children)
            if len(places) < _MOST_ROUTES:
                places.append((parent, step))

    def to(self, key: int) -> list[Route]:
        return [(*self._first(parent), step) for parent, step in self.places.get(key, ())]

    def _first(self, key: int | None) -> Route:
        steps = []
        while key is not None:
            key, step = self.places[key][0]
            steps.append(step)
        return tuple(reversed(steps))


class Walker:
    """Follows routes through objects as they are now, reading each object once."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._read: dict[int, tuple[object, Parts]] = {}

    def follow(self, route: Route, start: object = None) -> Any:
        """None where the route leads nowhere."""
        for step in route:
            if step.how in ("variable", "module"):
                start = (self._namespace if step.how == "variable" else sys.modules).get(step.key)
                continue
            if id(start) not in self._read:
                self._read[id(start)] = start, parts.read(start)
            try:
                start = self._read[id(start)][1].take(step)
            except (LookupError, TypeError):
                return None
        return start


def walk(values: Iterable[object], limit: float = math.inf) -> Iterator[Any]:
    """The objects that these lead to now, nearest first."""
    waiting, seen = collections.deque(values), dict[int, object]()
    while waiting and len(seen) < limit:
        value = waiting.popleft()
        if id(value) not in seen and kinds.of(value) is not Kind.VALUE:
            seen[id(value)] = value
            yield value
            waiting.extend(child for _, child in parts.read(value).edges())


def are_alike(first: Any, second: Any, limit: int = 100_000) -> bool:
    """Whether one could be a copy of the other. Beyond `limit` objects, it says no."""
    waiting, seen = [(first, second)], dict[tuple[int, int], object]()
    while waiting:
        ours, theirs = waiting.pop()
        if ours is theirs or (id(ours), id(theirs)) in seen:
            continue
        seen[id(ours), id(theirs)] = ours, theirs
        kind = kinds.of(ours)
        if type(ours) is not type(theirs) or len(seen) > limit:
            return False
        if kind is Kind.VALUE or kind is Kind.OPAQUE:
            if fingerprints.of_pickle(ours)[0] != fingerprints.of_pickle(theirs)[0]:
                return False
            continue
        if kind is Kind.DATA:
            both = fingerprints.of_data([ours, theirs])
            if len({(own.layout, own.digests) for own in both}) > 1:
                return False
        left, right = _flat(parts.read(ours)), _flat(parts.read(theirs))
        if len(left) != len(right):
            return False
        for pair in zip(left, right, strict=True):
            if type(pair[0]) not in kinds.ATOMS:
                waiting.append(pair)
            elif type(pair[0]) is not type(pair[1]) or pair[0] != pair[1]:
                return False
    return True


def _flat(own: Parts) -> list[Any]:
    values = own.items.values() if isinstance(own.items, dict) else ()
    attributes = (own.attributes[name] for name in sorted(own.attributes))
    return [*sorted(own.attributes), *attributes, *(own.items or ()), *values]
