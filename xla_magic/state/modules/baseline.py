"""A module's state after its import, noted without keeping any of its objects alive.

A Graph holds the objects that it records, so `del module.DATA` would free nothing. A Baseline
holds a *mark* in the place of each object: its id, and enough to tell it from a later object that
gets the same id. To compare, `graph` turns the marks back into the objects that the module still
leads to. For the others it puts a placeholder, which is the same as nothing else.
"""

import sys
from collections.abc import Collection
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.fingerprints import Fingerprint
from xla_magic.state.edits.graph import Graph, Node
from xla_magic.state.edits.kinds import ATOMS, Kind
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


class _Gone:
    """Stands for an object that the module no longer leads to."""


class _Record(NamedTuple):
    mark: _Mark
    kind: Kind
    attributes: dict[str, Any]
    items: list[Any] | int | None
    """Their marks, with keys and values in turn for a dict. Many numbers or texts have one hash."""
    fingerprint: Fingerprint | None
    hidden: list[int]
    """The ids of the objects that only its pickle leads to."""
    ids: list[int]
    """The ids of the objects that `marks` stand for."""

    def marks(self) -> list[Any]:
        return [*self.attributes.values(), *(self.items if isinstance(self.items, list) else ())]


class Baseline:
    def __init__(self, module: ModuleType) -> None:
        self._root = Step("module", module.__name__)
        graph = Graph(is_passive=True)
        graph.add_roots({self._root: module}, OBJECT_LIMIT)
        self.is_cut_short = graph.is_cut_short
        self._records = {key: _record(node) for key, node in graph.nodes.items()}
        self._unrecorded = {
            mark
            for record in self._records.values()
            for mark in record.marks()
            if type(mark) is _Mark and mark.key not in self._records
        }
        """The marks of the objects that cannot change, but that may have been replaced."""

    def is_current(self, module: ModuleType) -> bool:
        """Say yes if the module is plainly as it was. This is much quicker than `graph`."""
        found: dict[int, Any] = {id(module): module}
        for key, record in self._records.items():  # Each comes after the one that led to it.
            value = found.get(key)
            is_hashed = record.fingerprint or isinstance(record.items, int)
            if is_hashed or record.mark.class_key != id(type(value)):
                return False
            now = parts.read(value, is_passive=True)
            held = [*now.attributes.values(), *now.flat_items()]
            if [*now.attributes] != [*record.attributes] or [*map(id, held)] != record.ids:
                return False
            found.update(zip(record.ids, held, strict=True))
        return all(_mark_of(found[mark.key]) == mark for mark in self._unrecorded)

    def graph(self, module: ModuleType) -> Graph:
        """Give the record of those objects that the module had then, and still leads to."""
        graph = Graph(roots={self._root: module}, is_passive=True)
        present: dict[int, tuple[Any, Parts]] = {}
        search = Walk[Any]([module], enters=self._is_recorded)
        for value in search:
            now = parts.read(value, is_passive=True)
            present[id(value)] = value, now
            search.add(part for _, part in now.edges())
            if self._records[id(value)].hidden:
                search.add(part for step, part in graph.read(value).children if not step)
        for key in present:
            graph.nodes[key] = self._node(self._records[key], present)
        return graph

    def _is_recorded(self, value: object) -> bool:
        return id(value) in self._records and self._records[id(value)].mark == _mark_of(value)

    def _node(self, record: _Record, present: dict[int, tuple[Any, Parts]]) -> Node:
        value, now = present[record.mark.key]
        flat = now.flat_items()
        held = {id(part): part for part in now.attributes.values()}
        if not isinstance(record.items, int):
            held.update((id(part), part) for part in flat)

        def find(mark: Any) -> Any:
            if type(mark) is not _Mark:
                return mark
            if mark.key in present:
                return present[mark.key][0]
            is_there = mark.key in held and mark.key not in self._records
            return held[mark.key] if is_there and _mark_of(held[mark.key]) == mark else _Gone()

        then = Parts({name: find(mark) for name, mark in record.attributes.items()})
        if isinstance(record.items, list):
            members = list(map(find, record.items))
            then.items = members
            if isinstance(now.items, dict):
                then.items = dict(zip(members[::2], members[1::2], strict=True))
        elif record.items is not None:
            # Nothing tells which of many items changed, so a change replaces them all.
            then.items = now.items if _hash_of_atoms(flat) == record.items else None
        children: list[tuple[Step | None, Any]] = [
            (step, part) for step, part in then.edges() if id(part) in present
        ]
        children += [(None, present[key][0]) for key in record.hidden if key in present]
        return Node(value, record.kind, then, children, record.fingerprint)


def _record(node: Node) -> _Record:
    attributes = {name: _mark(part) for name, part in node.parts.attributes.items()}
    flat = node.parts.flat_items()
    items: list[Any] | int | None = _hash_of_atoms(flat) if len(flat) > _MANY_ITEMS else None
    if items is None and node.parts.items is not None:
        items = list(map(_mark, flat))
    hidden = [id(part) for step, part in node.children if step is None]
    ids = list(map(id, (*node.parts.attributes.values(), *(flat if type(items) is list else ()))))
    mark = _mark_of(node.value)
    return _Record(mark, node.kind, attributes, items, node.fingerprint, hidden, ids)


def _hash_of_atoms(members: Collection[Any]) -> int | None:
    """Equal hashes do not make equal numbers, as -1 and -2 show. So their ids count too."""
    if not ATOMS.issuperset(map(type, members)):
        return None
    return hash((tuple(members), tuple(map(id, members))))


def _mark(value: Any) -> Any:
    """A small number or text is its own mark, and so is code."""
    if type(value) is CodeType or (type(value) in ATOMS and sys.getsizeof(value) < _SMALL_BYTES):
        return value
    return _mark_of(value)


def _mark_of(value: Any) -> _Mark:
    content = 0
    kind = kinds.of(value)
    if type(value) in ATOMS:
        content = hash(value)
    elif type(value) is tuple and kind is Kind.VALUE:
        content = hash(repr(value))
    elif kind is Kind.HOLDER:
        held = parts.read(value)
        members = [*held.attributes.values(), *(held.items or ())]
        content = hash(tuple(repr(part) if type(part) in ATOMS else id(part) for part in members))
    elif kind is Kind.VALUE and _has_native_hash(type(value)):
        content = hash(value)
    return _Mark(id(value), id(type(value)), content)


def _has_native_hash(kind: type) -> bool:
    """A hash that is written in Python may be the user's code."""
    return type(kinds.vars_of_class(kind, "__hash__")) is type(object.__hash__)
