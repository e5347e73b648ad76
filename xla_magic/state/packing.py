"""Packs the notebook's variables that a cell needs, and all that those need in turn."""

from __future__ import annotations

import functools
import heapq
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import diagnostics, origins
from xla_magic.errors import UsageError
from xla_magic.state import find_unpicklable, pack_request
from xla_magic.state.code import cell_module
from xla_magic.state.code.facts import names_in_code
from xla_magic.state.code.names import NameSet
from xla_magic.state.edits import kinds, parts, tracking
from xla_magic.state.edits.kinds import Kind
from xla_magic.state.modules import library_changes, overlays, selection, sending
from xla_magic.state.modules.sending import ModuleSender
from xla_magic.state.pack_request import PackedVariables, PackRequest
from xla_magic.state.payload import Field, Global, Payload
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.definitions import Reduced
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.rank_dependent_objects import BuiltInKernel

_IPYTHONS_OWN = {"get_ipython", "exit", "quit", "open"}


def pack(request: PackRequest) -> PackedVariables:
    plan = _Plan(ModuleSender(request.imports, request.namespace, request.circumstances))
    read = [request.namespace[name] for name in request.names.reads if name in request.namespace]
    plan.sender.need(
        [*request.names.imports, *sending.modules_of([*read, request.payload.function])]
    )
    while True:
        try:
            return _Packing(request, plan).run()
        except _Again:
            continue


@dataclass
class _Plan:
    """What earlier tries have shown. A pickle cannot be taken back, so each begins anew."""

    sender: ModuleSender
    dropped: dict[str, str] = field(default_factory=dict)
    stand_ins: dict[int, Reduced] = field(default_factory=dict)
    imported: dict[int, object] = field(default_factory=dict)
    """By id, how a rank finds each object that cannot be pickled and that a library has."""
    unfit_settings: set[str] = field(default_factory=set)
    has_nan: bool = False


class _Again(Exception):
    pass


