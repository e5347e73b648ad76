"""The first phase of packing: finds out what has to go to the ranks, and in what form.

Only pickling a value shows what it needs. A function reads more variables, an instance needs its
module, and a lock cannot go at all. But nothing can be taken back out of a pickle. So the plan is
made on a *trial* pickle. When a value fails there, the plan notes what to do about it, such as to
import its module in the rank, and goes on with a new trial. At the end, it is written out once.
Usually nothing fails, and then the trial is the finished pickle.
"""

import functools
import heapq
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import diagnostics
from xla_magic.errors import UsageError
from xla_magic.integrations.integration import Reduced
from xla_magic.protocol.ranks import Source
from xla_magic.state import find_unpicklable
from xla_magic.state.code import facts
from xla_magic.state.code.names import Names, NameSet
from xla_magic.state.edits import editing, parts, walk
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.graph import Graph
from xla_magic.state.edits.parts import Route
from xla_magic.state.kept import Draft
from xla_magic.state.modules import importing, selection, sending
from xla_magic.state.modules.import_log import ImportRecord
from xla_magic.state.payload import Payload
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.rank_dependent_objects import BuiltInKernel

_NO_NAMES = NameSet()
_IPYTHONS_OWN = {"get_ipython", "exit", "quit", "open"}
_SHAPES_LOADING = {"__setstate__", "__reduce__", "__reduce_ex__", "__new__"}
"""If a class has one of these methods, loading its instance runs the user's code."""
_LOADS_PLAINLY = (ModuleType, FunctionType, type, int, float, str)


@dataclass(frozen=True)
class PackRequest:
    """What is to be packed for a launch."""

    namespace: dict[str, Any]
    names: Names
    payload: Payload = field(default_factory=Payload)
    forced: tuple[str, ...] = ()
    """These variables go whether or not the cell reads them."""
    withheld: frozenset[str] = frozenset()
    shares_files: bool = False
    imports: sending.Imports | None = None
    """Without them, the other side imports the user's modules as they are on disk."""
    context: selection.SendContext = field(default_factory=selection.SendContext)
    outs: tuple[str, ...] = ()
    """The variables whose objects are to be changed in place by what comes back."""
    draft: Draft | None = None
    """For kept ranks. What they have in its latest form is left out."""
    results: tuple[str, ...] = ()
    """All the variables that are to come back."""

    def may_send(self, name: str) -> bool:
        """Say whether the notebook has this variable, and it is meant to go if it is needed."""
        if name not in self.namespace:
            return False
        if name in self.forced:
            return True
        if name in _IPYTHONS_OWN:
            value = self.namespace[name]
            home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return not home.startswith(("IPython", "ipykernel"))
        return name not in self.withheld and not (name.startswith("__") and name.endswith("__"))

    def is_current(self, name: str) -> bool:
        """Say whether kept ranks have this variable already."""
        return self.draft is not None and self.draft.is_current(name)


@dataclass
class PackedVariables:
    """What came of a request."""

    buffers: PickleBuffers = field(default_factory=lambda: PickleBuffers(()))
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each variable, the bytes that every rank copies and the bytes that they share."""
    payload_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The same for each field of the payload, and each variable of a module."""
    wanted: set[str] = field(default_factory=set)
    """Every name that the cell or its helpers may read, sent or not."""
    helper_reads: set[str] = field(default_factory=set)
    helper_writes: set[str] = field(default_factory=set)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each of these was left behind. The cell may not miss them."""
    warnings: list[str] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    definitions: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    originals: Graph = field(default_factory=Graph)
    """The objects that results may change in place."""
    files: list[Any] = field(default_factory=list)
    """The notebook's open files that the ranks write to as well."""
    draft: Draft | None = None


