"""Follows the passes over DataLoaders: ranks with the same batches, epochs in the same order.

A *pass* is one loop over a DataLoader. Only a pass that trains can be a mistake: every rank may
well validate on the same batches. We take the last pass to begin before an optimizer's first step
for the one that trains, and send a digest of its first batch for the controller to compare.

MpDeviceLoader runs a pass on a thread of its own, ahead of the cell. That thread knows neither
the cell's line nor whether it is in `no_grad`, so both are noted before it starts.

The same patches time the waits for input, and show the clock each batch's shapes.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_magic import origins
from xla_magic.checks import mistakes, samples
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


@dataclass(eq=False)
class _Pass:
    place: str
    is_sharded: bool
    order: object = None
    """It is equal for passes of a shuffling DistributedSampler that have the same order."""
    may_repeat: bool = False
    """Whether it would be a mistake if the other ranks had the same batches."""
    first_batch: Digest | None = None
    batches: int = 0
    taken: int = 0
    """How many of the batches that MpDeviceLoader has fetched ahead the cell has had."""
    length: int = 0
    trains: bool = False


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
"""The keys are the loaders' iterators."""


class BatchChecks(Hook):
    first_batch: Digest | None

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self.evaluating: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reset()

    @staticmethod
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

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._reset()

    def optimized(self, optimizer: Any, count: int) -> None:
        if count == 1 and self.first_batch:
            self._rank.channel.send(self.first_batch)
            self.first_batch = None
        loop = self.current
        if loop and not loop.trains:
            loop.trains = True
            if loop.order and loop.order == self._orders.get(optimizer):
                self._rank.warn(mistakes.SAME_ORDER.warning(place=loop.place))
            self._orders[optimizer] = loop.order

    def job_ended(self, error: BaseException | None) -> None:
        """With no optimizer, compare any pass that was more than a peek, unless it evaluates."""
        rank = self._rank
        if error or not self.read_on or rank.hooks.find(Progress).updates:
            return
        if not any(map(_is_evaluated, rank.variables())):
            rank.channel.send(self.read_on)

    @property
    def has_evaluated_a_shard(self) -> bool:
        loops = self.latest_by_place.values()
        return any(loop.is_sharded and not loop.trains and loop.batches for loop in loops)

    def _reset(self) -> None:
        self.first_batch = None
        self.read_on: Digest | None = None
        """The first batch of a pass that went on to a second."""
        self.current: _Pass | None = None
        """The pass that the cell took its latest batch from."""
        self.latest_by_place: dict[str, _Pass] = {}
        self.by_thread = weakref.WeakKeyDictionary[threading.Thread, _Pass]()
        self.begun_at = ""
        """Where the last MpDeviceLoader's pass began."""
        self._orders = weakref.WeakKeyDictionary[Any, object]()


def _is_evaluated(value: object) -> bool:
    import torch

    return issubclass(type(value), torch.nn.Module) and not vars(value).get("training")


def _begin_prefetching(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    with harmlessly:
        rank = context.current()
        checks = rank.hooks.find(BatchChecks)
        checks.begun_at = rank.place()
        if torch.is_grad_enabled():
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
        loop = checks.by_thread.get(batches._loader._threads[0])
        checks.current = loop
        if loop:
            loop.taken += 1
        is_last = loop is not None and loop.taken == loop.length
        hooks.find(Clock).note_input(loop and loop.place, batch, is_last=is_last)
    return batch


def _begin_loading(original: Original, loader: Any) -> Any:
    batches = _wait_for_input(original, loader)
    with harmlessly:
        if rank := context.find_unforked():
            _note_pass(rank, loader, batches)
    return batches


def _note_pass(rank: RankContext, loader: Any, batches: Any) -> None:
    import torch
    from torch.utils.data import DistributedSampler

    checks = rank.hooks.find(BatchChecks)
    sampler = loader.sampler
    if loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "__dict__", {}).get("sampler", sampler)
    is_distributed = issubclass(type(sampler), DistributedSampler)
    place = rank.place() if threading.current_thread() is rank.thread else checks.begun_at
    loop = _Pass(place, is_distributed and sampler.num_replicas > 1)
    _passes[batches] = checks.latest_by_place[place] = loop
    # A sampler of the user's may draw numbers, or sort all the data, to tell its length.
    samplers = (type(loader), type(loader.batch_sampler), type(sampler))
    is_stream = issubclass(type(loader.dataset), torch.utils.data.IterableDataset)
    if not is_stream and not any(map(origins.is_users_definition, samplers)):
        with suppress(TypeError, NotImplementedError):  # A sampler needs no length.
            loop.length = len(loader)
    is_shuffled = type(sampler).__iter__ is DistributedSampler.__iter__ and sampler.shuffle
    if is_shuffled and loop.length > 1:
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
    checks = rank.hooks.find(BatchChecks)
    thread = threading.current_thread()
    loop.batches += 1
    if thread is rank.thread:
        checks.current = loop
        rank.runtime.batch_read()
        if rank.runtime.is_lazy:
            is_last = loop.batches == loop.length
            rank.hooks.find(Clock).note_input(loop.place, batch, is_last=is_last)
    elif thread not in checks.by_thread:
        checks.by_thread[thread] = loop
    if loop.batches != 1 or not loop.may_repeat:
        return
    if leaves := [part for _, part in containers.walk(batch) if _is_on_host(part)]:
        loop.first_batch = checks.first_batch = Digest(loop.place, samples.digest(leaves))


def _is_on_host(value: Any) -> bool:
    return type(value) in (str, int, float) or (containers.is_tensor(value) and value.is_cpu)
