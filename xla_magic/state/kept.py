"""What kept ranks have of the notebook's objects, so that the latest change to each part wins.

The notebook's side is a graph of every object that has reached the ranks. Each rank has a table of
their counterparts, by their ids in the notebook. A cell takes along what differs from the graph.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic.state import process_state
from xla_magic.state.edits import changes, tracking
from xla_magic.state.edits.kinds import Kind
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.edits.tracking import Graph, Node
from xla_magic.state.modules.library_changes import Place
from xla_magic.state.modules.selection import Fate
from xla_magic.state.payload import Adoption, Lookups, Payload, Sample
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.unpickling import Definitions
from xla_magic.state.resets.writes import Writes, find_doubts

_MOST_SEARCHED = 20_000
_SAMPLES = 4
_ABSENT = object()


@dataclass
class Record:
    """As of the last cell that reached the ranks."""

    graph: Graph = field(default_factory=Graph)
    held: set[int] = field(default_factory=set)
    """The objects that every rank is sure to have. It may have the others."""
    bound: dict[str, object] = field(default_factory=dict)
    """The notebook's value of each variable whose value in the ranks is at least as new."""
    gathered: dict[str, Graph] = field(default_factory=dict)
    """A list by rank has no counterpart, so it is sent whole once anything in it changes."""
    adoptions: list[Adoption] = field(default_factory=list)
    stale: list[int] = field(default_factory=list)
    spared: set[int] = field(default_factory=set)
    """Objects that only variables lead to which the ranks do not have."""
    known: dict[str, Any] = field(default_factory=dict)
    packages: dict[str, Fate] = field(default_factory=dict)
    modules: dict[str, ModuleType] = field(default_factory=dict)
    library: dict[Place, Any] = field(default_factory=dict)
    process_state: dict[str, object] = field(default_factory=dict)

    def copy(self) -> Record:
        return Record(**{name: part.copy() for name, part in vars(self).items()})


class SyncState:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.definitions = Definitions()
        """Those that were sent, and those that came back."""
        self.record, self.writes = Record(), Writes()
        self.watched: set[str] = set()
        """Globals read by functions that live in the ranks. Any cell may call those."""
        self.in_ranks: set[str] = set()
        self._before: tuple[Record, Writes] | None = None

    def is_tracked(self, value: object) -> bool:
        return id(value) in self.record.graph.nodes

    def commit(self, draft: Draft, definitions: Mapping[str, Any]) -> None:
        """The cell is on its way."""
        self._before, self.record = (self.record, self.writes), draft.record
        self.writes = Writes(is_complete=self.writes.is_complete)
        self.record.known |= definitions
        self.in_ranks |= self.record.bound.keys()

    def confirm(self) -> None:
        self._before = None

    def roll_back(self) -> None:
        """The cell did not load."""
        if self._before:
            (record, writes), new = self._before, self.record.graph.nodes
            record.stale += new.keys() - record.graph.nodes.keys()
            writes.add(self.writes)
            self.record, self.writes, self._before = record, writes, None

    def set_by_ranks(self, names: Iterable[str]) -> None:
        """The notebook's values of these are now the older ones."""
        values = {name: self.namespace[name] for name in names if name in self.namespace}
        self._bind(values)
        self.record.graph.add_roots(_variables(values))

    def released(self, keys: Iterable[int]) -> None:
        self.record.held.difference_update(keys)

    def imported_by_ranks(self, modules: Iterable[str]) -> None:
        for name in modules:
            self.record.packages.setdefault(name.partition(".")[0], Fate.OVERLAID)

    def returned(
        self, outs: Collection[str], gathers: Collection[str], merged: Iterable[int]
    ) -> None:
        """These results are now in the notebook, and `merged` were changed in place by them."""
        record, graph = self.record, self.record.graph
        self._bind({name: self.namespace[name] for name in (*outs, *gathers)})
        fresh = graph.reread(key for key in merged if key in graph.nodes)
        roots = _variables({name: self.namespace[name] for name in outs})
        new = graph.update(fresh) + graph.add_roots(roots)
        record.adoptions += _adoptions(graph, roots, fresh, new, set(new))
        for name in gathers:
            graph.roots.pop(Step("variable", name), None)
            record.gathered[name] = Graph()
            record.gathered[name].add([[self.namespace[name]]])

    def note_process_state(self, state: Mapping[str, Any]) -> None:
        self.record.process_state = {k: process_state.comparable(v) for k, v in state.items()}

    def _bind(self, values: Mapping[str, object]) -> None:
        self.record.bound |= values
        self.in_ranks |= values.keys()
        self.writes.names -= values.keys()
        for name in values:
            self.record.gathered.pop(name, None)


