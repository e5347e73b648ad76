"""Finds runs: this kernel's own, and those that the directory's folders hold."""

import collections
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xla_magic.client.handle import Deliveries, Handle
from xla_magic.client.results import ResultLoader
from xla_magic.controller.hosts.detaching import Mirror
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.state.pickle.unpickling import Definitions, UnpickleContext
from xla_magic.store import folders, history
from xla_magic.store.history import Reader
from xla_magic.store.run import Run

_MOST_RECOVERABLE = 3
_LOOK_SECONDS = 0.1


class StoredRun(Handle):
    """A run known through its folder. `mirror` updates that if the run is on another host."""

    def __init__(self, reader: Reader, mirror: Mirror | None = None) -> None:
        super().__init__(reader.run)
        self._reader = reader
        self._mirror = mirror
        self.is_detached = (reader.run.directory / folders.DETACHED).exists()
        self.may_join = self.is_detached and reader.run.directory.stat().st_uid == os.getuid()
        self.is_joined = not self.is_detached
        self.definitions = Definitions()
        self._loaded: tuple[object, ResultLoader] | None = None
        self._follower: threading.Thread | None = None
        if self.run.ended is not None:
            self._ended.set()
        elif self.is_detached:
            self.keep_fresh()

    @property
    def has_results(self) -> bool:
        return bool(self.run.stored)

    def keep_fresh(self) -> None:
        if self.is_running and not self._follower:
            self._follower = threading.Thread(None, self._follow, "xla_magic reader", daemon=True)
            self._follower.start()

    def wait(self, timeout: float | None) -> Any:
        self._check_reach()
        return super().wait(timeout)

    def request_stop(self) -> None:
        self._check_reach()
        if not self.is_running:
            return
        if self._mirror:
            self._mirror.request_stop()
        else:
            folders.request_stop(self.run.directory)

    def join(self) -> None:
        if self.is_detached and not self.is_joined:
            if self._mirror and (problem := self._mirror.finish()):
                print(f"Warning: {problem}", file=sys.stderr)
            with suppress(OSError):
                (self.run.directory / folders.DETACHED).unlink()
        super().join()

    def _check_reach(self) -> None:
        if self.is_running and not self.is_detached:
            raise UsageError(f"Run {self.run.id} belongs to another kernel. Wait or stop it there.")
        if self.is_running and not self.may_join:
            raise UsageError(f"Run {self.run.id} belongs to another user.")

    def _follow(self) -> None:
        try:
            while self.run.ended is None:
                time.sleep(_LOOK_SECONDS)
                if self._mirror:
                    earlier = self._mirror.problem
                    self._mirror.update_if_due()
                    if self._mirror.problem or self.run.status == earlier:
                        self.run.status = self._mirror.problem
                self._reader.read_on()
        finally:
            self._ended.set()
            self._wake.set()

    def _deliver(self, namespace: dict[str, Any] | None, *, is_late: bool) -> dict[str, Any]:
        if not is_late and (problems := self._loader(namespace).problems):
            raise UsageError(
                f"Run {self.run.id}: {problems[0]}\nNo variable was changed. "
                f"%xla_recover {self.run.id} brings the other results."
            )
        return super()._deliver(namespace, is_late=is_late)

    def _loader(self, namespace: dict[str, Any] | None = None) -> ResultLoader:
        """Load the results anew if more have been stored, or if they are for another namespace."""
        stored = dict(self.run.stored)
        home = namespace
        if home is None:
            home = self._loaded[1].namespace if self._loaded else vars(sys.modules["__main__"])
        if self._loaded and self._loaded[0] == stored and self._loaded[1].namespace is home:
            return self._loaded[1]
        context = UnpickleContext(home, self.definitions)
        loader = ResultLoader.of_stored(self.run, context, in_part=True)
        self._loaded = stored, loader
        return loader


class KnownRuns:
    """Finds runs and their handles. `mirror_of` makes the Mirror for a run on another host."""

    def __init__(self, mirror_of: Callable[[Path, folders.Remote], Mirror]) -> None:
        self.last: Handle | None = None
        """The run that this kernel launched last."""
        self.deliveries: Deliveries = {}
        self._mirror_of = mirror_of
        self._handles: list[Handle] = []
        self._launched: set[Path] = set()
        self._recoverable = collections.deque[Handle](maxlen=_MOST_RECOVERABLE)
        """The latest runs that did not succeed, since their results may be in memory only."""
        self._lock = threading.Lock()
        """spawn() may be called from several threads."""

    def add(self, handle: Handle) -> None:
        with self._lock:
            if handle not in self._handles:
                self._handles.append(handle)
            self._launched.add(handle.run.directory)
            self.last = handle

    @property
    def unjoined(self) -> list[Handle]:
        """The runs whose end nobody has waited for yet."""
        with self._lock:
            for handle in [handle for handle in self._handles if handle.is_joined]:
                self._handles.remove(handle)
                if (handle.run.cause or handle.has_withheld) and handle.has_results:
                    self._recoverable.append(handle)
            return list(self._handles)

    def joinable(self) -> list[Handle]:
        """Give this kernel's background runs, and the directory's detached ones."""
        for directory in _stored_here():
            if os.path.exists(directory / folders.DETACHED):
                self.open_handle(directory)
        return self.unjoined

    def directories(self) -> list[Path]:
        """List this directory's runs and this kernel's live ones, wherever they are, by age."""
        paths = {*(handle.run.directory for handle in self.unjoined), *_stored_here()}
        return sorted(paths, key=lambda path: path.name)

    def find(self, name: str) -> Path:
        known = self.directories()
        if self.last and name and name in (self.last.run.id, self.last.run.name):
            return self.last.run.directory
        return history.find(known, name)

    def newest_first(self) -> Iterator[Run]:
        return filter(None, map(self.open, self.directories()[::-1]))

    def newest_stored(self, notebook: str) -> Run | None:
        """Give this notebook's newest run, or else the newest of any notebook."""
        for directory in reversed(self.directories()):
            is_ours = notebook and history.about(directory).notebook == notebook
            run = self.open(directory) if is_ours else None
            if run:
                return run
        return next(self.newest_first(), None)

    def open(self, directory: Path) -> Run | None:
        handle = self.open_handle(directory)
        return handle.run if handle else None

    def open_handle(self, directory: Path) -> Handle | None:
        for known in (*self.unjoined, *self._recoverable, self.last):
            if known and known.run.directory == directory:
                return known
        mirror = None
        if remote := folders.remote_of(directory):
            mirror = self._mirror_of(directory, remote)
            if not folders.has_ended(directory):
                mirror.update_if_due()
        reader = Reader(directory)
        if not reader.has_run:
            return None
        handle = StoredRun(reader, mirror)
        handle.deliveries = self.deliveries
        handle.is_launched_here = directory in self._launched
        if handle.may_join:
            with self._lock:
                self._handles.append(handle)
        return handle


def handle_of(run: Run) -> Handle:
    assert isinstance(run.owner, Handle)
    return run.owner


def follow(run: Run) -> Handle:
    """Give the run's handle, which from now on keeps up with it, whichever process runs it."""
    handle = handle_of(run)
    if isinstance(handle, StoredRun):
        handle.keep_fresh()
    return handle


def _stored_here() -> list[Path]:
    with suppress(FileNotFoundError):  # The directory has been deleted.
        return list(folders.directories(os.getcwd()))
    return []
