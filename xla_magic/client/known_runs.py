"""Finds runs: this kernel's own, and those that the directory's folders hold."""

from __future__ import annotations

import collections
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from xla_magic.client.handle import Handle
from xla_magic.client.stored_run import StoredRun
from xla_magic.controller.hosts.detaching import Mirror
from xla_magic.diagnostics import suppress
from xla_magic.store import folders, history
from xla_magic.store.run import Run

_MOST_RECOVERABLE = 3


class KnownRuns:
    """`mirror_of` gives what keeps a folder up to date whose run is on another host."""

    def __init__(self, mirror_of: Callable[[Path, folders.Remote], Mirror]) -> None:
        self.last: Handle | None = None
        """The one that this kernel launched last."""
        self._mirror_of = mirror_of
        self._handles: list[Handle] = []
        self._recoverable = collections.deque[Handle](maxlen=_MOST_RECOVERABLE)
        """The latest runs that did not succeed, since their results may be in memory only."""
        self._lock = threading.Lock()
        """spawn() may be called from several threads."""

    def add(self, handle: Handle) -> None:
        with self._lock:
            self._handles.append(handle)
            self.last = handle

    @property
    def unjoined(self) -> list[Handle]:
        """The runs whose end nobody has waited for yet."""
        with self._lock:
            joined = [handle for handle in self._handles if handle.is_joined]
            self._handles = [handle for handle in self._handles if handle not in joined]
            self._recoverable += (
                own for own in joined if (own.run.cause or own.has_withheld) and own.has_results
            )
            return list(self._handles)

    def joinable(self) -> list[Handle]:
        """This kernel's background runs, and the directory's detached ones."""
        for directory in _stored_here():
            if os.path.exists(directory / folders.DETACHED):
                self.open_handle(directory)
        return self.unjoined

    def directories(self) -> list[Path]:
        """This directory's runs, and this kernel's live ones from before a %cd. Oldest first."""
        own = {*(handle.run.directory for handle in self.unjoined), *_stored_here()}
        return sorted(own, key=lambda path: path.name)

    def find(self, name: str) -> Path:
        known = self.directories()
        if self.last and name and name in (self.last.run.id, self.last.run.name):
            return self.last.run.directory
        return history.find(known, name)

    def newest_first(self) -> Iterator[Run]:
        return filter(None, map(self.open, self.directories()[::-1]))

    def newest_stored(self, notebook: str) -> Run | None:
        """This notebook's goes before another notebook's."""
        own = (
            path
            for path in self.directories()[::-1]
            if notebook and history.about(path).notebook == notebook
        )
        return next(itertools.chain(filter(None, map(self.open, own)), self.newest_first()), None)

    def open(self, directory: Path) -> Run | None:
        handle = self.open_handle(directory)
        return handle.run if handle else None

    def open_handle(self, directory: Path) -> Handle | None:
        known = (*self.unjoined, *self._recoverable, self.last)
        if found := next((own for own in known if own and own.run.directory == directory), None):
            return found
        mirror = None
        if remote := folders.remote_of(directory):
            mirror = self._mirror_of(directory, remote)
            if not folders.has_ended(directory):
                mirror.update_if_due()
        if not (reader := history.Reader(directory)).has_run:
            return None
        handle = StoredRun(reader, mirror)
        if handle.is_detached and directory.stat().st_uid == os.getuid():
            with self._lock:
                self._handles.append(handle)
        return handle


def handle_of(run: Run) -> Handle:
    assert isinstance(run.owner, Handle)
    return run.owner


def follow(run: Run) -> Handle:
    """Its handle, which from now on keeps up with it, whichever process runs it."""
    if isinstance(handle := handle_of(run), StoredRun):
        handle.keep_fresh()
    return handle


def _stored_here() -> list[Path]:
    with suppress(FileNotFoundError):  # The directory has been deleted.
        return list(folders.directories(os.getcwd()))
    return []
