"""The plain process: the cell in a world of one, with every tensor on the CPU.

It runs on the ranks' backend, so the cell's own calls to torch_xla still work. At each step it
compares its gradients, then steps with the ranks' gradients and rate and compares the updates,
and then goes on from the ranks' weights. So no difference is carried into the next comparison.
"""

import pickle
import re
from typing import Any

import torch
from torch import Tensor

from xla_magic.patches.patcher import Original, Patcher
from xla_magic.state import process_state
from xla_magic.verify import patches, steps
from xla_magic.verify.comparison import Comparison
from xla_magic.verify.records import JoinedBatches, StepRecord

_DEVICE = re.compile(r"(xla|tpu|cuda)(:\d+)?")
_ONE_CPU = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}


class PlainProcess(steps.RankSteps):
    def install(self, patcher: Patcher) -> None:
        super().install(patcher)
        patcher.wrap(patches.LENGTH, self._length)
        patcher.wrap(patches.GROUP, _init_group)
        patcher.wrap(patches.GATHER, _all_gather)
        patcher.wrap(patches.XLA_REDUCE, _all_reduce)
        patcher.wrap(patches.XLA_SPAWN, _spawn)
        patcher.wrap(patches.XLA_FSDP, lambda original, tensors: "{replicated}")
        for patch in (patches.XLA_MOVES, patches.XLA_SHARDING):
            patcher.wrap(patch, lambda original, value, /, *args, **kwargs: value)
        for patch in (patches.TRAINER, patches.FABRIC):
            patcher.wrap(patch, lambda make, *args, **kwargs: make(*args, **kwargs | _ONE_CPU))
        self.rank.unpickle_context.device = torch.device("cpu")

    def start(self, records: list[bytes]) -> None:
        ranks = [pickle.loads(record) for record in records]
        process_state.restore(ranks[0].generators)
        self._joined = JoinedBatches(ranks)
        self._comparison = Comparison(ranks, self.record)
        self._note_batch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func is not torch.device:  # torch_xla's own functions need the real one.
            args = list(map(_on_cpu, args))
            kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        return super().__torch_function__(func, types, args, kwargs)

    def load(self, original: Original, loader: Any) -> Any:
        self._note_batch()
        return self._joined.next_pass(loader) or original(loader)

    def cut(self, key: object, source: Tensor, index: Any, parts: list[Tensor]) -> Any:
        joined = self._joined.next_slice(key, source, parts)
        if joined is not parts:
            self._note_batch()
        return joined

    def draw(self, key: object, result: Tensor) -> None:
        place = self.rank.place()
        is_repeated = self._joined.repeat_draw(key, result)
        self.record.is_repeated[place] = is_repeated and self.record.is_repeated.get(place, True)

    def before(self, optimizer: Any, step: StepRecord) -> None:
        weights = steps.trained(optimizer)
        self._own = [(weight.data, weight.grad) for weight in weights]
        self._theirs = self._comparison.compare_gradients(weights)
        self._comparison.compare_rates(self._joined.has_longer_epochs)
        for weight, gradient in zip(weights, self._theirs.gradients, strict=True):
            # A step in float32 shows what a coarser dtype rounds away.
            dtype = torch.promote_types(weight.dtype, torch.float32)
            weight.data = weight.data.to(dtype, copy=True)
            if gradient is not None and weight.grad is not None and weight.grad.is_sparse:
                gradient = gradient.to_sparse(1)
            weight.grad = None if gradient is None else gradient.to(dtype)
        for group, settings in zip(optimizer.param_groups, self._theirs.settings, strict=True):
            group.update(settings)

    def after(self, optimizer: Any, step: StepRecord) -> None:
        weights = steps.trained(optimizer)
        before = [data for data, _ in self._own]
        self._comparison.compare_updates(before, [weight.data for weight in weights])
        for number, weight in enumerate(weights):
            weight.data, weight.grad = self._own[number]
            weight.data.copy_(self._theirs.updated[number])
        for group, settings in zip(optimizer.param_groups, step.settings, strict=True):
            group.update(settings)
        step.gradients = []

    def report(self, error: BaseException | None) -> dict[str, Any]:
        return self._comparison.verdict(error)

    def _note_batch(self) -> None:
        """Numbers that were drawn before a step's first batch are taken to have picked it."""
        if not self.inputs:
            self._comparison.generators_at_batch = self.host_generators()

    def _length(self, original: Original, loader: Any) -> Any:
        loops = self._joined.passes(loader, 0)
        return loops[0].length if loops and loops[0].length else original(loader)


def _on_cpu(value: object) -> object:
    is_device = isinstance(value, str | torch.device) and _DEVICE.fullmatch(str(value))
    return "cpu" if is_device else value


def _init_group(original: Original, *_: Any, **__: Any) -> None:
    original("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def _all_gather(_: Original, tensor_list: Any, tensor: Tensor, *__: Any, **___: Any) -> None:
    tensor_list[:] = [tensor]  # With its gradient, which gathering loses.


def _all_reduce(_: Any, reduce_type: str, inputs: Any, scale: Any = 1, *__: Any, **___: Any) -> Any:
    if scale == 1:
        return inputs
    return inputs * scale if isinstance(inputs, Tensor) else torch._foreach_mul_(inputs, scale)


def _spawn(_: Any, fn: Any, nprocs: Any = None, start_method: str = "", args: Any = ()) -> None:
    fn(0, *args)
