"""Sees each of the cell's operations, and takes out those that no plain process can repeat.

Dropout is off, and BatchNorm scales each sample by itself, on the ranks and in the plain process.
What they would have done is noted first, for the findings.
"""

import itertools
import operator
import pickle
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches.patcher import Original
from xla_magic.verify.records import PassRecord, RankRecord
from xla_magic.worker import context

MOST_BEFORE_A_STEP = 1000
_MOST_PASS_BYTES = 256 << 20
_MOST_ROWS = 2048
"""A larger slice is taken for a shard of the data set, from which batches will be cut."""
_REPEATABLE = re.compile("rand(n|int)?(_like)?|(normal|uniform|bernoulli|exponential|poisson)_?")
_OTHER_DRAWS = re.compile("randperm|multinomial|gumbel_softmax|rrelu|.*dropout")
_PASSING_ON = ("__torch_function__", "handle_torch_function", "split")
_MOST_OUTPUTS_A_STEP = 256
_by_rank: dict[context.RankContext, Any] = {}
"""A process may hold two ranks."""


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self, rank: context.RankContext) -> None:
        _by_rank[rank] = self
        self.rank = rank
        self.record = RankRecord(is_xla=rank.runtime.is_lazy)
        self._first_weight: Tensor | None = None
        self.inputs: list[Tensor] = []
        """What has met the first weight since the last step. It shows which data a step had."""
        self.drawn: dict[int, tuple[str, Tensor]] = {}
        """The place and result of each draw while training, by the result's id."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # Their only float is the dropout.
            args = [0.0 if type(value) is float else value for value in args]
        result = func(*args, **(kwargs or {}))
        trains = isinstance(result, Tensor) and result.requires_grad and torch.is_grad_enabled()
        if trains and result.is_floating_point():
            self.record.epsilon = max(self.record.epsilon, torch.finfo(result.dtype).eps)
            self._note_inputs([value for value in args if isinstance(value, Tensor)])
            if "div" in name and not result.ndim and type(args[-1]) in (int, float):
                self.record.divisors.add(args[-1])
        if type(result) is Tensor and (_REPEATABLE.fullmatch(name) or _OTHER_DRAWS.fullmatch(name)):
            self._note_draw(name, args, result)
        elif name in ("__getitem__", "split") and len(args) > 1 and not args[0].requires_grad:
            return self._slice(args[0], args[1], result)
        return result

    def load(self, original: Original, loader: Any) -> Any:
        """Begin a pass over a DataLoader."""
        loop = PassRecord(operator.length_hint(loader.dataset), operator.length_hint(loader))
        self.record.passes.append(loop)
        return self._recorded(original(loader), loop)

    def cut(self, key: object, source: Tensor, index: Any, parts: list[Tensor]) -> Any:
        """Give the parts of `source[index]`, and note them if they may be a batch."""
        cuts = self.record.outputs.setdefault(key, [])
        rows = index[0] if isinstance(index, tuple) and index else index
        if len(cuts) >= _MOST_OUTPUTS_A_STEP * self.rank.job.verify:
            return parts
        is_mask = "bool" in str(getattr(rows, "dtype", ""))
        is_whole = rows is None or rows is ... or (isinstance(rows, slice) and rows == slice(None))
        if is_mask or is_whole or not parts[0].ndim or sum(map(len, parts)) > _MOST_ROWS:
            cuts.append(None)
            return parts
        kept_index = rows.clone() if isinstance(rows, Tensor) else repr(rows)
        cuts.append(([part.clone() for part in parts], kept_index, len(source)))
        for used in (source, index):  # Random numbers that only pick a batch are repeated with it.
            self.drawn.pop(id(used), None)
        return parts

    def draw(self, key: object, result: Tensor) -> None:
        draws = self.record.outputs.setdefault(key, [])
        if len(draws) < _MOST_OUTPUTS_A_STEP * self.rank.job.verify:
            draws.append(result.clone())

    def _recorded(self, batches: Iterator[Any], loop: PassRecord) -> Iterator[Any]:
        """Give the same batches, and note them. End a cell that seems never to train."""
        size = 0
        for number in itertools.count():
            if number == MOST_BEFORE_A_STEP and not self.record.steps:
                raise SystemExit
            with torch._C.DisableTorchFunction():  # The data set's own draws are in its batches.
                batch = next(batches, loop)
            if batch is loop:
                return
            if size < _MOST_PASS_BYTES:
                with suppress(pickle.PicklingError, TypeError, AttributeError):
                    loop.batches.append(pickle.dumps(batch))
                    size += len(loop.batches[-1])
            yield batch

    def _note_draw(self, name: str, args: Any, result: Tensor) -> None:
        place = self.rank.place()
        if self._first_weight is not None:
            # Ranks may well shuffle alike, so an order is noted without its numbers.
            self.drawn[id(result)] = place, result[:0] if name == "randperm" else result
        elif name.endswith("_"):  # A layer is being initialized.
            return
        if _REPEATABLE.fullmatch(name) and not result.requires_grad:
            # Integers up to a batch's length pick its rows, and mean others in the joined batch.
            limits = [value for value in args if type(value) is int and "int" in name]
            self.draw((_instruction(_caller()), *limits), result)
        else:
            self.record.is_repeated[place] = False

    def _note_inputs(self, tensors: list[Tensor]) -> None:
        weights = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        inputs = [tensor for tensor in tensors if not tensor.requires_grad]
        if weights and inputs and self._first_weight is None:
            self._first_weight = weights[0]
        if inputs and any(weight is self._first_weight for weight in weights):
            self.inputs.append(inputs[0].clone())
            self.record.input_shapes.add(tuple(inputs[0].shape[1:]))
            self.record.batch_sizes.update(inputs[0].shape[:1])

    def _slice(self, source: Tensor, index: Any, result: Any) -> Any:
        frame = _caller()
        if not (origins.is_users(frame.f_code.co_filename) and source.ndim):
            return result
        key = _instruction(frame)
        if isinstance(result, tuple):
            return tuple(self.cut(key, source, index, list(result)))
        return self.cut(key, source, index, [result])[0]


def _caller() -> FrameType:
    """Give the frame that has called the operation, from a method that handles it."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> object:
    """Name it without its file, whose name differs between runs."""
    return frame.f_code.co_name, frame.f_lineno, frame.f_lasti


