"""Pickling for tensors and models: bytes go out of band, and devices are translated."""

import ctypes
import functools
import io
import pickle
import sys
import warnings
from typing import Any

from xla_magic import system
from xla_magic.integrations.integration import Reduced, is_a
from xla_magic.state.pickle import unpickling
from xla_magic.state.pickle.buffers import LARGE_BYTES, Fills

_UNREAD_BYTES = 1 << 20
_ACCELERATORS = ("xla", "cuda", "tpu")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_NEWER_DTYPES = ("torch.float8", "torch.float4", "torch.uint16", "torch.uint32", "torch.uint64")
"""Tensors of these load only through torch.load, so they travel as integers."""


def reduce(value: Any, *, with_gradient: bool) -> Reduced | None:
    """Pickle one of torch's objects, if torch's own way will not do."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(torch, value, (*_HOOKS, "grad") if with_gradient else _HOOKS)
    if isinstance(value, torch.nn.Module):
        return _reduce_model(torch, value)
    if isinstance(value, torch.jit.ScriptFunction):
        return _load_script, (value.save_to_buffer(),)
    if isinstance(value, torch.device) and value.type in _ACCELERATORS:
        return _device, (str(value),)
    if isinstance(value, torch.storage.TypedStorage):
        return _typed_storage, (value._untyped_storage, value.dtype)
    if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
        memory = (ctypes.c_char * value.nbytes()).from_address(value.data_ptr())
        vars(memory)["owner"] = value
        return _storage, (pickle.PickleBuffer(memory) if value.nbytes() else b"",)
    if isinstance(value, torch.Generator) and value.device.type == "cpu":
        return _generator, (value.get_state(), value is torch.default_generator)
    return None


def _reduce_tensor(torch: Any, tensor: Any, names: tuple[str, ...]) -> Reduced | None:
    """`names` are the attributes that torch drops, but that a leaf is to keep."""
    reduced: Reduced | None = None
    # A Parameter's own reduction keeps it a Parameter, and comes back here for the data.
    is_bare = not isinstance(tensor, torch.nn.Parameter)
    if is_bare and tensor.device.type in _ACCELERATORS:
        reduced = _placed, (tensor.detach().cpu(), tensor.requires_grad, str(tensor.device))
    elif is_bare and str(tensor.dtype).startswith(_NEWER_DTYPES):
        as_signed = getattr(torch, f"int{8 * tensor.element_size()}")
        reduced = torch.Tensor.view, (tensor.detach().view(as_signed), tensor.dtype)
    if not tensor.is_leaf:
        return reduced
    extras = {name: part for name in names if (part := getattr(tensor, name, None)) is not None}
    if not extras:
        return reduced
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook")  # torch says that it drops them.
        make, arguments, *rest = reduced or tensor.__reduce_ex__(5)
    return make, arguments, *(rest or (extras, None, None, _add))


def _reduce_model(torch: Any, model: Any) -> Reduced | None:
    """Pickle the models that torch will not: TorchScript, and parametrized ones."""
    if isinstance(model, torch.jit.ScriptModule):
        # The archive has copies of the tensors, but an optimizer must hold the model's own.
        tensors = [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
        # TorchScript cannot save a tensor that is on XLA, so an empty one stands in for it.
        away = [(path, tensor) for path, tensor in tensors if not tensor.is_cpu]
        try:
            set_tensors(model, [(path, torch.empty(0)) for path, _ in away])
            return _load_script, (model.save_to_buffer(),), tensors, None, None, set_tensors
        finally:
            set_tensors(model, away)
    parametrize = torch.nn.utils.parametrize
    if type(model).__module__ == parametrize.__name__ and parametrize.is_parametrized(model):
        plain = parametrize.type_before_parametrizations(model)
        state = vars(model), list(model.parametrizations)
        return object.__new__, (plain,), state, None, None, _parametrize
    return None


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


def is_script(value: object) -> bool:
    return is_a(type(value), "torch.jit", "ScriptModule")


def script_state(model: Any) -> dict[str, Any]:
    """Give what can change in a TorchScript model, by paths that `set_tensors` takes."""
    modes = {f"{path}.training".lstrip("."): m.training for path, m in model.named_modules()}
    return dict([*model.named_parameters(), *model.named_buffers()], **modes)


def _load_script(archive: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(archive), map_location="cpu")


def set_tensors(model: Any, tensors: list[tuple[str, Any]]) -> None:
    for path, tensor in tensors:
        *way, name = path.split(".")
        setattr(functools.reduce(getattr, way, model), name, tensor)


def _parametrize(module: Any, state: tuple[dict[str, Any], list[str]]) -> None:
    from torch.nn.utils import parametrize

    attributes, names = state
    module.__setstate__(attributes)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
