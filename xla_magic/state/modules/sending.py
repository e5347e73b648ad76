"""Works out, for one launch, what goes to the ranks of the user's modules and of libraries."""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.state.code import facts
from xla_magic.state.code.facts import Facts
from xla_magic.state.edits import kinds
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.graph import Graph, Node, Routes
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.edits.walk import Walk
from xla_magic.state.modules import library_changes, selection
from xla_magic.state.modules.import_log import ImportLog, ImportRecord
from xla_magic.state.modules.library_changes import LibraryScanner
from xla_magic.state.modules.selection import ImportMode, SendContext
from xla_magic.state.pickle import definitions

UNNEEDED_BYTES = 1 << 20
"""A cell may import a module that it does not name. That gets its edits only up to this size."""


class Imports:
    """What a session knows of the modules in its process."""

    def __init__(self) -> None:
        self.log = ImportLog()
        self.libraries = LibraryScanner()
        self._module_count = 0
        self._facts = Facts()
        self._texts_read: set[str | bytes] = set()

    def catch_up(self, namespace: Mapping[str, Any]) -> None:
        """Take the first, slow look at new modules, so that no launch has to."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            ModuleSender(self, namespace, SendContext())

    def users_facts(self, namespace: Mapping[str, Any], records: Iterable[ImportRecord]) -> Facts:
        """Give the facts of all the cells that have run, and of the user's modules."""
        texts: set[str | bytes] = {
            *facts.cell_texts(namespace),
            *(record.source for record in records),
        }
        for text in texts - self._texts_read:
            self._facts.add(facts.of_text(text))
        self._texts_read |= texts
        return self._facts


