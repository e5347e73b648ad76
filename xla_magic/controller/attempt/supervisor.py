"""Takes a worker group through one attempt at a cell, however that ends.

    starting -> opening -> running --all finished--> leaving
        |          |          | trouble
        |          |          v
        |          |       saving -> interrupting -> rescuing -> resting
        |          |                                                |
        '----------'--trouble--> blaming <--------------------------'
                                    '--> debugging (with --debug) --> dismissing

Each state is a method, which does its work and returns the next state. "Trouble" is any reason to
end the attempt early, such as a rank's error, a lost host or an interrupt: see `_trouble`. From
then on, the ranks are first asked, and killed within a deadline. A second interrupt ends a wait.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from xla_magic import settings
from xla_magic.controller.attempt.rank_tracker import ANSWER_SECONDS, RankTracker
from xla_magic.controller.event_loop import now, until
from xla_magic.controller.outcome import Outcome, RankStatus
from xla_magic.controller.prompt_queue import Question
from xla_magic.controller.reports import advice, hangs, report
from xla_magic.protocol import ranks
from xla_magic.protocol.events import Cause, Notice, RankState
from xla_magic.protocol.ranks import GRACE_SECONDS, Stage, Stopping, StopReason

State = Callable[[], Awaitable["State | None"]]

_STOP_REASONS: dict[Cause | None, StopReason] = {
    Cause.STOP: StopReason.INTERRUPT,
    Cause.TIME_LIMIT: StopReason.TIME_LIMIT,
    Cause.TERMINATED: StopReason.TERMINATED,
}
# A failure is reported within two seconds, and an interrupt is over within five.
_SETTLE_SECONDS = 0.6
_MOST_SETTLE_SECONDS = 1.1
_GRACE_AFTER_FAILURE = 0.5
_LAST_NUMBERS_SECONDS = 0.5
_LAST_CALL_SECONDS = 1.5
_LEAVE_SECONDS = 10.0
_LONGEST_WAIT_SECONDS = 3600
_DOUBLE_CLICK_GRACE = 10.0
"""Two interrupts at once may be meant, so they end a long --grace after this."""


class Supervisor:
    def __init__(self, tracker: RankTracker, send_jobs: Callable[[], None]) -> None:
        self._tracker = tracker
        self._send_jobs = send_jobs
        self._group = tracker.group
        self._ranks = tracker.statuses
        self._spec = tracker.context.spec
        self._stop = tracker.context.stop_request
        self._prompts = tracker.context.prompts
        self._env = self._spec.placement.environment.env
        self._device = tracker.context.placement.layout.first.device
        self._outcome = Outcome()
        self._timeout_at = math.inf
        self._grace_ends_at = -math.inf

    async def run(self) -> Outcome:
        state: State | None = self._starting
        while state:
            state = await state()
        return replace(self._outcome, statuses=self._ranks)

    async def _starting(self) -> State:
        """No process exists yet. The fork server may still be importing torch."""
        await until(lambda: any(rank.worker.pid for rank in self._ranks) or self._trouble())
        if cause := self._trouble():
            await self._note_trouble(cause)
            return self._blaming
        self._tracker.last_activity = now()  # Importing torch was not the cell's time.
        self._timeout_at = now() + (self._spec.timeout or math.inf)
        return self._opening

    async def _opening(self) -> State:
        """The ranks open their devices."""
        if cause := await self._watch(lambda rank: rank.worker.thread is not None):
            await self._note_trouble(cause)
            return self._blaming
        return self._running

    async def _running(self) -> State:
        """The ranks get the job, and run the cell."""
        self._tracker.finish_numbering()
        self._send_jobs()
        if cause := await self._watch(lambda rank: rank.is_idle):
            await self._note_trouble(cause)
            return self._saving
        return self._leaving

    async def _leaving(self) -> None:
        """Every rank has finished. They exit, unless they are kept."""
        if self._may_keep():
            self._outcome = Outcome(is_kept=True)
            return
        await self._release(max(self._grace(_LEAVE_SECONDS), GRACE_SECONDS))
        for text in report.shutdown_problems(self._ranks):
            self._tracker.emit(Notice(text))

    async def _saving(self) -> State:
        """At a stop, the ranks that are in a loop which can save do so, at its next item."""

        def can_save(rank: RankStatus) -> bool:
            is_done = rank.is_idle or ranks.Stopped in rank.said
            return rank.says(ranks.CanSave(True)) and not is_done

        def is_over() -> object:
            has_failed = self._has_fault() or self._group.host_failure
            return has_failed or not any(map(can_save, self._ranks))

        if self._outcome.cause in _STOP_REASONS and not (is_over() or self._stop.is_urgent):
            self._group.send(ranks.SaveAndStop(_STOP_REASONS[self._outcome.cause]))
            self._say("Stopping: the ranks save at the next item.")
            patience = self._grace(settings.SAVE_SECONDS.get(self._env))
            await self._wait(lambda: is_over() or self._agreed_stops(), patience)
            if self._agreed_stops():
                await self._wait(is_over, ranks.WRITING_SECONDS)
        return self._interrupting

    async def _interrupting(self) -> State:
        """The ranks that are still at work get KeyboardInterrupt, and their grace."""

        def have_stopped() -> bool:
            stopping = [rank for rank in self._ranks if ranks.RescueEnded not in rank.said]
            return all(rank.is_idle or rank.is_rescuing for rank in stopping)

        is_patient = self._may_keep() or self._outcome.cause in _STOP_REASONS
        grace = self._grace(GRACE_SECONDS if is_patient else _GRACE_AFTER_FAILURE)
        self._grace_ends_at = now() + grace
        self._tracker.is_interrupting = True
        with_job = [rank for rank in self._at_work() if rank.stage is not Stage.OPENING]
        self._tracker.signal([rank for rank in with_job if not rank.finished], "SIGINT")
        if not await self._wait(have_stopped, min(grace, _DOUBLE_CLICK_GRACE)):
            rest = self._grace_ends_at - now()
            await self._wait(lambda: have_stopped() or self._stop.is_doubled, rest)
        return self._rescuing

    async def _rescuing(self) -> State:
        """The ranks send the results that the cell has set. We wait as long as some keep coming."""

        def is_over() -> bool:
            return not any(rank.is_rescuing for rank in self._ranks)

        def bytes_received() -> int:
            return sum(len(rank.incoming) for rank in self._ranks)

        patience = settings.RESCUE_SECONDS.get(self._env)
        if {*self._spec.outs, *self._spec.gathers} - {ranks.RETURN_VALUE}:
            if self._at_work() and not (self._spec.keep or self._spec.debug):
                await self._wait(is_over, min(patience, 1))
                await self._release_the_idle()
            # A rank that waits for its device takes no interrupt, but its other threads still run.
            stuck = [rank for rank in self._at_work() if rank.stage is Stage.RUNNING]
            for rank in stuck:
                rank.worker.send(ranks.RescueAside())
            await self._wait(
                lambda: all(ranks.RescuingAside in rank.said for rank in stuck), ANSWER_SECONDS
            )
        if not await self._wait(is_over, min(patience, 1)):
            self._say("Rescuing the results that the cell has set.")
        received = bytes_received()
        while not await self._wait(is_over, patience):
            if received == bytes_received():
                limit = f"{patience:g} s ({settings.RESCUE_SECONDS.name})"
                self._tracker.emit(Notice(f"Not all results could be rescued within {limit}."))
                break
            received = bytes_received()
        return self._resting

    async def _release_the_idle(self) -> None:
        """Let idle ranks exit, which frees a rank that waits for them in gloo."""
        idle = [rank for rank in self._ranks if rank.idle]
        if idle and self._at_work():
            for rank in idle:
                rank.is_signalled = True
                rank.worker.send(ranks.Release())
            await self._wait(lambda: not self._at_work(), _LAST_CALL_SECONDS)

    async def _resting(self) -> State:
        """The devices finish the work that they were given. Time spent compiling does not count.

        If one rank has sent off a collective and another has not, the next cell's would be paired
        with it. So the ranks can be kept only once every device has finished its work. Ranks that
        are not to be kept get only a moment, in which to read their last logged numbers.
        """

        def are_at_rest() -> bool:
            return all(rank.is_idle for rank in self._ranks if ranks.RescueEnded in rank.said)

        def is_over() -> bool:
            if self._stop.is_urgent or any(rank.exit for rank in self._ranks):
                return True
            # On a TPU, a rank that waits in a collective takes no interrupt until that has ended.
            if self._device == "tpu":
                return all(rank.is_idle for rank in self._ranks)
            return are_at_rest()

        def is_compiling() -> bool:
            return any(rank.says(ranks.Compiling(True)) for rank in self._ranks)

        if not self._spec.keep:
            await self._wait(are_at_rest, _LAST_NUMBERS_SECONDS)
            return self._blaming
        patience = settings.RESCUE_SECONDS.get(self._env)
        if not await until(is_over, min(patience, 1)):
            self._say("Waiting for the devices to finish, so that the ranks can be kept.")
        while await until(lambda: is_over() or is_compiling(), patience) and not is_over():
            await until(lambda: is_over() or not is_compiling())
        return self._blaming

    async def _blaming(self) -> State:
        """A fault is described only now, since more is known than when it was first seen."""
        self._tracker.finish_numbering()
        if self._outcome.cause in (Cause.EXCEPTION, Cause.HOST):
            # A rank's error may be only the echo of a host that was lost.
            if text := self._group.host_failure:
                self._outcome = Outcome(Cause.HOST, "\n".join([text, *advice.for_text(text)]))
            else:
                self._outcome = report.blame(self._ranks, self._spec)
        for rank in self._ranks:
            is_lost = rank.worker.link.lost and not rank.finished
            if rank in self._outcome.culprits or rank.rank == self._outcome.rank or is_lost:
                self._tracker.show(rank, RankState.FAILED)
        if self._spec.debug and self._outcome.cause is Cause.EXCEPTION and not self._stop.is_set:
            return self._debugging
        return self._dismissing

    async def _debugging(self) -> State:
        """The user inspects the rank that failed."""
        culprit = self._outcome.culprits[0]
        if not await until(lambda: culprit.is_idle, GRACE_SECONDS) or culprit.exit:
            return self._dismissing
        idle_after_cell = culprit.idle
        culprit.idle = None
        for rank in self._ranks:
            if rank not in self._outcome.culprits and not rank.finished:
                self._tracker.show(rank, RankState.STOPPED)
        self._tracker.show(culprit, RankState.PAUSED)
        self._prompts.admit(newcomers=True)
        self._prompts.ask(Question(culprit.rank, f"{self._outcome.report}\n", None))
        culprit.worker.send(ranks.PostMortem())
        await until(lambda: culprit.is_idle or self._stop.is_set)
        if not culprit.is_idle:
            self._group.signal([culprit.worker], "SIGINT")
            await until(lambda: culprit.is_idle, GRACE_SECONDS)
        if culprit.idle:
            culprit.idle = idle_after_cell  # This one names the variables that the cell has set.
        self._tracker.show(culprit, RankState.FAILED)
        return self._dismissing

    async def _dismissing(self) -> None:
        """The ranks exit or are killed, unless they can be kept."""
        self._group.generation += 1
        if self._may_keep() and all(rank.idle for rank in self._ranks):
            self._outcome = replace(self._outcome, is_kept=True)
        else:
            await self._release(max(self._grace_ends_at - now(), 0.2))

    async def _release(self, seconds: float) -> None:
        """Open the exit barrier. Whatever has not left in time is killed."""
        holds_chips = self._device != "cpu"

        def remaining() -> list[RankStatus]:
            alive = [rank for rank in self._ranks if rank.worker.is_alive]
            return [rank for rank in alive if holds_chips or ranks.Leaving not in rank.said]

        busy = {rank.worker.process for rank in self._ranks if not rank.idle}
        doomed = [rank for rank in self._ranks if rank.worker.process in busy]
        self._tracker.signal(doomed, "SIGKILL")
        self._group.send(ranks.Release())
        was_stopped = self._stop.is_set
        await self._wait(lambda: not remaining() or self._stop.is_set != was_stopped, seconds)
        if self._stop.is_set != was_stopped:  # Those that are on their way out are not to blame.
            await self._wait(lambda: not remaining(), _LAST_CALL_SECONDS)
        if remaining():
            self._tracker.signal(remaining(), "SIGKILL")
            await self._group.kill()
        else:  # On CPU nothing is at stake, so the cell need not wait for the processes to end.
            delay = 0 if holds_chips or busy else 0.5
            asyncio.get_running_loop().call_later(delay, self._group.close)

    async def _watch(self, is_done: Callable[[RankStatus], bool]) -> Cause | None:
        """Wait until each rank `is_done`. If trouble or the timeout comes first, give its cause."""

        def is_over() -> object:
            return all(map(is_done, self._ranks)) or self._trouble()

        quiet = settings.QUIET_SECONDS.get(self._env) or math.inf
        looked_at = -math.inf
        while not is_over():
            moment = now()
            # We look at quiet ranks again whenever their silence has doubled.
            last_activity = self._tracker.last_activity
            look_at = max(last_activity + quiet, 2 * looked_at - last_activity)
            if self._prompts.is_busy:  # The user's time at a prompt does not count.
                await until(lambda: is_over() or not self._prompts.is_busy)
                self._timeout_at += now() - moment
            elif moment >= self._timeout_at:
                return Cause.TIMEOUT
            elif moment >= look_at:
                looked_at = moment
                await self._tracker.show_silence()
            else:
                seconds = min(look_at - moment, self._timeout_at - moment, _LONGEST_WAIT_SECONDS)
                await until(lambda: is_over() or self._prompts.is_busy, seconds)
        return self._trouble()

    def _trouble(self) -> Cause | None:
        """Say why the attempt must end early. EXCEPTION stands for any fault of a rank."""
        if self._tracker.refusal:
            return Cause.PATCH
        if self._group.host_failure:
            return Cause.HOST
        stop = self._reason_to_stop()
        if stop and not self._has_fault():
            return stop
        if self._prompts.holder is not None and not stop:
            return None  # Let the user finish at the prompt.
        if self._has_fault():
            return Cause.EXCEPTION
        return Cause.HANG if hangs.stranded(self._ranks) else None

    def _reason_to_stop(self) -> Cause | None:
        if self._stop.count:
            return Cause.STOP
        agreed = self._agreed_stops()
        if StopReason.TERMINATED in agreed:
            return Cause.TERMINATED
        stages = {rank.stage for rank in self._ranks if rank.is_active}
        if agreed or (self._stop.is_late and stages != {Stage.RETURNING}):
            return Cause.TIME_LIMIT
        return None

    async def _note_trouble(self, cause: Cause) -> None:
        """Make the trouble the outcome. A rank's fault gets its text later, in `_blaming`."""
        text = ""
        match cause:
            case Cause.PATCH:
                text = self._tracker.refusal
            case Cause.TERMINATED:
                text = "the run was stopped by SIGTERM."
            case Cause.STOP:
                text = "the run was stopped."
            case Cause.TIMEOUT:
                text = f"the run timed out after {self._spec.timeout:g} s (--timeout)."
            case Cause.EXCEPTION:
                await self._settle()
        if cause in (Cause.STOP, Cause.TIMEOUT) and any(rank.worker.pid for rank in self._ranks):
            text += f" Where the ranks were:\n{await self._tracker.locate_ranks()}"
        self._outcome = Outcome(cause, text)
        if cause is Cause.HANG and (hang := hangs.stranded(self._ranks)):
            if hang.rank is not None:  # Let the other waiters speak up.
                await until(self._is_settled, _SETTLE_SECONDS)
            self._outcome = hangs.stranded(self._ranks) or hang
        self._prompts.admit(newcomers=False)

    async def _settle(self) -> None:
        """Give the other ranks a moment to reach the same error, or their own."""
        deadline = now() + _MOST_SETTLE_SECONDS
        while True:
            last_fault = max(rank.fault_time or 0 for rank in self._ranks)
            seconds = min(last_fault + _SETTLE_SECONDS, deadline) - now()
            if seconds <= 0 or await until(self._is_settled, seconds):
                return

    def _is_settled(self) -> bool:
        return all(rank.is_idle or rank.collective for rank in self._ranks) or self._stop.is_set

    def _agreed_stops(self) -> set[StopReason]:
        """Give the reasons for which ranks have agreed to save and stop."""
        return {rank.said[Stopping].reason for rank in self._ranks if Stopping in rank.said}

    def _may_keep(self) -> bool:
        return self._spec.keep and self._group.is_whole

    def _has_fault(self) -> bool:
        return any(rank.fault_time is not None for rank in self._ranks)

    def _at_work(self) -> list[RankStatus]:
        return [rank for rank in self._ranks if not (rank.is_idle or rank.failed)]

    async def _wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait for `condition`. A second interrupt counts as its coming true."""
        return await until(lambda: self._stop.is_urgent or condition(), seconds)

    def _grace(self, default: float) -> float:
        return default if self._spec.grace is None else self._spec.grace

    def _say(self, text: str) -> None:
        self._tracker.emit(Notice(f"{text} A further interrupt skips this.", "status"))
