"""Takes a worker group through one attempt at a cell, however that ends.

open -> send the job -> watch --all finished--> exit barrier -> leave
                          '--trouble--> settle -> look -> save -> SIGINT -> rescue -> SIGKILL
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xla_magic import phrases, settings
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.attempt.shutdown import Shutdown
from xla_magic.controller.event_loop import now
from xla_magic.controller.outcome import Outcome, StopRequest
from xla_magic.controller.prompt_queue import Question
from xla_magic.controller.rank_status import RankStatus
from xla_magic.controller.reports import advice, hangs, report
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol.events import Cause, Notice, RankState
from xla_magic.protocol.ranks import (
    GRACE_SECONDS,
    RETURN_VALUE,
    Job,
    PostMortem,
    Stage,
    StopReason,
    Where,
)
from xla_magic.protocol.wire import EVERY_SLOT

# A failure is reported within two seconds, and an interrupt is over within five.
_SETTLE_SECONDS = 0.6
_MOST_SETTLE_SECONDS = 1.1
_LOOK_SECONDS = 0.3
_GRACE_AFTER_FAILURE = 0.5
_REASONS: dict[Cause | None, StopReason] = {
    Cause.STOP: StopReason.INTERRUPT,
    Cause.TIME_LIMIT: StopReason.TIME_LIMIT,
    Cause.TERMINATED: StopReason.TERMINATED,
}
_LEAVE_SECONDS = 10.0


@dataclass
class Supervisor:
    spec: RunSpec
    group: WorkerGroup
    tracker: RankTracker
    jobs: Sequence[Job]
    """One for each host."""
    ports: Sequence[int]
    """A free one on each host."""
    stop_request: StopRequest
    deadline: float | None = None
    """Of --time-limit."""

    def __post_init__(self) -> None:
        self._statuses = list(self.tracker.of.values())
        self._shutdown = Shutdown(self.group, self.tracker, self.stop_request)
        self._began: float | None = None
        self._is_sent = False
        self._verdict: Outcome | None = None
        """A hang or a timeout, once one is certain."""

    async def run(self) -> Outcome:
        try:
            if await self._watch(lambda: all(worker.is_open for worker in self.group.workers)):
                self._send_jobs()
                if await self._watch(lambda: all(status.is_idle for status in self._statuses)):
                    return await self._succeed()
            return await self._fail()
        finally:
            self.group.listen(None)

    def _send_jobs(self) -> None:
        group = self.group
        if not group.master:
            first = next(worker for worker in group.workers if worker.rank == 0)
            group.master = f"{first.plan.address}:{self.ports[group.links.index(first.link)]}"
        for link, job in zip(group.links, self.jobs, strict=True):
            topic = next(worker.topic for worker in group.workers if worker.link is link)
            left = None if self.deadline is None else self.deadline - now()
            job = dataclasses.replace(
                job, master=group.master, generation=group.generation, seconds_left=left
            )
            link.send(job, topic, EVERY_SLOT)
        self._is_sent = True

    def _is_troubled(self) -> bool:
        stop, tracker = self.stop_request, self.tracker
        is_working = (own.stage is not Stage.RETURNING for own in self._statuses if own.is_active)
        if stop.count or tracker.stop_reason or (stop.is_late and any(is_working)):
            return True
        if self.group.host_failure or tracker.refusal:
            return True
        if self.tracker.prompts.holder is not None:  # Let the user finish at the prompt.
            return False
        if self.tracker.last_fault is not None:
            return True
        self._verdict = self._verdict or hangs.stranded(self._statuses)
        return self._verdict is not None

    async def _watch(self, is_done: Callable[[], bool]) -> bool:
        """Wait for `is_done`. Says no if trouble or the timeout comes first."""
        tracker, timeout = self.tracker, self.spec.timeout or math.inf
        quiet = settings.QUIET_SECONDS.get(self.spec.placement.environment.env) or math.inf
        looked_at, was_prompting = -math.inf, False

        def begins() -> bool:
            return self._began is None and any(worker.pid for worker in self.group.workers)

        def wakes() -> bool:
            is_prompting = tracker.prompts.is_busy
            return begins() or is_prompting != was_prompting or is_done() or self._is_troubled()

        while not self._is_troubled():
            if is_done():
                return True
            moment, was_prompting = now(), tracker.prompts.is_busy
            if begins():  # Importing torch is not the cell's time.
                self._began = tracker.last_activity = moment
            if self._began is None or was_prompting:
                await self.group.until(wakes)
                if self._began is not None:
                    self._began += now() - moment
                continue
            if moment >= self._began + timeout:
                await self._look()
                late = f"the run timed out after {timeout:g} s (--timeout). Where the ranks were:"
                self._verdict = Outcome(Cause.TIMEOUT, f"{late}\n{hangs.picture(tracker.statuses)}")
                return False
            silence = moment - tracker.last_activity
            due = max(tracker.last_activity + quiet, 2 * looked_at - tracker.last_activity)
            if moment >= due:
                await self._look()
                looked_at, tracker.is_quiet = moment, True
                text = f"No output or progress for {silence:.0f} s."
                tracker.recorder.emit(
                    Notice(f"{text}\n{hangs.picture(tracker.statuses)}", "status")
                )
            else:
                await self.group.until(
                    wakes, min(due, self._began + timeout, moment + 3600) - moment
                )
        return False

    async def _look(self) -> None:
        """Ask each rank for its stack. One whose native code holds the GIL needs a signal."""
        tracker, group, stop = self.tracker, self.group, self.stop_request
        tracker.forget_stacks()

        def silent() -> list[Worker]:
            busy = [(worker, status) for worker, status in tracker.of.items() if not status.is_idle]
            return [worker for worker, status in busy if status.stack is None and worker.pid]

        for worker in silent():
            worker.send(Where())
        if not await group.until(lambda: not silent() or stop.is_urgent, _LOOK_SECONDS):
            group.signal(signalled := silent(), "SIGUSR2")
            await group.until(lambda: stop.is_urgent, _LOOK_SECONDS)
            for worker in signalled:
                tracker.read_traces(worker)

    async def _succeed(self) -> Outcome:
        if self.spec.keep and self.group.is_whole:
            return Outcome(statuses=self.tracker.statuses, is_kept=True)
        grace = self.spec.grace
        await self._shutdown.dismiss(_LEAVE_SECONDS if grace is None else max(grace, GRACE_SECONDS))
        alike: dict[object, list[RankStatus]] = {}
        for status in self._statuses:
            if not status.has_left:
                alike.setdefault(status.is_signalled or status.exit, []).append(status)
        for same in alike.values():
            were = "was" if len(same) == 1 else "were"
            how = f"hung and {were} killed"
            if not same[0].is_signalled:
                how = report.death(same[0].exit, len(same))
            who = phrases.ranks(status.rank for status in same)
            text = f"After finishing the cell, {who} {how} during shutdown."
            self.tracker.recorder.emit(Notice(f"{text} The results are complete."))
        return Outcome(statuses=self.tracker.statuses)

    async def _fail(self) -> Outcome:
        tracker, group, spec = self.tracker, self.group, self.spec
        known = await self._find_cause()
        tracker.prompts.admit(newcomers=False)
        env, has_results = (
            spec.placement.environment.env,
            bool({*spec.outs, *spec.gathers} - {RETURN_VALUE}),
        )
        reason = _REASONS.get(known.cause) if known else None
        if reason:
            patience = settings.SAVE_SECONDS.get(env) if spec.grace is None else spec.grace
            await self._shutdown.let_save(reason, patience)
        is_quick = not (spec.keep or reason)
        usual = _GRACE_AFTER_FAILURE if is_quick else GRACE_SECONDS
        grace = usual if spec.grace is None else spec.grace
        deadline = now() + grace
        if self._is_sent:
            await self._shutdown.interrupt(grace)
            may_release = has_results and not (spec.keep or spec.debug)
            await self._shutdown.let_rescue(
                settings.RESCUE_SECONDS.get(env), has_results=has_results, may_release=may_release
            )
            if spec.keep:
                await self._shutdown.let_rest(settings.RESCUE_SECONDS.get(env))
            else:
                await self._shutdown.let_finish()
        tracker.number_the_rest()
        # A rank's error may be only the echo of a host that was lost.
        outcome = known or self._host_failure() or self._blame()
        for worker, status in tracker.of.items():
            is_lost = bool(worker.link.lost) and not status.finished
            if status in outcome.culprits or status.rank == outcome.rank or is_lost:
                tracker.show(status, RankState.FAILED)
        if spec.debug and outcome.cause is Cause.EXCEPTION and not self.stop_request.is_set:
            await self._debug(outcome)
        group.generation += 1
        are_idle = all(status.idle is not None for status in self._statuses)
        is_kept = spec.keep and group.is_whole and are_idle
        if not is_kept:
            await self._shutdown.dismiss(max(deadline - now(), 0.2))
        return dataclasses.replace(
            outcome, statuses=tracker.statuses, is_kept=is_kept, how_to_go_on=tracker.how_to_go_on
        )

    async def _find_cause(self) -> Outcome | None:
        """Gives None if some rank is at fault, since more may be known once all have stopped."""
        tracker = self.tracker
        if tracker.refusal:
            return Outcome(Cause.PATCH, tracker.refusal)
        is_clean = tracker.last_fault is None and not self._verdict
        if is_clean and not self.stop_request.count:
            if tracker.stop_reason is StopReason.TERMINATED:
                return Outcome(Cause.TERMINATED, "the run was stopped by SIGTERM.")
            if tracker.stop_reason or self.stop_request.is_late:
                return Outcome(Cause.TIME_LIMIT, "the run has reached its time limit.")
        if is_clean and self.stop_request.count:
            if self._began is None:
                return Outcome(Cause.STOP, "the run was stopped.")
            await self._look()
            where = hangs.picture(tracker.statuses)
            return Outcome(Cause.STOP, f"the run was stopped. Where the ranks were:\n{where}")
        if self.group.host_failure:
            return self._host_failure()
        if tracker.last_fault is not None:
            await self._settle()
        elif self._verdict and self._verdict.rank is not None:  # Let the other waiters speak up.
            await self.group.until(self._is_settled, _SETTLE_SECONDS)
            return hangs.stranded(tracker.statuses) or self._verdict
        return self._verdict

    def _host_failure(self) -> Outcome | None:
        text = self.group.host_failure
        return Outcome(Cause.HOST, "\n".join([text, *advice.for_text(text)])) if text else None

    def _blame(self) -> Outcome:
        culprits = report.culprits(self.tracker.statuses)
        first = report.groups_of(culprits)[0][0]
        has_monitor = settings.has_monitor(self.spec.placement.environment.env)
        return Outcome(
            report.cause_of(culprits),
            report.explain(culprits, self.spec.hint_for, has_monitor=has_monitor),
            first.rank if first.is_numbered else None,
            culprits=[first, *(status for status in culprits if status is not first)],
        )

    def _is_settled(self) -> bool:
        return self.stop_request.is_set or all(
            status.is_idle or (status.waiting and status.waiting.operation)
            for status in self._statuses
        )

    async def _settle(self) -> None:
        """Give the other ranks a moment to reach the same error, or their own."""
        last = now() + _MOST_SETTLE_SECONDS
        while (left := min((self.tracker.last_fault or 0) + _SETTLE_SECONDS, last) - now()) > 0:
            if await self.group.until(self._is_settled, left):
                return

    async def _debug(self, outcome: Outcome) -> None:
        culprit, prompts = outcome.culprits[0], self.tracker.prompts
        worker = next(worker for worker, status in self.tracker.of.items() if status is culprit)
        if not await self.group.until(lambda: culprit.is_idle, GRACE_SECONDS) or worker.exit:
            return
        idle, culprit.idle = culprit.idle, None
        prompts.admit(newcomers=True)
        prompts.ask(Question(culprit.rank, f"{outcome.report}\n", None))
        worker.send(PostMortem())
        await self.group.until(lambda: culprit.is_idle or worker.exit or self.stop_request.is_set)
        if not culprit.is_idle:
            self.group.signal([worker], "SIGINT")
            await self.group.until(lambda: culprit.is_idle, GRACE_SECONDS)
        culprit.idle = idle if culprit.idle is not None else None
