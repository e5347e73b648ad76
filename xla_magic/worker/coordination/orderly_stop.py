"""Lets a loop that can save its state choose when to stop, at the same step on all ranks."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from xla_magic import settings
from xla_magic.protocol.ranks import CanSave, Job, Stopped, Stopping, StopReason
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.coordination.peers import Peers
from xla_magic.worker.hooks import Hook

_SECONDS_APART = 0.1
_MOST_STEPS_APART = 32
_SHUTDOWN_PATIENCE = 5.0
"""How long SIGTERM waits for the current item. A Spot VM has 30 seconds in all."""


class OrderlyStop(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._savers = 0
        self._handler: Any = None
        self._deadline = self._patience = self._patience_ends = math.inf
        self.wanted: StopReason | None = None
        self._writers: list[threading.Thread] = []
        """The threads that write a checkpoint in the background."""
        rank.channel.on_stop = self.request

    @property
    def can_save(self) -> bool:
        return self._savers > 0

    @property
    def is_writing(self) -> bool:
        return any(thread.is_alive() for thread in self._writers)

    def job_started(self, job: Job) -> None:
        self.wanted = None
        self._deadline = self._patience_ends = math.inf
        limit = settings.SAVE_SECONDS.get(job.environment.env) if job.grace is None else job.grace
        self._patience = max(limit - 1, limit / 2)  # At the limit, the rank is interrupted.
        if job.seconds_left is not None:
            self._deadline = time.monotonic() + job.seconds_left

    def cell_ended(self) -> None:
        self._set_savers(0)

    def request(self, reason: StopReason) -> None:
        """Ask for a stop. Any thread may call it, and so may a signal handler."""
        if not self.wanted:
            self.wanted = reason
            patience = self._patience
            if reason is StopReason.TERMINATED:
                patience = min(patience, _SHUTDOWN_PATIENCE)
            self._patience_ends = time.monotonic() + patience

    def overdue(self, lead_seconds: float) -> StopReason | None:
        """Give the reason for a stop that can wait no longer, if it takes `lead_seconds`."""
        if time.monotonic() > min(self._deadline - lead_seconds, self._patience_ends):
            return self.wanted or StopReason.TIME_LIMIT
        return None

    @contextlib.contextmanager
    def saver(self) -> Iterator[None]:
        """Surround a loop that votes on stopping, and then saves and calls `stop`."""
        job = self._rank.job
        self._set_savers(self._savers + 1)
        try:
            yield
        finally:
            if self._rank.job is job:  # A traceback can keep a loop alive until the next cell.
                self._set_savers(max(self._savers - 1, 0))

    def begin_stop(self, reason: StopReason) -> None:
        self._rank.channel.send(Stopping(reason))

    def end_stop(self, text: str) -> None:
        """Let the rank be interrupted. `text` says what was saved, and how to go on."""
        self._rank.channel.send(Stopped(text))
        self._rank.channel.send(CanSave(False))

    def stop(self, text: str) -> NoReturn:
        self._rank.channel.send(Stopped(text))
        self._rank.take_interrupt()
        raise KeyboardInterrupt

    def start_writer(self, thread: threading.Thread) -> None:
        thread.start()
        self._writers = [*filter(threading.Thread.is_alive, self._writers), thread]

    def finish_writing(self) -> None:
        for thread in self._writers:
            while thread.is_alive():
                thread.join(0.05)  # A thread is interrupted only when it is awake.

    def _set_savers(self, count: int) -> None:
        could_save = self.can_save
        self._savers = count
        if could_save == self.can_save:
            return
        self._rank.channel.send(CanSave(self.can_save))
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGTERM, terminate if count else self._handler)


def terminate(*_: object) -> None:
    """Handle SIGTERM. A rank that has nothing to save ends as it would without a handler."""
    hooks = [rank.hooks.find(OrderlyStop) for rank in context.everyone if not rank.is_child]
    if not any(hook.can_save for hook in hooks):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    # A DataLoader's workers may have got it too. torch's handler would raise that during the save.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for hook in hooks:
        hook.request(StopReason.TERMINATED)


class StopVotes:
    """Ranks vote after every step, or after a few if steps are short."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.save_seconds = 0.0
        """How long before the time limit a save must begin."""
        self.restart()

    def restart(self) -> None:
        """Forget the steps so far, since the next may be of another length."""
        self.steps_left = 1
        self._steps = 0
        self._since = time.monotonic()
        self._earlier_seconds = 0.0

    def stepped(self) -> bool:
        """Count a step, and say whether a vote is due."""
        self._steps += 1
        self.steps_left -= 1
        return self.steps_left <= 0

    def hold(self, *numbers: int) -> list[Any]:
        """Give the reason to stop, if a rank has one, and the highest of each of their numbers."""
        seconds = (time.monotonic() - self._since) / max(self._steps, 1)
        # The shorter of two steps counts, since a first one may have compiled.
        lead = min(seconds, self._earlier_seconds) + self.save_seconds + _SECONDS_APART
        stop = context.hook(OrderlyStop)
        reason = stop and (stop.wanted or stop.overdue(lead))
        votes = self._peers.exchange((str(reason), seconds, *numbers)).values()
        reasons, *columns = zip(*votes, strict=True)
        self.restart()
        self._earlier_seconds, *highest = map(max, columns)
        if len(votes) > 1:
            fitting = int(_SECONDS_APART / max(self._earlier_seconds, 1e-6))
            self.steps_left = max(min(fitting, _MOST_STEPS_APART), 1)
        return [next((reason for reason in StopReason if reason.value in reasons), None), *highest]


class Training:
    """Stops a trainer of transformers or Lightning."""

    def __init__(self, world_size: int) -> None:
        rank = context.current()
        # A trainer of one rank's own must not wait for the others.
        is_shared = world_size == len(rank.active) or rank.plan.spmd
        self._peers = Peers("the trainer's step") if is_shared else Peers()
        self._votes = StopVotes(self._peers)
        self._stop = rank.hooks.find(OrderlyStop)
        self._saving = contextlib.ExitStack()
        self._saving.enter_context(self._stop.saver())

    def must_stop(self) -> bool:
        if not self._votes.stepped():
            return False
        (reason,) = self._votes.hold()
        if reason:
            self._stop.begin_stop(reason)
        return bool(reason)

    def stop(self, text: str) -> NoReturn:
        self._peers.exchange(None)  # One of them may still be writing.
        self._stop.stop(text)

    def close(self) -> None:
        self._saving.close()
