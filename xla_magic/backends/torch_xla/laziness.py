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
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_xla

from xla_magic.backends import reads
from xla_magic.checks import mistakes
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.services import CurrentRank
from xla_magic.watching import asking_device, harmlessly, move

_XLAC = torch_xla._XLAC
_MOST_STEPS = 10
_MOST_ACCUMULATED = 64
_MOST_SEARCHES = 8
"""How many flushes between two syncs search the variables. FSDP has dozens in a step."""
_LAYERS = ("xla::mm", "xla::addmm", "xla::bmm", "xla::matmul", "xla::convolution_overrideable")


@dataclass
class _Account:
    """What one rank has done since its last sync. Only `reads` counts through the whole cell."""

    reads: dict[str, int] = field(default_factory=collections.Counter)
    waiting: set[int] = field(default_factory=set)
    """The ids of the data that a TPU would not have yet."""
    steps: dict[int, int] = field(default_factory=dict)
    """How many steps each optimizer has taken, by its id."""
    batches: int = 0
    """How many batches in a row went through a layer, with no read."""
    layers: int = 0
    has_backward: bool = False
    flushes: int = 0
    is_flushing: bool = False


class Laziness:
    """Until `install` is called, it looks at nothing."""

    def __init__(self, services: CurrentRank) -> None:
        self._services = services
        self._accounts: dict[int, _Account] = collections.defaultdict(_Account)
        self._is_on = False

    def install(self, patcher: Patcher) -> None:
        self._is_on = True
        reads.install(patcher, self._services, self._read)
        patcher.wrap(catalog.XLA_PARTIAL_SYNC, self._sync_some)
        patcher.wrap(catalog.BACKWARD, self._backward)

    @property
    def account(self) -> _Account:
        return self._accounts[id(self._services())]

    def reset(self) -> None:
        self._accounts.pop(id(self._services()), None)

    def synced(self) -> None:
        account = self.account
        account.waiting.clear()
        account.steps.clear()
        account.batches = account.flushes = 0
        account.has_backward = False

    def optimized(self, optimizer: Any) -> None:
        steps = self.account.steps
        count = steps.get(id(optimizer), 0)
        # A loop that syncs at each step needs no closer look.
        if count and not _has_pending_update(optimizer):
            return
        steps[id(optimizer)] = count + 1
        if count == _MOST_STEPS:
            self._warn("steps")

    def batch_read(self) -> None:
        account = self.account
        layers = sum(_XLAC._xla_counter_value(name) or 0 for name in _LAYERS)
        account.batches = account.batches + 1 if layers > account.layers else 0
        account.layers = layers
        most = _MOST_ACCUMULATED if account.has_backward else _MOST_STEPS
        if account.batches == most + 2:
            self._warn("batches")

    def note_results(self, results: list[torch.Tensor]) -> None:
        if self._is_on:
            with harmlessly:
                self.account.waiting.update(_sources(results))

    def fetch(self, values: list[torch.Tensor]) -> list[torch.Tensor]:
        """Read a collective's inputs, as one wait that is not among the cell's own reads."""
        services = self._services()
        on_host = services.timed(
            Kind.DEVICE, lambda: [move(value.detach(), "cpu") for value in values], values
        )
        services.device_read()
        return on_host

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Surround a flush. What it computes of the user's variables still counts as waiting."""
        account = self.account
        account.flushes += 1
        carried = []
        if account.waiting and account.flushes <= _MOST_SEARCHES:
            with harmlessly:
                carried = list(self._waiting_variables(account))
        account.is_flushing = True
        try:
            yield
        finally:
            account.is_flushing = False
        if carried:
            with harmlessly:
                account.waiting.update(_sources(carried))

    def _waiting_variables(self, account: _Account) -> Iterator[torch.Tensor]:
        values: list[Any] = self._services().variables()
        for value in values:
            if issubclass(type(value), torch.nn.Module):
                parameters = torch.nn.Module.parameters(value)
                weights = [weight for weight in parameters if weight.requires_grad]
                if weights and _waits(weights[0], account):
                    yield from weights
            else:
                yield from (part for part in _first_parts(value) if _waits(part, account))

    def _read(self, tensor: torch.Tensor) -> bool:
        """Note a read, and say whether it would run a graph on a TPU, which has no flushes."""
        account = self.account
        self._note_read([tensor])
        return not account.is_flushing and (account.flushes > 0 or _is_pending(tensor))

    def _sync_some(self, original: Original, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
        """xm.save does this on every rank, and torch.compile for its inputs."""
        with harmlessly:
            self._note_read(tensors)
        if kwargs.get("sync_xla_data", True):
            self.account.steps.clear()
        return self._services().timed(
            Kind.READ, lambda: original(tensors, *args, **kwargs), tensors
        )

    def _note_read(self, tensors: list[torch.Tensor]) -> None:
        """A read leaves the tensor pending, so a second one runs the collective again."""
        account = self.account
        if account.is_flushing:
            return
        account.batches = 0
        if account.waiting and not account.waiting.isdisjoint(_sources(tensors)):
            account.reads[self._services().place()] += 1

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with harmlessly:
            self.account.has_backward = True
        return original(*args, **kwargs)

    def _warn(self, things: str) -> None:
        rank = self._services()
        rank.warn(mistakes.NO_SYNC.warning(count=_MOST_STEPS, things=things, place=rank.place()))


def _has_pending_update(optimizer: Any) -> bool:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                return _is_pending(weight)
    return False


def _first_parts(value: Any) -> Iterable[Any]:
    if type(value) is dict:
        return itertools.islice(value.values(), 16)
    return value[:16] if type(value) in (list, tuple) else [value]


def _is_pending(tensor: Any) -> bool:
    return bool(tensor.is_xla and _XLAC._check_tensor_need_materialization([tensor])[0])


def _waits(value: Any, account: _Account) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and _is_pending(value) and not account.waiting.isdisjoint(_sources([value]))


def _sources(tensors: list[Any]) -> list[int]:
    """Give the ids of the device's data that these are computed from. A constant has none."""
    on_xla = [tensor for tensor in tensors if tensor.is_xla]
    with asking_device:
        ids = _XLAC._get_tensors_xla_device_data_node(on_xla)[0] if on_xla else []
    return [data_id for data_id in ids if data_id >= 0]


class PrecisionCheck:
    """torch_xla reads XLA_USE_BF16 once, at its first tensor. Accelerate may set it later."""

    def __init__(self, services: CurrentRank) -> None:
        self._services = services
        self._checked = _bfloat16_variable()

    def check(self) -> None:
        variable = _bfloat16_variable()
        is_new = variable != self._checked
        self._checked = variable
        if not variable or not is_new:
            return
        probe = torch.zeros(2, dtype=torch.float32).to(torch_xla.device())
        if "bf16" not in _XLAC._get_xla_tensors_text([probe]):
            self._checked = ""  # So that each later cell is told too.
            self._services().warn(mistakes.PRECISION.warning(variable=variable))


def _bfloat16_variable() -> str:
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if os.environ.get(name, "0").lower() in ("1", "true"):
            return name
    return ""
