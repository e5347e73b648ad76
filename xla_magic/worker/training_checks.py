"""Notices the mistakes that train wrongly without any error."""

from __future__ import annotations

import ctypes
import gc
import hashlib
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.ranks import RETURN_VALUE, Digest
from xla_magic.serialization.payload import Payload
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.progress import Progress

_SAMPLE_BYTES = 1 << 20
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_STEPS_OF_PATIENCE = 3
"""Some scripts take an empty step first, to quiet a scheduler."""
_AVERAGE = re.compile(r"(?<![a-zA-Z])ema(?![a-z])|Ema(?![a-z])|EMA|Averaged")
"""The names of a model that follows another, with no optimizer of its own."""


def install(patcher: Patcher) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def watch_batches(editor: Editor) -> None:
        editor.wrap("DataLoader.__iter__", _begin_loading)
        editor.wrap("_BaseDataLoaderIter.__next__", _next_batch)

    # A scheduler's mark on its optimizer is not pickled, so torch would raise a false alarm.
    warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been overridden")
    register_optimizer_step_post_hook(_after_step)
    patcher.wrap(catalog.SAVED_MODELS, _export)
    patcher.apply(catalog.SAME_BATCHES, watch_batches)
    patcher.wrap(catalog.XLA_PREFETCH, _begin_prefetching)


