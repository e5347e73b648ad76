"""Follows the passes over DataLoaders: ranks with the same batches, epochs in the same order.

A *pass* is one loop over a DataLoader. Only a pass that trains can be a mistake: every rank may
well validate on the same batches, or take their statistics. A pass *trains* once the cell comes
back for a batch after a backward pass. We then send its digests for the controller to compare.

MpDeviceLoader runs a pass on a thread of its own, ahead of the cell. That thread does not know the
cell's line, so that is noted before it starts.

The same patches time the waits for input, and show the clock each batch's shapes.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from xla_magic import origins
from xla_magic.checks import mistakes, samples, shares
from xla_magic.diagnostics import suppress
from xla_magic.patches.catalog import BACKWARD, TORCH, XLA
from xla_magic.patches.patcher import Original
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.ranks import Suspicion
from xla_magic.watching import harmlessly
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers
from xla_magic.worker.timing.clock import Clock, monitored_rank

_LOADING = TORCH.monitor("notice ranks that read the same batches", "torch.utils.data.dataloader")
_PREFETCHING = XLA.monitor("follow MpDeviceLoader", "torch_xla.distributed.parallel_loader")


@dataclass(eq=False)
class _Pass:
    place: str
    is_sharded: bool
    is_stream: bool
    workers: int
    length: int = 0
    order: object = None
    """It is equal for passes of a shuffling DistributedSampler that have the same order."""
    loader: Any = None
    """It is set until the first batch, if other ranks could have the same samples."""
    digests: dict[str, str] = field(default_factory=dict)
    """Those of its first batch and of its samples, from then until they have been sent."""
    first_batches: list[str] = field(default_factory=list)
    taken: int = 0
    """How many batches the cell has had. MpDeviceLoader has fetched more."""
    is_read: bool = False
    has_backward: bool = False
    has_stepped: bool = False


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
"""The keys are the loaders' iterators, and the threads that fetch ahead."""


class BatchChecks(Hook):
    def cell_started(self, *_: object) -> None:
        self.current: _Pass | None = None
        """The pass that the cell took its latest batch from."""
        self.begun_at = ""
        """Where the last MpDeviceLoader's pass began."""
        self._compared: set[str] = set()
        """The places whose digests have been dealt with."""
        self._latest_by_place: dict[str, _Pass] = {}
        self._orders = weakref.WeakKeyDictionary[Any, object]()

    def optimized(self, optimizer: Any, count: int) -> None:
        loop = self.current
        if loop and not loop.has_stepped:
            loop.has_stepped = loop.has_backward = True
            if loop.order and loop.order == self._orders.get(optimizer):
                self._rank.warn(mistakes.SAME_ORDER.warning(place=loop.place))
            self._orders[optimizer] = loop.order

    def has_evaluated_a_shard(self) -> bool:
        loops = self._latest_by_place.values()
        return any(loop.is_sharded and not loop.has_stepped and loop.is_read for loop in loops)

    def begin_pass(self, loader: Any) -> _Pass:
        from torch.utils.data import DistributedSampler, IterableDataset

        rank = self._rank
        sampler = getattr(loader.batch_sampler, "__dict__", {}).get("sampler", loader.sampler)
        is_sharded = issubclass(type(sampler), DistributedSampler) and sampler.num_replicas > 1
        is_stream = issubclass(type(loader.dataset), IterableDataset)
        place = rank.place() if threading.current_thread() is rank.thread else self.begun_at
        loop = _Pass(place, is_sharded, is_stream, loader.num_workers)
        # A sampler of the user's may draw numbers, or sort all the data, to tell its length.
        samplers = (type(loader), type(loader.batch_sampler), type(sampler))
        if not is_stream and not any(map(origins.is_users_definition, samplers)):
            with suppress(TypeError, NotImplementedError):  # A sampler needs no length.
                loop.length = len(loader)
        is_distributed = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        if is_distributed and sampler.shuffle and loop.length > 1:
            loop.order = sampler.total_size, id(sampler.dataset), sampler.seed + sampler.epoch
        if samples.are_compared(rank) and not is_sharded and place not in self._compared:
            loop.loader = loader
        self._latest_by_place[place] = loop
        return loop

    def ask(self, loop: _Pass | None) -> None:
        """Note that the cell asks this pass for a batch."""
        if not (loop and loop.has_backward and loop.digests):
            return
        digests = loop.digests
        loop.digests = {}
        self._compared.add(loop.place)
        if not shares.cuts_by_rank(self._rank.hooks.find(Clock).line(), self._rank.namespace):
            entry = mistakes.SAME_STREAM if loop.is_stream else mistakes.SAME_BATCHES
            warning = entry.warning(place=loop.place)
            for subject, digest in digests.items():
                self._rank.channel.send(Suspicion(warning, digest, subject, if_equal=True))

    def fetched(self, loop: _Pass, batch: object) -> None:
        """Look at a batch on the thread that has fetched it, while it is on the host."""
        loop.is_read = True
        if loop.loader is not None:
            loader = loop.loader
            loop.loader = None
            read = "" if loop.is_stream else shares.digest(loader)
            loop.digests = {"batch": _digest_of(batch), "samples": read}
        if loop.is_stream and loop.workers > 1 and len(loop.first_batches) < loop.workers + 2:
            loop.first_batches.append(_digest_of(batch))
            # The workers take turns. A stream that gives one batch over and over is no mistake.
            match loop.first_batches[:2] + loop.first_batches[loop.workers :]:
                case [first, twin, later, later_twin] if first == twin != later == later_twin:
                    self._rank.warn(mistakes.SAME_IN_WORKERS.warning(place=loop.place))

    def give(self, loop: _Pass | None, batch: object) -> None:
        """Note that the cell gets this batch. MpDeviceLoader may read what is no DataLoader."""
        self.current = loop
        if loop:
            loop.taken += 1
        if self._rank.runtime.is_lazy:
            is_last = loop is not None and loop.taken == loop.length
            self._rank.hooks.find(Clock).note_input(loop and loop.place, batch, is_last=is_last)


