"""Notices a loop that never syncs, a read that would hang, and bfloat16 asked for too late.

A tensor is *pending* until a sync computes it. On a TPU, the result of a collective is pending
too, so reading it runs the collective, and hangs unless every rank reads it:

    total = xm.all_reduce("sum", loss)
    if rank == 0:
        print(total)

On CPU this would pass, since each of our collectives first *flushes*: it runs all that is pending.
So we keep an account of the data that a TPU would still be *waiting* for, which is all that came
of a collective since the last sync. The controller compares how often each rank read such data.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla

from xla_magic.backends.torch_xla.scalars import are_computed
from xla_magic.checks import mistakes
from xla_magic.integrations.integration import RankServices, services
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original
from xla_magic.protocol.profiles import Kind
from xla_magic.watching import asking_device, harmlessly

_XLAC = torch_xla._XLAC
_MOST_STEPS = 10
_MOST_ACCUMULATED = 64
_MOST_SEARCHES = 8
"""How many flushes between two syncs search the variables. FSDP has dozens in a step."""
_LAYERS = ("xla::mm", "xla::addmm", "xla::bmm", "xla::matmul", "xla::convolution_overrideable")


class Laziness:
    """What one rank has done since its last sync. With the monitor off, it looks at no tensor."""

    def __init__(self, rank: RankServices) -> None:
        self._rank = rank
        self._is_on = rank.clock is not None
        self._working_bfloat16 = _bfloat16_variable()
        self._layers = 0
        self.begin_cell()

    def begin_cell(self) -> None:
        self.reads: collections.Counter[str] = collections.Counter()
        """By line, how often the cell has read data that a TPU would be waiting for."""
        self._syncs = 0
        self.synced()

    def synced(self) -> None:
        self.steps: collections.Counter[int] = collections.Counter()
        """How many steps each optimizer has taken, by its id."""
        self.has_backward = False
        self._waiting: set[int] = set()
        """The ids of the data that a TPU would not have yet."""
        self._batches = 0
        """How many batches in a row went through a layer, with no read."""
        self._flushes = 0

    def stepped(self) -> None:
        self.synced()
        self._syncs += 1
        if self._syncs.bit_count() == 1:  # At syncs 1, 2, 4...: it is set before the loop.
            self.check_precision()

    def optimized(self, optimizer: Any) -> None:
        key = id(optimizer)
        with harmlessly:  # A loop that syncs at each step needs no closer look.
            if self._is_on and (not self.steps[key] or _has_pending_update(optimizer)):
                self.steps[key] += 1
                if self.steps[key] == _MOST_STEPS + 1:
                    self._warn_of_no_sync("steps")

    def batch_read(self) -> None:
        layers = sum(_XLAC._xla_counter_value(name) or 0 for name in _LAYERS)
        self._batches = self._batches + 1 if layers > self._layers else 0
        self._layers = layers
        most = _MOST_ACCUMULATED if self.has_backward else _MOST_STEPS
        if self._batches == most + 2:
            self._warn_of_no_sync("batches")

    def note_read(self, tensors: list[torch.Tensor]) -> bool:
        """Note a read, and say whether it would run a graph on a TPU, which has no flushes.

        A read leaves the tensor pending, so a second one runs the collective again.
        """
        self._batches = 0
        if self._waiting and not self._waiting.isdisjoint(_sources(tensors)):
            self.reads[self._rank.place()] += 1
        return self._flushes > 0 or not are_computed(tensors)

    def note_waiting(self, tensors: list[torch.Tensor]) -> None:
        """Note that a TPU would not have computed these yet."""
        if self._is_on and tensors:
            with harmlessly:
                self._waiting.update(_sources(tensors))

    def before_flush(self) -> list[torch.Tensor]:
        """Give the user's tensors that a flush will compute, and that still count as waiting."""
        self._flushes += 1
        if self._waiting and self._flushes <= _MOST_SEARCHES:
            with harmlessly:
                return list(self._waiting_variables())
        return []

    def check_precision(self) -> None:
        """torch_xla reads XLA_USE_BF16 once, at its first tensor. Accelerate may set it later."""
        variable = _bfloat16_variable()
        if self._is_on and variable not in ("", self._working_bfloat16):
            with harmlessly:
                probe = torch.zeros(2, dtype=torch.float32).to(torch_xla.device())
                if "bf16" in _XLAC._get_xla_tensors_text([probe]):
                    self._working_bfloat16 = variable
                else:
                    self._rank.warn(mistakes.PRECISION.warning(variable=variable))

    def _waiting_variables(self) -> Iterator[torch.Tensor]:
        """Leave out locals, since reading them makes Python keep a copy, and so their tensors."""
        for value in list(self._rank.namespace.values()):
            if issubclass(type(value), torch.nn.Module):
                parameters = torch.nn.Module.parameters(value)
                weights = [weight for weight in parameters if weight.requires_grad]
                if weights and self._waits(weights[0]):
                    yield from weights
            elif type(value) in (list, tuple, dict):
                parts = value.values() if type(value) is dict else value
                yield from filter(self._waits, itertools.islice(parts, 16))
            elif self._waits(value):
                yield value

    def _waits(self, value: Any) -> bool:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or are_computed([value]):
            return False
        return not self._waiting.isdisjoint(_sources([value]))

    def _warn_of_no_sync(self, things: str) -> None:
        place = self._rank.place()
        self._rank.warn(mistakes.NO_SYNC.warning(count=_MOST_STEPS, things=things, place=place))


of: Callable[[Any], Laziness] = functools.cache(Laziness)
"""Gives a rank's own. On TPU v2 and v3, a process has two."""


@catalog.XLA_PARTIAL_SYNC.wraps()
def _sync_some(original: Original, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
    """xm.save does this on every rank, and torch.compile for its inputs."""
    rank = services.rank()
    with harmlessly:
        of(rank).note_read(tensors)
    if kwargs.get("sync_xla_data", True):
        of(rank).steps.clear()
    return rank.timed(Kind.READ, lambda: original(tensors, *args, **kwargs), tensors)


@catalog.BACKWARD.observes()
def _note_backward(rank: RankServices, *_: Any, **__: Any) -> None:
    of(rank).has_backward = True


def _has_pending_update(optimizer: Any) -> bool:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                return not are_computed([weight])
    return False


def _sources(tensors: list[Any]) -> list[int]:
    """Give the ids of the device's data that these are computed from. A constant has none."""
    on_xla = [tensor for tensor in tensors if tensor.is_xla]
    with asking_device:
        ids = _XLAC._get_tensors_xla_device_data_node(on_xla)[0] if on_xla else []
    return [data_id for data_id in ids if data_id >= 0]


def _bfloat16_variable() -> str:
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if os.environ.get(name, "0").lower() in ("1", "true"):
            return name
    return ""