class Draft:
    """One cell's update. The state stays as it was until the draft is committed."""

    def __init__(self, state: SyncState, forced: Collection[str]) -> None:
        self._namespace, self._writes, self._old = state.namespace, state.writes, state.record.graph
        self.record = record = state.record.copy()
        self.graph, self.watched, self.known = record.graph, state.watched, Definitions()
        for token, definition in record.known.items():
            self.known.add(token, definition)
        outdated = [name for name, own in record.gathered.items() if own.changes()]
        for name in (*forced, *self._writes.names, *outdated):
            record.bound.pop(name, None)
        found = self.graph.changes(self._writes.places)
        overwritten = [id(node.value) for node, change in found if change.has_content]
        found += self._whole(self._namespace[name] for name in forced)
        self._fresh = list({id(node.value): node for node, _ in found}.values())
        self.changes = {id(node.value): change for node, change in found}
        self.values = {id(node.value): node.value for node in self._fresh}
        self.held = record.held - {key for key, own in self.changes.items() if own.has_content}
        self.tensors = shared_data.HeldTensors(
            lambda: (own.value for key, own in self._old.nodes.items() if key in self.held)
        )
        routes = {key: self.routes(key) for key in self.changes}
        self.lookups = Lookups(record.stale, record.adoptions, routes, self._samples(overwritten))
        if self._writes.doubts:
            names = record.bound.keys() & self._namespace.keys()
            current = {name: self._namespace[name] for name in names if self.is_current(name)}
            self.lookups.doubts = find_doubts(self._writes, self._old, self.changes, current)
        record.stale, record.adoptions = [], []

    def is_current(self, name: str) -> bool:
        return self.record.bound.get(name, _ABSENT) is self._namespace[name]

    def routes(self, key: int) -> list[Route]:
        """Those by which the notebook's code can have come to the object."""
        return self._routes.to(key)

    def newer_process_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        before, again = self.record.process_state, self._writes.settings
        newer = {
            key: value
            for key, value in state.items()
            if key in again or before.get(key, _ABSENT) != process_state.comparable(value)
        }
        self.record.process_state = {k: process_state.comparable(v) for k, v in state.items()}
        return dict.fromkeys(before.keys() - state.keys()) | newer | self._writes.surroundings()

    def newer_in_libraries(
        self, found: Mapping[Place, Any]
    ) -> tuple[dict[Place, Any], list[Place]]:
        """Also gives the places that are as the library had them again."""
        self._library, before = dict(found), self.record.library
        newer = {
            own: value for own, value in found.items() if before.get(own, _ABSENT) is not value
        }
        return newer, list(before.keys() - found.keys())

    def finish(
        self,
        sent: Mapping[str, object],
        modules: Collection[ModuleType],
        fates: Mapping[str, Fate],
        others: Iterable[object],
        pickled: Collection[int],
    ) -> Payload:
        """Take on all that was pickled, and give what ranks need to follow it from now on."""
        record, graph = self.record, self.graph
        record.bound |= sent
        record.library, record.packages = self._library, {**record.packages, **fates}
        record.modules |= {module.__name__: module for module in modules}
        for name in sent:
            record.gathered.pop(name, None)
        roots = _variables(sent) | {Step("module", module.__name__): module for module in modules}
        lasting = [own for own in record.library.values() if not isinstance(own, ModuleType)]
        others = [own for own in (*others, *lasting) if not isinstance(own, ModuleType)]
        new = graph.update(self._fresh) + graph.add_roots(roots) + graph.add(others)
        objects = {key: graph.nodes[key].value for key in pickled if key in graph.nodes}
        record.held |= objects.keys()
        adoptions = _adoptions(graph, roots, self._fresh, new, {*new} - objects.keys())
        forgotten = self._forget([*others, *record.known.values()]) if sent or self._fresh else []
        return Payload(objects=objects, adoptions=adoptions, forgotten=forgotten)

    @functools.cached_property
    def _routes(self) -> tracking.Routes:
        roots, writes = self._old.roots, self._writes
        if writes.is_complete:
            roots = {step: own for step, own in roots.items() if writes.may_have_used(step)}
        return Graph(nodes=self._old.nodes, roots=roots).routes()

    def _whole(self, values: Iterable[object]) -> Iterator[tuple[Node, changes.Change]]:
        for value in values:
            own = self.graph.reachable(
                [value],
                lambda node, root=value: (
                    node.value is root  # type: ignore[misc]
                    or not isinstance(node.value, type | FunctionType | ModuleType)
                ),
            )
            for node in self.graph.reread(key for key in own if own[key].kind is not Kind.HOLDER):
                yield node, changes.whole(node.parts, has_content=node.fingerprint is not None)

    def _samples(self, overwritten: list[int]) -> dict[str, list[Sample]]:
        """Of the smallest parameters that each variable's change takes from the ranks."""
        nodes, by_name = self._old.nodes, collections.defaultdict(list)
        others = (self._old if overwritten else Graph()).routes()
        for key in overwritten:
            for route in (self.routes(key) or others.to(key))[:1]:
                by_name[route[0].key].append(nodes[key])
        for (how, name), old in self._old.roots.items():
            new = self._namespace.get(name, old) if how == "variable" else old
            if new is not old and (lost := self._old.reachable([old])):
                still = {id(own) for own in tracking.walk([new], _MOST_SEARCHED)}
                by_name[name] += [node for key, node in lost.items() if key not in still]
        return {name: own for name in by_name if (own := _smallest(by_name[name]))}

    def _forget(self, lasting: list[object]) -> list[int]:
        """Drop what the notebook no longer has, so that neither side keeps it alive."""
        record, graph = self.record, self.graph
        current = [
            own
            for (how, name), own in graph.roots.items()
            if how == "module" or self._namespace.get(name) is own
        ]
        unreached = graph.nodes.keys() - graph.reachable([*current, *lasting]).keys()
        if unreached <= record.spared:
            return []
        variables = [own for name, own in list(self._namespace.items()) if name[:1] != "_"]
        found = (own for own in tracking.walk(variables, _MOST_SEARCHED) if id(own) in unreached)
        record.spared = set(graph.reachable(found)) & unreached
        for key in (gone := unreached - record.spared):
            del graph.nodes[key]
        record.held -= gone
        graph.roots = {step: own for step, own in graph.roots.items() if id(own) not in gone}
        record.bound = {name: own for name, own in record.bound.items() if id(own) not in gone}
        return list(gone)


