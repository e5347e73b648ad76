"""Sorts objects by how a change to one can be seen and repeated."""

from __future__ import annotations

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
from xla_magic.state import process_state
from xla_magic.state.pickle import definitions

T = TypeVar("T")


class Kind(enum.Enum):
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


def of(value: Any) -> Kind:
    kind = type(value)
    if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
        return Kind.VALUE
    if kind is dict or kind is list:
        return Kind.PLAIN
    if kind is types.FunctionType or issubclass(kind, type):
        return Kind.PLAIN if origins.is_users_definition(value) else Kind.VALUE
    found = _of_class(kind)
    if found is Kind.DATA and getattr(value.dtype, "hasobject", False):
        return Kind.OPAQUE
    may_be_own = found is Kind.OPAQUE or (found is Kind.PLAIN and not _holds_data(kind))
    if may_be_own and process_state.is_process_own(value):
        return Kind.VALUE
    return found


def is_a(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


@per_class
def has_users_pickling(kind: type) -> bool:
    """Say whether pickling an instance would run the user's own code."""
    users_classes = filter(origins.is_users_definition, kind.__mro__)
    return any(not _PICKLING_METHODS.isdisjoint(vars(base)) for base in users_classes)


@per_class
def _of_class(kind: type) -> Kind:
    if issubclass(kind, io.BytesIO):
        return Kind.OPAQUE
    if issubclass(kind, _VALUES) or kind.__module__ == "typing":
        return Kind.VALUE
    if issubclass(kind, _HOLDERS):
        return Kind.HOLDER
    if is_a(kind, "torch", "Tensor") or kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return Kind.DATA
    if kind is types.CellType or is_a(kind, "torch.nn", "Module"):
        return Kind.PLAIN
    if _is_plain(kind):
        return Kind.PLAIN
    # What is hashed by its value does not change.
    return Kind.OPAQUE if vars_of_class(kind, "__hash__") in (None, object.__hash__) else Kind.VALUE


@per_class
def _holds_data(kind: type) -> bool:
    return kind in _PLAIN_BASES or is_a(kind, "torch.nn", "Module")


def _is_plain(kind: type) -> bool:
    if str(kind.__module__).startswith("pandas."):  # Its attributes include caches of each other.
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
        (type(own) is types.BuiltinFunctionType and name == "__new__")
        or (type(own) in _NATIVE_METHODS and own.__objclass__ is base)
        for name, own in vars(base).items()
    )


def vars_of_class(kind: type, name: str) -> Any:
    """A class's attribute as it is stored, so that no descriptor or metaclass runs."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
