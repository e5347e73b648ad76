"""Follows the passes over DataLoaders: ranks with the same batches, epochs in the same order."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xla_magic import origins
from xla_magic.checks import samples
from xla_magic.checks.mistakes import Mistake
from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.ranks import Digest
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.frontend.progress import Progress
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers
from xla_magic.worker.timing.clock import Clock, timed

_MOST_PARTS = 10_000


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
    taken: int = 0
    """How many of the batches that MpDeviceLoader has fetched ahead the cell has had."""
    length: int = 0
    trains: bool = False


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
"""By the loader's iterator."""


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

    with harmlessly:
        rank = context.current()
        checks = rank.hooks.find(BatchChecks)
        checks.begun_at = rank.place()
        if torch.is_grad_enabled():  # Its own thread would not know the mode.
            checks.evaluating.discard(args[0])
        else:
            checks.evaluating.add(args[0])
    original(self, *args, **kwargs)


def _wait_for_input(original: Original, *args: Any, **kwargs: Any) -> Any:
    return timed(Kind.INPUT, lambda: original(*args, **kwargs))


def _next_prefetched(original: Original, batches: Any) -> Any:
    batch = original(batches)
    with harmlessly:
        hooks = context.current().hooks
        checks = hooks.find(BatchChecks)
        loop = checks.current = checks.by_thread.get(batches._loader._threads[0])
        if loop:
            loop.taken += 1
        is_last = loop is not None and loop.taken == loop.length
        hooks.find(Clock).note_input(loop and loop.place, batch, is_last=is_last)
    return batch


def _begin_loading(original: Original, loader: Any) -> Any:
    batches = _wait_for_input(original, loader)
    with harmlessly:
        if (rank := context.find()) and not rank.is_child:
            _note_pass(rank, loader, batches)
    return batches


def _note_pass(rank: RankContext, loader: Any, batches: Any) -> None:
    """The last pass to begin before an optimizer's first step trains. Others may well be alike."""
    import torch
    from torch.utils.data import DistributedSampler

    checks = rank.hooks.find(BatchChecks)
    sampler = loader.sampler
    if loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "__dict__", {}).get("sampler", sampler)
    is_distributed = issubclass(type(sampler), DistributedSampler)
    place = rank.place() if threading.current_thread() is rank.thread else checks.begun_at
    loop = _Pass(place, is_distributed and sampler.num_replicas > 1)
    _passes[batches] = checks.latest[place] = loop
    # A sampler of the user's may draw numbers, or sort all the data, to tell its length.
    samplers = (type(loader), type(loader.batch_sampler), type(sampler))
    is_stream = issubclass(type(loader.dataset), torch.utils.data.IterableDataset)
    if not is_stream and not any(map(origins.is_users_definition, samplers)):
        with suppress(TypeError, NotImplementedError):  # A sampler needs no length.
            loop.length = len(loader)
    if (
        type(sampler).__iter__ is DistributedSampler.__iter__
        and sampler.shuffle
        and loop.length > 1
    ):
        loop.order = sampler.total_size, id(sampler.dataset), sampler.seed + sampler.epoch
    if len(rank.active) > 1 and torch.is_grad_enabled() and loader not in checks.evaluating:
        checks.first_batch = None
        loop.may_repeat = not loop.is_sharded and not rank.plan.spmd


def _next_batch(original: Original, batches: Any) -> Any:
    loop = _passes.get(batches)
    if loop is None:
        return original(batches)
    rank = context.current()
    if loop.batches == 1 and loop.first_batch:
        rank.hooks.find(BatchChecks).read_on = loop.first_batch
    batch = _wait_for_input(original, batches)
    with harmlessly:
        _note_batch(rank, loop, batch)
    return batch


def _note_batch(rank: RankContext, loop: _Pass, batch: object) -> None:
    checks, thread = rank.hooks.find(BatchChecks), threading.current_thread()
    loop.batches += 1
    if thread is rank.thread:
        checks.current = loop
        rank.runtime.batch_read()
        if rank.runtime.is_lazy:
            rank.hooks.find(Clock).note_input(
                loop.place, batch, is_last=loop.batches == loop.length
            )
    elif thread not in checks.by_thread:
        checks.by_thread[thread] = loop
    if loop.batches == 1 and loop.may_repeat and (leaves := list(_leaves(batch))):
        loop.first_batch = checks.first_batch = Digest(loop.place, samples.digest(leaves))


def _leaves(batch: Any) -> Iterator[Any]:
    if type(batch) in (str, int, float) or (containers.is_tensor(batch) and batch.is_cpu):
        yield batch
    for _, part in containers.entries(batch, _MOST_PARTS):
        yield from _leaves(part)
