"""Pickling for the notebook's functions and classes, where cloudpickle's is not enough.

cloudpickle freezes a copy of a function's globals. Here a function is rebuilt on the rank's own
namespace, so it sees the rank's `device` and whatever the cell rebinds.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import marshal
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from xla_magic.origins import is_users
from xla_magic.serialization import unpickling

Reduced = tuple[Any, ...]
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
_CACHED_FUNCTION = type(functools.lru_cache(len))


def reduce_function(function: FunctionType) -> Reduced:
    state = {name: getattr(function, name) for name in _ATTRIBUTES}
    return _function, (function.__code__, function.__closure__), state, None, None, _set_attributes


def reduce_library_function(function: FunctionType) -> Reduced | None:
    """A closure that a library made, such as a hook, must see that library's own globals."""
    name, path = (function.__globals__.get(key) or "" for key in ("__name__", "__file__"))
    module = sys.modules.get(name)
    if getattr(module, "__dict__", None) is not function.__globals__:
        return None
    if name == "__main__" or not path or is_users(path):
        return None
    make, arguments, *rest = reduce_function(function)
    return make, (*arguments, module), *rest


def untracked(reduced: Reduced) -> Reduced:
    """Strip a class's reduction of cloudpickle's tracking id.

    With it, two ranks in one process would share the class, and one rank's globals with it.
    """
    make, (*arguments, _, extra), (attributes, slots), *rest = reduced
    attributes.pop("__slotnames__", None)  # A cache that appears once an instance is pickled.
    return make, (*arguments, None, extra), (attributes, slots), *rest


def under_token(token: str, reduced: Reduced) -> Reduced:
    """Make a definition register itself when loaded, or update the one that is there."""
    make, arguments, *rest = reduced
    return _define, (token, make, arguments), *rest


def by_token(token: str) -> Reduced:
    return _look_up, (token,)


def reduce_module(module: ModuleType) -> Reduced | None:
    """cloudpickle imports only plain modules by name, and `torch.backends.cudnn` is a subclass."""
    if type(module) is ModuleType:
        return None
    if sys.modules.get(module.__name__) is module:
        return importlib.import_module, (module.__name__,)
    home, _, name = module.__name__.rpartition(".")
    parent = sys.modules.get(home)
    return (getattr, (parent, name)) if getattr(parent, name, None) is module else None


def reduce_wrapper(value: object) -> Reduced | None:
    """Code, closure cells, and the standard decorators whose results do not pickle."""
    if isinstance(value, CodeType):
        # cloudpickle drops the file name. Version 2 gives the same bytes for the same code.
        return marshal.loads, (marshal.dumps(value, 2),)
    if isinstance(value, CellType):
        try:
            return _cell, (), {"cell_contents": value.cell_contents}, None, None, _set_attributes
        except ValueError:
            return _cell, ()
    if isinstance(value, functools.cached_property):
        state = {"attrname": value.attrname}
        return type(value), (value.func,), state, None, None, _set_attributes
    if isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, FunctionType) and value.__module__ == "__main__":
        registry = vars(value).get("registry")
        if registry and value.__globals__ is vars(functools):
            return functools.singledispatch, (registry[object],), dict(registry), None, None, _fill
    return None


def _function(
    code: CodeType, closure: tuple[CellType, ...] | None, home: ModuleType | None = None
) -> FunctionType:
    namespace = vars(home) if home else unpickling.current().namespace
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, closure=closure)


def _define(token: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    definitions = unpickling.current().definitions
    if token not in definitions.by_token:
        definitions.add(token, make(*arguments))
    return definitions.by_token[token]


def _look_up(token: str) -> Any:
    return unpickling.current().definitions.by_token[token]


def _cell() -> CellType:
    return CellType()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _fill(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _set_attributes(target: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(target, name, value)
