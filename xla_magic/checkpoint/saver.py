"""Decides, together with the other ranks, when to save or stop, and writes in the background.

Ranks *meet* between items, which is the only time when their state can be saved. A stop may come
when the next meeting is far off, as in a long validation. So at some meetings they keep a *spare*:
a save in the host's memory. A thread stands by to write it if a stop is overdue.
"""

import contextlib
import datetime
import math
import threading
import time
from collections.abc import Callable, Iterator

from xla_magic import phrases
from xla_magic.checkpoint import notices
from xla_magic.checkpoint.contents.objects import Save
from xla_magic.checkpoint.storage.directory import Directory
from xla_magic.checkpoint.storage.store import StoreFailed
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import StopReason
from xla_magic.worker import context
from xla_magic.worker.coordination.orderly_stop import OrderlyStop, StopVotes
from xla_magic.worker.coordination.peers import Peers

Every = int | float | str | datetime.timedelta | None
_SPARES_SHARE = 0.01
"""The share of the time that spares may take. At the end of an inner loop, they get twice that."""
_SIGNAL_SECONDS = 0.2


class Saver:
    def __init__(
        self, directory: Directory, every: Every, keep: int, capture: Callable[[], Save]
    ) -> None:
        if type(keep) is not int or keep < 1:
            raise UsageError(f"keep={keep!r}: give a count of saves, 1 or more.")
        self.directory = directory
        self._every_items, self._every_seconds = _interval(every)
        self._keep = keep
        self._capture = capture
        self.items = self._saved_items = 0
        """Innermost items, also those of earlier runs."""
        self.is_requested = self.has_changed = False
        self.last = ""
        """The newest whole save, and its position."""
        self._saved_at = self._began = time.monotonic()
        self._writer: threading.Thread | None = None
        self._spare: Save | None = None
        self._captures = 0
        self._spares_seconds = 0.0
        self._spare_lock = threading.Lock()
        self._dismiss_standby: Callable[[], bool] = lambda: False
        self.connect()

    def connect(self) -> None:
        self.peers = Peers("Checkpoint")
        self._writing_peers = Peers("Checkpoint", thread="writer")
        self._standby_peers = Peers("Checkpoint", thread="standby")
        self.votes = StopVotes(self.peers)

    def resume(self, save: Save) -> None:
        self.items = save.rest["items"]
        self.last = f"{save.name}, {save.manifest['position']}"
        self.has_changed = False
        self._saved_items = max(self.peers.exchange(self.items).values())

    def item_ended(self, depth: int, *, is_innermost: bool) -> None:
        if is_innermost:
            self.items += 1
        self.has_changed = True
        if not is_innermost or self.votes.stepped() or self.is_requested:
            self.meet(2 * depth + 1)

    def meet(self, work_left: int, *, is_breaking: bool = False) -> None:
        """Save if the ranks agree to, and raise KeyboardInterrupt if they agree to stop.

        Args:
            work_left: Twice the loop's depth, and one more if that loop goes on. A rank goes on
                meeting the others for as long as one of them has more.
            is_breaking: A rank cannot raise within a `break`, and a resumed run would not repeat
                that `break`. So nothing is saved at such a meeting.
        """
        while True:
            is_due = self.has_changed and time.monotonic() - self._saved_at >= self._every_seconds
            wants_save = self.is_requested or is_due
            skips_spare = not self._affords_spare(work_left)
            votes = self.votes.hold(work_left, self.items, wants_save, skips_spare, is_breaking)
            reason, most_work_left, items, wants_save, skips_spare, any_is_breaking = votes
            if every := self._every_items:
                self.votes.steps_left = min(self.votes.steps_left, every - items % every)
                wants_save |= items // every > self._saved_items // every
            if not any_is_breaking:
                if reason:
                    self._stop(reason)
                if wants_save:
                    self.save()
                    self._saved_items = items
                elif not skips_spare:
                    self.keep_spare()
            if work_left >= most_work_left:
                return

    def _affords_spare(self, work_left: int) -> bool:
        if not work_left or not self.has_changed or (self._writer and self._writer.is_alive()):
            return False
        allowance = _SPARES_SHARE * (time.monotonic() - self._began)
        if work_left % 2 == 0:  # An inner loop has ended, so a validation may follow.
            allowance = 2 * allowance + 1
        return self._spares_seconds < allowance

    def keep_spare(self) -> None:
        began = time.monotonic()
        with self._spare_lock:
            self._spare = None  # The host need not hold two.
            self._captures += 1
            self._spare = self._capture()
        self._spares_seconds += time.monotonic() - began

    def save(self) -> None:
        began = time.monotonic()
        self.wait()
        with self._spare_lock:
            self._spare = None
            self._captures += 1
            save = self._capture()
        self.is_requested = self.has_changed = False
        self.peers.exchange(None)  # If a rank fails to copy, no writer is left waiting for it.
        self._saved_at = time.monotonic()
        self._writer = threading.Thread(None, self._write, "xla_magic checkpoint", (save, began))
        if stop := context.hook(OrderlyStop):
            stop.start_writer(self._writer)
        else:
            self._writer.start()

    def save_if_changed(self) -> None:
        if any(self.peers.exchange(self.has_changed).values()):
            self.save()

    def write_spare(self, group: Peers, *, agrees: bool = True) -> bool:
        """Write the spare, if there is one. Say whether all ranks were at the same one."""
        with self._spare_lock:
            offers = group.exchange((agrees, self._captures, self._spare is None))
            if not agrees or len(set(offers.values())) > 1:
                return False
            self.wait()
            if self._spare:
                self._write(self._spare, time.monotonic())
            self._spare = None
            return True

    def wait(self) -> None:
        if stop := context.hook(OrderlyStop):
            stop.finish_writing()  # All of a rank's writers use one group, so they take turns.
        self.join_writer()

    def join_writer(self) -> None:
        if self._writer and self._writer.is_alive():
            self._writer.join()

    def _write(self, save: Save, began: float) -> None:
        with suppress(RuntimeError):  # Another rank has gone, which is reported as that.
            try:
                name = self.directory.add(save, self._writing_peers, self._keep)
            except StoreFailed as error:
                self.has_changed = True
                kept = f"The last good one is {self.last}." if self.last else "There is none yet."
                notices.warn(
                    f"A checkpoint could not be written to {self.directory.name}: {error}. {kept}"
                )
            else:
                self.last = f"{name}, {save.manifest['position']}"
                self.votes.save_seconds = time.monotonic() - began

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Surround the outermost loop, so that a stop saves wherever in it the rank is."""
        stop = context.hook(OrderlyStop)
        if stop is None or stop.can_save:  # A loop around this one stands by already.
            with stop.saver() if stop else contextlib.nullcontext():
                yield
            return
        dismissed = threading.Event()
        has_saved = threading.Event()

        def stand_by() -> None:
            reason = None
            while not reason and not dismissed.wait(0.1):
                reason = stop.overdue(self.votes.save_seconds)
            if reason:
                stop.begin_stop(reason)
            with suppress(RuntimeError):  # Another rank has gone.
                if self.write_spare(self._standby_peers, agrees=bool(reason)):
                    has_saved.set()
                    stop.end_stop(self._how_to_go_on())

        def dismiss() -> bool:
            dismissed.set()
            thread.join()
            return has_saved.is_set()

        thread = threading.Thread(target=stand_by, name="xla_magic standby", daemon=True)
        self._dismiss_standby = dismiss
        with stop.saver():
            thread.start()
            try:
                yield
                dismiss()
            except BaseException:
                # SIGTERM also kills a DataLoader's workers, whose error may come before the signal.
                thread.join(_SIGNAL_SECONDS)
                if stop.wanted is StopReason.TERMINATED:
                    thread.join()
                raise
            finally:
                dismissed.set()
                self._dismiss_standby = lambda: False

    def _stop(self, reason: StopReason) -> None:
        stop = context.current().hooks.find(OrderlyStop)
        stop.begin_stop(reason)
        if not self._dismiss_standby():
            self.save_if_changed()
            self.wait()
        stop.stop(self._how_to_go_on())

    def _how_to_go_on(self) -> str:
        if not self.last:
            return "No checkpoint could be saved."
        return f"To go on, run the cell again: it resumes from {self.last}."


def _interval(every: Every) -> tuple[int, float]:
    """Give the items between saves, or 0, and the seconds between them."""
    if every is None or (type(every) is int and every > 0):
        return every or 0, math.inf
    seconds: object = every.total_seconds() if isinstance(every, datetime.timedelta) else every
    seconds = phrases.parse_duration(seconds) if isinstance(seconds, str) else seconds
    if isinstance(seconds, float) and seconds > 0:
        return 0, seconds
    raise UsageError(
        f'every={every!r}: give a count of items, such as 500, or a duration, such as "10m".'
    )
