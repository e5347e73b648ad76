"""Follows the passes over DataLoaders: ranks with the same batches, epochs in the same order."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.mistakes import Mistake
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.ranks import Digest
from xla_magic.serialization.payload import Payload
from xla_magic.worker import context
from xla_magic.worker.checks import samples
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.progress import Progress
from xla_magic.worker.timing.clock import Clock, timed


def install(patcher: Patcher) -> None:
    def watch(editor: Editor) -> None:
        editor.wrap("DataLoader.__iter__", _begin_loading)
        editor.wrap("_BaseDataLoaderIter.__next__", _next_batch)

    def watch_prefetching(editor: Editor) -> None:
        editor.wrap("ParallelLoader.__init__", _begin_prefetching)
        editor.wrap("PerDeviceLoader.next", _next_prefetched)
        editor.wrap("ParallelLoader.next_item", _wait_for_input)

    patcher.apply(catalog.SAME_BATCHES, watch)
    patcher.apply(catalog.XLA_PREFETCH, watch_prefetching)


@dataclass(eq=False)
class _Pass:
    place: str
    is_sharded: bool
    order: object = None
    """The same for passes of a shuffling DistributedSampler that have the same order."""
    may_repeat: bool = False
    """Whether it would be a mistake if the other ranks had the same batches."""
    first_batch: Digest | None = None
    batches: int = 0
    length: int = 0
    trains: bool = False


class BatchChecks(Hook):
    first_batch: Digest | None

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self.evaluating: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reset()

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._reset()

    def optimized(self, optimizer: Any, count: int) -> None:
        if count == 1 and self.first_batch:
            self._rank.channel.send(self.first_batch)
            self.first_batch = None
        own = self.current
        if own and not own.trains:
            own.trains, before = True, self._orders.get(optimizer)
            self._orders[optimizer] = own.order
            if own.order and own.order == before:
                self._rank.warn(
                    f"This epoch has the last one's order ({own.place}), so the data are shuffled "
                    "only once. Begin each epoch with sampler.set_epoch(epoch).",
                    Mistake.SAME_ORDER,
                )

    def job_ended(self, error: BaseException | None) -> None:
        """With no optimizer to go by, more than a peek counts, unless a model is evaluated."""
        rank = self._rank
        if error or not self.read_on or rank.hooks.find(Progress).updates:
            return
        if not any(map(_is_evaluated, list(rank.namespace.values()))):
            rank.channel.send(self.read_on)

    @property
    def has_evaluated_a_shard(self) -> bool:
        return any(
            own.is_sharded and not own.trains and own.batches for own in self.latest.values()
        )

    def _reset(self) -> None:
        self.first_batch = None
        self.read_on: Digest | None = None
        """The first batch of a pass that went on to a second."""
        self.current: _Pass | None = None
        """The pass that the cell took its latest batch from."""
        self.latest: dict[str, _Pass] = {}
        """By place."""
        self.by_thread: weakref.WeakKeyDictionary[threading.Thread, _Pass] = (
            weakref.WeakKeyDictionary()
        )
        self.begun_at = ""
        """Where the last MpDeviceLoader's pass began. Its thread cannot tell."""
        self._orders: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def _is_evaluated(value: object) -> bool:
    import torch

    return issubclass(type(value), torch.nn.Module) and not vars(value).get("training")


def _begin_prefetching(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    rank = context.current()
    checks = rank.hooks.find(BatchChecks)
    checks.begun_at = rank.place()
    with suppress(TypeError, IndexError):  # Its own thread would not know the mode.
        (checks.evaluating.discard if torch.is_grad_enabled() else checks.evaluating.add)(args[0])
    original(self, *args, **kwargs)


def _wait_for_input(original: Original, *args: Any) -> Any:
    return timed(Kind.INPUT, lambda: original(*args))


def _next_prefetched(original: Original, batches: Any) -> Any:
    batch, checks = original(batches), context.current().hooks.find(BatchChecks)
    own = checks.current = checks.by_thread.get(batches._loader._threads[0])
    count = vars(batches)["_xla_magic_count"] = vars(batches).get("_xla_magic_count", 0) + 1
    is_last = own is not None and count == own.length
    context.current().hooks.find(Clock).note_input(own and own.place, batch, is_last=is_last)
    return batch


def _begin_loading(original: Original, loader: Any) -> Any:
    """The last pass to begin before an optimizer's first step trains. Others may well be alike."""
    import torch
    from torch.utils.data import DistributedSampler

    batches, rank = _wait_for_input(original, loader), context.find()
    if not rank or rank.is_child:
        return batches
    checks, sampler = (
        rank.hooks.find(BatchChecks),
        getattr(loader.batch_sampler, "sampler", loader.sampler),
    )
    is_distributed = isinstance(sampler, DistributedSampler)
    place = rank.place() if threading.current_thread() is rank.thread else checks.begun_at
    own = _Pass(place, is_distributed and sampler.num_replicas > 1)
    batches._xla_magic_pass = checks.latest[place] = own
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        with suppress(TypeError, NotImplementedError):  # A sampler needs no length.
            own.length = len(loader)
    if type(sampler).__iter__ is DistributedSampler.__iter__ and sampler.shuffle and own.length > 1:
        own.order = len(sampler.dataset), id(sampler.dataset), sampler.seed + sampler.epoch
    if len(rank.active) > 1 and torch.is_grad_enabled() and loader not in checks.evaluating:
        checks.first_batch = None
        own.may_repeat = not own.is_sharded and not rank.plan.spmd
    return batches


def _next_batch(original: Original, batches: Any) -> Any:
    own: _Pass | None = vars(batches).get("_xla_magic_pass")
    if own is None:
        return original(batches)
    rank, thread = context.current(), threading.current_thread()
    checks = rank.hooks.find(BatchChecks)
    if own.batches == 1 and own.first_batch:
        checks.read_on = own.first_batch
    batch = _wait_for_input(original, batches)
    own.batches += 1
    if thread is rank.thread:
        checks.current = own
        rank.runtime.batch_read()
        if rank.runtime.is_lazy:
            rank.hooks.find(Clock).note_input(own.place, batch, is_last=own.batches == own.length)
    elif thread not in checks.by_thread:
        checks.by_thread[thread] = own
    if own.batches == 1 and own.may_repeat and (leaves := list(_leaves(batch))):
        with suppress(RuntimeError):  # Sparse and nested tensors have no plain bytes.
            own.first_batch = checks.first_batch = Digest(own.place, samples.digest(leaves))
    return batch


def _leaves(batch: Any) -> Iterator[Any]:
    import torch

    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
    elif isinstance(batch, str | int | float) or (torch.is_tensor(batch) and batch.is_cpu):
        yield batch
