"""Follows the passes over DataLoaders: ranks with the same batches, epochs in the same order.

A *pass* is one loop over a DataLoader. Only a pass that trains can be a mistake: every rank may
well validate on the same batches, or take their statistics. A pass *trains* once the cell comes
back for a batch after a backward pass. We then send its digests for the controller to compare.

MpDeviceLoader runs a pass on a thread of its own, ahead of the cell. That thread does not know the
cell's line, so that is noted before it starts.

The same patches time the waits for input, and show the clock each batch's shapes.
"""

import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from xla_magic import origins
from xla_magic.checks import mistakes, samples, shares
from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.ranks import Digest
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers
from xla_magic.worker.timing.clock import Clock, timed
from xla_magic.worker.timing.lines import UsersLines


@dataclass(eq=False)
class _Pass:
    place: str
    is_sharded: bool
    order: object = None
    """It is equal for passes of a shuffling DistributedSampler that have the same order."""
    loader: Any = None
    """It is set until the first batch, if other ranks could have the same samples."""
    digest: Digest | None = None
    """It is set from then until it has been sent."""
    is_stream: bool = False
    workers: int = 0
    first_batches: list[str] = field(default_factory=list)
    has_backward: bool = False
    batches: int = 0
    taken: int = 0
    """How many of the batches that MpDeviceLoader has fetched ahead the cell has had."""
    length: int = 0
    has_stepped: bool = False


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
"""The keys are the loaders' iterators."""


class BatchChecks(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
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
        patcher.wrap(catalog.BACKWARD, _backward)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._reset()

    def optimized(self, optimizer: Any, count: int) -> None:
        loop = self.current
        if loop and not loop.has_stepped:
            loop.has_stepped = loop.has_backward = True
            if loop.order and loop.order == self._orders.get(optimizer):
                self._rank.warn(mistakes.SAME_ORDER.warning(place=loop.place))
            self._orders[optimizer] = loop.order

    def go_on(self, loop: _Pass | None) -> None:
        """Note that the cell asks this pass for a batch."""
        if loop and loop.has_backward and loop.digest:
            digest = loop.digest
            loop.digest = None
            self.compared.add(loop.place)
            line = UsersLines(self._rank.cells).above(sys._getframe())
            if not shares.cuts_by_rank(line, self._rank.namespace):
                self._rank.channel.send(digest)

    @property
    def has_evaluated_a_shard(self) -> bool:
        loops = self.latest_by_place.values()
        return any(loop.is_sharded and not loop.has_stepped and loop.batches for loop in loops)

    def _reset(self) -> None:
        self.compared: set[str] = set()
        """The places whose digests have been dealt with."""
        self.current: _Pass | None = None
        """The pass that the cell took its latest batch from."""
        self.latest_by_place: dict[str, _Pass] = {}
        self.by_thread = weakref.WeakKeyDictionary[threading.Thread, _Pass]()
        self.begun_at = ""
        """Where the last MpDeviceLoader's pass began."""
        self._orders = weakref.WeakKeyDictionary[Any, object]()


def _backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    checks = context.hook(BatchChecks)
    if checks and checks.current:
        checks.current.has_backward = True
    return original(*args, **kwargs)


def _begin_prefetching(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    with harmlessly:
        rank = context.current()
        rank.hooks.find(BatchChecks).begun_at = rank.place()
    original(self, *args, **kwargs)


def _wait_for_input(original: Original, *args: Any, **kwargs: Any) -> Any:
    return timed(Kind.INPUT, lambda: original(*args, **kwargs))


def _next_prefetched(original: Original, batches: Any) -> Any:
    with harmlessly:
        checks = context.current().hooks.find(BatchChecks)
        checks.go_on(checks.by_thread.get(batches._loader._threads[0]))
    batch = original(batches)
    with harmlessly:
        hooks = context.current().hooks
        loop = checks.current = checks.by_thread.get(batches._loader._threads[0])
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
    loop.is_stream = issubclass(type(loader.dataset), torch.utils.data.IterableDataset)
    if not loop.is_stream and not any(map(origins.is_users_definition, samplers)):
        with suppress(TypeError, NotImplementedError):  # A sampler needs no length.
            loop.length = len(loader)
    is_shuffled = type(sampler).__iter__ is DistributedSampler.__iter__ and sampler.shuffle
    if is_shuffled and loop.length > 1:
        loop.order = sampler.total_size, id(sampler.dataset), sampler.seed + sampler.epoch
    loop.workers = loader.num_workers
    if samples.are_compared(rank) and not loop.is_sharded and place not in checks.compared:
        loop.loader = loader


def _next_batch(original: Original, batches: Any) -> Any:
    loop = _passes.get(batches)
    if loop is None:
        return original(batches)
    rank = context.current()
    if threading.current_thread() is rank.thread:
        with harmlessly:
            rank.hooks.find(BatchChecks).go_on(loop)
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
    if loop.loader is not None:
        loader = loop.loader
        loop.loader = None
        read = "" if loop.is_stream else shares.digest(loader)
        loop.digest = Digest(loop.place, _digest_of(batch), read, loop.is_stream)
    if loop.is_stream and loop.workers > 1 and loop.batches <= loop.workers + 2:
        loop.first_batches.append(_digest_of(batch))
        # The workers take turns. A stream that gives one batch over and over is no mistake.
        match loop.first_batches[:2] + loop.first_batches[loop.workers :]:
            case [first, twin, later, later_twin] if first == twin != later == later_twin:
                rank.warn(mistakes.SAME_IN_WORKERS.warning(place=loop.place))


def _digest_of(batch: object) -> str:
    leaves = [part for _, part in containers.walk(batch) if _is_on_host(part)]
    return samples.digest(leaves) if leaves else ""


def _is_on_host(value: Any) -> bool:
    return type(value) in (str, int, float) or (containers.is_tensor(value) and value.is_cpu)
