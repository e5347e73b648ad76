"""Removes what a rank leaves in /dev/shm: its runtime's files, and torch's shared tensors.

torch has a manager process for the latter, but it is killed with the rank, whose chip it may hold.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from xla_magic import system
from xla_magic.diagnostics import suppress
from xla_magic.protocol.forks import Leftover, UsesSharedMemory
from xla_magic.protocol.wire import FrameSplitter

_DYING_SECONDS = 0.2


class SharedMemoryLeftovers:
    """Those of one rank process and its children."""

    def __init__(self) -> None:
        self.catch_up: Callable[[], object] = lambda: None
        """Feeds what the processes have sent so far."""
        self._splitter = FrameSplitter()
        self._users: set[UsesSharedMemory] = set()
        self._paths: set[Path] = set()

    def feed(self, data: bytes) -> None:
        for message in (frame.message() for frame in self._splitter.feed(data)):
            if isinstance(message, UsesSharedMemory):
                self._users.add(message)
            elif isinstance(message, Leftover):
                self._paths.add(Path(message.path))

    def remove(self) -> None:
        """A process that still lives is not the rank's: it only shared a tensor with the rank."""
        self.catch_up()
        for path in filter(os.path.lexists, self._paths):
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        deadline = time.monotonic() + _DYING_SECONDS
        pids = {user.pid for user in self._users}
        while (alive := set(filter(system.is_running, pids))) and time.monotonic() < deadline:
            time.sleep(0.01)
        for path in Path("/dev/shm").glob("torch_*_*") if pids else ():
            creator = path.name.split("_")[1]
            if creator.isdecimal() and int(creator) in pids - alive:
                with suppress(OSError):
                    path.unlink()
        in_use = {user.folder for user in self._users if user.pid in alive}
        for folder in {user.folder for user in self._users} - in_use:
            if os.path.basename(folder).startswith("torch-shm-dir-"):
                shutil.rmtree(folder, ignore_errors=True)
