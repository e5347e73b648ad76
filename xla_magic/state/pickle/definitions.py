"""Pickling for the user's functions and modules, where cloudpickle's is not enough.

cloudpickle freezes a copy of a function's globals. Here a function is rebuilt on the rank's own
namespace or module, so it sees the rank's `device` and whatever the cell rebinds.
"""

import builtins
import functools
import importlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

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


def under_token(token: str, reduced: Reduced) -> Reduced:
    """Make a definition register itself when loaded."""
    make, arguments, *rest = reduced
    return _define, (token, make, arguments), *rest


def by_token(token: str) -> Reduced:
    return _look_up, (token,)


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


def _define(token: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    definitions = unpickling.current().definitions
    if token not in definitions.by_token:
        definitions.add(token, make(*arguments))
    return definitions.by_token[token]


def _look_up(token: str) -> Any:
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


def _fill_cache(cached: Any, state: tuple[dict[str, Any], object]) -> None:
    """Release 0.1 also stored the remembered calls. A cache starts without them."""
    vars(cached).update(state[0])
