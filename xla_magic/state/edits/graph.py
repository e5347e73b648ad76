"""Records the state of all objects that some roots lead to, to tell later what has changed."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from xla_magic.state.edits import changes, fingerprints, kinds, parts
from xla_magic.state.edits.changes import EVERYTHING, Change
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.fingerprints import Fingerprint
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Parts, Route, Step
from xla_magic.state.edits.walk import Walk

_ROUTES_PER_OBJECT = 4


@dataclass(slots=True)
class Node:
    """One object, and what it held when it was read."""

    value: Any
    kind: ObjectKind
    parts: Parts
    children: list[tuple[Step | None, Any]]
    """The parts that can change. One has no step if only the object's pickle leads to it."""
    fingerprint: Fingerprint | None = None

    def held(self) -> list[Any]:
        return [child for _, child in self.children]


@dataclass
class Graph:
    reads_data: bool = True
    """Whether to notice changes that torch does not count, and those within opaque objects."""
    nodes: dict[int, Node] = field(default_factory=dict)
    """By the id of the object. The node holds the object, so no other can get that id."""
    roots: dict[Step, Any] = field(default_factory=dict)
    is_passive: bool = False
    """Whether to run none of the user's own pickling methods while reading."""
    is_cut_short: bool = False
    """Whether some objects were left out because of a limit."""

    def copy(self) -> Graph:
        return replace(self, nodes=dict(self.nodes), roots=dict(self.roots))

    def add(self, values: Iterable[object], limit: float = math.inf) -> list[int]:
        """Record these and all that they lead to. Give the ids that are new, nearest first."""
        search = Walk(values, enters=self._is_new, limit=limit)
        new_nodes = []
        for value in search:
            node = self.nodes[id(value)] = self.read(value)
            new_nodes.append(node)
            search.add(node.held())
        self.is_cut_short |= search.is_cut_short
        return [id(node.value) for node in self._with_fingerprints(new_nodes)]

    def add_roots(self, roots: Mapping[Step, Any], limit: float = math.inf) -> list[int]:
        """Record variables or modules. A variable that is a module may be a library, so not it."""
        self.roots.update(roots)
        values = [
            value
            for step, value in roots.items()
            if step.how == "module" or not isinstance(value, ModuleType)
        ]
        return self.add(values, limit)

    def read(self, value: Any) -> Node:
        """Give one object as it is now. The graph stays as it was."""
        kind = ObjectKind.PLAIN if issubclass(type(value), ModuleType) else kinds.of(value)
        held = parts.read(value, is_passive=self.is_passive)
        children: list[tuple[Step | None, Any]] = [
            (step, part) for step, part in held.edges() if kinds.can_change(part)
        ]
        node = Node(value, kind, held, children)
        if self.reads_data and (kind is ObjectKind.OPAQUE or held.derived):
            node.fingerprint, within = fingerprints.of_pickle(
                held.derived or value, is_passive=self.is_passive
            )
            children += [(None, child) for child in within]
        held.derived = None
        return node

    def reread(self, ids: Iterable[int]) -> list[Node]:
        """Give these objects as they are now. The graph stays as it was."""
        return self._with_fingerprints([self.read(self.nodes[key].value) for key in ids])

    def update(self, fresh: Collection[Node]) -> list[int]:
        """Record what was reread. Give the ids that are new to the graph."""
        self.nodes.update((id(node.value), node) for node in fresh)
        return self.add(child for node in fresh for child in node.held())

    def changes(
        self,
        written: Mapping[int, Collection[Step]] | None = None,
        skip: Callable[[Node], bool] = lambda node: False,
    ) -> list[tuple[Node, Change]]:
        """Give each object that differs from its record, as it is now, with the change.

        `written` has, by an object's id, the parts that count as changed whatever they hold.
        """
        written = written or {}
        suspects = [
            key
            for key, node in self.nodes.items()
            if node.kind is not ObjectKind.HOLDER
            and (key in written or not self._is_plainly_same(node))
            and not skip(node)
        ]
        changed = []
        for key, new in zip(suspects, self.reread(suspects), strict=True):
            old = self.nodes[key]
            steps = written.get(key, ())
            change = changes.between(old.parts, new.parts, steps)
            if old.fingerprint and new.fingerprint:
                is_overwritten = new.kind is not ObjectKind.PLAIN and EVERYTHING in steps
                change.has_content = is_overwritten or old.fingerprint != new.fingerprint
                change.is_recast = old.fingerprint.layout != new.fingerprint.layout
            if change:
                changed.append((new, change))
        return changed

    def as_whole(self, values: Iterable[object]) -> list[tuple[Node, Change]]:
        """Give the changes that bring any counterparts of these, and their data, to their state.

        The classes and functions that they only hold are left out.
        """
        roots = {id(value): value for value in values}
        nodes = self.reachable(roots.values(), lambda v: id(v) in roots or not kinds.is_code(v))
        fresh = self.reread(
            key for key, node in nodes.items() if node.kind is not ObjectKind.HOLDER
        )
        return [(n, changes.whole(n.parts, has_content=bool(n.fingerprint))) for n in fresh]

    def reachable(
        self, values: Iterable[object], enters: Callable[[object], bool] = lambda value: True
    ) -> dict[int, Node]:
        """Give the nodes that these lead to, as they were recorded, nearest first."""
        nodes = self.nodes
        search = Walk(
            values,
            lambda value: nodes[id(value)].held(),
            enters=lambda value: id(value) in nodes and enters(value),
            limit=math.inf,
        )
        return {id(value): nodes[id(value)] for value in search}

    def _is_new(self, value: object) -> bool:
        """Only a root can be a module, since `read` lists none among the children."""
        if id(value) in self.nodes:
            return False
        return kinds.can_change(value) or issubclass(type(value), ModuleType)

    def _is_plainly_same(self, node: Node) -> bool:
        value = node.value
        if type(value) is dict or type(value) is list:
            return parts.are_same(node.parts.items, value)
        if type(value) is collections.OrderedDict and not value and node.parts.items == {}:
            return True  # Each layer of a model has a dozen, for its hooks.
        if node.fingerprint is not None:
            return False
        return node.parts.is_same(parts.read(value, is_passive=self.is_passive))

    def _with_fingerprints(self, nodes: list[Node]) -> list[Node]:
        data = [node for node in nodes if node.kind is ObjectKind.DATA]
        prints = fingerprints.of_data([node.value for node in data], reads=self.reads_data)
        for node, fingerprint in zip(data, prints, strict=True):
            node.fingerprint = fingerprint
        return nodes


