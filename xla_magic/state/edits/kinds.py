"""Sorts objects by how a change to one can be seen and repeated."""

import collections
import enum
import functools
import io
import logging
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from xla_magic import origins
from xla_magic.integrations import registry
from xla_magic.integrations.integration import is_a as is_a
from xla_magic.state import process_state
from xla_magic.state.pickle import definitions

T = TypeVar("T")


class ObjectKind(enum.Enum):
    VALUE = enum.auto()
    """It cannot change, or each process has its own."""
    HOLDER = enum.auto()
    """It cannot change, but what it holds can: a tuple, a bound method."""
    PLAIN = enum.auto()
    """All of its state is in its attributes and items."""
    DATA = enum.auto()
    """A tensor or an array."""
    OPAQUE = enum.auto()
    """Only its pickle shows its state."""


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), range})
"""An atom is a value that holds no other object."""
CONTAINERS = (dict, list, set, collections.deque)
_HOLDERS = (
    tuple,
    frozenset,
    types.MethodType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
    definitions.CACHED_FUNCTION,
)
_VALUES = (
    enum.Enum,
    types.ModuleType,
    types.CodeType,
    types.BuiltinFunctionType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    logging.Logger,
    logging.Handler,
    io.TextIOWrapper,
    io.BufferedIOBase,
)
_PICKLING_METHODS = frozenset(
    ["__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"]
)
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_PLAIN_BASES = {
    object,
    *CONTAINERS,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
}


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=4096)(function)


def of(value: Any) -> ObjectKind:
    cls = type(value)
    if cls is dict or cls is list:
        return ObjectKind.PLAIN
    if is_plain_key(value):
        return ObjectKind.VALUE
    if cls is types.FunctionType or issubclass(cls, type):
        return ObjectKind.PLAIN if origins.is_users_definition(value) else ObjectKind.VALUE
    kind = of_class(cls)
    if kind is ObjectKind.DATA and getattr(value.dtype, "hasobject", False):
        return ObjectKind.OPAQUE
    may_be_singleton = kind is ObjectKind.OPAQUE or (
        kind is ObjectKind.PLAIN and not _holds_data(cls)
    )
    if may_be_singleton and process_state.is_singleton(value):
        return ObjectKind.VALUE
    return kind


def can_change(value: object) -> bool:
    return of(value) is not ObjectKind.VALUE


def is_plain_key(value: Any) -> bool:
    """Say whether it is an atom or a tuple of atoms, which means the same in every process."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


def is_code(value: object) -> bool:
    """Say whether it is a class, a function or a module."""
    return issubclass(type(value), type | types.FunctionType | types.ModuleType)


def is_tensor(value: object) -> bool:
    return is_a(type(value), "torch", "Tensor")


def is_model(value: object) -> bool:
    return is_a(type(value), "torch.nn", "Module")


def is_on_device(value: Any) -> bool:
    return is_tensor(value) and not (value.is_cpu or value.is_meta)


@per_class
def has_users_pickling(kind: type) -> bool:
    """Say whether pickling an instance would run the user's own code."""
    users_classes = filter(origins.is_users_definition, kind.__mro__)
    return any(not _PICKLING_METHODS.isdisjoint(vars(base)) for base in users_classes)


@per_class
def of_class(kind: type) -> ObjectKind:
    if issubclass(kind, io.BytesIO):
        return ObjectKind.OPAQUE
    if issubclass(kind, _VALUES) or kind.__module__ == "typing":
        return ObjectKind.VALUE
    if issubclass(kind, _HOLDERS):
        return ObjectKind.HOLDER
    if is_a(kind, "torch", "Tensor") or kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return ObjectKind.DATA
    if kind is types.CellType or is_a(kind, "torch.nn", "Module"):
        return ObjectKind.PLAIN
    if _is_plain(kind):
        return ObjectKind.PLAIN
    # What is hashed by its value does not change.
    return (
        ObjectKind.OPAQUE
        if vars_of_class(kind, "__hash__") in (None, object.__hash__)
        else ObjectKind.VALUE
    )


@per_class
def _holds_data(kind: type) -> bool:
    return kind in _PLAIN_BASES or is_a(kind, "torch.nn", "Module")


def _is_plain(kind: type) -> bool:
    if str(kind.__module__).partition(".")[0] in registry.OPAQUE_PACKAGES:
        return False
    written_in_python = [base for base in kind.__mro__ if base not in _PLAIN_BASES]
    if not all(map(_has_no_native_state, written_in_python)):
        return False
    return issubclass(kind, CONTAINERS) or not any(
        {"__reduce__", "__reduce_ex__"} & vars(base).keys() for base in written_in_python
    )


def _has_no_native_state(base: type) -> bool:
    if base.__module__ == "typing":
        return True
    is_heap_type = base.__flags__ & 1 << 9
    return bool(is_heap_type) and not any(
        (type(member) is types.BuiltinFunctionType and name == "__new__")
        or (type(member) in _NATIVE_METHODS and member.__objclass__ is base)
        for name, member in vars(base).items()
    )


def vars_of_class(kind: type, name: str) -> Any:
    """Give a class's attribute as it is stored, so that no descriptor or metaclass runs."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
