"""The one pickler that all variables go through, so that what they share stays shared."""

import functools
import io
import math
import pickle
import secrets
import struct
import sys
from collections.abc import Callable, Collection, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from xla_magic import origins, stable
from xla_magic.integrations.integration import Reduced, set_attributes
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state import loggers, process_state
from xla_magic.state.code import facts
from xla_magic.state.pickle import (
    definitions,
    library_objects,
    open_files,
    rank_dependent_objects,
    tensors,
    unpickling,
)
from xla_magic.state.pickle.buffers import LARGE_BYTES, PickleBuffers
from xla_magic.state.pickle.unpickling import Definitions, FollowedGlobals

_NAN = pickle.BINFLOAT + struct.pack(">d", float("nan"))
_PROCESS = secrets.token_hex(6)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values one by one, noting the code and modules that they depend on.

    Args:
        namespace: Functions with these globals are rebuilt on the namespace where they arrive.
            It is None on the way back, where functions take a copy of their globals along.
        known: The definitions that the other side has.
    """

    def __init__(self, namespace: dict[str, Any] | None, known: Definitions | None = None) -> None:
        self._stream = io.BytesIO()
        self._large: list[memoryview] = []
        # With a method as its callback, it would be in a cycle which keeps big arrays alive.
        super().__init__(self._stream, 5, functools.partial(_is_in_band, self._large))
        self._namespace = namespace
        self._known = known or Definitions()
        self.stand_in: Callable[[object], Reduced | None] = lambda value: None
        """It is asked first how to pickle an object."""
        self.by_value: Collection[str] = ()
        """The packages of the user's that go along, so that the other side imports none of them."""
        self.shares_files = False
        """Whether the other side is on this machine."""
        self.sends_gradients = True
        self.names_nans = False
        self.sent: dict[str, Any] = {}
        """The definitions that went by value, by token."""
        self.functions: list[FunctionType] = []
        self.modules: set[str] = set()
        self.shared_files: list[Any] = []
        """The files that are open for writing, and that the other side opens too."""
        self.copied_files: list[Any] = []
        self.sizes: dict[Any, tuple[int, int]] = {}
        """What each entry has added to `size`, by its key."""
        self.spans: dict[Any, tuple[int, int]] = {}
        """Where each entry starts and ends in the stream."""

    def add(self, key: str | bytes, value: object) -> None:
        """Pickle an entry: its key, and then its value."""
        start, shared_before = self.size
        self.dump(key)
        self.dump(value)
        end, shared = self.size
        self.sizes[key] = end - start, shared - shared_before
        self.spans[key] = start, end

    @property
    def size(self) -> tuple[int, int]:
        """Bytes so far: in the stream, which each rank copies, and in buffers, which they share."""
        return self._stream.tell(), sum(view.nbytes for view in self._large)

    def buffers(self) -> PickleBuffers:
        return PickleBuffers([memoryview(self._stream.getvalue()), *self._large])

    def pickled_ids(self) -> Collection[int]:
        """Give the ids of all the objects that are in the pickle so far."""
        memo: dict[int, object] = self.memo.copy()
        return memo

    def has_nan(self) -> bool:
        return _NAN in self._stream.getvalue()

    def refer(self, held: Collection[int] = (), others: Mapping[int, object] | None = None) -> None:
        """Refer to some objects instead of pickling them. This is several times slower.

        `held` are the ids of objects that the other side has, and `others` says by id how it finds
        some more. Each NaN gets a name too, since as a key it equals only itself.
        """
        self.names_nans = True
        others = others or {}
        homes = {id(math.nan): "math"}
        if numpy := sys.modules.get("numpy"):
            homes[id(numpy.nan)] = "numpy"
        nans = []

        def name(value: object) -> object:
            key = id(value)
            if key in held:
                return hex(key)
            if type(value) is not float or value == value:
                return others.get(key)
            nans.append(value)  # Its id must stay its own.
            return "nan", homes.get(key) or hex(key)

        self.persistent_id: Callable[[object], object] = name

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if reduced := self.stand_in(value) or definitions.reduce_wrapper(value, self.is_by_value):
            return reduced
        if issubclass(kind, ModuleType):
            self.modules.add(value.__name__)
            if self._goes_along(value):
                return definitions.reduce_to_empty_module(value)
            return definitions.reduce_module(value) or NotImplemented
        if issubclass(kind, type | FunctionType):
            if name := stable.name_at(value.__module__, value.__qualname__):
                return stable.find, (name,)
            return self.reduce_definition(value)
        if kind is definitions.CACHED_FUNCTION:
            return self.reduce_definition(value)
        home = value.__self__ if kind is BuiltinFunctionType else None
        if isinstance(home, ModuleType) and getattr(home, value.__name__, value) is not value:
            return _as_first_imported, (home, value.__name__)
        reduced = tensors.reduce(value, with_gradient=self.sends_gradients)
        reduced = reduced or library_objects.reduce(value)
        if reduced is None and self.shares_files:
            reduced = library_objects.reduce_mapped_file(value)
        if reduced is None and self._namespace is not None:
            reduced = self._reduce_for_rank(value)
        return reduced or library_objects.reduce_attribute_dict(value) or NotImplemented

    def is_by_value(self, definition: object) -> bool:
        name = str(getattr(definition, "__module__", None))
        return name == "__main__" or name.partition(".")[0] in self.by_value

    def reduce_definition(self, value: Any) -> Any:
        if token := self._known.token_of(value):
            return definitions.look_up, (token,)
        reduced = None
        is_users = True
        if isinstance(value, FunctionType):
            reduced, is_users = self._reduce_function(value)
        elif isinstance(value, type) and self._is_new_class(value):
            reduced = definitions.reduce_class(value)
        elif self.is_by_value(value):
            reduced = definitions.reduce_cached(value)
        if reduced is None:
            self.modules.add(str(value.__module__))
            return super().reducer_override(value)
        if not is_users:
            return reduced
        token = self.new_token(value)
        self.sent[token] = value
        make, arguments, *rest = reduced
        return definitions.define, (token, make, arguments), *rest

    def new_token(self, definition: Any) -> str:
        return token_for(definition)

    def _goes_along(self, module: ModuleType) -> bool:
        name = module.__name__
        is_loaded = sys.modules.get(name) is module and vars(module).get("__file__")
        return bool(is_loaded) and name.partition(".")[0] in self.by_value

    def _is_new_class(self, kind: type) -> bool:
        if self.is_by_value(kind):
            return True
        reduced = super().reducer_override(kind)
        return reduced is not NotImplemented and len(reduced) > 2

    def _reduce_function(self, function: FunctionType) -> tuple[Reduced | None, bool]:
        """Say how to rebuild it, or None if it goes by name, and whether it is the user's."""
        its_globals = function.__globals__
        if its_globals is self._namespace:
            self.functions.append(function)
            return definitions.reduce_function(function), True
        if isinstance(its_globals, FollowedGlobals) and self._namespace is not None:
            self.functions.append(function)
            held = its_globals.held(facts.of_code(function.__code__).reads - {*GIVEN_NAMES})
            make, arguments, state, *_ = definitions.reduce_function(function, its_globals)
            return (make, arguments, (state, held), None, None, _set_with_globals), True
        home = definitions.home_of(function)
        if home and self._goes_along(home):
            return definitions.reduce_function(function, home), True
        is_named = super().reducer_override(function) is NotImplemented
        # One that took the name of a library's function would be found there, as the original.
        is_patch = home and self._namespace is not None and _is_users_patch(function, home)
        if is_named and not is_patch and not self.is_by_value(function):
            return None, False
        if home and vars(home).get("__file__"):
            return definitions.reduce_function(function, home), False
        return self._dynamic_function_reduce(function), False

    def _reduce_for_rank(self, value: Any) -> Reduced | None:
        if open_files.is_two_way(value) and value not in (sys.stdout, sys.stderr):
            reduced = open_files.reduce(value) if self.shares_files else None
            files = self.shared_files if reduced else self.copied_files
            files.append(value)
            return reduced
        reduced = process_state.reduce_singleton(value) or loggers.reduce(value)
        return reduced or rank_dependent_objects.reduce_for_rank(value)


def token_for(definition: object) -> str:
    return f"{_PROCESS}:{id(definition)}"


def _is_users_patch(function: FunctionType, home: ModuleType) -> bool:
    return function.__module__ != home.__name__ and origins.is_users_module(home)


def _set_with_globals(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    set_attributes(function, state[0])
    function.__globals__.update(state[1])


def _as_first_imported(module: ModuleType, name: str) -> Any:
    """Give a library's function that the notebook has replaced, and still calls."""
    route = ("module", module.__name__), ("attribute", name)
    return unpickling.current().originals.get(route) or getattr(module, name)


def _is_in_band(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    view = buffer.raw()
    if view.nbytes >= LARGE_BYTES:
        large.append(view)
    return view.nbytes < LARGE_BYTES