def _variables(values: Mapping[str, object]) -> dict[Step, Any]:
    return {Step("variable", name): value for name, value in values.items()}


def _adoptions(
    graph: Graph, roots: Mapping[Step, Any], fresh: list[Node], new: list[int], unplaced: set[int]
) -> list[Adoption]:
    """Each comes after that of the object which holds it."""
    places: list[tuple[int | None, Step | None, object]] = [(None, *root) for root in roots.items()]
    for node in (*fresh, *(graph.nodes[key] for key in new)) if unplaced else ():
        if not isinstance(node.value, set | frozenset):
            places += [(id(node.value), *edge) for edge in node.children]
    found = []
    for parent, step, value in places:
        if step and id(value) in unplaced and parent not in unplaced:
            unplaced.remove(id(value))
            found.append(Adoption(id(value), parent, step, type(value).__name__))
    return found


def _smallest(nodes: list[Node]) -> list[Sample]:
    prints = [(id(node.value), node.fingerprint) for node in nodes]
    weights = [(key, own.layout, own.sample) for key, own in prints if own and own.sample]
    weights.sort(key=lambda weight: weight[1][0].numel())  # type: ignore[attr-defined]
    return [Sample(key, sample, layout[1]) for key, layout, sample in weights[:_SAMPLES]]
