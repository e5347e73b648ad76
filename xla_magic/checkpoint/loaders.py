"""One pass over an iterable, which can begin in its middle as if it had begun at its start.

Any iterable is read and dropped up to that point. Of a DataLoader, only the indices are. Its
workers have generators of their own, so each batch carries its worker's state back with it.
"""

from __future__ import annotations

import collections
import copy
import itertools
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from xla_magic.checkpoint import generators
from xla_magic.integrations.integration import is_a
from xla_magic.worker import gathering
from xla_magic.worker.inspection import frames

WorkerStates = dict[int, bytes]
_copies: weakref.WeakKeyDictionary[DataLoader[Any], _Copy] = weakref.WeakKeyDictionary()
"""The copies of those loaders whose workers last from one pass to the next."""


class Bookmark(TypedDict):
    """What a pass needs, besides a count, to go on exactly."""

    workers: WorkerStates
    had_workers: bool
    """Whether they were left from an earlier pass, in which case this one drew no seed."""
    must_load: bool
    """Whether a prefetching thread drew random numbers, which only loading draws again."""


def lasting_workers(sources: Mapping[str, Any]) -> dict[str, WorkerStates]:
    loaders = {path: source for path, source in sources.items() if isinstance(source, DataLoader)}
    return {
        path: dict(_copies[loader].states) for path, loader in loaders.items() if loader in _copies
    }


def restore_lasting_workers(states: Mapping[str, WorkerStates], sources: Mapping[str, Any]) -> None:
    loaders = {path: source for path, source in sources.items() if _can_skip(source)}
    for loader in loaders.values():
        _copies.pop(loader, None)
    for path, loader in loaders.items():
        if path in states and loader.persistent_workers:
            _copy_of(loader).start_workers(states[path])


