"""Notices a model that is trained and then lost, and an optimizer that trains nothing."""

import gc
import re
from collections.abc import Mapping
from typing import Any

from xla_magic.checks import mistakes, samples
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.state.payload import Payload
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_STEPS_OF_PATIENCE = 3
"""Some scripts take an empty step first, to quiet a scheduler."""
_AVERAGE = re.compile(r"(?<![a-zA-Z])ema(?![a-z])|Ema(?![a-z])|EMA|Averaged")
"""The names of a model that follows another, with no optimizer of its own."""


class ModelChecks(Hook):
    """Looks at the notebook's models before and after a cell."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._before: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.exported: set[int] = set()
        """The ids of the models whose state_dict was taken."""

    @staticmethod
    def install(patcher: Patcher) -> None:
        patcher.wrap(catalog.SAVED_MODELS, _export)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        import torch

        rank = self._rank
        self.exported.clear()
        may_be_sharded = rank.plan.spmd and not rank.job.data_parallel
        if rank.job.keep or may_be_sharded or rank.number != rank.active[0]:
            return
        sent = dict(variables)
        for number, argument in enumerate(payload.args):
            if not any(argument is value for value in sent.values()):
                sent[f"args[{number}]"] = argument
        for name, value in sent.items():
            if name not in rank.job.results and isinstance(value, torch.nn.Module):
                self._before[name] = value, samples.smallest(samples.weights(value))

    def optimized(self, optimizer: Any, count: int) -> None:
        if count != _STEPS_OF_PATIENCE:
            return
        if all(weight.grad is None for weight in containers.parameters(optimizer)):
            self._rank.warn(mistakes.NO_GRADIENTS.warning(place=self._rank.place()))

    def job_ended(self, error: BaseException | None) -> None:
        if error:
            return
        job = self._rank.job
        entry = mistakes.MODEL_NOT_RETURNED if job.cell else mistakes.ARGUMENT_NOT_RETURNED
        for name, (model, before) in self._before.items():
            if not self._is_returned(model) and _was_trained(name, model, before):
                self._rank.warn(entry.warning(name=name))

    def _is_returned(self, model: Any) -> bool:
        job = self._rank.job
        results = [self._rank.namespace.get(name) for name in job.results]
        # A function may save its weights, and a result may be a part of them, like an adapter.
        if id(model) in self.exported and (not job.cell or any(map(samples.weights, results))):
            return True
        parts = containers.walk(results, most=100, depth=4)
        return any(_stands_for(part, model) for _, part in parts)


def _was_trained(name: str, model: Any, before: dict[str, Any]) -> bool:
    """Say whether its weights have changed by training, and not by loading or a cast."""
    import torch

    weights = samples.weights(model)
    after = samples.smallest({key: weights[key] for key in before.keys() & weights.keys()})
    if all(weight.equal(before[key].to(weight.dtype)) for key, weight in after.items()):
        return False
    if _AVERAGE.search(f"{name} {type(model).__name__}"):
        return True
    optimized_ids: set[int] = set()
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.optim.Optimizer) and "param_groups" in vars(candidate):
            optimized_ids.update(map(id, containers.parameters(candidate)))
    return any(
        weight.grad is not None or id(weight) in optimized_ids for weight in weights.values()
    )


def _stands_for(result: Any, model: Any) -> bool:
    import torch

    if isinstance(result, torch.nn.Module):
        shared = set(map(id, model.parameters())) & set(map(id, result.parameters()))
        return type(result) is type(model) or bool(shared)
    names = samples.weights(result).keys()
    return bool(names and names & samples.weights(model).keys())


def _export(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if checks := context.hook(ModelChecks):
        checks.exported.add(id(model))
    return original(model, *args, **kwargs)
