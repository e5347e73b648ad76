"""Pickling for the user's functions, classes and modules, where cloudpickle's is not enough.

cloudpickle freezes a copy of a function's globals. Here a function is rebuilt on the rank's own
namespace or module, so it sees the rank's `device` and whatever the cell rebinds. A class is
rebuilt so that none of the code that made it runs again.
"""

import abc
import builtins
import enum
import functools
import importlib
import importlib.util
import itertools
import marshal
import os
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType, new_class
from typing import Any, TypeVar

from cloudpickle import cloudpickle

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.integrations.integration import Reduced, set_attributes
from xla_magic.state.pickle import unpickling
from xla_magic.state.pickle.buffers import PickleBuffers

_ATTRIBUTES = (
    "__code__",
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)
_PLAIN_METACLASSES = (type, abc.ABCMeta, enum.EnumMeta)
_ENUMS_OWN = ("_name_", "__objclass__", "_sort_order_", "_inverted_")
CACHED_FUNCTION = type(functools.lru_cache(len))


def home_of(function: FunctionType) -> ModuleType | None:
    """Give the imported module whose globals a function has."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


def reduce_function(function: FunctionType, home: object = None) -> Reduced:
    """`home` is its module or its globals. Without one, it gets the namespace where it arrives."""
    state = {name: getattr(function, name) for name in _ATTRIBUTES}
    arguments = function.__code__, function.__closure__, home
    return _function, arguments, state, None, None, set_attributes


def by_token_or_name(token: str, definition: Any, code: bytes) -> Reduced:
    """Refer to a definition in a result, which another kernel may load. `code` is a last resort."""
    return _find, (token, definition.__module__, definition.__qualname__, code)


def reduce_module(module: ModuleType) -> Reduced | None:
    """cloudpickle imports only plain modules by name, and `torch.backends.cudnn` is a subclass."""
    if type(module) is ModuleType:
        return None
    if sys.modules.get(module.__name__) is module:
        return importlib.import_module, (module.__name__,)
    home, _, name = module.__name__.rpartition(".")
    parent = sys.modules.get(home)
    return (getattr, (parent, name)) if getattr(parent, name, None) is module else None


def reduce_to_empty_module(module: ModuleType) -> Reduced:
    """Pickle a module so that it arrives empty among the imported ones. Its code does not run."""
    attributes = vars(module)
    parent = sys.modules.get(module.__name__.rpartition(".")[0])
    folders = list(attributes["__path__"]) if "__path__" in attributes else None
    return _empty_module, (module.__name__, attributes["__file__"], folders, parent)


def reduce_wrapper(value: Any, is_by_value: Callable[[object], bool]) -> Reduced | None:
    """Pickle code, closure cells, and what those standard decorators give that pickle refuses."""
    kind = type(value)
    if kind is CodeType:
        # cloudpickle drops the file name. Version 2 gives the same bytes for the same code.
        return marshal.loads, (marshal.dumps(value, 2),)
    if kind is CellType:
        try:
            return _cell, (), {"cell_contents": value.cell_contents}, None, None, set_attributes
        except ValueError:
            return _cell, ()
    if issubclass(kind, functools.cached_property):
        return kind, (value.func,), {"attrname": value.attrname}, None, None, set_attributes
    if kind is TypeVar and is_by_value(value):
        options = {n: getattr(value, f"__{n}__") for n in ("bound", "covariant", "contravariant")}
        return functools.partial(TypeVar, **options), (value.__name__, *value.__constraints__)
    is_wrapper = kind is FunctionType and value.__globals__ is vars(functools)
    if is_wrapper and is_by_value(value) and (registry := vars(value).get("registry")):
        return functools.singledispatch, (registry[object],), dict(registry), None, None, _fill
    return None


def _function(code: CodeType, closure: tuple[CellType, ...] | None, home: Any) -> FunctionType:
    if home is None:
        home = unpickling.current().namespace
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, closure=closure)


def _empty_module(name: str, path: str, folders: list[str] | None, parent: object) -> ModuleType:
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(
            name, path, submodule_search_locations=folders
        )
        if not os.path.exists(path):  # Another host has the file in another place.
            with suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(name) or spec
        sys.modules[name] = importlib.util.module_from_spec(spec) if spec else ModuleType(name)
        if parent is not None:
            vars(parent).setdefault(name.rpartition(".")[2], sys.modules[name])
    return sys.modules[name]


def define(token: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Make a definition and register it under its token, unless this side has it."""
    definitions = unpickling.current().definitions
    if token not in definitions.by_token:
        definitions.add(token, make(*arguments))
    return definitions.by_token[token]