class Pass:
    def __init__(self, iterable: Iterable[Any], sources: Mapping[str, Any]) -> None:
        self._iterable = iterable
        self._sources = sources
        self._bars: list[Any] = []
        self._prefetcher: Any = None
        self._copy: _Copy | None = None
        self._lock = threading.Lock()
        self._is_prefetched = self._has_drawn = self._had_workers = False
        self._in_flight: collections.deque[WorkerStates] = collections.deque()
        self._items: Iterator[Any] = iter(())
        self.samplers: set[str] = set()
        """The paths of the generators that only the sampler uses. Skipping brings them along."""

    def begin(self, skipped: int, mark: Bookmark | None, rewind: Callable[[], None]) -> None:
        """`rewind` puts the generators back to where they were when the pass first began."""
        inner, device_loader = self._unwrap()
        must_load = bool(mark and mark["must_load"])
        to_drop = skipped
        if _can_skip(inner) and (inner.persistent_workers or not must_load):
            source = self._skip_indices(inner, skipped, mark, rewind)
            to_drop = 0
        else:
            if _prefetcher_of(inner) is None:  # Else its thread is drawing already.
                rewind()
            source = iter(inner)
            self._has_drawn = getattr(inner, "num_workers", 0) == 0 or must_load
        if device_loader is not None:
            device_loader._loader = source
            try:
                source = iter(device_loader)
            finally:
                device_loader._loader = inner
        self._prefetcher = _prefetcher_of(source)
        collections.deque(itertools.islice(source, to_drop), maxlen=0)
        if to_drop:
            self._settle()
        for bar in self._bars[::-1]:
            bar.iterable = source
            source = iter(bar)
            bar.n = bar.last_print_n = bar.initial = bar.initial + skipped
        self._items = source

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            if self._copy:
                self._copy.states.update(self._in_flight.popleft())
            yield item

    def close(self) -> None:
        """Let go of the loader's iterator, which ends its workers.

        Left to the garbage collector, that would wait five seconds for each worker.
        """
        self._items = iter(())

    def capture(self, sources: Mapping[str, Any]) -> tuple[Bookmark, generators.States]:
        """Give a bookmark, and the host's generators at a moment that a resumed pass can find."""
        with self._lock:
            states = None if self._has_drawn else generators.on_host(sources)
        must_load = states is None and self._prefetcher is not None
        if states is None:
            self._settle()
            states = generators.on_host(sources)
        workers = dict(self._copy.states) if self._copy else {}
        return Bookmark(workers=workers, had_workers=self._had_workers, must_load=must_load), states

    def _unwrap(self) -> tuple[Any, Any]:
        inner: Any = self._iterable
        while is_a(type(inner), "tqdm.std", "tqdm"):
            self._bars.append(inner)
            inner = inner.iterable
        loaders = sys.modules.get("torch_xla.distributed.parallel_loader")
        self._is_prefetched = loaders is not None and type(inner) is loaders.MpDeviceLoader
        return (inner._loader, inner) if self._is_prefetched else (inner, None)

    def _skip_indices(
        self, loader: DataLoader[Any], count: int, mark: Bookmark | None, rewind: Callable[[], None]
    ) -> Iterator[Any]:
        self._copy = _copy_of(loader)
        if mark and mark["had_workers"]:
            self._copy.start_workers(mark["workers"])
        elif mark:
            self._copy.reset(mark["workers"])
        self._had_workers = self._copy.loader._iterator is not None
        sampler = getattr(loader.batch_sampler, "sampler", None)
        used = (loader.generator, getattr(sampler, "generator", None))
        self.samplers = {path for path, value in self._sources.items() if value in used}
        rewind()
        return self._fetched(self._copy.begin(count))

    def _fetched(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Under MpDeviceLoader, its thread runs this."""
        others = {path: self._sources[path] for path in self._sources.keys() - self.samplers}
        for number in itertools.count():
            with self._lock:
                # The first batch is left out, since a sampler draws its seed for that one.
                is_watched = self._is_prefetched and number and not self._has_drawn
                before = generators.on_host(others) if is_watched else None
                fetched = next(batches, None)
                self._has_drawn |= bool(before and before != generators.on_host(others))
            if fetched is None:
                return
            batch, worker_state = fetched
            self._in_flight.append(pickle.loads(worker_state))
            yield batch

    def _settle(self) -> None:
        """Wait until MpDeviceLoader's threads are as far ahead as they will get."""
        threads = self._prefetcher._threads if self._prefetcher else []
        calm = 0
        while threads and calm < 3:
            time.sleep(0.005)
            callers = [caller for thread in threads for caller, _ in frames.of(thread.ident)[1:2]]
            are_waiting = all("keyd_queue" in caller.co_filename for caller in callers)
            calm = calm + 1 if are_waiting else 0


def _prefetcher_of(source: Any) -> Any:
    while type(source) is enumerate:
        source = source.__reduce__()[1][0]
    is_prefetching = is_a(type(source), "torch_xla.distributed.parallel_loader", "PerDeviceLoader")
    return source._loader if is_prefetching else None


def _can_skip(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and getattr(loader, "in_order", True)
    )


def _copy_of(loader: DataLoader[Any]) -> _Copy:
    if not loader.persistent_workers:
        return _Copy(loader)
    if loader not in _copies:
        _copies[loader] = _Copy(loader)
    return _copies[loader]


class _Copy:
    """A DataLoader that gives the user's batches, each with its worker's state."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = copy.copy(loader)
        self.states: WorkerStates = {}
        sources = generators.find({"dataset": loader.dataset, "collate": loader.collate_fn})
        self._indices = _Indices(loader.batch_sampler, weakref.ref(loader))
        self._worker = _Worker(loader.collate_fn, loader.worker_init_fn, sources)
        vars(self.loader).update(
            batch_sampler=self._indices,
            collate_fn=self._worker.collate,
            worker_init_fn=self._worker.start,
            _iterator=None,
        )

    def reset(self, states: WorkerStates) -> None:
        self.loader._iterator = None
        self.states = dict(states)
        self._worker.first_states = dict(states)

    def start_workers(self, states: WorkerStates) -> None:
        self.reset(states)
        self._indices.is_empty = True
        iter(self.loader)
        self._indices.is_empty = False

    def begin(self, skipped: int) -> Iterator[Any]:
        """Workers take turns. Empty batches bring the turn to the one that was next."""
        workers = self.loader.num_workers or 1
        fillers = (skipped % workers or workers) if skipped else 0
        self._indices.skipped = skipped
        self._indices.fillers = fillers
        batches = iter(self.loader)
        for _ in range(fillers):
            next(batches)
        return batches


@dataclass
class _Indices:
    inner: Any
    users_loader: weakref.ref[Any]
    skipped: int = 0
    fillers: int = 0
    is_empty: bool = False

    @property
    def sampler(self) -> Any:
        return getattr(self.inner, "sampler", self.inner)

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        if self.is_empty:
            return iter(())
        return self._rest(gathering.record(self.users_loader(), iter(self.inner)))

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        collections.deque(itertools.islice(indices, self.skipped), maxlen=0)
        yield from [[]] * self.fillers
        yield from indices


@dataclass
class _Worker:
    """What runs in the loader's worker processes."""

    users_collate: Callable[[Any], Any]
    users_start: Callable[[int], None] | None
    sources: dict[str, Any]
    first_states: WorkerStates = field(default_factory=dict)

    def start(self, number: int) -> None:
        if self.users_start:
            self.users_start(number)
        if number in self.first_states:
            generators.restore_on_host(pickle.loads(self.first_states[number]), self.sources)

    def collate(self, samples: Any) -> tuple[Any, bytes | None]:
        if isinstance(samples, list) and not samples:
            return None, None
        batch = self.users_collate(samples)
        states = {}
        if worker := get_worker_info():
            states[worker.id] = pickle.dumps(generators.on_host(self.sources))
        return batch, pickle.dumps(states)
