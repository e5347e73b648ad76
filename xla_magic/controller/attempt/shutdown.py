"""Ends a cell on the ranks, and then the ranks: asking first, and killing within a deadline."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from xla_magic import phrases, settings
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.event_loop import now
from xla_magic.controller.outcome import StopRequest
from xla_magic.controller.reports import report
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol import ranks
from xla_magic.protocol.events import Cause, Notice
from xla_magic.protocol.ranks import GRACE_SECONDS, Stage, StopReason

STOP_REASONS: dict[Cause | None, StopReason] = {
    Cause.STOP: StopReason.INTERRUPT,
    Cause.TIME_LIMIT: StopReason.TIME_LIMIT,
    Cause.TERMINATED: StopReason.TERMINATED,
}
_GRACE_AFTER_FAILURE = 0.5
_LEAVE_SECONDS = 10.0
_LAST_CALL_SECONDS = 1.5
_LAST_NUMBERS_SECONDS = 0.5
_ANSWER_SECONDS = 0.3
_KILL_SECONDS = 5.0
_DOUBLE_CLICK_GRACE = 10.0
"""Two interrupts at once may be meant, so they end a long --grace after this."""


@dataclass
class Shutdown:
    spec: RunSpec
    group: WorkerGroup
    tracker: RankTracker
    stop_request: StopRequest

    def __post_init__(self) -> None:
        self._env = self.spec.placement.environment.env
        self._statuses = self.tracker.of.values()
        self._grace_ends_at = -math.inf

    async def let_save(self, reason: StopReason) -> None:
        """Have the ranks that are in a loop which can save do so, at its next item."""

        def is_over() -> bool:
            has_fault = any(status.fault_time is not None for status in self._statuses)
            can_save = any(status.can_save and not status.is_idle for status in self._statuses)
            return has_fault or bool(self.group.host_failure) or not can_save

        def are_saving() -> bool:
            return any(status.stop_reason for status in self._statuses)

        if is_over() or self.stop_request.is_urgent:
            return
        for worker in self.group.workers:
            worker.send(ranks.SaveAndStop(reason))
        self._say("Stopping: the ranks save at the next item.")
        patience = self._grace(settings.SAVE_SECONDS.get(self._env))
        await self._wait(lambda: is_over() or are_saving(), patience)
        if are_saving():
            await self._wait(is_over, ranks.WRITING_SECONDS)

    async def interrupt(self, cause: Cause | None) -> None:
        """Raise KeyboardInterrupt in the ranks that are still at work, and wait for them."""
        is_patient = self.spec.keep or cause in STOP_REASONS
        grace = self._grace(GRACE_SECONDS if is_patient else _GRACE_AFTER_FAILURE)
        self._grace_ends_at = now() + grace
        # A rank that has yet to take the job would miss the signal.
        self.tracker.on_loading = lambda worker: self._signal([worker], "SIGINT")
        at_work = [
            worker
            for worker, status in self.tracker.of.items()
            if status.is_at_work and status.stage is not Stage.OPENING and not status.finished
        ]
        self._signal(at_work, "SIGINT")

        def have_stopped() -> bool:
            return all(
                worker.exit or status.is_idle or status.is_rescuing or status.has_rescued
                for worker, status in self.tracker.of.items()
            )

        if not await self._wait(have_stopped, min(grace, _DOUBLE_CLICK_GRACE)):
            rest = self._grace_ends_at - now()
            await self._wait(lambda: have_stopped() or self.stop_request.is_doubled, rest)

    async def let_rescue(self) -> None:
        """Wait for the results of ranks that have failed, as long as some keep coming."""
        patience = settings.RESCUE_SECONDS.get(self._env)

        def is_over() -> bool:
            return not any(status.is_rescuing for status in self._statuses)

        def bytes_received() -> int:
            return sum(len(status.incoming) for status in self._statuses)

        if {*self.spec.outs, *self.spec.gathers} - {ranks.RETURN_VALUE}:
            if not self._have_all_stopped() and not (self.spec.keep or self.spec.debug):
                await self._wait(is_over, min(patience, 1))
                await self._release_the_idle()
            await self._ask_the_stuck_to_rescue()
        if await self._wait(is_over, min(patience, 1)):
            return
        self._say("Rescuing the results that the cell has set.")
        received = -1
        while received != bytes_received():
            received = bytes_received()
            if await self._wait(is_over, patience):
                return
        setting = settings.RESCUE_SECONDS.name
        text = f"Not all results could be rescued within {patience:g} s ({setting})."
        self.tracker.recorder.emit(Notice(text))

    async def _release_the_idle(self) -> None:
        """Let idle ranks exit, which frees a rank that waits for them in gloo."""
        idle = [worker for worker, status in self.tracker.of.items() if status.idle]
        if not idle or self._have_all_stopped():
            return
        for worker in idle:
            self.tracker.of[worker].is_signalled = True
            worker.send(ranks.Release())
        await self._wait(self._have_all_stopped, _LAST_CALL_SECONDS)

    async def _ask_the_stuck_to_rescue(self) -> None:
        """A rank that waits for its device takes no interrupt, but its other threads still run."""
        asked = []
        for worker, status in self.tracker.of.items():
            if status.is_at_work and status.stage is Stage.RUNNING:
                worker.send(ranks.RescueAside())
                asked.append(status)
        await self._wait(
            lambda: all(status.is_rescuing_aside is not None for status in asked), _ANSWER_SECONDS
        )

    async def let_rest(self) -> None:
        """Wait for the devices after a failure. Time spent compiling does not count.

        If one rank has sent off a collective and another has not, the next cell's would be paired
        with it. So the ranks can be kept only once every device has finished its work. Ranks that
        are not to be kept get only a moment, in which to read their last logged numbers.
        """

        def are_at_rest() -> bool:
            return not any(status.is_coming_to_rest for status in self._statuses)

        def is_over() -> bool:
            if self.stop_request.is_urgent or any(status.exit for status in self._statuses):
                return True
            # On a TPU, a rank that waits in a collective takes no interrupt until that has ended.
            if self.group.device == "tpu":
                return all(status.is_idle for status in self._statuses)
            return are_at_rest()

        def is_compiling() -> bool:
            return any(status.is_compiling for status in self._statuses)

        if not self.spec.keep:
            await self._wait(are_at_rest, _LAST_NUMBERS_SECONDS)
            return
        patience = settings.RESCUE_SECONDS.get(self._env)
        if not await self._wait(is_over, min(patience, 1)):
            self._say("Waiting for the devices to finish, so that the ranks can be kept.")
        while await self._wait(lambda: is_over() or is_compiling(), patience) and not is_over():
            await self._wait(lambda: is_over() or not is_compiling())

    async def dismiss_after_success(self) -> None:
        await self._dismiss(max(self._grace(_LEAVE_SECONDS), GRACE_SECONDS))
        for text in report.shutdown_problems(self._statuses):
            self.tracker.recorder.emit(Notice(text))

    async def dismiss_after_failure(self) -> None:
        await self._dismiss(max(self._grace_ends_at - now(), 0.2))

    async def _dismiss(self, seconds: float) -> None:
        """Open the exit barrier. Whatever has not left in time is killed."""
        statuses = self.tracker.of
        busy = {worker.process for worker, status in statuses.items() if not status.idle}
        self._signal([worker for worker in statuses if worker.process in busy], "SIGKILL")
        for worker in statuses:
            if worker.process not in busy:
                worker.send(ranks.Release())
        holds_chips = self.group.device != "cpu"

        def remaining() -> list[Worker]:
            alive = [worker for worker in statuses if worker.is_alive]
            return [worker for worker in alive if holds_chips or not statuses[worker].has_left]

        if self.stop_request.is_set:
            await self._wait(lambda: not remaining(), seconds)
        else:
            await self._wait(lambda: not remaining() or self.stop_request.is_set, seconds)
            if self.stop_request.is_set:  # Those that are on their way out are not to blame.
                await self._wait(lambda: not remaining(), _LAST_CALL_SECONDS)
        if remaining():
            self._signal(remaining(), "SIGKILL")
            await self.group.kill(_KILL_SECONDS)
        else:  # On CPU nothing is at stake, so the cell need not wait for the processes to end.
            delay = 0 if holds_chips or busy else 0.5
            asyncio.get_running_loop().call_later(delay, self.group.close)

    async def _wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait for `condition`. A second interrupt counts as its coming true."""
        return await self.group.until(lambda: self.stop_request.is_urgent or condition(), seconds)

    def _have_all_stopped(self) -> bool:
        return not any(status.is_at_work for status in self._statuses)

    def _grace(self, default: float) -> float:
        return default if self.spec.grace is None else self.spec.grace

    def _say(self, text: str) -> None:
        self.tracker.recorder.emit(Notice(f"{text} A further interrupt skips this.", "status"))

    def _signal(self, workers: list[Worker], name: str) -> None:
        statuses = [self.tracker.of[worker] for worker in workers]
        for status in statuses:
            status.is_signalled = True
        if statuses:
            who = phrases.ranks(status.rank for status in statuses)
            self.tracker.recorder.debug([f"{name} to {who}"])
        self.group.signal(workers, name)
