"""Decides, together with the other ranks, when to save or stop, and writes in the background."""

from __future__ import annotations

import datetime
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from xla_magic import diagnostics, phrases
from xla_magic.checkpoint import notices
from xla_magic.checkpoint.directory import Directory, Save, StoreFailed
from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import StopReason
from xla_magic.worker import context
from xla_magic.worker.coordination import peers
from xla_magic.worker.coordination.orderly_stop import OrderlyStop, StopVotes

Every = int | float | str | datetime.timedelta | None


@dataclass(frozen=True)
class Interval:
    items: int = 0
    seconds: float = math.inf

    @classmethod
    def of(cls, every: Every) -> Interval:
        if every is None:
            return cls()
        if type(every) is int and every > 0:
            return cls(items=every)
        seconds: object = every.total_seconds() if isinstance(every, datetime.timedelta) else every
        seconds = phrases.parse_duration(seconds) if isinstance(seconds, str) else seconds
        if isinstance(seconds, float) and seconds > 0:
            return cls(seconds=seconds)
        raise UsageError(
            f'every={every!r}: give a count of items, such as 500, or a duration, such as "10m".'
        )


class _Report(NamedTuple):
    """What a rank says at a meeting."""

    work_left: int
    """Twice its loop's depth, and one more if that loop goes on. Ranks with less wait for it."""
    items: int
    wants_save: bool
    is_breaking: bool
    """It is in a `break`, from where it can neither save nor raise."""
    vote: tuple[str, float]


class Saver:
    def __init__(
        self,
        directory: Directory,
        interval: Interval,
        keep: int,
        capture: Callable[[], Save],
    ) -> None:
        self._directory = directory
        self._interval = interval
        self._keep = keep
        self._capture = capture
        self.connect()
        self.items = self._saved_items = 0
        """Innermost items, also those of earlier runs."""
        self.is_requested = self.has_changed = False
        self.last = ""
        """The newest whole save, and its position."""
        self._saved_at = time.monotonic()
        self._writer: threading.Thread | None = None

    def connect(self) -> None:
        self.peers = peers.find("Checkpoint")
        self._writing_peers = peers.find("Checkpoint", thread="writer")
        self.votes = StopVotes(len(self.peers.members))

    def resume(self, items: int, last: str) -> None:
        self.items = items
        self.last = last
        self._saved_items = max(self.peers.exchange(items).values())

    def item_ended(self, depth: int, *, is_innermost: bool) -> None:
        if is_innermost:
            self.items += 1
        self.has_changed = True
        if not is_innermost or self.votes.stepped() or self.is_requested:
            self.meet(2 * depth + 1)

    def meet(self, work_left: int, *, is_breaking: bool = False) -> None:
        """Raises KeyboardInterrupt if the ranks agree to stop."""
        while True:
            is_due = time.monotonic() - self._saved_at >= self._interval.seconds
            wants_save = self.is_requested or (is_due and self.has_changed)
            report = work_left, self.items, wants_save, is_breaking, self.votes.cast()
            reports = [_Report(*fields) for fields in self.peers.exchange(report).values()]
            reason = self.votes.count([report.vote for report in reports])
            items = max(report.items for report in reports)
            every = self._interval.items
            if every:
                self.votes.steps_left = min(self.votes.steps_left, every - items % every)
            if not any(report.is_breaking for report in reports):
                if reason:
                    self._stop(reason)
                is_counted = every and items // every > self._saved_items // every
                if is_counted or any(report.wants_save for report in reports):
                    self.save()
                    self._saved_items = items
            if work_left >= max(report.work_left for report in reports):
                return

    def save(self) -> None:
        began = time.monotonic()
        stop = context.hook(OrderlyStop)
        # All of a rank's writers use one group, so they take turns.
        if stop:
            stop.finish_writing()
        else:
            self.wait()
        save = self._capture()
        self.is_requested = self.has_changed = False
        self.peers.exchange(None)  # If a rank fails to copy, no writer is left waiting for it.
        self._saved_at = time.monotonic()
        self._writer = threading.Thread(None, self._write, "xla_magic checkpoint", (save, began))
        if stop:
            stop.start_writer(self._writer)
        else:
            self._writer.start()

    def save_if_changed(self) -> None:
        if any(self.peers.exchange(self.has_changed).values()):
            self.save()

    def wait(self) -> None:
        while self._writer and self._writer.is_alive():
            self._writer.join(0.05)

    def _write(self, save: Save, began: float) -> None:
        try:
            name = self._directory.write(save, self._writing_peers, self._keep)
        except StoreFailed as error:
            self.has_changed = True
            kept = f"The last good one is {self.last}." if self.last else "There is none yet."
            notices.warn(
                f"A checkpoint could not be written to {self._directory.name}: {error}. {kept}"
            )
        except RuntimeError as error:  # Another rank has gone, which is reported as that.
            diagnostics.note_error(error)
        else:
            self.last = f"{name}, {save.manifest['position']}"
            self.votes.save_seconds = time.monotonic() - began

    def _stop(self, reason: StopReason) -> None:
        stop = context.current().hooks.find(OrderlyStop)
        stop.begin_stop(reason)
        self.save_if_changed()
        self.wait()
        if not self.last:
            stop.stop("No checkpoint could be saved.")
        stop.stop(f"To go on, run the cell again: it resumes from {self.last}.")
