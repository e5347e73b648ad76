"""Lets a training loop that can save its state choose the moment at which the rank stops."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from xla_magic.protocol.ranks import CanSave, Job, NeedsGrace, Stopped, Stopping, StopReason
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook


class OrderlyStop(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._savers = 0
        self._handler: Any = None
        self.deadline = math.inf
        self.wanted: StopReason | None = None
        self.writers: list[threading.Thread] = []
        """Those that write a checkpoint in the background."""
        rank.channel.on_stop = self.request

    @property
    def can_save(self) -> bool:
        return self._savers > 0

    @property
    def is_writing(self) -> bool:
        self.writers = [thread for thread in self.writers if thread.is_alive()]
        return bool(self.writers)

    def job_started(self, job: Job) -> None:
        self.wanted = None
        self.deadline = time.monotonic() + (
            math.inf if job.seconds_left is None else job.seconds_left
        )
        self._rank.channel.send(NeedsGrace(job.grace))

    def cell_ended(self) -> None:
        self._set_savers(0)

    def request(self, reason: StopReason) -> None:
        """From any thread, or from a signal handler."""
        self.wanted = self.wanted or reason

    @contextlib.contextmanager
    def saver(self) -> Iterator[None]:
        """Around a loop that looks at `wanted` and `deadline`, and then saves and calls `stop`."""
        job = self._rank.job
        self._set_savers(self._savers + 1)
        try:
            yield
        finally:
            if self._rank.job is job:  # A traceback can keep a loop alive until the next cell.
                self._set_savers(max(self._savers - 1, 0))

    def begin_stop(self, reason: StopReason) -> None:
        self._rank.channel.send(Stopping(reason))

    def stop(self, text: str) -> NoReturn:
        """`text` says what was saved, and how to go on."""
        self._rank.channel.send(Stopped(text))
        self._rank.take_interrupt()
        raise KeyboardInterrupt

    def finish_writing(self) -> None:
        while self.is_writing:
            self.writers[0].join(0.05)  # A thread is interrupted only when it is awake.

    def _set_savers(self, count: int) -> None:
        before, self._savers = self.can_save, count
        if before == self.can_save:
            return
        self._rank.channel.send(CanSave(self.can_save))
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGTERM, terminate if count else self._handler)


def terminate(*_: object) -> None:
    """For SIGTERM. A rank that has nothing to save ends as it would without a handler."""
    hooks = [rank.hooks.find(OrderlyStop) for rank in context.everyone if not rank.is_child]
    if not any(hook.can_save for hook in hooks):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    for hook in hooks:
        hook.request(StopReason.TERMINATED)
