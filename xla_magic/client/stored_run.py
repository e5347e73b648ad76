"""A run that is known by its folder: one of an earlier kernel, of another, or a detached one."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

from xla_magic.client.handle import Handle
from xla_magic.client.results import ResultLoader
from xla_magic.controller.hosts.detaching import Mirror
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.serialization.unpickling import Definitions, UnpickleContext
from xla_magic.store import folders
from xla_magic.store.history import Reader

_LOOK_SECONDS = 0.1


class StoredRun(Handle):
    """`mirror` keeps the folder up to date, if the run's controller is on another host."""

    def __init__(self, reader: Reader, mirror: Mirror | None = None) -> None:
        super().__init__(reader.run)
        self._reader, self._mirror = reader, mirror
        self.is_detached = (reader.run.directory / folders.DETACHED).exists()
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
            self._follower = threading.Thread(
                target=self._follow, name="xla_magic reader", daemon=True
            )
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
            if self._mirror:
                self._mirror.finish()
            with suppress(OSError):
                (self.run.directory / folders.DETACHED).unlink()
        super().join()

    def _check_reach(self) -> None:
        if self.is_running and not self.is_detached:
            raise UsageError(f"Run {self.run.id} belongs to another kernel. Wait or stop it there.")
        if self.is_running and self.run.directory.stat().st_uid != os.getuid():
            raise UsageError(f"Run {self.run.id} belongs to another user.")

    def _follow(self) -> None:
        try:
            while self.run.ended is None:
                time.sleep(_LOOK_SECONDS)
                if self._mirror:
                    self._mirror.update_if_due()
                self._reader.read_on()
                if self._mirror and self._mirror.problem and self.run.ended is None:
                    self.run.status = self._mirror.problem
        finally:
            self._ended.set()
            self._wake.set()

    def _loader(self, namespace: dict[str, Any] | None = None) -> ResultLoader:
        """Once for each state of the folder, and again for another notebook's classes."""
        stored = dict(self.run.stored)
        if self._loaded and self._loaded[0] == stored and self._loaded[1].is_for(namespace):
            return self._loaded[1]
        home = vars(sys.modules["__main__"]) if namespace is None else namespace
        loader = ResultLoader.of_stored(self.run, UnpickleContext(home, self.definitions))
        self._loaded = stored, loader
        return loader
