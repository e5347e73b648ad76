"""Pickling for objects whose own would fail, or would lose something without an error."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.state.pickle import shared_data
from xla_magic.state.pickle.definitions import Reduced

_OWN_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"}


def reduce(value: Any) -> Reduced | None:
    kind = type(value)
    if _is_a(kind, "torch.optim", "Optimizer"):
        return _reduce_optimizer(value)
    if _is_a(kind, "transformers.modeling_utils", "PreTrainedModel"):
        make, arguments, state, *_ = value.__reduce_ex__(5)
        return make, arguments, state, None, None, _register_outputs
    if _is_a(kind, "multiprocessing.managers", "BaseProxy"):
        make, (*arguments, options) = value.__reduce__()
        return make, (*arguments, {**options, "authkey": bytes(value._authkey)})
    return _reduce_marker(value)


def _reduce_marker(value: Any) -> Reduced | None:
    """A library's object with no state, such as `dataclasses.MISSING`, is compared by identity."""
    kind: Any = type(value)
    if kind.__new__ is not object.__new__ or not kind.__dictoffset__ or _own(value):
        return None
    home = None if origins.is_users_definition(kind) else sys.modules.get(kind.__module__)
    name = next((name for name, own in vars(home or object).items() if own is value), None)
    return (getattr, (home, name)) if name else None


def unsent(value: Any) -> tuple[str, ...]:
    """The attributes that are left out. A scheduler's wrapper of `step` serves only a warning."""
    is_optimizer = _is_a(type(value), "torch.optim", "Optimizer")
    return ("step",) * (is_optimizer and hasattr(vars(value).get("step"), "_wrapped_by_lr_sched"))


def reduce_mapped_file(value: Any) -> Reduced | None:
    """A np.memmap, for a rank that has the file too. Its own pickle is a copy."""
    if not _is_a(type(value), "numpy", "memmap") or value.mode in (None, "c"):
        return None
    whole = value
    while not isinstance(whole.base, mmap.mmap | None):
        whole = whole.base
    if whole.base is None or not _still_has_its_file(whole):
        return None
    if whole is not value:
        start = value.ctypes.data - whole.ctypes.data
        return shared_data.part_of, (whole, value.shape, value.dtype, start, value.strides)
    mode, order = "r" if value.mode == "r" else "r+", "C" if value.flags.c_contiguous else "F"
    return type(value), (value.filename, value.dtype, mode, value.offset, value.shape, order)


def _own(value: object) -> Any:
    return object.__getattribute__(value, "__dict__")


def _still_has_its_file(whole: Any) -> bool:
    """The name may be gone by now, or be another file's."""
    start = ctypes.string_at(whole.ctypes.data, min(whole.nbytes, 1 << 16))
    with suppress(OSError), open(whole.filename or "", "rb") as file:
        file.seek(whole.offset)
        return file.read(len(start)) == start
    return False


def _is_a(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def _reduce_optimizer(optimizer: Any) -> Reduced | None:
    """torch keeps three attributes, and drops the hooks and all that a subclass has added."""
    kind, base = type(optimizer), sys.modules["torch.optim"].Optimizer
    if kind.__getstate__ is not base.__getstate__ or hasattr(optimizer, "process_group"):
        return None
    make, arguments, own, *_ = optimizer.__reduce_ex__(5)
    state = vars(optimizer) | own
    return make, arguments, {name: state[name] for name in state if name not in unsent(optimizer)}


def _register_outputs(model: Any, state: dict[str, Any]) -> None:
    """As `__init__` does. Without it there are no hidden states, attentions or router loss."""
    model.__setstate__(state)
    registry = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        dict.__setitem__(registry, str(type(model)), model._can_record_outputs)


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
