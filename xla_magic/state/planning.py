"""The first phase of packing: finds out what has to go to the ranks, and in what form.

Only pickling a value shows what it needs. A function reads more variables, an instance needs its
module, and a lock cannot go at all. But nothing can be taken back out of a pickle. So the plan is
made on a *trial* pickle. When a value fails there, the plan notes what to do about it, such as to
import its module in the rank, and goes on with a new trial. `packing` then writes the plan out.
Usually nothing fails, and then the trial is the finished pickle.
"""

import functools
import heapq
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from xla_magic import diagnostics
from xla_magic.errors import UsageError
from xla_magic.integrations.integration import Reduced
from xla_magic.state import find_unpicklable
from xla_magic.state.code import facts
from xla_magic.state.code.names import NameSet
from xla_magic.state.edits import editing, kinds, parts, walk
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.parts import Route
from xla_magic.state.modules import importing, selection, sending
from xla_magic.state.modules.import_log import ImportRecord
from xla_magic.state.pack_request import PackedVariables, PackRequest
from xla_magic.state.payload import Field, Global, Key, Payload, Stream
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.rank_dependent_objects import BuiltInKernel

_NO_NAMES = NameSet()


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
        self._payload = request.payload
        self._edits = Payload()
        self._subclasses: list[type] = []
        self._views: dict[int, Reduced] = {}
        self._has_nan = False
        self._queue: list[tuple[int, str, int, NameSet]] = []
        self._tried_ids: set[int] = set()
        read = [request.namespace.get(name) for name in request.names.reads]
        self.sender.need(
            [*request.names.imports, *sending.modules_of([*read, self._payload.function])]
        )
        self.trial = self._new_trial()
        self.is_as_tried = True
        self._make()

    def entries(self) -> Iterator[tuple[Key, object]]:
        """Give all that is to be written. The modules come first, since the rest may need them."""
        yield from self._head().entries()
        for record in self.sender.sent_by_value():
            yield from _globals_of(record)
        yield from self._payload.entries()
        yield from self.variables.items()
        yield from self._edits.entries()
        yield from Payload(loaded_only=self._subclasses).entries()

    def new_pickler(self) -> Pickler:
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

    def _make(self) -> None:
        request = self.request
        self._try_modules()
        self._want([*request.forced, *(request.draft.watched if request.draft else ())])
        for name, sure in request.names.reads.items():
            self._want([name], sure)
        self._try_payload()
        while True:
            self._try_variables(is_optional=False)
            self._try_edits()
            self._try_subclasses()
            self._want([*request.names.asked_for, *self._results_within_others()])
            self._try_variables(is_optional=True)
            self.packed.modules |= self.trial.pickler.modules | request.names.imports
            if not self.sender.need(self.packed.modules):
                break
            self._discard_trial()  # More modules must go, and they may need more variables.
            self._try_modules()
        values = [*self.variables.values(), *request.payload.args]
        self._views = shared_data.views(values, lambda whole: id(whole) in self.held)
        self._has_nan |= self.trial.pickler.has_nan()
        # Views and NaNs keep their identity only if the pickler knows of them from its start.
        if self._views or (self._has_nan and not self.trial.pickler.names_nans):
            self.is_as_tried = False

    # Trials

    def _new_trial(self) -> Stream:
        self.from_modules = {}  # Else `new_pickler` would let these objects pass as fit.
        is_fit = functools.partial(self._can_pickle, is_checked=True)
        self.from_modules = self.sender.made_by_import(is_fit)
        return Stream(self.new_pickler())

    def _discard_trial(self) -> None:
        """Keep what the trial has shown so far, and go on with an empty one."""
        pickler = self.trial.pickler
        self.packed.modules |= pickler.modules
        self.packed.definitions |= pickler.sent
        self._has_nan |= pickler.has_nan()
        self._tried_ids.update(pickler.pickled_ids())
        self.trial = self._new_trial()
        self.is_as_tried = False

    def _try(self, key: Key, value: object, sure: NameSet = _NO_NAMES) -> Exception | None:
        """Add a value to the trial, and want the variables that its functions read."""
        functions = self.trial.pickler.functions
        known = len(functions)
        try:
            self.trial.add(key, value)
        except Exception as error:  # A __reduce__ may raise anything.
            diagnostics.note_error(error)
            self._discard_trial()
            return error
        for function in functions[known:]:
            used = facts.of_code(function.__code__)
            self.packed.helper_reads |= used.reads
            self.packed.helper_writes |= used.writes
            self.packed.modules |= used.imports
            self.attributes |= used.names
            self._want(used.reads, sure)
        return None

    def _why_unsendable(self, key: str | Field, value: object, sure: NameSet = _NO_NAMES) -> str:
        """Try a value, and what can be done if it fails. Give the reason if nothing helps."""
        while error := self._try(key, value, sure):
            name = key.name if isinstance(key, Field) else key
            path, part = find_unpicklable.find(name, value, lambda: Pickler(self.request.namespace))
            if isinstance(error, BuiltInKernel) or not self._leave_to_import(value, part):
                variable = key if isinstance(key, str) else ""
                return find_unpicklable.explain(path, part, error, variable)
        return ""

    def _require(self, payload: Payload) -> None:
        for key, value in payload.entries():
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
            is_new = id(candidate) not in self.from_libraries
            if route and is_new and not self._can_pickle(candidate):
                self.from_libraries[id(candidate)] = route
                self._discard_trial()
                return True
        return False

    def _size(self, value: object, *, is_checked: bool = False) -> int | None:
        """Give the size of a value's own pickle, or None if it has none.

        `is_checked` also refuses what would load wrongly. See `selection.check`.
        """
        pickler = self.new_pickler()
        if is_checked:
            pickler.stand_in = lambda part: selection.check(part, lambda _: False)
        try:
            pickler.dump(value)
        except Exception:  # A __reduce__ may raise anything.
            return None
        return sum(pickler.size)

    def _can_pickle(self, value: object, *, is_checked: bool = False) -> bool:
        return self._size(value, is_checked=is_checked) is not None

    # Modules

    def _head(self) -> Payload:
        draft = self.request.draft
        return Payload(
            import_conditions={r.name: r.conditions for r in self.sender.left_to_import()},
            imports=self.sender.library_imports(),
            loaded_only=[record.module for record in self.sender.sent_by_value()],
            stale=draft.stale if draft else (),
            returned=draft.returned if draft else (),
        )

    def _try_modules(self) -> None:
        """Find the packages that cannot go by value. Refusing one may make another unfit."""
        while True:
            self._require(self._head())
            unfit = next(filter(self._is_unfit, self.sender.sent_by_value()), None)
            if unfit is None:
                break
            self.sender.refuse(unfit)
            self._discard_trial()
        self.packed.modules.update(self.sender.library_imports())

    def _is_unfit(self, record: ImportRecord) -> bool:
        """Add a module's globals to the trial, and say whether that has failed."""
        pickler = self.trial.pickler
        usual = pickler.stand_in

        def check_first(value: object) -> Reduced | None:
            selection.check(value, pickler.is_by_value)
            return usual(value)

        self.attributes |= record.facts.names
        pickler.stand_in = check_first
        has_failed = any(self._try(key, value) for key, value in _globals_of(record))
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
            if not (request.draft and request.draft.is_current(name)):
                if reason := self._why_unsendable(name, request.namespace[name], sure):
                    # A cell that may set it first may not miss it, so then it only stays behind.
                    is_surely_read = name in request.names.certain or name in request.forced
                    if not is_optional and (is_surely_read or name not in request.names.binds):
                        raise UsageError(reason)
                    self.packed.dropped[name] = reason
                    continue
                self.variables[name] = request.namespace[name]
            self.used.add(name)

    def _results_within_others(self) -> list[str]:
        """Name the results that the cell gets inside another variable, as in `train(*args)`."""
        namespace = self.request.namespace
        unsent = {*self.request.results} - self.used - self.request.names.binds
        names = [name for name in unsent if kinds.can_change(namespace.get(name))]
        if names:
            self._tried_ids.update(self.trial.pickler.pickled_ids())
        return [name for name in names if id(namespace[name]) in self._tried_ids]

    # All else

    def _try_payload(self) -> None:
        """Try the function, its arguments and the settings. A setting does not stop the run."""
        state = dict(self._payload.process_state)
        if state and self._try(Field("process_state"), state):
            for key in [key for key in state if not self._can_pickle(state[key])]:
                del state[key]
                self.packed.warn(
                    f"The notebook's set-up of {key} cannot be pickled. Repeat it in the cell."
                )
            self._require(Payload(state))
        self._require(replace(self._payload, process_state={}))
        self._payload = replace(self._payload, process_state=state)

    def _try_edits(self) -> None:
        draft = self.request.draft
        payload = self._edits = Payload()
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
        payload.loaded_only = list(filter(None, self.module_edits.values()))
        self._require(payload)

    def _choose_module_edits(self) -> None:
        """A module that the cell does not name gets its edits too, if they are small."""
        self.module_edits = {}
        for record in self.sender.left_to_import():
            edits, unsent = editing.sendable(self.sender.edits(record), self._can_pickle)
            is_needed = self.sender.is_needed(record)
            variables = self.request.namespace.values()
            if unsent and (is_needed or any(value is record.module for value in variables)):
                self._warn_of_unsent(unsent)
            if is_needed or (edits and (self._size(edits) or 0) <= sending.UNNEEDED_BYTES):
                self.module_edits[record] = edits

    def _warn_of_unsent(self, routes: Iterable[Route]) -> None:
        for route in routes:
            self.packed.warn(
                f"What the notebook assigned to `{parts.describe(route)}` cannot be pickled, so "
                "the ranks have the original. If they need it, assign it in the cell."
            )

    def _try_subclasses(self) -> None:
        """If the code asks a class for its subclasses, those must exist in the rank too."""
        if "__subclasses__" not in self.attributes:
            return
        known = self.request.draft.known.by_token if self.request.draft else {}
        definitions = known | self.packed.definitions | self.trial.pickler.sent
        bases = [base for base in definitions.values() if isinstance(base, type)]
        family = walk.Walk(bases, type.__subclasses__, enters=self._can_pickle)
        self._subclasses = [kind for kind in family if kind not in bases]
        self._require(Payload(loaded_only=self._subclasses))


def _globals_of(record: ImportRecord) -> Iterator[tuple[Global, object]]:
    for name, value in parts.read(record.module).attributes.items():
        yield Global(record.name, name), value
