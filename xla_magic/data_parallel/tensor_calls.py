"""Sees each of the cell's calls on a tensor, to give "cuda" its meaning and to notice reads.

torch has hundreds of functions that take a device. A TorchFunctionMode sees them all, and it is
off within the call that it passes on.
"""

import sys
import traceback
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from xla_magic import origins
from xla_magic.data_parallel.cuda import Cuda
from xla_magic.data_parallel.steps import Steps
from xla_magic.patches.patcher import Original

_READS = ("item", "tolist", "cpu", "numpy", "__array__", "__format__")
_CASTS = ("__bool__", "__float__", "__int__", "__index__")
_FALLBACKS = ("__repr__", "nonzero", "unique", "equal", "allclose", "masked_select", "bincount")
"""These read the device too, but need the tensor itself, and not a copy on the host."""


class TensorCalls(TorchFunctionMode):
    def __init__(self, cuda: Cuda, steps: Steps) -> None:
        self._cuda = cuda
        self._steps = steps
        self._handlers: dict[str, Original] = {
            **dict.fromkeys((*_READS, *_CASTS, *_FALLBACKS), self._read),
            "to": self._to,
            "cuda": lambda _, tensor, *args, **kwargs: self._to(torch.Tensor.to, tensor, "cuda"),
            "pin_memory": lambda _, tensor, *args, **kwargs: tensor,
            "_pack_padded_sequence": self._pack,
            "backward": self._backward,
            "zeros_like": self._zeros_like,
            "__getitem__": self._index,
            "__get__": self._attribute,
        }

    def __torch_function__(
        self, func: Original, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs and func.__name__ != "cuda":
            kwargs = {**kwargs, "device": self._cuda.translate(kwargs["device"])}
        handler = self._handlers.get(getattr(func, "__name__", ""))
        if handler and args and isinstance(args[0], torch.Tensor):
            return handler(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _to(self, to: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        to = getattr(to, "__wrapped__", to)  # The monitor has seen this call already.
        args = (*map(self._cuda.translate, args[:1]), *args[1:])
        parse_to: Any = torch._C._nn._parse_to
        device, dtype, *_ = parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
        if device is None or device.type == tensor.device.type:
            return to(tensor, *args, **kwargs)
        if device.type == "cpu":
            return self._read(to, tensor, *args, **kwargs)
        if not tensor.is_cpu or device.type != self._cuda.device.type:
            return to(tensor, *args, **kwargs)
        on_host = to(tensor, dtype or tensor.dtype)
        if _is_for_weights():
            return self._steps.splitter.replicate(on_host, device)
        return self._steps.upload(on_host)

    def _read(self, read: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        name = read.__name__
        if not tensor.is_cpu and self._steps.is_on_device(tensor):
            readable = self._steps.readable(tensor)
            needs_gradient = tensor.requires_grad and name in ("cpu", "to")
            if name not in _FALLBACKS and not needs_gradient:
                tensor = readable
        if name in ("numpy", "__array__"):
            self._steps.sent_ahead.pop(id(tensor), None)  # A change through NumPy leaves no trace.
            if tensor.dtype is torch.bfloat16:  # NumPy has only the float16 that a GPU would give.
                tensor = tensor.float()
        return getattr(read, "__wrapped__", read)(tensor, *args, **kwargs)

    def _zeros_like(self, zeros_like: Original, tensor: Any, **kwargs: Any) -> Any:
        """Upload an optimizer's state. As a constant, it would give step 1 a graph of its own."""
        if not isinstance(tensor, torch.nn.Parameter) or "device" in kwargs:
            return zeros_like(tensor, **kwargs)
        zeros = zeros_like(tensor, device="cpu", **kwargs)
        return self._steps.splitter.replicate(zeros, tensor.device)

    def _pack(self, _: Original, padded: Any, lengths: Any, batch_first: bool) -> Any:
        """Pack by indexing. torch_xla puts the batch sizes on the device, which RNNs refuse."""
        padded = padded.transpose(0, 1) if batch_first else padded
        places = torch.arange(padded.shape[:2].numel(), device="cpu").view(padded.shape[:2])
        indices, sizes = torch._pack_padded_sequence(places, lengths, False)
        return padded.flatten(0, 1)[indices.to(padded.device)], sizes

    def _backward(self, backward: Original, *args: Any, **kwargs: Any) -> Any:
        self._steps.awaits_backward = False
        return backward(*args, **kwargs)

    def _index(self, getitem: Original, table: Any, index: Any) -> Any:
        steps = self._steps
        is_range = type(index) is slice and index.step is None and not steps.is_in_model
        if is_range and not (table.is_cpu or table.requires_grad):
            return steps.take_rows(table, index)
        return getitem(table, index)

    def _attribute(self, get: Any, tensor: Any, *args: Any) -> Any:
        descriptor = get.__self__
        if descriptor is torch.Tensor.data:  # A change through this leaves no trace either.
            self._steps.sent_ahead.pop(id(tensor), None)
        is_about_cuda = descriptor is torch.Tensor.is_cuda
        if is_about_cuda and origins.is_users(sys._getframe(2).f_code.co_filename):
            return self._steps.is_on_device(tensor)
        return get(tensor, *args)


def _is_for_weights() -> bool:
    """Say whether a model or an optimizer is being moved, whose tensors are never a batch."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = {code.co_name for code in codes if not origins.is_users(code.co_filename)}
    return not callers.isdisjoint(("_apply", "load_state_dict", "_repoint", "move", "_loaded_on"))
