"""Finds the batches and the steps of a loop that says nothing about either.

A *batch* is what a DataLoader gives, or what goes into a model from outside any other model.

A lazy device needs a sync for each turn of the loop. It comes when the next turn begins, and not
at `optimizer.step()`, so that a moving average or a metric after the step is in the same graph. A
turn begins with a DataLoader's batch. A loop without one begins a turn when it slices, uploads or
calls a model, if it has taken a step since the last sync or has come round to the same call again.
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

from xla_magic.patches.patcher import Editor, Original
from xla_magic.protocol.events import Notice
from xla_magic.worker.context import RankContext
from xla_magic.worker.inspection import containers


class Steps:
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._device = rank.rank_device.device
        self.splitter = rank.runtime.splitter()
        self.is_in_model = False
        self.awaits_backward = False
        self._has_work = False
        self._has_stepped = False
        self._calls: set[object] = set()
        """The calls that could have begun a turn since the last one began, each by its stack."""
        self._rows = 0
        """The size of the latest batch."""
        self._fetch_ahead: Callable[[], None] | None = None
        self.sent_ahead: dict[int, tuple[Any, int, Any]] = {}
        """By its id, each tensor that was sent early, with its version and its copy."""

    def adapt(self, editor: Editor) -> None:
        editor.wrap("nn.Module._call_impl", self._call_model)
        editor.wrap("utils.data.DataLoader.__iter__", self._begin_pass)
        editor.wrap("utils.data.dataloader._BaseDataLoaderIter.__next__", self._next_batch)
        editor.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == self._device.type

    def upload(self, tensor: Any) -> Any:
        """Move a tensor from the host. It is split if it has as many rows as the latest batch."""
        self._may_begin_turn()
        _, version, copy = self.sent_ahead.pop(id(tensor), (None, None, None))
        if copy is not None and version == tensor._version:
            return copy
        if tensor.shape[:1] == (self._rows,) and not tensor.requires_grad:
            return self.splitter.upload(tensor, self._device)
        return tensor.to(self._device)

    def take_rows(self, table: Any, index: slice) -> Any:
        """Give `table[index]`. Else a loop over a table on the device compiles for each offset."""
        self._may_begin_turn()
        rows = table[index]
        if len(rows):
            self.splitter.take_rows(rows, table, index.indices(len(table))[0])
        return rows

    def readable(self, tensor: Any) -> Any:
        """Get ready to read a tensor. Without a sync first, its graph would run twice."""
        if not self._rank.runtime.is_computed([tensor]):
            self.splitter.sync()
        if self._fetch_ahead and not self.is_in_model:  # The device is busy now.
            self._fetch_ahead()
        return self.splitter.readable(tensor)

    def _is_aside(self) -> bool:
        """Say whether the caller is a worker or a prefetching thread, which must never sync."""
        return self._rank.is_child or threading.get_ident() != self._rank.thread.ident

    def _begin_turn(self) -> None:
        self.splitter.sync()
        self._calls.clear()
        self._has_work = self._has_stepped = self.awaits_backward = False

    def _may_begin_turn(self) -> None:
        if self.is_in_model or self.awaits_backward:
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
        self.awaits_backward = False
        for group in optimizer.param_groups:  # These two choose kernels that only CUDA has.
            group.update({option: None for option in ("fused", "foreach") if group.get(option)})

    def _call_model(self, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_model or self._is_aside():
            return original(model, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = [tensor for tensor in _tensors((args, kwargs)) if self.is_on_device(tensor)]
            if inputs:
                self._take_inputs(model, inputs)
        self.is_in_model = True
        try:
            return original(model, *args, **kwargs)
        finally:
            self.is_in_model = False

    def _take_inputs(self, model: Any, inputs: list[Any]) -> None:
        weight = next(model.parameters(), None)
        if weight is not None:
            self._may_begin_turn()
            self._has_work = True
            self.awaits_backward |= torch.is_grad_enabled()
            if weight.is_cpu:  # An earlier cell has moved it in a way that `places` did not follow.
                model.to(self._device)
            self._rows = len(inputs[0])
            self._show_size()
        for tensor in inputs:
            if len(tensor) == self._rows and not (tensor.is_leaf and tensor.requires_grad):
                self.splitter.split(tensor)

    def _show_size(self) -> None:
        devices = self.splitter.devices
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
        self.sent_ahead = {
            id(tensor): (tensor, tensor._version, self.splitter.upload(tensor, self._device))
            for tensor in _tensors(batch)
        }


def _tensors(batch: object) -> list[Any]:
    values = (value for _, value in containers.walk(batch, most=32, depth=4))
    return [value for value in values if containers.is_tensor(value) and value.dim()]
