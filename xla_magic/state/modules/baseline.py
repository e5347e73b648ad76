"""A module's state after its import, noted without keeping any of its objects alive.

A Graph holds the objects that it records, so `del module.DATA` would free nothing. A Baseline
holds a *mark* in the place of each object: its id, and enough to tell it from a later object that
gets the same id. To compare, `graph` turns the marks back into the objects that the module still
leads to. For the others it puts a placeholder, which is the same as nothing else.
"""

import sys
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.fingerprints import Fingerprint
from xla_magic.state.edits.graph import Graph, Node
from xla_magic.state.edits.kinds import ATOMS, ObjectKind
from xla_magic.state.edits.parts import Parts, Step
from xla_magic.state.edits.walk import Walk

OBJECT_LIMIT = 50_000
"""Recording takes place during the user's import, so it must be short."""
_SMALL_BYTES = 1000
_MANY_ITEMS = 1000


class _Mark(NamedTuple):
    key: int
    class_key: int
    content: int
    """A hash of what it holds, for an object that has no record because it cannot change."""


class _Record(NamedTuple):
    mark: _Mark
    kind: ObjectKind
    fingerprint: Fingerprint | None
    parts: Parts
    """It has their marks. If `items_hash` stands for the items, it has none of those."""
    items_hash: int | None
    children: list[tuple[Step | None, int]]
    """As in a Node, but with their ids."""
    ids: list[int]
    """The ids of all the parts that have marks."""


class Baseline:
    def __init__(self, module: ModuleType) -> None:
        self._root = Step("module", module.__name__)
        graph = Graph(is_passive=True)
        graph.add_roots({self._root: module}, OBJECT_LIMIT)
        self.is_cut_short = graph.is_cut_short
        self._records = {key: _record(node) for key, node in graph.nodes.items()}
        marks = (mark for record in self._records.values() for mark in record.parts.flat())
        self._unrecorded = {m for m in marks if type(m) is _Mark and m.key not in self._records}
        """The marks of the objects that cannot change, but that may have been replaced."""

    def is_current(self, module: ModuleType) -> bool:
        """Say yes if the module is plainly as it was. This is much quicker than `graph`."""
        found: dict[int, Any] = {id(module): module}
        for key, record in self._records.items():  # Each comes after the one that led to it.
            value = found.get(key)
            if record.fingerprint or record.items_hash or record.mark.class_key != id(type(value)):
                return False
            now = parts.read(value, is_passive=True)
            held = now.flat()
            if [*now.attributes] != [*record.parts.attributes] or [*map(id, held)] != record.ids:
                return False
            found.update(zip(record.ids, held, strict=True))
        return all(_mark(found[mark.key]) == mark for mark in self._unrecorded)

    def graph(self, module: ModuleType) -> Graph:
        """Give the record of those objects that the module had then, and still leads to."""
        graph = Graph(roots={self._root: module}, is_passive=True)
        present: dict[int, tuple[Any, Parts]] = {}
        by_mark: dict[_Mark, object] = {}
        unrecorded = {mark.key for mark in self._unrecorded}
        search = Walk[Any]([module], enters=self._is_recorded)
        for value in search:
            record = self._records[id(value)]
            now = parts.read(value, is_passive=True)
            present[id(value)] = value, now
            by_mark[record.mark] = value
            held = list(now.attributes.values()) if record.items_hash else now.flat()
            by_mark.update((_mark(part), part) for part in held if id(part) in unrecorded)
            search.add(part for _, part in now.edges())
            if any(step is None for step, _ in record.children):
                search.add(graph.read(value).held())

        def find(mark: Any) -> Any:
            return by_mark.get(mark, object()) if type(mark) is _Mark else mark

        for key, (value, now) in present.items():
            record = self._records[key]
            then = record.parts.map(find)
            # Nothing tells which of many items changed, so a change replaces them all.
            if record.items_hash and record.items_hash == _hash_of_items(now):
                then.items = now.items
            children = [(step, present[k][0]) for step, k in record.children if k in present]
            graph.nodes[key] = Node(value, record.kind, then, children, record.fingerprint)
        return graph

    def _is_recorded(self, value: object) -> bool:
        return id(value) in self._records and self._records[id(value)].mark == _mark(value)


def _record(node: Node) -> _Record:
    items_hash = _hash_of_items(node.parts)
    held = Parts(node.parts.attributes) if items_hash else node.parts
    children = [(step, id(child)) for step, child in node.children]
    ids = list(map(id, held.flat()))
    return _Record(
        _mark(node.value), node.kind, node.fingerprint, held.map(_mark), items_hash, children, ids
    )


def _hash_of_items(held: Parts) -> int | None:
    """Give one hash for many numbers or texts. Their ids count too, since -1 hashes like -2."""
    members = held.flat_items()
    if len(members) <= _MANY_ITEMS or not held.has_only_atoms():
        return None
    return hash((tuple(members), tuple(map(id, members))))


def _mark(value: Any) -> Any:
    """A small number or text is its own mark, and so is code."""
    if type(value) is CodeType or (type(value) in ATOMS and sys.getsizeof(value) < _SMALL_BYTES):
        return value
    content = 0
    kind = kinds.of(value)
    if type(value) in ATOMS:
        content = hash(value)
    elif type(value) is tuple and kind is ObjectKind.VALUE:
        content = hash(repr(value))
    elif kind is ObjectKind.HOLDER:
        members = parts.read(value).flat()
        content = hash(tuple(repr(part) if type(part) in ATOMS else id(part) for part in members))
    elif kind is ObjectKind.VALUE and _has_native_hash(type(value)):
        content = hash(value)
    return _Mark(id(value), id(type(value)), content)


def _has_native_hash(kind: type) -> bool:
    """A hash that is written in Python may be the user's code."""
    return type(kinds.vars_of_class(kind, "__hash__")) is type(object.__hash__)