class TrainingChecks(Hook):
    """Looks at the notebook's models before and after a cell, and at the first batches."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._before: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.exported: set[int] = set()
        """The ids of the models whose state_dict was taken."""
        self.evaluating: weakref.WeakSet[Any] = weakref.WeakSet()
        self.first_batch: Digest | None = None
        self.read_on: Digest | None = None
        """The first batch of a pass that went on to a second."""

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        import torch

        rank, job = self._rank, self._rank.job
        self.first_batch = self.read_on = None
        if job.keep or rank.plan.spmd or rank.number != job.active[0]:
            return
        sent = dict(variables)
        for number, argument in enumerate(payload.args):
            if not any(argument is value for value in sent.values()):
                sent[f"args[{number}]"] = argument
        for name, value in sent.items():
            if name not in (*job.outs, *job.gathers) and isinstance(value, torch.nn.Module):
                self._before[name] = value, _sample(_weights(value))

    def job_ended(self, error: BaseException | None) -> None:
        if error:
            return
        rank, job, namespace = self._rank, self._rank.job, self._rank.namespace
        if len(job.active) > 1 and not rank.plan.spmd:
            for name in job.outs:
                if sample := _sample(_weights(namespace.get(name))):
                    rank.channel.send(Digest("model", name, _digest(sample.values())))
        # With no optimizer to go by, more than a peek counts, unless a model is being evaluated.
        has_optimizer = rank.hooks.find(Progress).updates
        if self.read_on and not has_optimizer and not any(map(_is_evaluated, namespace.values())):
            rank.channel.send(self.read_on)
        self._warn_of_lost_training()

    def _warn_of_lost_training(self) -> None:
        rank, job = self._rank, self._rank.job
        returned = [rank.namespace.get(name) for name in (*job.outs, *job.gathers)]
        for name, (model, before) in self._before.items():
            # A function may save its weights, and a result may be a part of them, like an adapter.
            is_taken = id(model) in self.exported and (
                RETURN_VALUE in job.gathers or any(map(_weights, returned))
            )
            if is_taken or any(_holds(result, model) for result in returned):
                continue
            if _was_trained(name, model, before):
                fix = f"Add --out {name}."
                if RETURN_VALUE in job.gathers:
                    fix = "Return it from the function, or save it there."
                rank.warn(
                    f"`{name}` was trained in the ranks but not returned, so the notebook's "
                    f"`{name}` is still untrained. {fix}"
                )


def _is_evaluated(value: object) -> bool:
    import torch

    return issubclass(type(value), torch.nn.Module) and not vars(value).get("training")


def _weights(value: Any) -> dict[str, Any]:
    """The tensors of a model or of its state_dict that all ranks should agree on."""
    import torch

    if isinstance(value, torch.nn.Module):
        named = dict(value.named_parameters())
        return {name: weight for name, weight in named.items() if weight.requires_grad} or named
    if isinstance(value, Mapping) and any(str(key).endswith("weight") for key in value):
        tensors = {str(key): weight for key, weight in value.items() if torch.is_tensor(weight)}
        return {key: weight for key, weight in tensors.items() if not key.endswith(_STATISTICS)}
    return {}


def _sample(weights: Mapping[str, Any]) -> dict[str, Any]:
    """CPU copies of the smallest few. Slicing a large one would cost a compilation."""
    sample, size = dict[str, Any](), 0
    with suppress(RuntimeError, ValueError):  # Lazy, meta or freed parameters.
        for name in sorted(weights, key=lambda name: weights[name].numel()):
            size += weights[name].nbytes
            if sample and size > _SAMPLE_BYTES:
                break
            sample[name] = weights[name].detach().cpu().clone()
    return sample


def _was_trained(name: str, model: Any, before: dict[str, Any]) -> bool:
    import torch

    weights = _weights(model)
    after = _sample({key: weights[key] for key in before.keys() & weights.keys()})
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
    if _weights(result).keys() & _weights(model).keys():
        return True
    parts = result.values() if isinstance(result, Mapping) else result
    is_container = isinstance(result, Mapping | list | tuple) and len(result) < 100
    return bool(depth and is_container and any(_holds(part, model, depth - 1) for part in parts))


def _digest(values: Iterable[Any]) -> str:
    import torch

    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        if torch.is_tensor(value):
            start = value.detach().reshape(-1)[:_SAMPLE_BYTES].contiguous()
            value = ctypes.string_at(start.data_ptr(), start.nbytes) if start.numel() else b""
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    return digest.hexdigest()


def _export(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if checks := context.hook(TrainingChecks):
        checks.exported.add(id(model))
    return original(model, *args, **kwargs)


def _after_step(optimizer: Any, *_: object) -> None:
    import torch

    if torch.compiler.is_compiling() or not (rank := context.find()):
        return
    count, checks = rank.hooks.find(Progress).optimized(optimizer), rank.hooks.find(TrainingChecks)
    if count == 1 and checks.first_batch:
        rank.channel.send(checks.first_batch)
        checks.first_batch = None
    if count == _STEPS_OF_PATIENCE and all(
        weight.grad is None for group in optimizer.param_groups for weight in group["params"]
    ):
        rank.warn(
            f"The optimizer ({rank.place()}) has no gradients, so it trains nothing. If it was "
            "made for an earlier model, create it in the cell."
        )


def _begin_prefetching(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    evaluating = context.current().hooks.find(TrainingChecks).evaluating
    with suppress(TypeError, IndexError):  # Its own thread would not know the mode.
        (evaluating.discard if torch.is_grad_enabled() else evaluating.add)(args[0])
    original(self, *args, **kwargs)


def _begin_loading(original: Original, loader: Any) -> Any:
    """The last pass to begin before an optimizer's first step trains. Others may well be alike."""
    import torch
    from torch.utils.data import DistributedSampler

    batches, rank = original(loader), context.find()
    if not (rank and len(rank.active) > 1 and torch.is_grad_enabled()):
        return batches
    checks = rank.hooks.find(TrainingChecks)
    if loader not in checks.evaluating:
        checks.first_batch = None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        is_sharded = isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
        if not is_sharded and not rank.plan.spmd:
            batches._xla_magic_place = rank.place()
    return batches


def _next_batch(original: Original, batches: Any) -> Any:
    if digest := vars(batches).pop("_xla_magic_digest", None):
        context.current().hooks.find(TrainingChecks).read_on = digest
    batch = original(batches)
    place = vars(batches).pop("_xla_magic_place", None)
    if place and (leaves := list(_leaves(batch))):
        with suppress(RuntimeError):  # Sparse and nested tensors have no plain bytes.
            digest = batches._xla_magic_digest = Digest("loader", place, _digest(leaves))
            context.current().hooks.find(TrainingChecks).first_batch = digest
    return batch


def _leaves(batch: Any) -> Iterator[Any]:
    import torch

    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
    elif isinstance(batch, str | int | float) or (torch.is_tensor(batch) and batch.is_cpu):
        yield batch
