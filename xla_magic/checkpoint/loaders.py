"""One pass over an iterable, which can begin in its middle as if it had begun at its start.

Any iterable is read and dropped up to that point. Of a DataLoader, only the indices are. Its
workers have generators of their own, so each batch carries its worker's state back with it.
"""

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

from xla_magic.integrations.integration import is_a
from xla_magic.state.generators import Generators, States
from xla_magic.worker import gathering
from xla_magic.worker.inspection import frames

WorkerStates = dict[int, bytes]
_XLA_LOADERS = "torch_xla.distributed.parallel_loader"
_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The copies of those loaders whose workers last from one pass to the next."""


class Bookmark(TypedDict):
    """What a pass needs, besides a count, to go on exactly."""

    workers: WorkerStates
    had_workers: bool
    """Whether they were left from an earlier pass, in which case this one drew no seed."""
    must_load: bool
    """Whether a prefetching thread drew random numbers, which only loading draws again."""


def lasting_workers(sources: Mapping[str, Any]) -> dict[str, WorkerStates]:
    loaders = {path: source for path, source in sources.items() if _can_skip(source)}
    twins = {path: _copies[loader] for path, loader in loaders.items() if loader in _copies}
    return {path: dict(twin.collate_fn.states) for path, twin in twins.items()}


def restore_lasting_workers(states: Mapping[str, WorkerStates], sources: Mapping[str, Any]) -> None:
    loaders = {path: source for path, source in sources.items() if _can_skip(source)}
    for loader in loaders.values():
        _copies.pop(loader, None)
    for path, loader in loaders.items():
        if path in states and loader.persistent_workers:
            _replace_workers(_copy_of(loader), states[path], at_once=True)


class Pass:
    def __init__(self, iterable: Iterable[Any], generators: Generators) -> None:
        self._iterable = iterable
        self._generators = generators
        self._prefetcher: Any = None
        self._worker_states: WorkerStates = {}
        self._lock = threading.Lock()
        self._has_drawn = self._had_workers = False
        self._in_flight: collections.deque[WorkerStates] = collections.deque()
        self._items: Iterator[Any] = iter(())
        self.samplers: set[str] = set()
        """The paths of the generators that only the sampler uses. Skipping brings them along."""

    def begin(self, skipped: int, mark: Bookmark | None, at_start: States | None) -> None:
        """A resumed pass has `at_start`, the generators' states when it first began."""
        inner: Any = self._iterable
        bars = []
        while is_a(type(inner), "tqdm.std", "tqdm"):
            bars.append(inner)
            inner = inner.iterable
        device_loader = None
        if type(inner) is getattr(sys.modules.get(_XLA_LOADERS), "MpDeviceLoader", None):
            device_loader = inner
            inner = inner._loader
        must_load = bool(mark and mark["must_load"])
        to_drop = skipped
        if _can_skip(inner) and (inner.persistent_workers or not must_load):
            batches = self._skip_indices(inner, skipped, mark, at_start)
            source = self._fetched(batches, is_prefetched=device_loader is not None)
            to_drop = 0
        else:
            if at_start and _prefetcher_of(inner) is None:  # Else its thread is drawing already.
                self._generators.write(at_start)
            source = iter(inner)
            self._has_drawn = getattr(inner, "num_workers", 0) == 0 or must_load
        if device_loader is not None:
            device_loader._loader = source
            try:
                source = iter(device_loader)
            finally:
                device_loader._loader = inner
        self._prefetcher = _prefetcher_of(source)
        if to_drop:
            _drop(source, to_drop)
            self._settle()
        for bar in bars[::-1]:
            bar.iterable = source
            source = iter(bar)
            bar.n = bar.last_print_n = bar.initial = bar.initial + skipped
        self._items = source

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            if self._in_flight:
                self._worker_states.update(self._in_flight.popleft())
            yield item

    def close(self) -> None:
        """Let go of the loader's iterator, which ends its workers.

        Left to the garbage collector, that would wait five seconds for each worker.
        """
        self._items = iter(())

    def capture(self) -> tuple[Bookmark, States]:
        """Give a bookmark, and the host's generators at a moment that a resumed pass can find."""
        with self._lock:
            states = None if self._has_drawn else self._generators.on_host()
        must_load = states is None and self._prefetcher is not None
        if states is None:
            self._settle()
            states = self._generators.on_host()
        workers = dict(self._worker_states)
        return Bookmark(workers=workers, had_workers=self._had_workers, must_load=must_load), states

    def _skip_indices(
        self, loader: Any, count: int, mark: Bookmark | None, at_start: States | None
    ) -> Iterator[Any]:
        twin = _copy_of(loader)
        if mark:
            _replace_workers(twin, mark["workers"], at_once=mark["had_workers"])
        self._worker_states = twin.collate_fn.states
        self._had_workers = twin._iterator is not None
        sampler = getattr(loader.batch_sampler, "sampler", None)
        used = (loader.generator, getattr(sampler, "generator", None))
        self.samplers = {path for path, value in self._generators.sources.items() if value in used}
        if at_start:
            self._generators.write(at_start)
        # Workers take turns. Empty batches bring the turn to the one that was next.
        workers = loader.num_workers or 1
        twin.batch_sampler.skipped = count
        twin.batch_sampler.fillers = (count % workers or workers) if count else 0
        batches: Iterator[Any] = iter(twin)
        _drop(batches, twin.batch_sampler.fillers)
        return batches

    def _fetched(self, batches: Iterator[Any], *, is_prefetched: bool) -> Iterator[Any]:
        """Under MpDeviceLoader, its thread runs this."""

        def draws() -> bytes:
            return pickle.dumps(self._generators.on_host(exempt=self.samplers))

        for number in itertools.count():
            with self._lock:
                # The first batch is left out, since a sampler draws its seed for that one.
                before = draws() if is_prefetched and number and not self._has_drawn else None
                fetched = next(batches, None)
                self._has_drawn |= bool(before and before != draws())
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
            # A new thread may have been given the id of one that has ended.
            stacks = [frames.of(thread.ident) for thread in threads if thread.is_alive()]
            callers = [caller for stack in stacks for caller, _ in stack[1:2]]
            are_waiting = all("keyd_queue" in caller.co_filename for caller in callers)
            calm = calm + 1 if are_waiting else 0


