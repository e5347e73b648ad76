"""Decides, together with the other ranks, when to save or stop, and writes in the background."""

from __future__ import annotations

import datetime
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xla_magic import diagnostics, phrases
from xla_magic.checkpoint.directory import Directory, Save, SaveFailed
from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import StopReason
from xla_magic.worker import context
from xla_magic.worker.coordination import peers
from xla_magic.worker.coordination.orderly_stop import OrderlyStop, StopVotes, Vote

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


class _Word(NamedTuple):
    """What a rank says at a meeting."""

    busy: int
    """A rank waits while another's is higher: while that is deeper, or has items left."""
    items: int
    wants_save: bool
    is_leaving: bool
    """It is in a `break`, from where it can neither save nor raise."""
    vote: tuple[str, float]


class Saver:
    def __init__(
        self,
        directory: Directory,
        interval: Interval,
        keep: int,
        capture: Callable[[], tuple[Save, dict[str, Any]]],
        warn: Callable[[str], None],
    ) -> None:
        self._directory, self._interval, self._keep = directory, interval, keep
        self._capture, self._warn = capture, warn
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
        self._writing_peers = peers.find("Checkpoint", in_background=True)
        self.votes = StopVotes(len(self.peers.members))

    def resume(self, items: int, last: str) -> None:
        self.items, self.last = items, last
        self._saved_items = max(self.peers.exchange(items).values())

    def item_ended(self, depth: int, *, is_innermost: bool) -> None:
        self.items += is_innermost
        self.has_changed = True
        if not is_innermost or self.votes.stepped() or self.is_requested:
            self.meet(2 * depth + 1)

    def meet(self, busy: int, *, is_leaving: bool = False) -> None:
        """Raises KeyboardInterrupt if the ranks agree to stop."""
        while True:
            is_due = time.monotonic() - self._saved_at >= self._interval.seconds
            wants_save = self.is_requested or (is_due and self.has_changed)
            own = busy, self.items, wants_save, is_leaving, tuple(self.votes.own())
            words = [_Word(*word) for word in self.peers.exchange(own).values()]  # type: ignore[arg-type]
            reason = self.votes.count(Vote(*word.vote) for word in words)
            items, every = max(word.items for word in words), self._interval.items
            if every:
                self.votes.steps_left = min(self.votes.steps_left, every - items % every)
            if not any(word.is_leaving for word in words):
                if reason:
                    self._stop(reason)
                is_counted = every and items // every > self._saved_items // every
                if is_counted or any(word.wants_save for word in words):
                    self.save()
                    self._saved_items = items
            if busy >= max(word.busy for word in words):
                return

    def save(self) -> None:
        began, stop = time.monotonic(), context.hook(OrderlyStop)
        # All of a rank's writers use one group, so they take turns.
        if stop:
            stop.finish_writing()
        else:
            self.wait()
        save, about = self._capture()
        self.is_requested = self.has_changed = False
        self.peers.exchange(None)  # If a rank fails to copy, no writer is left waiting for it.
        self._saved_at = time.monotonic()
        self._writer = threading.Thread(
            None, self._write, "xla_magic checkpoint", (save, about, began)
        )
        self._writer.start()
        if stop:
            stop.writers.append(self._writer)

    def save_if_changed(self) -> None:
        if any(self.peers.exchange(self.has_changed).values()):
            self.save()

    def wait(self) -> None:
        while self._writer and self._writer.is_alive():
            self._writer.join(0.05)

    def _write(self, save: Save, about: dict[str, Any], began: float) -> None:
        try:
            name = self._directory.write(save, about, self._writing_peers, self._keep)
        except SaveFailed as error:
            self.has_changed = True
            kept = f"The last good one is {self.last}." if self.last else "There is none yet."
            self._warn(
                f"A checkpoint could not be written to {self._directory.name}: {error}. {kept}"
            )
        except RuntimeError as error:  # Another rank has gone, which is reported as that.
            diagnostics.note_error(error)
        else:
            self.last = f"{name}, {about['position']}"
            self.votes.save_seconds = time.monotonic() - began

    def _stop(self, reason: StopReason) -> None:
        stop = context.current().hooks.find(OrderlyStop)
        stop.begin_stop(reason)
        self.save_if_changed()
        self.wait()
        if not self.last:
            stop.stop("No checkpoint could be saved.")
        stop.stop(f"To go on, run the cell again: it resumes from {self.last}.")