class _Packing:
    def __init__(self, request: PackRequest, plan: _Plan) -> None:
        self.request, self.plan, self.draft = request, plan, request.draft
        self.packed = PackedVariables(dropped=plan.dropped, draft=request.draft)
        self.held: Collection[int] = self.draft.held if self.draft else ()
        self.found: dict[int, object] = dict(plan.imported)
        self.by_route = plan.sender.by_route(self.measure)
        self.found |= {key: (overlays.find, route) for key, route in self.by_route.items()}
        self.pickler = self.new_pickler()
        self.attributes = set(request.names.attributes)
        # Earliest read first, so that a helper is judged by the least that the cell has set.
        self.queue: list[tuple[int, str, int, NameSet]] = []
        self.seen: set[str] = set()
        self.spans: dict[str, tuple[int, int]] = {}

    def run(self) -> PackedVariables:
        request, packed, sender = self.request, self.packed, self.plan.sender
        self.add_payload(Payload(import_conditions=sender.conditions()))
        self.add_payload(Payload(lookups=self.draft.lookups if self.draft else None))
        self.add_modules()
        self.want([*request.forced, *(self.draft.watched if self.draft else ())], NameSet())
        for name, sure in request.names.reads.items():
            self.want([name], sure)
        self.add_state()
        self.add_wanted(is_optional=False)
        module_changes = self.add_changes()
        self.add_subclasses()
        self.want([*request.names.asked_for, *self.results_within_others()], NameSet())
        self.add_wanted(is_optional=True)
        self.check_plan()
        submodules = sorted(self.submodules(request.namespace[name] for name in self.seen))
        packed.definitions = self.pickler.sent
        packed.sources = cell_module.sources_defining(self.pickler.sent.values())
        self.add_payload(
            Payload(
                submodules=[sys.modules[name] for name in submodules],
                sources=packed.sources,
                overlays=list(sender.overlays(module_changes, lambda: self.pickled, self.held)),
                library_objects=list(self.library_objects()),
            )
        )
        self.warn_of_losses()
        self.add_payload(
            pack_request.note_identities(request, packed, sender, lambda: self.pickled)
        )
        packed.buffers = self.pickler.buffers()
        packed.files = [file for file, is_shared in self.pickler.files if is_shared]
        return packed

    @functools.cached_property
    def pickled(self) -> Collection[int]:
        """The ids of all that is in the pickle."""
        memo: dict[int, object] = self.pickler.memo.copy()
        return memo

    def new_pickler(self) -> Pickler:
        pickler = Pickler(self.request.namespace, self.draft.known if self.draft else None)
        pickler.shares_files, pickler.by_value = (
            self.request.shares_files,
            self.plan.sender.by_value,
        )
        stand_ins, tensors = self.plan.stand_ins, self.draft.tensors if self.draft else None
        pickler.stand_in = lambda value: (
            stand_ins.get(id(value)) or (tensors.reduce(value) if tensors else None)
        )
        if self.held or self.found or self.plan.has_nan:
            pickler.refer(self.held, self.found)
        return pickler

    def measure(self, value: object) -> int | None:
        pickler = self.new_pickler()
        if isinstance(value, selection.Checked):
            pickler.stand_in, value = (
                functools.partial(selection.checked, is_by_value=lambda _: False),
                value.value,
            )
        try:
            pickler.dump(value)
        except Exception:  # A __reduce__ may raise anything.
            return None
        return sum(pickler.size)

    def add_modules(self) -> None:
        sender, pickler = self.plan.sender, self.pickler
        records, usual = sender.to_send(), pickler.stand_in
        self.add_payload(Payload(imports=sender.library_imports()))
        self.add_payload(Payload(loaded_only=[record.module for record in records]))
        self.packed.modules.update(sender.library_imports())
        for record in records:
            self.attributes |= record.words.names
            pickler.stand_in = lambda value: (
                selection.checked(value, pickler.is_by_value) or usual(value)
            )
            try:
                for name, value in parts.read(record.module).attributes.items():
                    size = self.dump(Global(record.name, name), value, NameSet())
                    self.packed.payload_sizes[f"{record.name}.{name}"] = size
                if pickler.modules & sender.imported_later(record):
                    raise selection.Unfit
            except Exception as error:  # A __reduce__ may raise anything.
                diagnostics.note_error(error)
                sender.refuse(record.name)
                raise _Again from None
        pickler.stand_in = usual

    def add_state(self) -> None:
        """The request's payload. A setting that cannot be pickled does not stop the run."""
        payload = Payload(**vars(self.request.payload))
        state, unfit = payload.process_state, self.plan.unfit_settings
        for key in unfit:
            self.warn(f"The notebook's set-up of {key} cannot be pickled. Repeat it in the cell.")
        try:
            self.dump(
                Field("process_state"), {k: state[k] for k in state if k not in unfit}, NameSet()
            )
        except Exception as error:  # A __reduce__ may raise anything.
            if not (
                found := {key for key in state.keys() - unfit if self.measure(state[key]) is None}
            ):
                raise UsageError(self.explain(Field("process_state"), state, error)) from None
            unfit |= found
            raise _Again from None
        payload.process_state = {}
        self.add_payload(payload)

    def add_changes(self) -> dict[str, Any]:
        """To libraries, to modules that are imported afresh, and to what kept ranks have."""
        sender, draft = self.plan.sender, self.draft
        library, undone = sender.library_changes, list[library_changes.Place]()
        if draft:
            library, undone = draft.newer_in_libraries(library)
            changes = sending.sendable(
                draft.changes, draft.values, draft.routes, self.measure, self.warn
            )
            contents = [draft.values[key] for key in changes if changes[key].has_content]
            self.add_payload(Payload(changes=changes, loaded_only=contents))
        if library and self.measure(library) is None:
            for place in [
                place for place in library if self.measure((place, library[place])) is None
            ]:
                library = {own: value for own, value in library.items() if own != place}
                if place.how == "attribute" and place.key in sender.words.stored:
                    self.warn(sending.unsent(place))
        self.add_payload(Payload(library_changes=library, library_undone=undone))
        changed = sender.changes(self.measure, self.warn)
        if any(changed.values()):
            self.add_payload(Payload(loaded_only=[changed, sender.contents(changed)]))
        return changed

    def add_subclasses(self) -> None:
        if "__subclasses__" not in self.attributes:
            return
        done: set[int] = set()
        known = self.draft.known.by_token if self.draft else {}
        while bases := [
            own
            for own in (known | self.pickler.sent).values()
            if isinstance(own, type) and id(own) not in done
        ]:
            done.update(map(id, bases))
            found: list[type] = [own for base in bases for own in _subclasses(base)]
            self.add_payload(Payload(loaded_only=[own for own in found if self.measure(own)]))

    def add_wanted(self, *, is_optional: bool) -> None:
        while self.queue:
            _, name, _, sure = heapq.heappop(self.queue)
            if name not in self.seen and self.is_sendable(name):
                self.seen.add(name)
                if not (self.draft and self.draft.is_current(name)):
                    self.add(name, sure, is_optional=is_optional)

    def results_within_others(self) -> list[str]:
        """Name the results that the cell gets inside another variable, as in `train(*args)`."""
        namespace = self.request.namespace
        unsent = {*self.request.results} - self.seen - self.request.names.binds
        objects = [name for name in unsent if kinds.of(namespace.get(name)) is not Kind.VALUE]
        pickled = self.pickler.memo.copy() if objects else {}
        return [name for name in objects if id(namespace[name]) in pickled]

    def check_plan(self) -> None:
        """Begin again if the pickle has shown something that had to be known from its start."""
        plan, packed, request = self.plan, self.packed, self.request
        packed.modules |= self.pickler.modules | request.names.imports
        is_outdated = plan.sender.need(packed.modules)
        for record in plan.sender.to_send():
            packed.modules.add(record.name)
        values = [*(request.namespace[name] for name in packed.sizes), *request.payload.args]
        views = shared_data.views(values, lambda whole: id(whole) in self.held)
        if views.keys() - plan.stand_ins.keys():
            plan.stand_ins, is_outdated = plan.stand_ins | views, True
        if self.pickler.has_nan() and not (plan.has_nan or self.held or self.found):
            plan.has_nan = is_outdated = True
        if is_outdated:
            raise _Again

    def library_objects(self) -> Iterable[tuple[library_changes.Place, object]]:
        places = self.plan.sender.library_places
        spaces = [vars(record.module).values() for record in self.plan.sender.to_send()]
        spaces.append({name: self.request.namespace[name] for name in self.packed.sizes}.values())
        for key, value in {id(own): own for space in spaces for own in space}.items():
            is_copy = key in places and key not in self.held and key not in self.found
            is_copy = is_copy and library_changes.is_library(places[key].route[0].key)
            if is_copy and kinds.of(value) is Kind.PLAIN and not library_changes.is_users(value):
                yield places[key], value

    def warn_of_losses(self) -> None:
        words, namespace = self.plan.sender.words, self.request.namespace
        for name in self.packed.sizes:
            value = namespace[name]
            is_lost = id(value) in self.by_route and kinds.of(value) is not Kind.PLAIN
            if is_lost or (
                id(value) in self.plan.imported and find_unpicklable.may_be_set_up(value, words)
            ):
                self.warn(
                    f"`{name}` cannot be pickled, so each rank imports its own, without what the "
                    "notebook did to it. If they need that, repeat it in the cell."
                )
        unrecorded = self.request.imports.log.unrecorded if self.request.imports else set()
        for name in sorted(unrecorded & self.packed.modules):
            self.warn(
                f"xla_magic could not read the module `{name}` when it was imported, so the ranks "
                "may lack what the notebook has changed in it. Repeat such changes in the cell."
            )
        if text := find_unpicklable.meaning_warning(self.pickler, self.spans, lambda: self.pickled):
            self.warn(text)

    def warn(self, text: str) -> None:
        if text not in self.packed.warnings:
            self.packed.warnings.append(text)

    def want(self, names: Iterable[str], sure: NameSet) -> None:
        for name in (name for name in names if name not in sure):
            self.packed.wanted.add(name)
            heapq.heappush(self.queue, (len(sure), name, id(sure), sure))

    def is_sendable(self, name: str) -> bool:
        request = self.request
        if name not in request.namespace or name in self.packed.dropped:
            return False
        if name in request.forced:
            return True
        if name in _IPYTHONS_OWN:
            value = request.namespace[name]
            home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return not home.startswith(("IPython", "ipykernel"))
        return name not in request.withheld and not (name.startswith("__") and name.endswith("__"))

    def add_payload(self, payload: Payload) -> None:
        for name, value in vars(payload).items():
            if callable(value) or value:
                try:
                    own, shared = self.dump(Field(name), value, NameSet())
                except Exception as error:  # A __reduce__ may raise anything.
                    raise UsageError(self.explain(Field(name), value, error)) from None
                before = self.packed.payload_sizes.get(name, (0, 0))
                self.packed.payload_sizes[name] = before[0] + own, before[1] + shared

    def add(self, name: str, sure: NameSet, *, is_optional: bool) -> None:
        value, start = self.request.namespace[name], self.pickler.size[0]
        try:
            self.packed.sizes[name] = self.dump(name, value, sure)
            self.spans[name] = start, self.pickler.size[0]
        except Exception as error:
            reason, names = self.explain(name, value, error), self.request.names
            if is_optional or (
                name in names.binds and name not in {*names.certain, *self.request.forced}
            ):
                self.packed.dropped[name] = reason
                raise _Again from None
            raise UsageError(reason) from None

    def dump(self, key: str | Field | Global, value: object, sure: NameSet) -> tuple[int, int]:
        """Gives the bytes that it added."""
        before, functions = self.pickler.size, len(self.pickler.functions)
        self.pickler.dump(key)
        self.pickler.dump(value)
        for function in self.pickler.functions[functions:]:
            self.follow(function, sure)
        return self.pickler.size[0] - before[0], self.pickler.size[1] - before[1]

    def follow(self, function: FunctionType, sure: NameSet) -> None:
        used = names_in_code(function.__code__)
        self.packed.helper_reads |= used.reads
        self.packed.helper_writes |= used.writes
        self.packed.modules |= used.imports
        self.attributes |= used.attributes
        self.want(used.reads, sure)

    def submodules(self, values: Iterable[object]) -> set[str]:
        """`import a.b` binds only `a`, so look for the loaded parts that the code mentions."""
        found: set[str] = set()
        modules = (value for value in values if isinstance(value, ModuleType))
        packages = [own.__name__ for own in modules if not origins.is_users_module(own)]
        while packages:
            package = packages.pop()
            for name in {f"{package}.{attribute}" for attribute in self.attributes} - found:
                if getattr(sys.modules.get(name), "__name__", None) == name:
                    found.add(name)
                    packages.append(name)
        return found

    def explain(self, key: str | Field, value: object, error: Exception) -> str:
        """Why it cannot be sent. Begins again instead if a rank can import it."""
        name, plan = key.name if isinstance(key, Field) else key, self.plan
        path, part = find_unpicklable.find(name, value, lambda: Pickler(self.request.namespace))
        if isinstance(error, BuiltInKernel):
            return (
                f"The {error} `{path}` was built in the notebook, where there is only one rank. "
                "It would act as that rank everywhere: create it in the cell."
            )
        if plan.sender.need_owners([value, part]):
            raise _Again from None
        for own in (value, *tracking.walk([value], 1000), part):
            place = plan.sender.library_places.get(id(own))
            if place and id(own) not in plan.imported and self.measure(own) is None:
                plan.imported[id(own)] = library_changes.look_up, place
                raise _Again from None
        way_out = "Create it in the cell"
        if isinstance(key, str):
            way_out += f", or leave it behind with --skip {name}"
        if type(part).__module__.startswith(("kaggle_secrets", "google.colab")):
            way_out = "Read secrets in the notebook, and use the plain string in the cell"
        return f"{find_unpicklable.describe(path, part, error).rstrip('.')}.\n{way_out}."


def _subclasses(base: type) -> list[type]:
    return type.__subclasses__(base)