def _prefetcher_of(source: Any) -> Any:
    while type(source) is enumerate:
        source = source.__reduce__()[1][0]
    return source._loader if is_a(type(source), _XLA_LOADERS, "PerDeviceLoader") else None


def _drop(items: Iterator[Any], count: int) -> None:
    collections.deque(itertools.islice(items, count), maxlen=0)


def _can_skip(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and getattr(loader, "in_order", True)
    )


def _copy_of(loader: Any) -> Any:
    """Give a DataLoader that gives the user's batches, each with its worker's state."""
    if loader in _copies:
        return _copies[loader]
    twin = copy.copy(loader)
    worker = _Worker(loader.collate_fn, loader.worker_init_fn)
    indices = _Indices(loader.batch_sampler, weakref.ref(loader))
    vars(twin).update(
        batch_sampler=indices, collate_fn=worker, worker_init_fn=worker.start, _iterator=None
    )
    if loader.persistent_workers:
        _copies[loader] = twin
    return twin


def _replace_workers(twin: Any, states: WorkerStates, *, at_once: bool) -> None:
    """Have new workers begin with these states: at once, or else with the next pass."""
    twin._iterator = None
    twin.collate_fn.states = dict(states)
    if at_once:
        twin.batch_sampler.is_empty = True
        iter(twin)
        twin.batch_sampler.is_empty = False


@dataclass
class _Indices:
    inner: Any
    users_loader: weakref.ref[Any]
    skipped: int = 0
    fillers: int = 0
    is_empty: bool = False

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        if self.is_empty:
            return iter(())
        return self._rest(gathering.record(self.users_loader(), iter(self.inner)))

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        _drop(indices, self.skipped)
        yield from [[]] * self.fillers
        yield from indices


@dataclass
class _Worker:
    """What runs in the loader's worker processes."""

    users_collate: Callable[[Any], Any]
    users_start: Callable[[int], None] | None
    generators: Generators = field(default_factory=Generators)
    states: WorkerStates = field(default_factory=dict)
    """Each worker's generators after the last of its batches that the loop has taken."""

    def start(self, number: int) -> None:
        if self.users_start:
            self.users_start(number)  # It may make the generators.
        worker: Any = get_worker_info()
        self.generators.find({"dataset": worker.dataset, "collate": self.users_collate})
        if number in self.states:
            self.generators.write({"host": pickle.loads(self.states[number])})

    def __call__(self, samples: Any) -> tuple[Any, bytes | None]:
        if isinstance(samples, list) and not samples:
            return None, None
        batch = self.users_collate(samples)
        states = {}
        if worker := get_worker_info():
            states[worker.id] = pickle.dumps(self.generators.on_host())
        return batch, pickle.dumps(states)
