"""Pickling for objects whose own would fail, or would lose something without an error."""

import ctypes
import mmap
import sys
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.integrations import registry
from xla_magic.integrations.integration import Reduced, is_a
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.buffers import LARGE_BYTES

_OWN_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"}


def reduce(value: Any) -> Reduced | None:
    kind = type(value)
    numpy = sys.modules.get("numpy")
    if numpy and kind is numpy.ndarray:
        return _reduce_array(numpy, value)
    if is_a(kind, "torch.optim", "Optimizer"):
        return _reduce_optimizer(value)
    if is_a(kind, "multiprocessing.managers", "BaseProxy"):
        make, (*arguments, options) = value.__reduce__()
        return make, (*arguments, {**options, "authkey": bytes(value._authkey)})
    return registry.reduce(value) or _reduce_marker(value)


def _reduce_array(numpy: Any, array: Any) -> Reduced | None:
    """NumPy puts only contiguous arrays of plain numbers out of band by itself."""
    if array.nbytes < LARGE_BYTES or array.dtype.hasobject:
        return None
    if array.dtype.kind in "mM":
        return numpy.ndarray.view, (array.view("i8"), array.dtype)
    return None if array.flags.forc else (numpy.asarray, (numpy.ascontiguousarray(array),))


def _reduce_marker(value: Any) -> Reduced | None:
    """A library's object with no state, such as `dataclasses.MISSING`, is compared by identity."""
    kind: Any = type(value)
    if kind.__new__ is not object.__new__ or not kind.__dictoffset__:
        return None
    if object.__getattribute__(value, "__dict__") or origins.is_users_definition(kind):
        return None
    home = sys.modules.get(kind.__module__)
    for name, member in getattr(home, "__dict__", {}).items():
        if member is value:
            return getattr, (home, name)
    return None


def unsent(value: Any) -> tuple[str, ...]:
    """Name the attributes that stay behind. A scheduler wraps `step` only to give a warning."""
    is_optimizer = is_a(type(value), "torch.optim", "Optimizer")
    if is_optimizer and hasattr(vars(value).get("step"), "_wrapped_by_lr_sched"):
        return ("step",)
    return ()


def reduce_mapped_file(value: Any) -> Reduced | None:
    """Pickle a np.memmap for a rank that has the file too. NumPy's own pickle is a copy."""
    if not is_a(type(value), "numpy", "memmap") or value.mode in (None, "c"):
        return None
    whole = value
    while not isinstance(whole.base, mmap.mmap | None):
        whole = whole.base
    if whole.base is None or not _still_has_its_file(whole):
        return None
    if whole is not value:
        return shared_data.reduce_view(value, whole)
    mode = "r" if value.mode == "r" else "r+"
    order = "C" if value.flags.c_contiguous else "F"
    return type(value), (value.filename, value.dtype, mode, value.offset, value.shape, order)


def _still_has_its_file(whole: Any) -> bool:
    """The name may be gone by now, or be another file's."""
    start = ctypes.string_at(whole.ctypes.data, min(whole.nbytes, 1 << 16))
    with suppress(OSError), open(whole.filename or "", "rb") as file:
        file.seek(whole.offset)
        return file.read(len(start)) == start
    return False


def _reduce_optimizer(optimizer: Any) -> Reduced | None:
    """torch keeps three attributes, and drops the hooks and all that a subclass has added."""
    base = sys.modules["torch.optim"].Optimizer
    if type(optimizer).__getstate__ is not base.__getstate__ or hasattr(optimizer, "process_group"):
        return None
    make, arguments, torchs_state, *_ = optimizer.__reduce_ex__(5)
    state = vars(optimizer) | torchs_state
    return make, arguments, {name: state[name] for name in state if name not in unsent(optimizer)}


def reduce_attribute_dict(value: Any) -> Reduced | None:
    """Pickle a home-made configuration object, which pickle alone breaks.

    One with a `__getattr__` is asked for `__setstate__` while it is still empty, and one that is
    its own `__dict__` comes apart into two dictionaries.
    """
    kind: type = type(value)
    if not (issubclass(kind, dict) or hasattr(kind, "__getattr__")):
        return None
    bases = [base for base in kind.__mro__ if base not in (dict, object)]
    # A class with a built-in base, or with pickling of its own, has state that is not seen here.
    if not bases or any(_OWN_PICKLING & vars(base).keys() for base in bases):
        return None
    if kind.__new__ not in (dict.__new__, object.__new__) or not kind.__dictoffset__:
        return None
    attributes = object.__getattribute__(value, "__dict__")
    if attributes is not value and not hasattr(kind, "__getattr__"):
        return None
    items = dict(dict.items(value)) if issubclass(kind, dict) else None
    return _empty, (kind,), (items, None if attributes is value else attributes), None, None, _fill


def _empty(kind: Any) -> Any:
    return kind.__new__(kind)


def _fill(value: Any, state: tuple[dict[Any, Any] | None, dict[str, Any] | None]) -> None:
    items, attributes = state
    if items:
        dict.update(value, items)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    else:
        object.__getattribute__(value, "__dict__").update(attributes)