def current() -> Any:
    return _by_rank[context.current()]


def dropout(original: Original, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    if given.get("p", 0.5) and given.get("training", True) and not current().record.dropout:
        with torch._C.DisableTorchFunction():
            numbers = torch.rand(8, device=given["input"].device)
        current().record.dropout[context.current().place()] = numbers
    return given["input"]


def attention(original: Original, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 4:
        return original(*args[:4], 0.0, *args[5:], **kwargs)
    return original(*args, **kwargs | {"dropout_p": 0.0})


def batch_norm(original: Original, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The running statistics would not do: at first they let a deep model's values explode."""
    names = ("running_mean", "running_var", "weight", "bias", "training")
    given = dict(zip(names, args, strict=False)) | kwargs
    if not given.get("training"):
        return original(input, *args, **kwargs)
    record = current().record
    if not record.steps:
        variance, mean = torch.var_mean(input.detach().transpose(0, 1).flatten(1), dim=1)
        record.statistics.setdefault(context.current().place(), (mean, variance, len(input)))
    scaled = input * (1 + input.square().mean(tuple(range(1, input.ndim)), keepdim=True)).rsqrt()
    by_channel = (-1,) + (1,) * (input.ndim - 2)
    if given.get("weight") is not None:
        scaled = scaled * given["weight"].view(by_channel)
    if given.get("bias") is not None:
        scaled = scaled + given["bias"].view(by_channel)
    return scaled.to(input.dtype)


def sync_batch_norm(original: Original, layer: Any, input: Tensor) -> Any:
    if input.is_cuda:
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, input)
    current().record.sync_batch_norm = context.current().place()
    return original(layer, input)


def clip(original: Original, *args: Any, **kwargs: Any) -> Any:
    norm = original(*args, **kwargs)
    current().record.clipped_norms.append(norm)
    return norm