class ModuleSender:
    """While a launch is planned, it learns which packages are needed, and which are unfit.

    With no `imports`, it knows of no module, and the other side imports all as they are on disk.
    """

    def __init__(
        self, imports: Imports | None, namespace: Mapping[str, Any], context: SendContext
    ) -> None:
        self._context = context
        self._packages = imports.log.packages() if imports else {}
        self._records = [record for package in self._packages.values() for record in package]
        if self._records:  # A module gets its place there when its import ends.
            order = {name: place for place, name in enumerate(sys.modules)}
            self._records.sort(key=lambda record: order.get(record.name, 0))
        self._unfit: set[str] = set()
        self._named: set[str] = set(context.in_ranks)
        self._modes = selection.modes(self._packages, (), context)
        self._graph = functools.cache(ImportRecord.graph)
        self._unpicklable: dict[ImportRecord, dict[int, Route]] = {}
        self._needed = selection.needed(self._packages, self._named)
        self.facts = Facts()
        self.in_libraries: library_changes.Findings = {}
        if imports:
            self.facts = imports.users_facts(namespace, self._records)
            spaces = (namespace, *(vars(record.module) for record in self._records))
            values = [v for space in spaces for name, v in list(space.items()) if name[:1] != "_"]
            self.in_libraries = imports.libraries.find(self.facts, values)
        self.imported_objects = library_changes.imported_objects(self.facts)

    @property
    def by_value(self) -> set[str]:
        """The packages that go by value if they are needed."""
        return {r.package for r in self._records if self._modes[r.name] is ImportMode.BY_VALUE}

    def modes(self) -> dict[str, ImportMode]:
        return {name: self._modes[self._packages[name][0].name] for name in self._needed}

    def modules(self) -> list[ModuleType]:
        return [record.module for record in self._records if self.is_needed(record)]

    def sources(self) -> dict[str, bytes]:
        return {record.name: record.source for record in self._records}

    def is_needed(self, record: ImportRecord) -> bool:
        return record.package in self._needed

    def need(self, modules: Iterable[str]) -> bool:
        """Note that the cell uses these modules, and say whether more packages must go for it."""
        self._named.update(modules)
        before = self._needed
        self._needed = selection.needed(self._packages, self._named)
        return before != self._needed

    def need_owners(self, values: Iterable[object]) -> bool:
        """Do the same for the modules that made these objects when they were imported."""
        keys = set(map(id, values))
        owners = []
        for record in self._records:
            nodes = self._graph(record).nodes.values()
            if any(id(part) in keys for node in nodes for _, part in node.parts.edges()):
                owners.append(record.name)
        return self.need(owners)

    def refuse(self, record: ImportRecord) -> None:
        """Note that this module's package cannot go by value."""
        self._unfit.add(record.package)
        self._modes = selection.modes(self._packages, self._unfit, self._context)

    def sent_by_value(self) -> list[ImportRecord]:
        """List the modules that go by value now, each after those that it imported."""
        return [record for record in self._new() if self._goes_by_value(record)]

    def left_to_import(self) -> list[ImportRecord]:
        """List the modules that a rank will import afresh, now or if the cell asks for them."""
        return [record for record in self._new() if not self._goes_by_value(record)]

    def imported_later(self, record: ImportRecord) -> set[str]:
        """Name the modules that a rank would import while this one is only half there."""
        later = self._records[self._records.index(record) + 1 :]
        return {r.name for r in later if self._modes[r.name] is not ImportMode.BY_VALUE}

    def library_imports(self) -> list[str]:
        """Name the libraries that the modules which go by value have imported."""
        names = {name for record in self.sent_by_value() for name in record.top_level.imports}
        loaded = (name for name in names if name in sys.modules and name != "__main__")
        return sorted(name for name in loaded if name.partition(".")[0] not in self._packages)

    def made_by_import(self, can_pickle: Callable[[object], bool]) -> dict[int, Route]:
        """Give the routes to the objects that cannot be pickled, but that a rank's import makes."""
        routes: dict[int, Route] = {}
        for record in self._records:
            if self.is_needed(record) and not self._goes_by_value(record):
                if record not in self._unpicklable:
                    self._unpicklable[record] = dict(self._find_unpicklable(record, can_pickle))
                routes |= self._unpicklable[record]
        return routes

    def edits(self, record: ImportRecord) -> list[Edit]:
        """Give the edits that bring a fresh import of this module to the notebook's state."""
        is_needed = self.is_needed(record)
        if not is_needed and record.conditions and record.baseline.is_current(record.module):
            return []
        graph = self._graph(record)
        written = {}
        if not record.conditions:  # The notebook may have changed it before its baseline was taken.
            for key, node in graph.nodes.items():
                if names := node.parts.attributes.keys() & self.facts.stored:
                    written[key] = [Step("attribute", name) for name in names]
        changed = graph.changes(written, skip=lambda node: not is_needed and _is_costly(node))
        if is_needed and self._modes[record.name] is ImportMode.REFILLED:
            changed += _refills(graph, record.module)
        if not changed:
            return []
        routes = Routes(graph)
        edits = {}
        for node, change in changed:
            if isinstance(node.parts.items, list) and (change.appended or change.entries):
                # The rank's list may have another length, since its import ran later.
                change = replace(change, items=node.parts.items, appended=[], entries={})
            edits[id(node.value)] = routes.edit(node.value, change)
        return [edit for edit in edits.values() if edit.change]

    def with_copies(
        self, record: ImportRecord, edits: list[Edit], sent: Collection[int], held: Collection[int]
    ) -> list[Edit]:
        """Add edits that join a module's objects with their copies among the variables.

        `sent` are the ids of all that is in the pickle, and `held` of what kept ranks have.
        """
        graph = self._graph(record)
        routes = Routes(graph)
        by_key = {edit.key: edit for edit in edits}
        for key, node in graph.nodes.items():
            if (key in sent or key in held) and not kinds.is_code(node.value):
                edit = by_key.get(key) or routes.edit(node.value, Change())
                by_key[key] = replace(edit, copy=node.value, replaces=key in held)
        return [by_key[key] for key in graph.nodes if key in by_key]

    def _new(self) -> Iterator[ImportRecord]:
        in_ranks = self._context.modules_in_ranks
        return (r for r in self._records if in_ranks.get(r.name) is not r.module)

    def _goes_by_value(self, record: ImportRecord) -> bool:
        return self.is_needed(record) and self._modes[record.name] is ImportMode.BY_VALUE

    def _find_unpicklable(
        self, record: ImportRecord, can_pickle: Callable[[object], bool]
    ) -> Iterator[tuple[int, Route]]:
        """If this stops at its limit, an object that it has missed fails the launch by name."""
        nodes = self._graph(record).nodes
        root: tuple[Route, object] = (Step("module", record.name),), record.module
        search = Walk([root], key=lambda entry: id(entry[1]), limit=2000)
        for route, value in search:
            is_unpicklable = len(route) > 1 and not can_pickle(value)
            if is_unpicklable:
                yield id(value), route
            # The module and its classes are pickled by name, which says nothing of their parts.
            is_named = len(route) == 1 or (len(route) == 2 and isinstance(value, type))
            if (is_unpicklable or is_named) and id(value) in nodes:
                search.add(((*route, step), part) for step, part in nodes[id(value)].parts.edges())


def modules_of(values: Iterable[object]) -> Iterator[str]:
    """Name the user's modules that are among these values, or that define them."""
    for value in values:
        if issubclass(type(value), ModuleType):
            if origins.is_users_module(value):
                yield vars(value)["__name__"]
        elif type(value) is FunctionType:
            yield str(value.__globals__.get("__name__"))
        else:
            yield str(vars(value if isinstance(value, type) else type(value)).get("__module__"))


def _refills(baseline: Graph, module: ModuleType) -> list[tuple[Node, Change]]:
    """Give all of a module's data as changes. Its definitions stay those of the fresh import."""
    refills = replace(baseline, is_passive=False).as_whole([module])  # As they are pickled.
    now, change = refills[0]
    first = baseline.nodes[id(module)].parts.attributes
    change.is_whole = False
    change.deleted = list(first.keys() - now.parts.attributes.keys())
    for name, value in now.parts.attributes.items():
        is_code = kinds.is_code(value) or type(value) is definitions.CACHED_FUNCTION
        if is_code and first.get(name) is value:
            del change.attributes[name]
    return refills


def _is_costly(node: Node) -> bool:
    """Say whether it would take long to tell if this object has changed."""
    if node.kind is ObjectKind.DATA:
        with suppress(RuntimeError, ValueError):
            return bool(node.value.nbytes > UNNEEDED_BYTES)
    return node.fingerprint is not None