@BACKWARD.observes()
def _note_backward(rank: RankContext, *_: Any, **__: Any) -> None:
    if loop := rank.hooks.find(BatchChecks).current:
        loop.has_backward = True


@_PREFETCHING.wraps("ParallelLoader.next_item")
def _wait_for_input(original: Original, *args: Any, **kwargs: Any) -> Any:
    if rank := monitored_rank():
        return rank.timed(Kind.INPUT, lambda: original(*args, **kwargs))
    return original(*args, **kwargs)


@_LOADING.wraps("DataLoader.__iter__")
def _begin_loading(original: Original, loader: Any) -> Any:
    batches = _wait_for_input(original, loader)
    with harmlessly:
        if rank := monitored_rank():
            _passes[batches] = rank.hooks.find(BatchChecks).begin_pass(loader)
    return batches


@_LOADING.wraps("_BaseDataLoaderIter.__next__")
def _next_batch(original: Original, batches: Any) -> Any:
    loop = _passes.get(batches)
    rank = monitored_rank()
    if not (loop and rank):
        return original(batches)
    checks = rank.hooks.find(BatchChecks)
    thread = threading.current_thread()
    if thread is rank.thread:
        with harmlessly:
            checks.ask(loop)
    batch = rank.timed(Kind.INPUT, lambda: original(batches))
    with harmlessly:
        if thread is rank.thread:
            rank.runtime.batch_read()
            checks.give(loop, batch)
        else:
            _passes.setdefault(thread, loop)
        checks.fetched(loop, batch)
    return batch


@_PREFETCHING.wraps("ParallelLoader.__init__")
def _begin_prefetching(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    with harmlessly:
        if rank := monitored_rank():
            rank.hooks.find(BatchChecks).begun_at = rank.place()
    original(self, *args, **kwargs)


@_PREFETCHING.wraps("PerDeviceLoader.next")
def _next_prefetched(original: Original, batches: Any) -> Any:
    rank = monitored_rank()
    if not rank:
        return original(batches)
    with harmlessly:
        rank.hooks.find(BatchChecks).ask(_passes.get(batches._loader._threads[0]))
    batch = original(batches)
    with harmlessly:
        rank.hooks.find(BatchChecks).give(_passes.get(batches._loader._threads[0]), batch)
    return batch


def _digest_of(batch: object) -> str:
    leaves = [part for _, part in containers.walk(batch) if _is_on_host(part)]
    return samples.digest(leaves) if leaves else ""


def _is_on_host(value: Any) -> bool:
    return type(value) in (str, int, float) or (containers.is_tensor(value) and value.is_cpu)