class Routes:
    """The shortest few ways from a graph's roots to each of its objects, as they were recorded."""

    def __init__(self, graph: Graph) -> None:
        self._holders: dict[int, list[tuple[int | None, Step]]] = collections.defaultdict(list)
        """For each object, the id of what holds it and the step from there. A root has None."""
        for step, value in graph.roots.items():
            self._holders[id(value)].append((None, step))
        search = Walk(graph.roots.values(), enters=lambda v: id(v) in graph.nodes, limit=math.inf)
        for value in search:
            if isinstance(value, set | frozenset):  # Each process orders them in its own way.
                continue
            for edge, child in graph.nodes[id(value)].children:
                if edge:
                    self._holders[id(child)].append((id(value), edge))
                    search.add([child])

    def to(self, key: int) -> list[Route]:
        holders = self._holders.get(key, [])[:_ROUTES_PER_OBJECT]
        return [(*self._shortest(holder), step) for holder, step in holders]

    def edit(self, value: object, change: Change) -> Edit:
        """Make the edit for a change to one of the graph's objects."""
        copy = value if change.has_content else None
        return Edit(self.to(id(value)), change, id(value), type(value).__name__, copy)

    def _shortest(self, key: int | None) -> Route:
        steps = []
        while key is not None:
            key, step = self._holders[key][0]
            steps.append(step)
        return tuple(reversed(steps))
