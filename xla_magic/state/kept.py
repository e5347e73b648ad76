"""What kept ranks have of the notebook's objects, so that the latest change to each part wins.

The notebook keeps a graph of every object that has reached the ranks. Each rank keeps a table of
their counterparts, by their ids in the notebook. A cell takes along what differs from the graph.

Say the ranks have trained `trainer.model`, and the notebook then runs `trainer.lr = 0.1`. Only that
attribute differs from the graph. So the next cell sends one edit, and the ranks keep their weights.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from xla_magic.protocol.ranks import Idle
from xla_magic.state import process_state
from xla_magic.state.edits import walk
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.graph import Graph, Node, Routes
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.modules.library_changes import Findings
from xla_magic.state.modules.selection import ImportMode
from xla_magic.state.payload import Payload, Sample
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.unpickling import Definitions
from xla_magic.state.resets.tracked import Tracked
from xla_magic.state.resets.writes import Writes, find_doubts

_SAMPLES = 4
_ABSENT = object()


@dataclass
class Record:
    """What the ranks have, as of the last cell that reached them."""

    graph: Graph = field(default_factory=Graph)
    held: set[int] = field(default_factory=set)
    """The ids of the objects that every rank is sure to have. A rank may have the others too."""
    bound: dict[str, object] = field(default_factory=dict)
    """The variables that need not be sent again while they still have these values."""
    gathered: dict[str, Graph] = field(default_factory=dict)
    """A list from --gather has no counterpart, so it is sent whole once anything in it changes."""
    returned: list[Edit] = field(default_factory=list)
    """The next cell tells the ranks which of their objects the notebook has got as results."""
    stale: list[int] = field(default_factory=list)
    """The next cell tells them to forget these keys, which came with a cell that did not load."""
    spared: set[int] = field(default_factory=set)
    """Objects that only unsent variables still hold, as after `old = history; history = []`."""
    known: dict[str, Any] = field(default_factory=dict)
    """The definitions that the ranks have, by their tokens."""
    packages: dict[str, ImportMode] = field(default_factory=dict)
    modules: dict[str, ModuleType] = field(default_factory=dict)
    library: Findings = field(default_factory=dict)
    process_state: dict[str, object] = field(default_factory=dict)

    def copy(self) -> Record:
        return Record(**{name: part.copy() for name, part in vars(self).items()})


class _Launch(NamedTuple):
    """The notebook as it was before a cell whose end has yet to be noted."""

    record: Record
    writes: Writes
    identities: dict[str, int]
    sure: set[str]
    """The names that the cell sets if it succeeds, perhaps to the objects that they had."""


class SyncState:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.definitions = Definitions()
        """The definitions that were sent, and those that came back."""
        self.record = Record()
        self.tracked = Tracked(self.record.graph, namespace)
        self.writes = Writes()
        self.watched: set[str] = set()
        """Globals read by functions that live in the ranks. Any cell may call those."""
        self.in_ranks: set[str] = set()
        self._launch: _Launch | None = None

    def commit(self, draft: Draft, definitions: Mapping[str, Any], sure: set[str]) -> None:
        """Note that a cell is on its way, which is `sure` to set these names."""
        identities = {name: id(value) for name, value in list(self.namespace.items())}
        self._launch = _Launch(self.record, self.writes, identities, sure)
        self.record = draft.record
        self._renew_tracked()
        self.writes = Writes(is_complete=self.writes.is_complete)
        self.record.known |= definitions
        self.in_ranks |= self.record.bound.keys()

    def roll_back(self) -> None:
        """Note that the ranks could not load the cell, so that its changes are sent again."""
        if launch := self._launch:
            launch.record.stale += self.record.graph.nodes.keys() - launch.record.graph.nodes.keys()
            launch.writes.add(self.writes)
            self.record = launch.record
            self._renew_tracked()
            self.writes = launch.writes
        self._launch = None

    def confirm(self, reports: list[Idle], *, has_succeeded: bool, was_followed: bool) -> None:
        """Note what the ranks have after the cell.

        What the notebook changed during the cell counts as newer than what the ranks set in it.
        `was_followed` says that the notebook has run nothing since the launch.
        """
        if not (launch := self._launch):
            return
        self._launch = None
        if was_followed:  # Loading results may have imported a library that has settings.
            self.record.process_state = _comparable(process_state.capture())
        rebound = set(launch.sure if has_succeeded else ())
        for idle in reports:
            rebound.update(idle.rebound)
            self.record.held.difference_update(idle.released)
            for module in idle.modules:
                self.record.packages.setdefault(module.partition(".")[0], ImportMode.OVERLAID)
        self.in_ranks |= rebound
        older = {
            name: self.namespace[name]
            for name in (rebound - self.writes.names) & self.namespace.keys()
            if launch.identities.get(name) == id(self.namespace[name])
        }
        self._bind(older)
        self.record.graph.add_roots(_variables(older))

    def returned(
        self, outs: Collection[str], gathers: Collection[str], merged: Iterable[int]
    ) -> None:
        """These results are now in the notebook, and `merged` were changed in place by them."""
        record = self.record
        graph = record.graph
        self._bind({name: self.namespace[name] for name in (*outs, *gathers)})
        fresh = graph.reread(key for key in merged if key in graph.nodes)
        roots = _variables({name: self.namespace[name] for name in outs})
        new = graph.update(fresh) + graph.add_roots(roots)
        record.returned += _ways_to(graph, roots, fresh, new, set(new))
        for name in gathers:
            graph.roots.pop(Step("variable", name), None)
            record.gathered[name] = Graph()
            record.gathered[name].add([[self.namespace[name]]])

    def _bind(self, values: Mapping[str, object]) -> None:
        self.record.bound |= values
        self.in_ranks |= values.keys()
        self.writes.names -= values.keys()
        for name in values:
            self.record.gathered.pop(name, None)
        self._renew_tracked()

    def _renew_tracked(self) -> None:
        self.tracked = Tracked(self.record.graph, self.namespace)


class Draft:
    """One cell's update. The state stays as it was until the draft is committed.

    `forced` are the variables that are to be sent whole, as with --in.
    """

    def __init__(self, state: SyncState, forced: Collection[str]) -> None:
        self._namespace = state.namespace
        self._writes = state.writes
        self._old = state.record.graph
        self._library = state.record.library
        self.watched = state.watched
        self.record = record = state.record.copy()
        self.graph = record.graph
        self.stale = record.stale
        self.returned = record.returned
        record.stale = []
        record.returned = []
        self.known = Definitions()
        for token, definition in record.known.items():
            self.known.add(token, definition)
        outdated = [name for name, graph in record.gathered.items() if graph.changes()]
        for name in (*forced, *self._writes.names, *outdated):
            record.bound.pop(name, None)
        changed = self.graph.changes(self._writes.places)
        self._overwritten = [id(node.value) for node, change in changed if change.has_content]
        changed += self.graph.as_whole(self._namespace[name] for name in forced)
        latest = {id(node.value): (node, change) for node, change in changed}.values()
        self._fresh = [node for node, _ in latest]
        """The objects that have changed, as they are now."""
        self.edits = [self._routes.edit(node.value, change) for node, change in latest]
        self.held = record.held - {edit.key for edit in self.edits if edit.change.has_content}
        self.tensors = shared_data.HeldTensors(self._old.nodes, self.held)

    def is_current(self, name: str) -> bool:
        """Say whether the ranks have this variable, or a newer value of their own."""
        return self.record.bound.get(name, _ABSENT) is self._namespace[name]

    def newer_process_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Give the settings that have changed or were set again. One that is gone is None."""
        before = self.record.process_state
        now = self.record.process_state = _comparable(state)
        newer = {
            key: value
            for key, value in state.items()
            if key in self._writes.settings or before.get(key, _ABSENT) != now[key]
        }
        return dict.fromkeys(before.keys() - state.keys()) | newer | self._writes.surroundings()

    def newer_in_libraries(self, findings: Findings) -> tuple[Findings, list[Route]]:
        """Give the findings that are new, and the parts that are the library's own again."""
        before = self._library
        self.record.library = findings
        newer = {r: value for r, value in findings.items() if before.get(r, _ABSENT) is not value}
        return newer, list(before.keys() - findings.keys())

    def finish(
        self,
        sent: Mapping[str, object],
        modules: Collection[ModuleType],
        modes: Mapping[str, ImportMode],
        others: Iterable[object],
        pickled: Collection[int],
    ) -> Payload:
        """Record all that was pickled, and give what the ranks need to follow it from now on."""
        record = self.record
        graph = self.graph
        payload = Payload(overwritten=self._samples())
        if self._writes.doubts:
            names = filter(self.is_current, record.bound.keys() & self._namespace.keys())
            current = {name: self._namespace[name] for name in names}
            payload.doubts = find_doubts(self._writes, self._old, self.edits, current)
        record.bound |= sent
        record.packages |= modes
        record.modules |= {module.__name__: module for module in modules}
        for name in sent:
            record.gathered.pop(name, None)
        roots = _variables(sent) | {Step("module", module.__name__): module for module in modules}
        others = [v for v in (*others, *record.library.values()) if not isinstance(v, ModuleType)]
        new = graph.update(self._fresh) + graph.add_roots(roots) + graph.add(others)
        payload.objects = {key: graph.nodes[key].value for key in pickled if key in graph.nodes}
        record.held |= payload.objects.keys()
        payload.imported = _ways_to(graph, roots, self._fresh, new, {*new} - payload.objects.keys())
        if sent or self._fresh:
            payload.forgotten = self._forget([*others, *record.known.values()])
        return payload

    @functools.cached_property
    def _routes(self) -> Routes:
        """The routes by which the notebook's code can have come to an object."""
        roots = self._old.roots
        if self._writes.is_complete:
            roots = {step: root for step, root in roots.items() if self._writes.may_have_used(step)}
        return Routes(Graph(nodes=self._old.nodes, roots=roots))

    def _samples(self) -> dict[str, list[Sample]]:
        """Sample the weights that each variable's change overwrites in the ranks.

        A rank compares them with its own, and warns if it had trained those.
        """
        old = self._old
        lost = collections.defaultdict(list)
        all_routes = Routes(old if self._overwritten else Graph())
        for key in self._overwritten:
            for route in (self._routes.to(key) or all_routes.to(key))[:1]:
                lost[route[0].key].append(old.nodes[key])
        for (how, name), value in old.roots.items():
            now = self._namespace.get(name, value) if how == "variable" else value
            if now is not value and (before := old.reachable([value])):
                still_held = set(map(id, walk.objects([now])))
                lost[name] += [node for key, node in before.items() if key not in still_held]
        samples = {name: _smallest(nodes) for name, nodes in lost.items()}
        return {name: samples[name] for name in samples if samples[name]}

    def _forget(self, lasting: list[object]) -> list[int]:
        """Drop what the notebook no longer has, so that neither side keeps it alive."""
        record = self.record
        graph = self.graph
        current = [
            value
            for (how, name), value in graph.roots.items()
            if how == "module" or self._namespace.get(name) is value
        ]
        unreached = graph.nodes.keys() - graph.reachable([*current, *lasting]).keys()
        if unreached <= record.spared:
            return []
        search = walk.objects(v for name, v in list(self._namespace.items()) if name[:1] != "_")
        still_held = [value for value in search if id(value) in unreached]
        # To forget one that a variable still holds would lose what the ranks have done to it. So
        # if the search could not finish, all are spared.
        record.spared = unreached
        if not search.is_cut_short:
            record.spared = unreached & graph.reachable(still_held).keys()
        gone = unreached - record.spared
        for key in gone:
            del graph.nodes[key]
        record.held -= gone
        graph.roots = {step: value for step, value in graph.roots.items() if id(value) not in gone}
        record.bound = {name: v for name, v in record.bound.items() if id(v) not in gone}
        return list(gone)


