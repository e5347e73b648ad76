"""Notices a loop that never syncs, a read that would hang, and bfloat16 asked for too late.

On CPU, each collective runs all that is pending, which a TPU's does not. So this keeps its own
account of what a TPU would still have pending: all that came of a collective since the last sync.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_xla

from xla_magic.backends import reads
from xla_magic.checks.mistakes import Mistake
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.services import CurrentRank
from xla_magic.watching import asking_device, harmlessly

_XLAC = torch_xla._XLAC
move: Any = torch._C.TensorBase.to
"""`Tensor.to` without the monitor's patch, for work of ours."""
_MOST_STEPS = 10
_MOST_ACCUMULATED = 64
_MOST_SEARCHES = 8
"""Between two syncs. FSDP enters dozens of collectives in a step."""
_LAYERS = ("xla::mm", "xla::addmm", "xla::bmm", "xla::matmul", "xla::convolution_overrideable")
_FIX = "End each step with torch_xla.sync(), or take the batches from MpDeviceLoader."
_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


@dataclass
class _Account:
    """One rank's. All but `reads` count from its last sync."""

    reads: dict[str, int] = field(default_factory=collections.Counter)
    waiting: set[int] = field(default_factory=set)
    """The ids of the data that a TPU would not have yet."""
    steps: dict[int, int] = field(default_factory=dict)
    """By the id of each optimizer."""
    batches: int = 0
    layers: int = 0
    has_backward: bool = False
    searches: int = 0
    """Each flush of ours searches the variables."""
    is_unseen: bool = False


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
    def own(self) -> _Account:
        return self._accounts[id(self._services())]

    def reset(self) -> None:
        self._accounts.pop(id(self._services()), None)

    def synced(self) -> None:
        own = self.own
        own.waiting.clear()
        own.steps.clear()
        own.batches, own.searches, own.has_backward = 0, 0, False

    def optimized(self, optimizer: Any) -> None:
        steps = self.own.steps
        count = steps.get(id(optimizer), 0)
        if count:  # A loop that syncs at each step needs no closer look.
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            trained = next((weight for weight in weights if weight.grad is not None), None)
            if trained is None or not _is_pending(trained):
                return
        steps[id(optimizer)] = count + 1
        if count == _MOST_STEPS:
            self._warn("steps")

    def batch_read(self) -> None:
        own, layers = self.own, sum(_XLAC._xla_counter_value(name) or 0 for name in _LAYERS)
        own.batches, own.layers = own.batches + 1 if layers > own.layers else 0, layers
        if own.batches == (_MOST_ACCUMULATED if own.has_backward else _MOST_STEPS) + 2:
            self._warn("batches")

    def note_results(self, results: list[torch.Tensor]) -> None:
        if self._is_on:
            with harmlessly:
                self.own.waiting.update(_sources(results))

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
        """Around work of ours. What it computes of the user's variables still counts as waiting."""
        account = self.own
        account.searches += 1
        carried = []
        if account.waiting:
            with harmlessly:
                carried = list(self._waiting_variables(account))
        account.is_unseen = True
        try:
            yield
        finally:
            account.is_unseen = False
        if carried:
            with harmlessly:
                account.waiting.update(_sources(carried))

    def _waiting_variables(self, own: _Account) -> Iterator[torch.Tensor]:
        values: Any = self._services().variables() if own.searches <= _MOST_SEARCHES else ()
        for value in values:
            if issubclass(type(value), torch.nn.Module):
                weights = [
                    weight for weight in torch.nn.Module.parameters(value) if weight.requires_grad
                ]
                yield from weights if weights and _waits(weights[0], own) else ()
            else:
                parts = value.values() if type(value) is dict else value
                parts = parts if type(value) in (dict, list, tuple) else [value]
                yield from (part for part in itertools.islice(parts, 16) if _waits(part, own))

    def _read(self, tensor: torch.Tensor) -> bool:
        """What a flush of ours has computed would be pending on a TPU."""
        own = self.own
        self._note_read([tensor])
        return not own.is_unseen and (own.searches > 0 or _is_pending(tensor))

    def _sync_some(self, original: Original, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
        """xm.save does this on every rank, and torch.compile for its inputs."""
        with harmlessly:
            self._note_read(tensors)
        if kwargs.get("sync_xla_data", True):
            self.own.steps.clear()
        return self._services().timed(
            Kind.READ, lambda: original(tensors, *args, **kwargs), tensors
        )

    def _note_read(self, tensors: list[torch.Tensor]) -> None:
        """A read leaves the tensor pending, so a second one runs the collective again."""
        own = self.own
        if own.is_unseen:
            return
        own.batches = 0
        if own.waiting and not own.waiting.isdisjoint(_sources(tensors)):
            own.reads[self._services().place()] += 1

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with harmlessly:
            self.own.has_backward = True
        return original(*args, **kwargs)

    def _warn(self, things: str) -> None:
        services = self._services()
        services.warn(
            f"Over {_MOST_STEPS} {things} have passed with no sync ({services.place()}). XLA only "
            f"records them, and will compile them all as one graph, which takes minutes. {_FIX}",
            Mistake.NO_SYNC,
            services.place(),
        )


def _is_pending(tensor: Any) -> bool:
    return bool(tensor.is_xla and _XLAC._check_tensor_need_materialization([tensor])[0])


def _waits(value: Any, own: _Account) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and _is_pending(value) and not own.waiting.isdisjoint(_sources([value]))


def _sources(tensors: list[Any]) -> list[int]:
    """The ids of the data on the device that these are computed from. A constant has none."""
    on_xla = [tensor for tensor in tensors if tensor.is_xla]
    with asking_device:
        ids = _XLAC._get_tensors_xla_device_data_node(on_xla)[0] if on_xla else []
    return [own for own in ids if own >= 0]


class PrecisionCheck:
    """torch_xla reads these variables once, at its first tensor. Accelerate sets them later."""

    def __init__(self, services: CurrentRank) -> None:
        self._services = services
        self._checked = self._wanted()

    def check(self) -> None:
        if (wanted := self._wanted()) == self._checked:
            return
        self._checked = wanted
        probe = [torch.zeros(2, dtype=torch.float32).to(torch_xla.device())] if wanted else []
        if probe and "bf16" not in torch_xla._XLAC._get_xla_tensors_text(probe):
            self._checked = ""  # So that each later cell is told too.
            self._services().warn(
                f"This computes in float32, although bfloat16 was asked for. torch_xla read "
                f"{wanted} when these ranks got their first XLA tensor, and it was set later, as "
                f"by Accelerator(mixed_precision='bf16'). Add --env {wanted}=1, on fresh "
                "ranks.",
                Mistake.PRECISION,
            )

    @staticmethod
    def _wanted() -> str:
        on = (name for name in _VARIABLES if os.environ.get(name, "0").lower() in ("1", "true"))
        return next(on, "")
