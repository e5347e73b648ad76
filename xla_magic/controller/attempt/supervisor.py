"""Takes a worker group through one attempt at a cell, however that ends.

    STARTING -> OPENING -> RUNNING --all finished--> LEAVING -----------------------.
        |          |          | trouble                                             |
        |          |          v                                                     v
        |          |       SAVING -> INTERRUPTING -> RESCUING -> RESTING          ENDED
        |          |                                                |               ^
        '----------'--trouble--> BLAMING <--------------------------'               |
                                    '--> DEBUGGING (with --debug) --> DISMISSING ---'

Each state has one method, which does its work and returns the next state. "Trouble" is any reason
to end the attempt early, such as a rank's error, a lost host or an interrupt: see `_trouble`.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xla_magic import settings
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.attempt.shutdown import STOP_REASONS, Shutdown
from xla_magic.controller.event_loop import now
from xla_magic.controller.outcome import Outcome, StopRequest
from xla_magic.controller.prompt_queue import Question
from xla_magic.controller.reports import advice, hangs, report
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.worker_group import WorkerGroup
from xla_magic.protocol.events import Cause, RankState
from xla_magic.protocol.ranks import GRACE_SECONDS, Job, PostMortem, Stage, StopReason

# A failure is reported within two seconds, and an interrupt is over within five.
_SETTLE_SECONDS = 0.6
_MOST_SETTLE_SECONDS = 1.1
_LONGEST_WAIT_SECONDS = 3600


class State(enum.Enum):
    STARTING = "No process exists yet. The fork server may still be importing torch."
    OPENING = "The ranks open their devices."
    RUNNING = "The ranks have the job."
    LEAVING = "Every rank has finished. They exit, unless they are kept."
    SAVING = "Ranks that were asked to stop write a checkpoint."
    INTERRUPTING = "Ranks that are still at work get KeyboardInterrupt."
    RESCUING = "The ranks send the results that the cell has set so far."
    RESTING = "The devices finish the work that they were given."
    BLAMING = "The report is written."
    DEBUGGING = "The user inspects the rank that failed."
    DISMISSING = "The ranks exit or are killed, unless they can be kept."
    ENDED = "The outcome is final."


@dataclass
class Supervisor:
    spec: RunSpec
    group: WorkerGroup
    tracker: RankTracker
    jobs: Sequence[Job]
    """A job for each host."""
    ports: Sequence[int]
    """A free port on each host."""
    stop_request: StopRequest

    def __post_init__(self) -> None:
        self._state = State.STARTING
        self._outcome = Outcome()
        self._timeout_at = math.inf
        self._statuses = self.tracker.of.values()
        self._shutdown = Shutdown(self.spec, self.group, self.tracker, self.stop_request)

    async def run(self) -> Outcome:
        steps = {
            State.STARTING: self._start,
            State.OPENING: self._open,
            State.RUNNING: self._run_job,
            State.LEAVING: self._leave,
            State.SAVING: self._save,
            State.INTERRUPTING: self._interrupt,
            State.RESCUING: self._rescue,
            State.RESTING: self._rest,
            State.BLAMING: self._blame,
            State.DEBUGGING: self._debug,
            State.DISMISSING: self._dismiss,
        }
        try:
            while self._state is not State.ENDED:
                self._state = await steps[self._state]()
        finally:
            self.group.listen(None)
        return replace(self._outcome, statuses=self.tracker.statuses)

    async def _start(self) -> State:
        workers = self.group.workers
        await self.group.until(lambda: any(worker.pid for worker in workers) or self._trouble())
        if cause := self._trouble():
            await self._note_trouble(cause)
            return State.BLAMING
        self.tracker.last_activity = now()  # Importing torch was not the cell's time.
        self._timeout_at = now() + (self.spec.timeout or math.inf)
        return State.OPENING

    async def _open(self) -> State:
        if cause := await self._watch(lambda: all(worker.is_open for worker in self.group.workers)):
            await self._note_trouble(cause)
            return State.BLAMING
        self.group.send_jobs(self.jobs, self.ports, self.stop_request.seconds_left)
        return State.RUNNING

    async def _run_job(self) -> State:
        if cause := await self._watch(lambda: all(status.is_idle for status in self._statuses)):
            await self._note_trouble(cause)
            return State.SAVING
        return State.LEAVING

    async def _leave(self) -> State:
        if self.spec.keep and self.group.is_whole:
            self._outcome = Outcome(is_kept=True)
        else:
            await self._shutdown.dismiss_after_success()
        return State.ENDED

    async def _save(self) -> State:
        if self._outcome.cause in STOP_REASONS:
            await self._shutdown.let_save(STOP_REASONS[self._outcome.cause])
        return State.INTERRUPTING

    async def _interrupt(self) -> State:
        await self._shutdown.interrupt(self._outcome.cause)
        return State.RESCUING

    async def _rescue(self) -> State:
        await self._shutdown.let_rescue()
        return State.RESTING

    async def _rest(self) -> State:
        await self._shutdown.let_rest()
        return State.BLAMING

    async def _blame(self) -> State:
        self.tracker.number_the_rest()
        if self._outcome.cause in (Cause.EXCEPTION, Cause.HOST):
            # A rank's error may be only the echo of a host that was lost.
            if text := self.group.host_failure:
                self._outcome = Outcome(Cause.HOST, "\n".join([text, *advice.for_text(text)]))
            else:
                self._outcome = report.blame(self.tracker.statuses, self.spec)
        outcome = self._outcome
        for worker, status in self.tracker.of.items():
            is_lost = worker.link.lost and not status.finished
            if status in outcome.culprits or status.rank == outcome.rank or is_lost:
                self.tracker.show(status, RankState.FAILED)
        if self.spec.debug and outcome.cause is Cause.EXCEPTION and not self.stop_request.is_set:
            return State.DEBUGGING
        return State.DISMISSING

    async def _debug(self) -> State:
        culprit = self._outcome.culprits[0]
        worker = next(worker for worker, status in self.tracker.of.items() if status is culprit)
        if not await self.group.until(lambda: culprit.is_idle, GRACE_SECONDS) or worker.exit:
            return State.DISMISSING
        idle_after_cell = culprit.idle
        culprit.idle = None
        for status in self._statuses:
            if status not in self._outcome.culprits and not status.finished:
                self.tracker.show(status, RankState.STOPPED)
        self.tracker.show(culprit, RankState.PAUSED)
        self.tracker.prompts.admit(newcomers=True)
        self.tracker.prompts.ask(Question(culprit.rank, f"{self._outcome.report}\n", None))
        worker.send(PostMortem())
        await self.group.until(lambda: culprit.is_idle or worker.exit or self.stop_request.is_set)
        if not culprit.is_idle:
            self.group.signal([worker], "SIGINT")
            await self.group.until(lambda: culprit.is_idle, GRACE_SECONDS)
        if culprit.idle:
            culprit.idle = idle_after_cell  # This one names the variables that the cell has set.
        self.tracker.show(culprit, RankState.FAILED)
        return State.DISMISSING

    async def _dismiss(self) -> State:
        self.group.generation += 1
        if self.spec.keep and self.group.is_whole and all(status.idle for status in self._statuses):
            self._outcome = replace(self._outcome, is_kept=True)
        else:
            await self._shutdown.dismiss_after_failure()
        return State.ENDED

    async def _watch(self, is_done: Callable[[], bool]) -> Cause | None:
        """Wait until `is_done` holds. If trouble or the timeout comes first, return its cause."""
        tracker = self.tracker
        quiet = settings.QUIET_SECONDS.get(self.spec.placement.environment.env) or math.inf
        looked_at = -math.inf

        def is_over() -> object:
            return is_done() or self._trouble()

        while not is_over():
            moment = now()
            # We look at quiet ranks again whenever their silence has doubled.
            look_at = max(tracker.last_activity + quiet, 2 * looked_at - tracker.last_activity)
            if tracker.prompts.is_busy:  # The user's time at a prompt does not count.
                await self.group.until(lambda: is_over() or not tracker.prompts.is_busy)
                self._timeout_at += now() - moment
            elif moment >= self._timeout_at:
                return Cause.TIMEOUT
            elif moment >= look_at:
                looked_at = moment
                await tracker.show_silence(self.stop_request)
            else:
                seconds = min(look_at - moment, self._timeout_at - moment, _LONGEST_WAIT_SECONDS)
                await self.group.until(lambda: is_over() or tracker.prompts.is_busy, seconds)
        return self._trouble()

    def _trouble(self) -> Cause | None:
        """Say why the attempt must end early. EXCEPTION stands for any fault of a rank."""
        if any(status.refusal for status in self._statuses):
            return Cause.PATCH
        has_fault = any(status.fault_time is not None for status in self._statuses)
        stop = self._reason_to_stop()
        if stop and not has_fault:
            return stop
        if self.group.host_failure:
            return Cause.HOST
        if self.tracker.prompts.holder is not None and not stop:
            return None  # Let the user finish at the prompt.
        if has_fault:
            return Cause.EXCEPTION
        return Cause.HANG if hangs.stranded(self._statuses) else None

    def _reason_to_stop(self) -> Cause | None:
        if self.stop_request.count:
            return Cause.STOP
        agreed = {status.stop_reason for status in self._statuses if status.stop_reason}
        if StopReason.TERMINATED in agreed:
            return Cause.TERMINATED
        stages = {status.stage for status in self._statuses if status.is_active}
        if agreed or (self.stop_request.is_late and stages != {Stage.RETURNING}):
            return Cause.TIME_LIMIT
        return None

    async def _note_trouble(self, cause: Cause) -> None:
        self._outcome = await self._examine(cause)
        self.tracker.prompts.admit(newcomers=False)

    async def _examine(self, cause: Cause) -> Outcome:
        """Describe the trouble. BLAMING describes a fault, since more is known by then."""
        text = ""
        match cause:
            case Cause.PATCH:
                text = next(status.refusal for status in self._statuses if status.refusal)
            case Cause.TERMINATED:
                text = "the run was stopped by SIGTERM."
            case Cause.TIME_LIMIT:
                text = "the run has reached its time limit."
            case Cause.STOP if self._state is State.STARTING:
                text = "the run was stopped."
            case Cause.STOP:
                places = await self.tracker.locate_ranks(self.stop_request)
                text = f"the run was stopped. Where the ranks were:\n{places}"
            case Cause.TIMEOUT:
                places = await self.tracker.locate_ranks(self.stop_request)
                text = f"the run timed out after {self.spec.timeout:g} s (--timeout)."
                text += f" Where the ranks were:\n{places}"
            case Cause.EXCEPTION:
                await self._settle()
            case Cause.HANG:
                hang = hangs.stranded(self.tracker.statuses)
                assert hang
                if hang.rank is not None:  # Let the other waiters speak up.
                    await self.group.until(self._is_settled, _SETTLE_SECONDS)
                return hangs.stranded(self.tracker.statuses) or hang
        return Outcome(cause, text)

    async def _settle(self) -> None:
        """Give the other ranks a moment to reach the same error, or their own."""
        deadline = now() + _MOST_SETTLE_SECONDS
        while True:
            last_fault = max(status.fault_time or 0 for status in self._statuses)
            seconds = min(last_fault + _SETTLE_SECONDS, deadline) - now()
            if seconds <= 0 or await self.group.until(self._is_settled, seconds):
                return

    def _is_settled(self) -> bool:
        are_still = all(status.is_idle or status.collective for status in self._statuses)
        return are_still or self.stop_request.is_set
