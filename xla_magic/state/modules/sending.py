"""Works out, for one launch, what goes to the ranks of the user's modules and of libraries."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.kinds import Kind
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.edits.tracking import Graph
from xla_magic.state.modules import library_changes, overlays, selection, vocabulary
from xla_magic.state.modules.import_log import ImportLog, ImportRecord
from xla_magic.state.modules.library_changes import LibraryScanner, Place
from xla_magic.state.modules.overlays import Layer, Overlay
from xla_magic.state.modules.selection import Circumstances, Fate

Measure = Callable[[object], int | None]
"""The size of a value's pickle, or None if it has none."""
_MOST_UNNEEDED_BYTES = 1 << 20
_MOST_TRIES = 2000


class Imports:
    """What a session knows of the modules in its process."""

    def __init__(self) -> None:
        self.log, self.libraries = ImportLog(), LibraryScanner()
        self._module_count = 0

    def catch_up(self, namespace: Mapping[str, Any]) -> None:
        """Take the first, slow look at new modules, so that no launch has to."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            ModuleSender(self, namespace, Circumstances())


class ModuleSender:
    """It learns which modules are needed, and which are unfit, from one pickling to the next."""

    def __init__(
        self, imports: Imports | None, namespace: Mapping[str, Any], given: Circumstances
    ) -> None:
        self._given = given
        self._packages = imports.log.packages() if imports else {}
        self._records = [record for own in self._packages.values() for record in own]
        order = {name: place for place, name in enumerate(sys.modules)} if self._records else {}
        self._records.sort(key=lambda record: order.get(record.name, 0))
        self._unfit: set[str] = set()
        self._named: set[str] = set(given.in_ranks)
        self._fates = selection.fates(self._packages, (), given)
        self._changes: dict[tuple[str, Fate, bool], dict[int, Change]] = {}
        self._graphs: dict[str, Graph] = {}
        self._unpicklable: dict[str, dict[int, Route]] = {}
        self.needed = selection.needed(self._packages, self._named)
        self.words = vocabulary.of_notebook(namespace)
        self._held_by_notebook = set(map(id, list(namespace.values())))
        for record in self._records:
            self.words.add(record.words)
        spaces = (namespace, *(vars(record.module) for record in self._records))
        values = [
            value for space in spaces for name, value in list(space.items()) if name[:1] != "_"
        ]
        self.library_changes = imports.libraries.find(self.words, values) if imports else {}
        self.library_places = library_changes.imported(self.words) if imports else {}

    @property
    def by_value(self) -> set[str]:
        return {name for name, own in self._packages.items() if self._fate(own[0]) is Fate.BY_VALUE}

    def fates(self) -> dict[str, Fate]:
        return {name: self._fate(self._packages[name][0]) for name in self.needed}

    def modules(self) -> list[ModuleType]:
        return [record.module for record in self._records if _package(record) in self.needed]

    def need(self, modules: Iterable[str]) -> bool:
        """Says whether that changes what goes."""
        self._named.update(modules)
        before, self.needed = self.needed, selection.needed(self._packages, self._named)
        return before != self.needed

    def need_owners(self, values: Iterable[object]) -> bool:
        """The modules that made these objects when they were imported."""
        keys = set(map(id, values))
        return self.need(
            record.name
            for record in self._records
            if any(id(part) in keys for part in _all_parts(self._graph(record)))
        )

    def refuse(self, module: str) -> None:
        self._unfit.add(package := module.partition(".")[0])
        in_ranks = {name: fate for name, fate in self._given.in_ranks.items() if name != package}
        given = replace(self._given, in_ranks=in_ranks)
        self._fates = selection.fates(self._packages, self._unfit, given)

    def to_send(self) -> list[ImportRecord]:
        """The modules that go by value now, each after those that it imported."""
        return [record for record in self._new() if self._goes_by_value(record)]

    def imported_later(self, record: ImportRecord) -> set[str]:
        """Those that would be imported while this one is only half there."""
        later = self._records[self._records.index(record) + 1 :]
        return {own.name for own in later if self._fate(own) is not Fate.BY_VALUE}

    def conditions(self) -> dict[str, dict[str, Any]]:
        return {r.name: r.conditions for r in self._new() if not self._goes_by_value(r)}

    def library_imports(self) -> list[str]:
        names = {name for record in self.to_send() for name in record.top_level.imports}
        loaded = (name for name in names if name in sys.modules and name != "__main__")
        return sorted(name for name in loaded if name.partition(".")[0] not in self._packages)

    def by_route(self, measure: Measure) -> dict[int, Route]:
        """By id, the objects that cannot be pickled and that a rank makes by its own import."""
        found: dict[int, Route] = {}
        for record in self._records:
            if _package(record) in self.needed and self._fate(record) is not Fate.BY_VALUE:
                if record.name not in self._unpicklable:
                    self._unpicklable[record.name] = _unpicklable(
                        record, self._graph(record), measure
                    )
                found |= self._unpicklable[record.name]
        return found

    def changes(
        self, measure: Measure, warn: Callable[[str], None]
    ) -> dict[str, dict[int, Change]]:
        """Of the modules that a rank may import, by the id of each object that has changed."""
        found = {}
        for record in (record for record in self._new() if not self._goes_by_value(record)):
            is_needed, fate = _package(record) in self.needed, self._fate(record)
            if (key := (record.name, fate, is_needed)) not in self._changes:
                is_whole = is_needed and fate is Fate.REFILLED
                self._changes[key] = overlays.changed(
                    record,
                    self._graph(record),
                    self.words.stored,
                    is_whole=is_whole,
                    is_needed=is_needed,
                )
            changed = self._changes[key]
            if changed:
                values = {key: self._graph(record).nodes[key].value for key in changed}
                matters = is_needed or id(record.module) in self._held_by_notebook
                changed = sendable(
                    changed,
                    values,
                    self._graph(record).routes().to,
                    measure,
                    warn if matters else len,
                )
            if is_needed or not changed or (measure(changed) or 0) <= _MOST_UNNEEDED_BYTES:
                found[record.name] = changed
        return found

    def contents(self, changed: Mapping[str, Mapping[int, Change]]) -> list[object]:
        records = (record for record in self._records if record.name in changed)
        return [
            self._graph(record).nodes[key].value
            for record in records
            for key, change in changed[record.name].items()
            if change.has_content
        ]

    def overlays(
        self,
        changed: Mapping[str, Mapping[int, Change]],
        pickled: Callable[[], Collection[int]],
        held: Collection[int],
    ) -> Iterator[Overlay]:
        """Call it when all else is pickled, the changes too."""
        for record in (record for record in self._records if record.name in changed):
            own, is_needed = changed[record.name], _package(record) in self.needed
            if not (own or is_needed):
                continue
            routes, copies, layers = self._graph(record).routes(), pickled(), []
            for key, node in self._graph(record).nodes.items():
                is_data = not issubclass(type(node.value), type | FunctionType | ModuleType)
                is_held = is_data and key in held
                copy = node.value if is_held or (is_data and key in copies) else None
                if copy is not None or key in own:
                    layers.append(Layer(routes.to(key), copy, own.get(key), is_held))
            yield Overlay(record.name, is_needed, layers)

    def _new(self) -> Iterator[ImportRecord]:
        has = self._given.modules_in_ranks
        return (record for record in self._records if has.get(record.name) is not record.module)

    def _graph(self, record: ImportRecord) -> Graph:
        if record.name not in self._graphs:
            self._graphs[record.name] = record.graph()
        return self._graphs[record.name]

    def _fate(self, record: ImportRecord) -> Fate:
        return self._fates[record.name]

    def _goes_by_value(self, record: ImportRecord) -> bool:
        return _package(record) in self.needed and self._fate(record) is Fate.BY_VALUE


def sendable(
    changes: Mapping[int, Change],
    values: Mapping[int, object],
    routes: Callable[[int], list[Route]],
    measure: Measure,
    warn: Callable[[str], object],
) -> dict[int, Change]:
    """The cell may have no use for a change, so one that cannot be pickled does not stop it."""
    contents = {key: values[key] for key, change in changes.items() if change.has_content}
    if measure((changes, contents)) is not None:
        return dict(changes)
    found = {}
    for key, change in changes.items():
        found[key], steps = change.without(lambda part: measure(part) is None)
        route = next(iter(routes(key)), (Step("variable", type(values[key]).__name__),))
        places = [parts.describe((*route, step)) for step in steps]
        if key in contents and measure(contents[key]) is None:
            found[key].has_content = False
            places.append(parts.describe(route))
        for place in places:
            warn(unsent(place))
    return found


def unsent(place: str | Place) -> str:
    return (
        f"What the notebook assigned to `{place}` cannot be pickled, so the ranks have the "
        "original. If they need it, assign it in the cell."
    )


def modules_of(values: Iterable[object]) -> Iterator[str]:
    """The user's modules that these are, or are defined in."""
    for value in values:
        if issubclass(type(value), ModuleType):
            if origins.is_users_module(value):
                yield vars(value)["__name__"]
        elif type(value) is FunctionType:
            yield str(value.__globals__.get("__name__"))
        else:
            yield str(vars(value if isinstance(value, type) else type(value)).get("__module__"))


def _package(record: ImportRecord) -> str:
    return record.name.partition(".")[0]


def _all_parts(graph: Graph) -> Iterator[object]:
    return (part for node in graph.nodes.values() for _, part in node.parts.edges())


def _unpicklable(record: ImportRecord, graph: Graph, measure: Measure) -> dict[int, Route]:
    found, tries, nodes = dict[int, Route](), itertools.count(), graph.nodes
    waiting: list[tuple[Route, int]] = [((Step("module", record.name),), id(record.module))]
    while waiting:
        route, key = waiting.pop()
        for step, part in nodes[key].parts.edges():
            if id(part) in found or next(tries) > _MOST_TRIES:
                continue
            is_class = isinstance(part, type) and kinds.of(part) is Kind.PLAIN
            if measure(selection.Checked(part)) is None:
                found[id(part)] = (*route, step)
            if id(part) in nodes and (id(part) in found or (is_class and len(route) == 1)):
                waiting.append(((*route, step), id(part)))
    return found
