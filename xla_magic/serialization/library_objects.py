"""Pickling for library objects whose own would lose something without an error."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.serialization.definitions import Reduced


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
    return None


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
        return _part_of, (whole, value.shape, value.dtype, start, value.strides)
    mode, order = "r" if value.mode == "r" else "r+", "C" if value.flags.c_contiguous else "F"
    return type(value), (value.filename, value.dtype, mode, value.offset, value.shape, order)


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
    if hasattr(state.get("step"), "_wrapped_by_lr_sched"):  # It serves only a warning.
        del state["step"]
    return make, arguments, state


def _register_outputs(model: Any, state: dict[str, Any]) -> None:
    """As `__init__` does. Without it there are no hidden states, attentions or router loss."""
    model.__setstate__(state)
    registry = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        dict.__setitem__(registry, str(type(model)), model._can_record_outputs)


def _part_of(whole: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy

    part = numpy.ndarray.__new__(type(whole), shape, dtype, whole.ravel("A"), start, strides)
    vars(part).update(vars(whole))
    return part
