"""Finds the batches and the steps of a loop that says nothing about either.

A *batch* is what a DataLoader gives, or what goes into a model from outside any other model.

A lazy device needs a sync for each turn of the loop. It comes when the next turn begins, and not
at `optimizer.step()`, so that a moving average or a metric after the step is in the same graph. A
turn begins with a DataLoader's batch. A loop without one begins a turn when it slices, uploads or
calls a model, if it has taken a step since the last sync or has come round to the same call again.

torch has hundreds of functions that take a device or read a tensor. A TorchFunctionMode sees them
all, and it is off within the call that it passes on.
"""

import contextlib
import functools
import math
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from xla_magic import origins
from xla_magic.data_parallel.cuda import Cuda
from xla_magic.patches.patcher import Editor, Original
from xla_magic.protocol.events import Notice
from xla_magic.worker.context import RankContext
from xla_magic.worker.inspection import containers

_READS = ("item", "tolist", "cpu", "numpy", "__array__", "__format__")
_CASTS = ("__bool__", "__float__", "__int__", "__index__")
_FALLBACKS = ("__repr__", "nonzero", "unique", "equal", "allclose", "masked_select", "bincount")
"""These read the device too, but need the tensor itself, and not a copy on the host."""


class Steps(torch.overrides.TorchFunctionMode):
    def __init__(self, rank: RankContext, cuda: Cuda) -> None:
        self._rank = rank
        self._cuda = cuda
        self._splitter = rank.runtime.splitter()
        self._is_in_model = False
        self._awaits_backward = False
        self._has_work = False
        self._has_stepped = False
        self._calls: set[object] = set()
        """The calls that could have begun a turn since the last one began, each by its stack."""
        self._rows = 0
        """The size of the latest batch."""
        self._fetch_ahead: Callable[[], None] | None = None
        self._sent_ahead: dict[int, tuple[Any, int, Any]] = {}
        """By its id, each tensor that was sent early, with its version and its copy."""
        self._handlers: dict[str, Original] = {
            **dict.fromkeys((*_READS, *_CASTS, *_FALLBACKS), self._read),
            "to": self._to,
            "cuda": lambda _, tensor, *args, **kwargs: self._to(torch.Tensor.to, tensor, "cuda"),
            "pin_memory": lambda _, tensor, *args, **kwargs: tensor,
            "_pack_padded_sequence": _pack,
            "zeros_like": self._zeros_like,
            "__getitem__": self._index,
            "__get__": self._attribute,
        }

    def adapt(self, editor: Editor) -> None:
        editor.wrap("nn.Module._call_impl", self._call_model)
        editor.wrap("utils.data.DataLoader.__iter__", self._begin_pass)
        editor.wrap("utils.data.dataloader._BaseDataLoaderIter.__next__", self._next_batch)
        editor.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if "device" in kwargs and name != "cuda":
            kwargs = {**kwargs, "device": self._cuda.translate(kwargs["device"])}
        if name == "backward":
            self._awaits_backward = False
        elif name in self._handlers and args and isinstance(args[0], torch.Tensor):
            return self._handlers[name](func, *args, **kwargs)
        return func(*args, **kwargs)

    def _to(self, to: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """An upload is split if it has as many rows as the latest batch."""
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
        tensor = to(tensor, dtype or tensor.dtype)
        if _is_for_weights():
            return self._splitter.replicate(tensor, device)
        self._may_begin_turn()
        _, version, copy = self._sent_ahead.pop(id(tensor), (None, None, None))
        if copy is not None and version == tensor._version:
            return copy
        if tensor.shape[:1] == (self._rows,) and not tensor.requires_grad:
            return self._splitter.upload(tensor, self._cuda.device)
        return tensor.to(self._cuda.device)

    def _read(self, read: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Without a sync first, the tensor's graph would run twice."""
        name = read.__name__
        if not tensor.is_cpu and self._cuda.is_on_device(tensor):
            if not self._rank.runtime.is_computed([tensor]):
                self._splitter.sync()
            if self._fetch_ahead and not self._is_in_model:  # The device is busy now.
                self._fetch_ahead()
            readable = self._splitter.readable(tensor)
            needs_gradient = tensor.requires_grad and name in ("cpu", "to")
            if name not in _FALLBACKS and not needs_gradient:
                tensor = readable
        if name in ("numpy", "__array__"):
            self._sent_ahead.pop(id(tensor), None)  # A change through NumPy leaves no trace.
            if tensor.dtype is torch.bfloat16:  # NumPy has only the float16 that a GPU would give.
                tensor = tensor.float()
        return getattr(read, "__wrapped__", read)(tensor, *args, **kwargs)

    def _zeros_like(self, zeros_like: Original, tensor: Any, **kwargs: Any) -> Any:
        """Upload an optimizer's state. As a constant, it would give step 1 a graph of its own."""
        if not isinstance(tensor, torch.nn.Parameter) or "device" in kwargs:
            return zeros_like(tensor, **kwargs)
        return self._splitter.replicate(zeros_like(tensor, device="cpu", **kwargs), tensor.device)

    def _index(self, getitem: Original, table: Any, index: Any) -> Any:
        """Keep a loop over a table on the device from compiling for each offset."""
        is_range = type(index) is slice and index.step is None
        if not is_range or self._is_in_model or table.is_cpu or table.requires_grad:
            return getitem(table, index)
        self._may_begin_turn()
        rows = table[index]
        if len(rows):
            self._splitter.take_rows(rows, table, index.indices(len(table))[0])
        return rows

    def _attribute(self, get: Any, tensor: Any, *args: Any) -> Any:
        if get.__self__ is torch.Tensor.data:  # A change through this leaves no trace either.
            self._sent_ahead.pop(id(tensor), None)
        is_about_cuda = get.__self__ is torch.Tensor.is_cuda
        if is_about_cuda and origins.is_users(sys._getframe(2).f_code.co_filename):
            return self._cuda.is_on_device(tensor)
        return get(tensor, *args)

    def _is_aside(self) -> bool:
        """Say whether the caller is a worker or a prefetching thread, which must never sync."""
        return self._rank.is_child or threading.get_ident() != self._rank.thread.ident

    def _begin_turn(self) -> None:
        self._splitter.sync()
        self._calls.clear()
        self._has_work = self._has_stepped = self._awaits_backward = False

    def _may_begin_turn(self) -> None:
        if self._is_in_model or self._awaits_backward:
            return
        frames = traceback.walk_stack(sys._getframe())
        call = tuple((id(frame.f_code), frame.f_lasti) for frame, _ in frames)
        if self._has_stepped or (self._has_work and call in self._calls):
            self._begin_turn()
        self._calls.add(call)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if self._has_stepped and optimizer in self._calls:
            self._begin_turn()
        self._calls.add(optimizer)
        self._has_work = self._has_stepped = True
        self._awaits_backward = False
        for group in optimizer.param_groups:  # These two choose kernels that only CUDA has.
            group.update({option: None for option in ("fused", "foreach") if group.get(option)})

    def _call_model(self, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_model or self._is_aside():
            return original(model, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = [
                tensor for tensor in _tensors((args, kwargs)) if self._cuda.is_on_device(tensor)
            ]
            if inputs:
                self._take_inputs(model, inputs)
        self._is_in_model = True
        try:
            return original(model, *args, **kwargs)
        finally:
            self._is_in_model = False

    def _take_inputs(self, model: Any, inputs: list[Any]) -> None:
        weight = next(model.parameters(), None)
        if weight is not None:
            self._may_begin_turn()
            self._has_work = True
            self._awaits_backward |= torch.is_grad_enabled()
            if weight.is_cpu:  # An earlier cell has moved it in a way that `places` did not follow.
                model.to(self._cuda.device)
            self._rows = len(inputs[0])
            self._show_size()
        for tensor in inputs:
            if len(tensor) == self._rows and not (tensor.is_leaf and tensor.requires_grad):
                self._splitter.split(tensor)

    def _show_size(self) -> None:
        devices = self._splitter.devices
        share = self._rows if self._rows < devices else math.ceil(self._rows / devices)
        about = "up to " if self._rows > devices and self._rows % devices else ""
        text = f"Each of {devices} devices gets {about}{share} of a batch's {self._rows} rows."
        if devices > 1:
            self._rank.warn(Notice(text, "note", about="batch"))

    def _begin_pass(self, original: Original, loader: Any) -> Any:
        if self._is_aside():
            return original(loader)
        self._begin_turn()
        is_pinned = loader.pin_memory
        loader.pin_memory = False
        try:
            batches = original(loader)
        finally:
            loader.pin_memory = is_pinned
        with contextlib.suppress(AttributeError):  # Persistent workers keep their iterator.
            del batches._next_data
        return batches

    def _next_batch(self, original: Original, batches: Any) -> Any:
        if self._is_aside():
            return original(batches)
        if self._has_work:
            self._begin_turn()
        self._fetch_ahead = None
        batch = original(batches)
        self._rows = next(map(len, _tensors(batch)), self._rows)
        if batches._num_workers:  # Else the data set would run early, and draw other numbers.
            self._fetch_ahead = functools.partial(self._send_next, batches)
        return batch

    def _send_next(self, batches: Any) -> None:
        """Send the next batch to the devices, and leave it for the iterator to give."""
        self._fetch_ahead = None
        batch = error = None
        try:
            batch = batches._next_data()
        except Exception as raised:  # The end of the pass, or the data set's error.
            error = raised

        def give() -> Any:
            del batches._next_data
            if error:
                raise error
            return batch

        batches._next_data = give
        self._sent_ahead = {
            id(tensor): (tensor, tensor._version, self._splitter.upload(tensor, self._cuda.device))
            for tensor in _tensors(batch)
        }


def _pack(_: Original, padded: Any, lengths: Any, batch_first: bool) -> Any:
    """Pack by indexing. torch_xla puts the batch sizes on the device, which RNNs refuse."""
    padded = padded.transpose(0, 1) if batch_first else padded
    places = torch.arange(padded.shape[:2].numel(), device="cpu").view(padded.shape[:2])
    indices, sizes = torch._pack_padded_sequence(places, lengths, False)
    return padded.flatten(0, 1)[indices.to(padded.device)], sizes


def _is_for_weights() -> bool:
    """Say whether a model or an optimizer is being moved, whose tensors are never a batch."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = {code.co_name for code in codes if not origins.is_users(code.co_filename)}
    return not callers.isdisjoint(("_apply", "load_state_dict", "_repoint", "move", "_loaded_on"))


def _tensors(batch: object) -> list[Any]:
    values = (value for _, value in containers.walk(batch, most=32, depth=4))
    return [value for value in values if containers.is_tensor(value) and value.dim()]
