"""One rank, and how code finds the rank that it is running in. A process may hold two."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from xla_magic import phrases
from xla_magic.backends.runtime import RankDevice, Runtime
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import Get, Job, Place, Put, Stack, Waiting
from xla_magic.serialization.unpickling import UnpickleContext
from xla_magic.worker import stacks
from xla_magic.worker.channel import Channel
from xla_magic.worker.progress import Progress

everyone: list[Rank] = []
"""This process's ranks. Empty in the kernel."""
local = threading.local()


def find() -> Rank | None:
    return getattr(local, "rank", everyone[0]) if everyone else None


def current() -> Rank:
    rank = find()
    if rank is None:
        raise RuntimeError("This works only in a rank.")
    return rank


class Rank:
    rank_device: RankDevice
    job: Job

    def __init__(self, backend: Runtime, output: int, channel: int) -> None:
        self.backend = backend
        self.output = output
        self.module = types.ModuleType("__main__")
        # A spawned DataLoader worker does not run a main module of this name again.
        self.module.__spec__ = ModuleSpec("__main__", None)
        self.unpickle_context = UnpickleContext(vars(self.module), shares_memory=True)
        self.cells = stacks.Cells()
        self.thread = threading.main_thread()
        self.channel = Channel(channel, lambda: self.channel.send(Stack(self.stack())))
        self.progress = Progress(self)
        self.interruptible = False
        self.interrupted = False
        self.collectives: dict[str, int] = {}
        self.waiting: Waiting | None = None
        self.extras: dict[str, Any] = {}
        """What other modules keep for this rank, each under its own name."""
        self._warned: set[str] = set()

    def stack(self) -> list[Place]:
        return self.cells.stack(sys._current_frames().get(self.thread.ident or 0))

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.channel.send(Notice(text))

    def begin(self, job: Job) -> None:
        self.job = job
        self.cells.running, self.cells.folder = job.path, job.environment.cwd
        self.collectives = {}
        self._warned.clear()
        self.interrupted = False
        self.interruptible = True

    def take_interrupt(self) -> bool:
        """Whether to raise KeyboardInterrupt: once a cell, so that `finally` blocks can run."""
        if not self.interruptible or self.interrupted:
            return False
        self.interrupted = True
        return True

    def put(self, key: str, value: bytes) -> None:
        self.channel.send(Put(key, value))

    def get(self, key: str) -> bytes:
        return self.channel.ask(lambda ticket: Get(ticket, key)).data

    def era(self) -> str:
        return f"{self.job.generation}{'!' * self.interrupted}"

    def require(self, members: Sequence[int], operation: str) -> None:
        if len(self.job.active) < self.unpickle_context.world_size and {*members} - {
            *self.job.active
        }:
            raise RuntimeError(
                f"{operation} needs {phrases.ranks(members)}, but --ranks runs this cell on "
                f"{phrases.ranks(self.job.active)} only. Run it without --ranks."
            )

    @contextlib.contextmanager
    def collective(
        self, members: Sequence[int], operation: str, *, holds_gil: bool = False
    ) -> Iterator[int]:
        self.require(members, operation)
        if not self.channel.is_open:
            raise RuntimeError(f"{operation} cannot run in a rank's child process.")
        group = phrases.spans(members)
        number = self.collectives[group] = self.collectives.get(group, 0) + 1
        self.waiting = Waiting(group, list(members), operation, dict(self.collectives))
        if holds_gil:
            self.progress.report_waiting()
        try:
            yield number
        finally:
            self.waiting = None
            self.progress.retract_waiting()

    def place(self) -> str:
        return stacks.describe(self.stack())

    def stepped(self) -> None:
        self.progress.stepped()
