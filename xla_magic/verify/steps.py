"""Follows the first optimizer steps of a cell, and then ends the cell."""

import collections
import functools
import gc
import importlib
import logging
import operator
import os
import pickle
import threading
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step
from torch.utils._pytree import tree_map_only

from xla_magic import phrases, system
from xla_magic.checks import samples
from xla_magic.patches.patcher import Patcher
from xla_magic.state import process_state
from xla_magic.state.generators import Generators
from xla_magic.verify import operations, patches
from xla_magic.verify.operations import current
from xla_magic.verify.records import StepRecord
from xla_magic.worker.context import RankContext
from xla_magic.worker.inspection import containers

_SAMPLES = 256
_COPIES = 8
"""A step's gradients and weights are each held up to four times on their way."""
_NO_STEP = f"no optimizer took a step in the cell (up to batch {operations.MOST_BEFORE_A_STEP})."
_SHARDS = "each rank has only shards, as under FSDP or ZeRO. Verify the cell without that wrapper."
_TOO_LARGE = "the records would need {} of the host's memory. Use fewer steps, or a smaller model."
_patcher = Patcher()
_patching = threading.Lock()


class RankSteps(operations.Operations):
    def __init__(self, rank: RankContext) -> None:
        super().__init__(rank)
        self._obstacle = ""
        self._counts: collections.Counter[int] = collections.Counter()
        self._depth = 0
        """How many steps are running. One optimizer may call another's."""
        with _patching:
            if not _patcher.applied:
                _patcher.on_failure = rank.channel.send
                self.install(_patcher)

    def install(self, patcher: Patcher) -> None:
        patcher.apply(patches.STEPS, _add_hooks)
        patcher.wrap(patches.BATCHES, lambda original, loader: current().load(original, loader))
        patcher.wrap(patches.CLIPPING, operations.clip)
        patcher.wrap(patches.DROPOUT, operations.dropout)
        patcher.wrap(patches.ATTENTION, operations.attention)
        patcher.wrap(patches.BATCH_NORM, operations.batch_norm)
        patcher.wrap(patches.SYNC_BATCH_NORM, operations.sync_batch_norm)
        patcher.wrap(patches.PRECISION, lambda original, precision: original("highest"))
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # A compiled graph would hide its operations.
        if self.rank.plan.device == "tpu" and self.record.is_xla:
            logging.getLogger("torch_xla.backends").disabled = True  # It warns at every call.
            importlib.import_module("torch_xla.backends").set_mat_mul_precision("highest")
        elif self.rank.plan.device != "cpu":
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.allow_tf32 = False

    def start(self, records: list[bytes]) -> None:
        self.record.generators = process_state.generators()

    def host_generators(self) -> dict[str, bytes]:
        """Give the states of Python's and NumPy's generators, but not torch's, which are bytes."""
        generators = Generators()
        generators.find(self.rank.namespace)
        states = generators.on_host().items()
        return {path: pickle.dumps(state) for path, state in states if type(state) is not bytes}

    def enter_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """With a closure, as Lightning gives, the gradients are computed within the step."""
        self._depth += 1
        if self._depth > 1:
            return None
        self._counts[id(optimizer)] += 1
        self._check(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        begin = functools.cache(lambda: self._begin(optimizer))
        if not callable(closure):
            return begin()

        def closure_and_begin() -> Any:
            loss = closure()
            begin()
            return loss

        return (optimizer,), {**kwargs, "closure": closure_and_begin}

    def leave_step(self, optimizer: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        self.rank.runtime.flush()
        self.after(optimizer, self.record.steps[-1])
        counts = self._counts.values()
        if min(counts) >= self.rank.job.verify or max(counts) > self.rank.job.verify:
            raise SystemExit

    def before(self, optimizer: Any, step: StepRecord) -> None:
        """The gradients are ready, and the optimizer has yet to use them."""

    def after(self, optimizer: Any, step: StepRecord) -> None:
        step.updated = list(map(_on_host, trained(optimizer)))  # SPMD needs all hosts to read.
        if self.rank.number:
            step.gradients = step.updated = []

    def report(self, error: BaseException | None) -> dict[str, Any] | None:
        if error:
            return None
        record = self.record
        for place, result in self.drawn.values():
            record.noise.setdefault(place, result.flatten()[:_SAMPLES])
        vars(record).update(tree_map_only(Tensor, _on_host, vars(record)))
        if record.is_xla and "1" in map(os.getenv, ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")):
            record.epsilon = torch.finfo(torch.bfloat16).eps
        record.has_prepared_plateau = any(map(_is_prepared_plateau, gc.get_objects()))
        devices = 1
        if self.rank.plan.spmd:
            devices = importlib.import_module("torch_xla.runtime").global_runtime_device_count()
        obstacle = self._obstacle if self._counts else _NO_STEP
        return {"obstacle": obstacle, "devices": devices, "record": pickle.dumps(record)}

    def _check(self, optimizer: Any) -> None:
        """End the cell if its steps cannot be compared."""
        weights = trained(optimizer)
        needed = sum(weight.nbytes for weight in weights) * self.rank.job.verify * _COPIES
        if hasattr(optimizer, "sharding_groups") or any(map(samples.is_shard, weights)):
            self._obstacle = _SHARDS
        elif not self.record.steps and needed > system.available_memory():
            self._obstacle = _TOO_LARGE.format(phrases.size(needed))
        if self._obstacle:
            raise SystemExit

    def _begin(self, optimizer: Any) -> None:
        self.rank.runtime.flush()
        weights = trained(optimizer)
        gradients = tree_map_only(Tensor, _on_host, [weight.grad for weight in weights])
        inputs = [_on_host(value).double() for value in self.inputs]
        self.inputs.clear()
        settings = list(map(_settings, optimizer.param_groups))
        kinds = torch.nn.Module, LRScheduler
        alive = [value for value in gc.get_objects() if issubclass(type(value), kinds)]
        schedulers = [value for value in alive if isinstance(value, LRScheduler)]
        step = StepRecord(
            self._counts[id(optimizer)],
            _names(weights, self.rank.namespace, alive),
            settings,
            [group["lr"] for group in settings],
            sum(getattr(scheduler, "last_epoch", 0) for scheduler in schedulers),
            self.host_generators(),
            sum(float(value.square().sum()) for value in inputs),
            [_sample(_on_host(weight)) for weight in weights],
            list(map(_sample, gradients)),
            gradients,
        )
        self.record.steps.append(step)
        self.before(optimizer, step)


def trained(optimizer: Any) -> list[Tensor]:
    return [weight for weight in containers.parameters(optimizer) if weight.requires_grad]


def _add_hooks(_: object) -> None:
    before_each_step(lambda *call: current().enter_step(*call))
    after_each_step(lambda *call: current().leave_step(call[0]))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to_dense().clone()


def _sample(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        return torch.zeros(1)
    return tensor.flatten()[:: tensor.numel() // _SAMPLES + 1].clone()


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in group.items() if isinstance(value, float | tuple)}
    return settings | {"lr": float(group.get("lr") or 0)}


def _names(weights: list[Tensor], variables: dict[str, Any], alive: list[Any]) -> list[str]:
    """Name each weight by the largest model that has it, or else by its variable."""
    labels = {id(value): name for name, value in variables.items()}
    by_model = []
    for model in alive:
        if isinstance(model, torch.nn.Module) and "_modules" in vars(model):
            label = labels.get(id(model), type(model).__name__)
            names = {id(weight): name for name, weight in model.named_parameters(label)}
            by_model.append(((len(names), id(model) in labels, len(list(model.modules()))), names))
    for _, names in sorted(by_model, key=operator.itemgetter(0)):
        labels |= names
    return [labels.get(id(weight), f"parameter {number}") for number, weight in enumerate(weights)]


def _is_prepared_plateau(value: Any) -> bool:
    if type(value).__name__ != "AcceleratedScheduler" or value.split_batches:
        return False
    return isinstance(value.scheduler, ReduceLROnPlateau) and value.step_with_optimizer