def _comparable(state: Mapping[str, Any]) -> dict[str, object]:
    return {key: process_state.comparable(value) for key, value in state.items()}


def _variables(values: Mapping[str, object]) -> dict[Step, Any]:
    return {Step("variable", name): value for name, value in values.items()}


def _ways_to(
    graph: Graph, roots: Mapping[Step, Any], fresh: list[Node], new: list[int], unplaced: set[int]
) -> list[Edit]:
    """Say how a rank finds each object that it has, but that is `unplaced`: not yet in its table.

    It is a root, whose holder has the key 0 here, or lies within an object that the rank has found.
    """
    if not unplaced:
        return []
    ways: list[tuple[int, Route, object]] = [(0, (step,), value) for step, value in roots.items()]
    for node in (*fresh, *(graph.nodes[key] for key in new)):
        if not isinstance(node.value, set | frozenset):
            holder = Step("counterpart", id(node.value))
            ways += [(holder.key, (holder, step), child) for step, child in node.children if step]
    edits = []
    for holder_key, route, value in ways:
        if id(value) in unplaced and holder_key not in unplaced:
            unplaced.remove(id(value))
            edits.append(Edit([route], key=id(value), class_name=type(value).__name__))
    return edits


def _smallest(nodes: list[Node]) -> list[Sample]:
    samples = []
    for node in nodes:
        if node.fingerprint and node.fingerprint.sample:
            shape, dtype = node.fingerprint.layout
            samples.append((shape.numel(), Sample(id(node.value), node.fingerprint.sample, dtype)))
    return [sample for _, sample in sorted(samples)[:_SAMPLES]]
