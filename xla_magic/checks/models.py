"""Notices a model that is trained and then lost, and an optimizer that trains nothing."""

from __future__ import annotations

import gc
import re
from collections.abc import Mapping
from typing import Any

from xla_magic.checks import samples
from xla_magic.checks.mistakes import Mistake
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.state.payload import Payload
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_STEPS_OF_PATIENCE = 3
"""Some scripts take an empty step first, to quiet a scheduler."""
_AVERAGE = re.compile(r"(?<![a-zA-Z])ema(?![a-z])|Ema(?![a-z])|EMA|Averaged")
"""The names of a model that follows another, with no optimizer of its own."""


def install(patcher: Patcher) -> None:
    patcher.wrap(catalog.SAVED_MODELS, _export)


class ModelChecks(Hook):
    """Looks at the notebook's models before and after a cell."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._before: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.exported: set[int] = set()
        """The ids of the models whose state_dict was taken."""

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        import torch

        rank, job = self._rank, self._rank.job
        self.exported.clear()
        if job.keep or rank.plan.spmd or rank.number != job.active[0]:
            return
        sent = dict(variables)
        for number, argument in enumerate(payload.args):
            if not any(argument is value for value in sent.values()):
                sent[f"args[{number}]"] = argument
        for name, value in sent.items():
            if name not in (*job.outs, *job.gathers) and isinstance(value, torch.nn.Module):
                self._before[name] = value, samples.smallest(samples.weights(value))

    def optimized(self, optimizer: Any, count: int) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if count == _STEPS_OF_PATIENCE and all(weight.grad is None for weight in weights):
            self._rank.warn(
                f"The optimizer ({self._rank.place()}) has no gradients, so it trains nothing. If "
                "it was made for an earlier model, create it in the cell.",
                Mistake.NO_GRADIENTS,
            )

    def job_ended(self, error: BaseException | None) -> None:
        rank, job = self._rank, self._rank.job
        if error:
            return
        returned = [rank.namespace.get(name) for name in (*job.outs, *job.gathers)]
        for name, (model, before) in self._before.items():
            # A function may save its weights, and a result may be a part of them, like an adapter.
            is_taken = id(model) in self.exported and (
                RETURN_VALUE in job.gathers or any(map(samples.weights, returned))
            )
            if is_taken or any(_holds(result, model) for result in returned):
                continue
            if _was_trained(name, model, before):
                fix = f"Add --out {name}."
                if RETURN_VALUE in job.gathers:
                    fix = "Return it from the function, or save it there."
                rank.warn(
                    f"`{name}` was trained in the ranks but not returned, so the notebook's "
                    f"`{name}` is still untrained. {fix}",
                    Mistake.NOT_RETURNED,
                )


def _was_trained(name: str, model: Any, before: dict[str, Any]) -> bool:
    import torch

    weights = samples.weights(model)
    after = samples.smallest({key: weights[key] for key in before.keys() & weights.keys()})
    if all(weight.equal(before[key].to(weight.dtype)) for key, weight in after.items()):
        return False
    if _AVERAGE.search(f"{name} {type(model).__name__}"):
        return True
    own = {id(weight) for weight in weights.values()}
    optimizers = (
        found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer)
    )
    groups = [
        group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())
    ]
    return any(weight.grad is not None for weight in weights.values()) or any(
        id(parameter) in own for group in groups for parameter in group["params"]
    )


def _holds(result: Any, model: Any, depth: int = 3) -> bool:
    import torch

    if isinstance(result, torch.nn.Module):
        own = {id(weight) for weight in model.parameters()}
        return type(result) is type(model) or any(
            id(weight) in own for weight in result.parameters()
        )
    if samples.weights(result).keys() & samples.weights(model).keys():
        return True
    members = [part for _, part in containers.entries(result, 100)] if depth else []
    return any(_holds(member, model, depth - 1) for member in members)


def _export(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if checks := context.hook(ModelChecks):
        checks.exported.add(id(model))
    return original(model, *args, **kwargs)