class Plan:
    """Making one raises UsageError if the cell needs something that cannot be sent."""

    def __init__(self, request: PackRequest) -> None:
        self.request = request
        self.packed = PackedVariables(draft=request.draft)
        self.sender = sending.ModuleSender(request.imports, request.namespace, request.context)
        self.held: Collection[int] = request.draft.held if request.draft else ()
        """The ids of the objects that kept ranks have in their latest form."""
        self.used: set[str] = set()
        """The variables that the cell gets, whether now or from an earlier kept cell."""
        self.variables: dict[str, Any] = {}
        self.module_edits: dict[ImportRecord, list[Edit]] = {}
        self.attributes = set(request.names.attributes)
        """The names of attributes in all the code that goes."""
        self.from_modules: dict[int, Route] = {}
        """What cannot be pickled but a rank gets by importing, such as `config.LOCK`, by its id."""
        self.from_libraries: dict[int, Route] = {}
        """The same for a library's objects, such as loguru's `logger`."""
        self._views: dict[int, Reduced] = {}
        self._has_nan = False
        self._queue: list[tuple[int, str, int, NameSet]] = []
        self._is_as_tried = True
        read = [*map(request.namespace.get, request.names.reads), request.payload.function]
        self.sender.need([*request.names.imports, *sending.modules_of(read)])
        self.pickler = self._new_trial()
        """The trial, and in the end the finished pickle."""
        self._write(self._make())

    @functools.cached_property
    def pickled(self) -> Collection[int]:
        """The ids of all that is in the finished pickle. This is slow, so it is done on demand."""
        return self.pickler.pickled_ids()

    def _make(self) -> Payload:
        """Try all that must go. Give the edits that go along."""
        request = self.request
        self._try_modules()
        self._want([*request.forced, *(request.draft.watched if request.draft else ())])
        for name, sure in request.names.reads.items():
            self._want([name], sure)
        self._try_payload()
        while True:
            self._try_variables(is_optional=False)
            edits = self._try_edits()
            edits.subclasses = self._try_subclasses()
            self._want(request.names.asked_for)
            self._try_variables(is_optional=True)
            self.packed.modules |= self.pickler.modules | request.names.imports
            if not self.sender.need(self.packed.modules):
                return edits
            self._discard_trial()  # More modules must go, and they may need more variables.
            self._try_modules()

    def _write(self, edits: Payload) -> None:
        """Pickle it all anew, unless the trial will do. The rest may need the modules."""
        values = [*self.variables.values(), *self.request.payload.args]
        self._views = shared_data.views(values, self.held)
        self._has_nan |= self.pickler.has_nan()
        # Views and NaNs keep their identity only if the pickler knows of them from its start.
        lacks_nans = self._has_nan and not self.pickler.names_nans
        if self._is_as_tried and not self._views and not lacks_nans:
            return
        entries = self._head().entries()
        for record in self.sender.sent_by_value():
            entries |= _globals_of(record)
        entries |= self._read_by_helpers()
        entries |= self.request.payload.entries() | self.variables | edits.entries()
        self.pickler = self._new_pickler()
        for key, value in entries.items():
            self.pickler.add(key, value)

    def _read_by_helpers(self) -> dict[str, Any]:
        """Give the variables that a `__setstate__` may read, with those that run no code first."""
        read = [item for item in self.variables.items() if item[0] in self.packed.helper_reads]
        return dict(sorted(read, key=lambda item: not issubclass(type(item[1]), _LOADS_PLAINLY)))

    # Trials

    def _new_pickler(self) -> Pickler:
        draft = self.request.draft
        views = self._views
        held_tensors = draft.tensors if draft else shared_data.HeldTensors({}, ())
        pickler = Pickler(self.request.namespace, draft.known if draft else None)
        pickler.shares_files = self.request.shares_files
        pickler.by_value = self.sender.by_value
        pickler.stand_in = lambda value: views.get(id(value)) or held_tensors.reduce(value)
        finders: dict[int, object] = {}
        for key, route in self.from_libraries.items():
            finders[key] = importing.find_in_library, route
        for key, route in self.from_modules.items():
            finders[key] = importing.find_in_users_module, route
        if self.held or finders or self._has_nan:
            pickler.refer(self.held, finders)
        return pickler

    def _new_trial(self) -> Pickler:
        self.from_modules = {}  # Else `_new_pickler` would let these objects pass as fit.
        is_fit = functools.partial(self._can_pickle, is_checked=True)
        self.from_modules = self.sender.made_by_import(is_fit)
        return self._new_pickler()

    def _discard_trial(self) -> None:
        """Keep what the trial has shown so far, and go on with an empty one."""
        self.packed.modules |= self.pickler.modules
        self.packed.definitions |= self.pickler.sent
        self._has_nan |= self.pickler.has_nan()
        self.pickler = self._new_trial()
        self._is_as_tried = False

    def _try(self, key: str, value: object, sure: NameSet = _NO_NAMES) -> Exception | None:
        """Add a value to the trial, and want the variables that its functions read."""
        self.pickler.functions.clear()
        try:
            self.pickler.add(key, value)
        except Exception as error:  # A __reduce__ may raise anything.
            diagnostics.note_error(error)
            self._discard_trial()
            return error
        for function in self.pickler.functions:
            used = facts.of_code(function.__code__)
            self.packed.helper_reads |= used.reads
            self.packed.helper_writes |= used.writes
            self.packed.modules |= used.imports
            self.attributes |= used.names
            if function.__name__ in _SHAPES_LOADING:
                self._is_as_tried = False  # The variables that it reads must be loaded first.
            self._want(used.reads, sure)
        return None

    def _why_unsendable(self, key: str, value: object, sure: NameSet = _NO_NAMES) -> str:
        """Try a value, and what can be done if it fails. Give the reason if nothing helps."""
        while error := self._try(key, value, sure):
            path, part = find_unpicklable.find(key.lstrip(":"), value, self._new_pickler)
            if isinstance(error, BuiltInKernel) or not self._leave_to_import(value, part):
                return _explain(key, path, part, error)
        return ""

    def _require(self, payload: Payload) -> None:
        for key, value in payload.entries().items():
            if reason := self._why_unsendable(key, value):
                raise UsageError(reason)

    def _leave_to_import(self, value: object, part: object) -> bool:
        """Have ranks import what cannot be pickled, if a module has it. Say whether one does."""
        if self.sender.need_owners([value, part]):
            self._discard_trial()
            self._try_modules()
            return True
        for candidate in (value, *walk.objects([value], 1000), part):
            route = self.sender.imported_objects.get(id(candidate))
            if route and not self._can_pickle(candidate):
                self.from_libraries[id(candidate)] = route
                self._discard_trial()
                return True
        return False

    def _can_pickle(self, value: object, *, is_checked: bool = False, most: int = 1 << 60) -> bool:
        """Say whether a value has a pickle, of at most this size.

        `is_checked` also refuses what would load wrongly. See `selection.check`.
        """
        pickler = self._new_pickler()
        if is_checked:
            pickler.stand_in = lambda part: selection.check(part, lambda _: False)
        try:
            pickler.dump(value)
        except Exception:  # A __reduce__ may raise anything.
            return False
        return sum(pickler.size) <= most

    # Modules

    def _head(self) -> Payload:
        """Give what a rank must have before it can load anything else."""
        draft = self.request.draft
        return Payload(
            import_conditions={r.name: r.conditions for r in self.sender.left_to_import()},
            imports=self.sender.library_imports(),
            modules=[record.module for record in self.sender.sent_by_value()],
            stale=draft.stale if draft else (),
            returned=draft.returned if draft else (),
        )

    def _try_modules(self) -> None:
        """Find the packages that cannot go by value. Refusing one may make another unfit."""
        self._require(self._head())
        while unfit := next(filter(self._is_unfit, self.sender.sent_by_value()), None):
            self.sender.refuse(unfit)
            self._discard_trial()
            self._require(self._head())
        self.packed.modules.update(self.sender.library_imports())

    def _is_unfit(self, record: ImportRecord) -> bool:
        """Add a module's globals to the trial, and say whether that has failed."""
        pickler = self.pickler
        usual = pickler.stand_in

        def check_first(value: object) -> Reduced | None:
            selection.check(value, pickler.is_by_value)
            return usual(value)

        self.attributes |= record.facts.names
        pickler.stand_in = check_first
        has_failed = any(self._try(key, value) for key, value in _globals_of(record).items())
        pickler.stand_in = usual
        return has_failed or bool(pickler.modules & self.sender.imported_later(record))

    # Variables

    def _want(self, names: Iterable[str], sure: NameSet = _NO_NAMES) -> None:
        """`sure` are the names that the cell is sure to have set when it reads these.

        In `f(); x = 1; f()`, `f` needs the notebook's `x`. So the earliest read is tried first.
        """
        for name in names:
            if name not in sure:
                self.packed.wanted.add(name)
                heapq.heappush(self._queue, (len(sure), name, id(sure), sure))

    def _try_variables(self, *, is_optional: bool) -> None:
        request = self.request
        while self._queue:
            _, name, _, sure = heapq.heappop(self._queue)
            if name in self.used or name in self.packed.dropped or not request.may_send(name):
                continue
            if not request.is_current(name):
                if reason := self._why_unsendable(name, request.namespace[name], sure):
                    # A cell that may set it first may not miss it, so then it only stays behind.
                    is_surely_read = name in request.names.certain or name in request.forced
                    if not is_optional and (is_surely_read or name not in request.names.binds):
                        raise UsageError(reason)
                    self.packed.dropped[name] = reason
                    continue
                self.variables[name] = request.namespace[name]
            self.used.add(name)

    # All else

    def _try_payload(self) -> None:
        """Try the function, its arguments and the settings. A setting does not stop the run."""
        state = self.request.payload.process_state
        if state and self._try(":process_state", state):
            for key in [key for key in state if not self._can_pickle(state[key])]:
                del state[key]
                self.packed.warnings.append(
                    f"The notebook's set-up of {key} cannot be pickled. Repeat it in the cell."
                )
        self._require(self.request.payload)

    def _try_edits(self) -> Payload:
        draft = self.request.draft
        payload = Payload()
        findings = self.sender.in_libraries
        if draft:
            findings, payload.library_undone = draft.newer_in_libraries(findings)
            payload.edits, unsent = editing.sendable(draft.edits, self._can_pickle)
            self._warn_of_unsent(unsent)
        edits = [importing.edit_that_sets(route, value) for route, value in findings.items()]
        payload.library_edits, unsent = editing.sendable(edits, self._can_pickle)
        for route in unsent:  # If the user's code does not assign it, it is the library's own.
            if route[-1].how == "attribute" and route[-1].key in self.sender.facts.stored:
                self._warn_of_unsent([route])
        self._choose_module_edits()
        # `packing` writes them again, with the copies that `ModuleSender.with_copies` adds.
        payload.module_edits = {r.name: edits for r, edits in self.module_edits.items() if edits}
        self._require(payload)
        return payload

    def _choose_module_edits(self) -> None:
        """A module that the cell does not name gets its edits too, if they are small."""
        self.module_edits = {}
        for record in self.sender.left_to_import():
            edits, unsent = editing.sendable(self.sender.edits(record), self._can_pickle)
            is_needed = self.sender.is_needed(record)
            variables = self.request.namespace.values()
            if unsent and (is_needed or any(value is record.module for value in variables)):
                self._warn_of_unsent(unsent)
            if is_needed or (edits and self._can_pickle(edits, most=sending.UNNEEDED_BYTES)):
                self.module_edits[record] = edits

    def _warn_of_unsent(self, routes: Iterable[Route]) -> None:
        for route in routes:
            self.packed.warnings.append(
                f"What the notebook assigned to `{parts.describe(route)}` cannot be pickled, so "
                "the ranks have the original. If they need it, assign it in the cell."
            )

    def _try_subclasses(self) -> list[type]:
        """If the code asks a class for its subclasses, those must exist in the rank too."""
        if "__subclasses__" not in self.attributes:
            return []
        known = self.request.draft.known.by_token if self.request.draft else {}
        definitions = known | self.packed.definitions | self.pickler.sent
        bases = [base for base in definitions.values() if isinstance(base, type)]
        family = walk.Walk(bases, type.__subclasses__, enters=self._can_pickle)
        subclasses = [kind for kind in family if kind not in bases]
        self._require(Payload(subclasses=subclasses))
        return subclasses


def _globals_of(record: ImportRecord) -> dict[str, object]:
    attributes = parts.read(record.module).attributes
    return {f"{record.name}:{name}": value for name, value in attributes.items()}


def _explain(key: str, path: str, part: object, error: Exception) -> str:
    """Say why a part of an entry cannot go to the ranks, and what to do."""
    if isinstance(error, BuiltInKernel):
        return (
            f"The {error} `{path}` was built in the notebook, where there is only one rank. "
            "It would act as that rank everywhere: create it in the cell."
        )
    way_out = "Create it in the cell"
    if key.isidentifier():
        way_out += f", or leave it behind with --skip {key}"
    if type(part).__module__.startswith(("kaggle_secrets", "google.colab")):
        way_out = "Read secrets in the notebook, and use the plain string in the cell"
    return f"{find_unpicklable.describe(path, part, error).rstrip('.')}.\n{way_out}."