def look_up(token: str) -> Any:
    return unpickling.current().definitions.by_token[token]


def _find(token: str, module: str, name: str, code: bytes) -> Any:
    context = unpickling.current()
    if token in context.definitions.by_token:
        return context.definitions.by_token[token]
    first, *rest = name.split(".")
    with suppress(ImportError, KeyError, AttributeError):
        home = context.namespace if module == "__main__" else vars(importlib.import_module(module))
        return functools.reduce(getattr, rest, home[first])
    if not code:
        where = "Run the cell that defines it" if module == "__main__" else f"Put {module} back"
        raise NameError(f"it needs `{name}`. {where}, and try again.")
    context.definitions.add(token, next(context.unpack(PickleBuffers([memoryview(code)]))))
    return context.definitions.by_token[token]


def _cell() -> CellType:
    return CellType()


def _fill(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def reduce_cached(cached: Any) -> Reduced:
    attributes = {name: part for name, part in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.cache_parameters(),), (attributes, []), None, None, _fill_cache


def _cached(parameters: dict[str, Any]) -> Any:
    """Make an empty cache. Its function comes later, since that may refer to the cache."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return cached.__wrapped__(*args, **kwargs)

    cached: Any = functools.lru_cache(**parameters)(call)
    return cached


def _fill_cache(cached: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    """Only the files of release 0.1 hold remembered calls."""
    attributes, calls = state
    for args, kwargs, result in calls:
        cached.__wrapped__ = lambda *_, result=result, **__: result
        cached(*args, **kwargs)
    vars(cached).update(attributes)


def is_rebuilt_exactly(kind: type) -> bool:
    """Say no if a library takes part in making this class, and may keep notes of it elsewhere."""
    metaclass = next(itertools.filterfalse(origins.is_users_definition, type.mro(type(kind))))
    hooked = [
        base
        for base in kind.__mro__[1:-1]
        if "__init_subclass__" in vars(base) and not origins.is_users_definition(base)
    ]
    return (metaclass in _PLAIN_METACLASSES or metaclass.__module__ == "typing") and all(
        base.__module__ == "typing" for base in hooked
    )


def reduce_class(kind: Any) -> Reduced:
    """Pickle a class without cloudpickle's id, by which two ranks in a process would share it."""
    make, all_arguments, (attributes, slots), *_, fill = cloudpickle._dynamic_class_reduce(kind)
    *arguments, _, extra = all_arguments
    attributes.pop("__slotnames__", None)  # A cache that appears once an instance is pickled.
    members = {}
    if issubclass(kind, enum.Enum):
        arguments[3] = {name: member.value for name, member in kind.__members__.items()}
        for name, member in kind.__members__.items():
            members[name] = {k: v for k, v in vars(member).items() if k not in _ENUMS_OWN}
            attributes.pop(name, None)
        attributes.pop("_hashable_values_", None)
        made: Reduced = make, (*arguments, None, extra)
    else:
        metaclass, name, bases, first = arguments
        if "__slots__" in vars(kind) and not issubclass(kind, tuple):  # NamedTuple sets its own.
            first = first | {"__slots__": vars(kind)["__slots__"]}
        made = _class, (metaclass, name, bases, first)
    state = fill, attributes, slots, members
    return _quietly, (kind.__bases__, *made), state, None, None, _fill_class


def _quietly(bases: tuple[type, ...], make: Any, arguments: tuple[Any, ...]) -> Any:
    """Make a class without the user's `__init_subclass__`. What that did is sent along."""
    known = unpickling.current().definitions
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and known.token_of(ancestor)
    }
    for ancestor in hooks:
        type.__delattr__(ancestor, "__init_subclass__")
    try:
        return make(*arguments)
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def _class(metaclass: Any, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> Any:
    known = unpickling.current().definitions
    library: Any = next(base for base in type.mro(metaclass) if not known.token_of(base))
    if library is metaclass:
        return new_class(name, bases, {"metaclass": metaclass}, lambda ns: ns.update(attributes))
    kind = library.__new__(metaclass, name, bases, attributes)
    library.__init__(kind, name, bases, attributes)
    return kind


def _fill_class(
    kind: Any, state: tuple[Any, dict[str, Any], Any, dict[str, dict[str, Any]]]
) -> None:
    fill, attributes, slots, members = state
    fill(kind, (attributes, slots))
    for name, fields in members.items():
        vars(kind[name]).update(fields)
