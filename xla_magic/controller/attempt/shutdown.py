"""Ends a cell on the ranks, and then the ranks: asking first, and killing within a deadline."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.outcome import StopRequest
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import (
    WRITING_SECONDS,
    Release,
    RescueAside,
    SaveAndStop,
    Stage,
    StopReason,
)
from xla_magic.settings import RESCUE_SECONDS

_LAST_CALL_SECONDS = 1.5
_LAST_NUMBERS_SECONDS = 0.5
_ANSWER_SECONDS = 0.3
_KILL_SECONDS = 5.0
_DOUBLE_CLICK_GRACE = 10.0
"""Two interrupts at once may be meant, so they end a long --grace after this."""


@dataclass
class Shutdown:
    group: WorkerGroup
    tracker: RankTracker
    stop_request: StopRequest

    async def let_save(self, reason: StopReason, patience: float) -> None:
        """Have the ranks that are in a loop which can save do so, at its next item."""
        tracker, group = self.tracker, self.group

        def is_over() -> bool:
            is_cut = self.stop_request.is_urgent or tracker.last_fault is not None
            savers = (own.can_save and not own.is_idle for own in tracker.of.values())
            return is_cut or bool(group.host_failure) or not any(savers)

        if is_over():
            return
        for worker in tracker.of:
            worker.send(SaveAndStop(reason))
        self._say("Stopping: the ranks save at the next item.")
        await group.until(lambda: is_over() or tracker.stop_reason, patience)
        await group.until(lambda: is_over() or not tracker.stop_reason, WRITING_SECONDS)

    async def let_rescue(self, patience: float, *, has_results: bool, may_release: bool) -> None:
        """Wait for the results of ranks that have failed, as long as some keep coming.

        With `may_release`, idle ranks leave first, which frees one that waits for them in gloo.
        """
        statuses, group, stop = self.tracker.of, self.group, self.stop_request

        def are_stuck() -> bool:
            return any(not (own.is_idle or own.failed) for own in statuses.values())

        def is_over() -> bool:
            return stop.is_urgent or not any(own.is_rescuing for own in statuses.values())

        if may_release and are_stuck():
            await group.until(is_over, min(patience, 1))
        if may_release and are_stuck() and any(own.idle for own in statuses.values()):
            for worker in (worker for worker, status in statuses.items() if status.idle):
                statuses[worker].is_signalled = True
                worker.send(Release())
            await group.until(lambda: stop.is_urgent or not are_stuck(), _LAST_CALL_SECONDS)
        if has_results:
            await self._ask_the_stuck_to_rescue()
        if await group.until(is_over, min(patience, 1)):
            return
        self._say("Rescuing the results that the cell has set.")
        received = -1
        while received != (received := sum(len(own.incoming) for own in statuses.values())):
            if await group.until(is_over, patience):
                return
        text = f"Not all results could be rescued within {patience:g} s ({RESCUE_SECONDS.name})."
        self.tracker.recorder.emit(Notice(text))

    async def _ask_the_stuck_to_rescue(self) -> None:
        """A rank that waits for its device takes no interrupt, but its other threads still run."""
        stuck = {
            worker: status
            for worker, status in self.tracker.of.items()
            if status.stage is Stage.RUNNING and not (status.is_idle or status.failed)
        }
        for worker in stuck:
            worker.send(RescueAside())

        def have_answered() -> bool:
            answers = (status.is_rescuing_aside for status in stuck.values())
            return self.stop_request.is_urgent or None not in answers

        await self.group.until(have_answered, _ANSWER_SECONDS)

    async def let_finish(self) -> None:
        """Give ranks that have failed a moment to read their last logged numbers."""
        statuses, stop = self.tracker.of.values(), self.stop_request
        await self.group.until(
            lambda: stop.is_urgent or not any(status.is_coming_to_rest for status in statuses),
            _LAST_NUMBERS_SECONDS,
        )

    async def let_rest(self, patience: float) -> None:
        """Wait for the devices of kept ranks after a failure. Time spent compiling does not count.

        If one rank has sent off a collective and another has not, the next cell's would be paired
        with it. So the ranks are of further use only once every device has finished its work.
        """
        statuses, group, stop = self.tracker.of.values(), self.group, self.stop_request
        holds_chips = group.workers[0].plan.device == "tpu"

        def is_over() -> bool:
            if stop.is_urgent or any(status.exit for status in statuses):
                return True
            # On a TPU, a rank that waits in a collective takes no interrupt until that has ended.
            may_rest = (
                status.is_coming_to_rest or holds_chips for status in statuses if not status.is_idle
            )
            return not any(may_rest)

        def is_compiling() -> bool:
            return any(status.is_compiling for status in statuses)

        if not await group.until(is_over, min(patience, 1)):
            self._say("Waiting for the devices to finish, so that the ranks can be kept.")
        while await group.until(lambda: is_over() or is_compiling(), patience) and not is_over():
            await group.until(lambda: is_over() or not is_compiling())

    async def interrupt(self, grace: float) -> None:
        """Raise KeyboardInterrupt in the ranks that are still at work, and wait for them."""
        statuses = self.tracker.of
        # A rank that has yet to take the job would miss the signal.
        self.tracker.on_loading = lambda worker: self._signal([worker], "SIGINT")
        at_work = [
            worker
            for worker, status in statuses.items()
            if status.stage is not Stage.OPENING
            and not (status.is_idle or status.failed or status.finished)
        ]
        self._signal(at_work, "SIGINT")

        def are_idle() -> bool:
            return all(
                worker.exit or status.is_idle or status.is_rescuing or status.has_rescued
                for worker, status in statuses.items()
            )

        stop, first = self.stop_request, min(grace, _DOUBLE_CLICK_GRACE)
        if not await self.group.until(lambda: stop.is_urgent or are_idle(), first):
            await self.group.until(
                lambda: stop.is_urgent or stop.is_doubled or are_idle(), grace - first
            )

    async def dismiss(self, seconds: float) -> None:
        """Open the exit barrier. Whatever has not left in time is killed."""
        statuses, group, stop = self.tracker.of, self.group, self.stop_request
        busy = {worker.process for worker, status in statuses.items() if status.idle is None}
        stuck = [worker for worker in statuses if worker.process in busy]
        self._signal(stuck, "SIGKILL")
        for worker in statuses.keys() - set(stuck):
            worker.send(Release())
        holds_chips = group.workers[0].plan.device != "cpu"
        was_stopped = stop.is_set

        def remaining() -> list[Worker]:
            alive = [worker for worker in statuses if worker.pid and not worker.exit]
            return [worker for worker in alive if holds_chips or not statuses[worker].has_left]

        def is_over() -> bool:
            return not remaining() or stop.is_urgent

        await group.until(lambda: is_over() or stop.is_set != was_stopped, seconds)
        if stop.is_set != was_stopped:  # Those that are on their way out are not to blame.
            await group.until(is_over, _LAST_CALL_SECONDS)
        if remaining():
            self._signal(remaining(), "SIGKILL")
            await group.kill(_KILL_SECONDS)
        else:  # On CPU nothing is at stake, so the cell need not wait for the processes to end.
            asyncio.get_running_loop().call_later(0 if holds_chips or stuck else 0.5, group.close)

    def _say(self, text: str) -> None:
        self.tracker.recorder.emit(Notice(f"{text} A further interrupt skips this.", "status"))

    def _signal(self, workers: list[Worker], name: str) -> None:
        statuses = [self.tracker.of[worker] for worker in workers]
        for status in statuses:
            status.is_signalled = True
        if statuses:
            ranks = phrases.ranks(status.rank for status in statuses)
            self.tracker.recorder.debug([f"{name} to {ranks}"])
        self.group.signal(workers, name)
