"""Pickling for tensors and arrays: bytes go out of band, and devices are translated."""

import ctypes
import pickle
import sys
import warnings
from typing import Any

from xla_magic import system
from xla_magic.integrations.integration import Reduced
from xla_magic.state.pickle import unpickling
from xla_magic.state.pickle.buffers import Fills

LARGE_BYTES = 1 << 16
"""Smaller buffers stay in the pickle stream."""
_UNREAD_BYTES = 1 << 20
_ACCELERATORS = ("xla", "cuda", "tpu")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_NEWER_DTYPES = ("torch.float8", "torch.float4", "torch.uint16", "torch.uint32", "torch.uint64")
"""Tensors of these load only through torch.load, so they travel as integers."""


def reduce_tensor(value: Any, *, with_gradient: bool = True) -> Reduced | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    reduced = _reduce(torch, value)
    if not (isinstance(value, torch.Tensor) and value.is_leaf):
        return reduced
    names = (*_HOOKS, "grad") if with_gradient else _HOOKS
    extras = {name: part for name in names if (part := getattr(value, name, None)) is not None}
    if not extras:
        return reduced
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook")  # torch says that it drops them.
        make, arguments, *rest = reduced or value.__reduce_ex__(5)
    if rest:
        return make, arguments, *rest
    return make, arguments, extras, None, None, _add


def reduce_unread(value: Any, fills: Fills) -> Reduced | None:
    """Pickle a large tensor on a device as memory that is filled only while it is being sent."""
    torch = sys.modules.get("torch")
    if not (torch and type(value) is torch.Tensor and value.device.type in _ACCELERATORS):
        return None
    is_plain = value.layout is torch.strided and not (value.is_leaf and value.grad is not None)
    if not is_plain or value.nbytes < _UNREAD_BYTES:
        return None
    empty = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    fills[empty.data_ptr()] = lambda: empty.copy_(value.detach().cpu())
    return _placed, (empty, value.requires_grad)


def _reduce(torch: Any, value: Any) -> Reduced | None:
    if isinstance(value, torch.device) and value.type in _ACCELERATORS:
        return _device, (str(value),)
    if isinstance(value, torch.nn.Parameter):
        return None  # Its own reduction keeps it a Parameter, and comes back here for the data.
    if isinstance(value, torch.Tensor) and value.device.type in _ACCELERATORS:
        return _placed, (value.detach().cpu(), value.requires_grad, str(value.device))
    if isinstance(value, torch.Tensor) and str(value.dtype).startswith(_NEWER_DTYPES):
        as_signed = getattr(torch, f"int{8 * value.element_size()}")
        return torch.Tensor.view, (value.detach().view(as_signed), value.dtype)
    if isinstance(value, torch.storage.TypedStorage):
        return _typed_storage, (value._untyped_storage, value.dtype)
    if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
        memory = (ctypes.c_char * value.nbytes()).from_address(value.data_ptr())
        vars(memory)["owner"] = value
        return _storage, (pickle.PickleBuffer(memory) if value.nbytes() else b"",)
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return _generator, (value.get_state(), value is torch.default_generator)
    return None


def reduce_array(value: Any) -> Reduced | None:
    """NumPy puts only contiguous arrays of plain numbers out of band by itself."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) is not numpy.ndarray:
        return None
    if value.nbytes < LARGE_BYTES or value.dtype.hasobject:
        return None
    if value.dtype.kind in "mM":
        return numpy.ndarray.view, (value.view("i8"), value.dtype)
    if not (value.flags.c_contiguous or value.flags.f_contiguous):
        return numpy.asarray, (numpy.ascontiguousarray(value),)
    return None


def _device(before: str = "cpu") -> Any:
    import torch

    here = unpickling.current()
    return here.device or torch.device(before if here.keeps_devices else "cpu")


def _placed(tensor: Any, requires_grad: bool, before: str = "cpu") -> Any:
    return tensor.to(_device(before)).requires_grad_(requires_grad)


def _add(tensor: Any, extras: dict[str, Any]) -> None:
    for name, part in extras.items():
        if name == "grad":
            # A kept rank has the gradient already, on its device. An export has only a stand-in.
            tensor.grad = part.to(tensor.device) if hasattr(part, "to") else None
        elif tensor.requires_grad:
            setattr(tensor, name, part)


def _storage(buffer: Any) -> Any:
    import torch

    if not len(buffer):
        return torch.UntypedStorage(0)
    raw = torch.frombuffer(buffer, dtype=torch.uint8)
    borrow = len(buffer) >= LARGE_BYTES and unpickling.current().shares_memory
    storage = (raw if borrow else raw.clone()).untyped_storage()
    if not borrow and unpickling.current().uses_up_buffers:
        system.discard_pages(raw.data_ptr(), len(buffer))
    return storage


def _typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _generator(state: Any, is_default: bool) -> Any:
    import torch

    return torch.default_generator if is_default else torch.Generator().set_state(state)
