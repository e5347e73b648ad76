"""Takes a group through one attempt at a cell, and brings it to rest however that ends.

open -> send the job -> watch --all finished--> exit barrier -> leave
                          '--trouble--> settle -> look -> SIGINT -> grace -> SIGKILL
"""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xla_magic import phrases, settings
from xla_magic.controller import advice, hangs, report
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.rank_status import RankStatus
from xla_magic.controller.rank_tracker import Emit, RankTracker
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.options import Options
from xla_magic.protocol.events import Notice, RunState
from xla_magic.protocol.ranks import Job, PostMortem, Release, Where
from xla_magic.protocol.wire import EVERY_SLOT

# A failure is reported within two seconds, and an interrupt is over within five.
_SETTLE_SECONDS = 0.6
_MOST_SETTLE_SECONDS = 1.1
_LOOK_SECONDS = 0.3
_GRACE_AFTER_FAILURE = 0.5
_GRACE = 3.0
_LEAVE_SECONDS = 10.0
_LAST_CALL_SECONDS = 1.5
_KILL_SECONDS = 5.0


@dataclass
class StopRequest:
    """Set from any thread, followed by WorkerGroup.wake() on the event loop."""

    stop: bool = False
    is_urgent: bool = False


@dataclass
class Outcome:
    state: RunState
    statuses: list[RankStatus]
    report: str = ""
    rank: int | None = None
    causes: list[RankStatus] = field(default_factory=list)
    is_kept: bool = False


@dataclass
class Supervisor:
    group: WorkerGroup
    jobs: Sequence[Job]
    """One for each host."""
    ports: Sequence[int]
    """A free one on each host."""
    options: Options
    emit: Emit
    prompts: PromptQueue
    stop_request: StopRequest
    about_name: Callable[[str], str]

    async def run(self) -> Outcome:
        group, job = self.group, self.jobs[0]
        self.prompts.admit(newcomers=True)
        self._tracker = RankTracker(group, job.active, job.path, self.emit, self.prompts)
        self._all = list(self._tracker.of.values())
        self._began: float | None = None
        self._is_sent = False
        self._verdict: tuple[int | None, str] | None = None
        try:
            if await self._watch(lambda: all(one.is_open for one in group.workers)):
                self._send_jobs()
                if await self._watch(lambda: all(one.is_idle for one in self._all)):
                    return await self._succeed()
            return await self._fail()
        finally:
            group.listen(None)

    def _send_jobs(self) -> None:
        group = self.group
        if not group.master:
            first = next(one for one in group.workers if one.rank == 0)
            group.master = f"{first.plan.address}:{self.ports[group.links.index(first.link)]}"
        for link, job in zip(group.links, self.jobs, strict=True):
            job = dataclasses.replace(job, master=group.master, generation=group.generation)
            link.send(job, next(one.topic for one in group.workers if one.link is link), EVERY_SLOT)
        self._is_sent = True

    def _is_troubled(self) -> bool:
        if self.stop_request.stop or self.group.host_failure:
            return True
        if self.prompts.holder is not None:  # Let the user finish at the prompt.
            return False
        if self._tracker.last_fault:
            return True
        self._verdict = self._verdict or hangs.stranded(self._all)
        return self._verdict is not None

    async def _watch(self, is_done: Callable[[], bool]) -> bool:
        """Wait for `is_done`. Says no if trouble or the timeout comes first."""
        tracker, timeout = self._tracker, self.options.timeout
        quiet = settings.QUIET_SECONDS.get() or float("inf")
        looked_at, was_busy = 0.0, False

        def wakes() -> bool:
            begins = self._began is None and any(one.pid for one in self.group.workers)
            return begins or self.prompts.is_busy != was_busy or is_done() or self._is_troubled()

        while not self._is_troubled():
            if is_done():
                return True
            now, was_busy = time.monotonic(), self.prompts.is_busy
            if self._began is None and any(one.pid for one in self.group.workers):
                self._began = tracker.last_activity = now  # Importing torch is not the cell's time.
            if self._began is None or was_busy:
                await self.group.until(wakes)
                self._began = self._began and self._began + time.monotonic() - now
                continue
            if timeout and now >= self._began + timeout:
                await self._look()
                late = f"the run timed out after {timeout:g} s (--timeout). Where the ranks were:"
                self._verdict = None, f"{late}\n{hangs.picture(tracker.statuses)}"
                return False
            silence = now - tracker.last_activity
            due = max(tracker.last_activity + quiet, 2 * looked_at - tracker.last_activity)
            if now >= due:
                await self._look()
                looked_at, tracker.is_quiet = now, True
                text = f"No output or progress for {silence:.0f} s. Compiling is quiet too."
                self.emit(Notice(f"{text}\n{hangs.picture(tracker.statuses)}", "status"), None)
            else:
                end = min(due, self._began + timeout if timeout else due, now + 3600)
                await self.group.until(wakes, end - now)
        return False

    async def _look(self) -> None:
        """Ask each rank for its stack. One whose native code holds the GIL needs a signal."""
        tracker, group = self._tracker, self.group
        tracker.forget_stacks()

        def silent() -> list[Worker]:
            busy = [(worker, one) for worker, one in tracker.of.items() if not one.is_idle]
            return [worker for worker, one in busy if one.stack is None and worker.pid]

        for worker in silent():
            worker.send(Where())
        if not await group.until(
            lambda: not silent() or self.stop_request.is_urgent, _LOOK_SECONDS
        ):
            group.signal(signalled := silent(), "SIGUSR2")
            await group.until(lambda: self.stop_request.is_urgent, _LOOK_SECONDS)
            for worker in signalled:
                tracker.read_traces(worker)

    async def _succeed(self) -> Outcome:
        is_kept = self.options.keep and self.group.is_whole
        if not is_kept:
            grace = self.options.grace
            await self._dismiss(_LEAVE_SECONDS if grace is None else max(grace, _GRACE))
        deaths: dict[str, list[int]] = {}
        for one in self._all if not is_kept else ():
            if not one.has_left:
                how = "hung and was killed" if one.is_signalled else report.death(one)
                deaths.setdefault(how, []).append(one.rank)
        for how, ranks in deaths.items():
            how = report.in_number(how, len(ranks))
            text = f"After finishing the cell, {phrases.ranks(ranks)} {how} during shutdown."
            self.emit(Notice(f"{text} The results are complete."), None)
        return Outcome("succeeded", self._tracker.statuses, is_kept=is_kept)

    async def _fail(self) -> Outcome:
        tracker, group, options = self._tracker, self.group, self.options
        is_stop = self.stop_request.stop and not tracker.last_fault and not self._verdict
        host_failure, where = group.host_failure, ""
        if tracker.last_fault and not host_failure:
            await self._settle()
        elif self._verdict and self._verdict[0] is not None:  # Let the other waiters speak up.
            await group.until(self._is_settled, _SETTLE_SECONDS)
            self._verdict = hangs.stranded(tracker.statuses) or self._verdict
        elif is_stop and self._began is not None:
            await self._look()
            where = f" Where the ranks were:\n{hangs.picture(tracker.statuses)}"
        self.prompts.admit(newcomers=False)
        is_quick = not is_stop and not options.keep
        grace = (
            options.grace
            if options.grace is not None
            else _GRACE_AFTER_FAILURE
            if is_quick
            else _GRACE
        )
        deadline = time.monotonic() + grace
        await self._interrupt(grace)
        host_failure = host_failure or (
            group.host_failure if not self._verdict and not is_stop else ""
        )
        tracker.number_the_rest()
        outcome = self._judge(host_failure, where if is_stop else None)
        if (
            options.debug
            and outcome.causes
            and outcome.causes[0].failed
            and not self.stop_request.stop
        ):
            await self._debug(outcome)
        group.generation += 1
        are_whole = all(one.rebound is not None for one in self._all)
        outcome.is_kept = options.keep and group.is_whole and are_whole
        if not outcome.is_kept:
            await self._dismiss(max(deadline - time.monotonic(), 0.2))
        return outcome

    def _is_settled(self) -> bool:
        return self.stop_request.stop or all(
            one.is_idle or (one.waiting and one.waiting.operation) for one in self._all
        )

    async def _settle(self) -> None:
        """Give the other ranks a moment to reach the same error, or their own."""
        tracker = self._tracker
        last = time.monotonic() + _MOST_SETTLE_SECONDS
        while (left := min(tracker.last_fault + _SETTLE_SECONDS, last) - time.monotonic()) > 0:
            if await self.group.until(self._is_settled, left):
                return

    async def _interrupt(self, grace: float) -> None:
        tracker, group = self._tracker, self.group
        if not self._is_sent:
            return

        def interrupt(worker: Worker) -> None:
            tracker.of[worker].is_signalled = True
            group.signal([worker], "SIGINT")

        tracker.on_loading = interrupt  # A rank that has yet to take the job would miss the signal.
        for worker, one in tracker.of.items():
            if one.stage != "opening" and not (one.is_idle or one.failed or one.finished):
                interrupt(worker)

        def are_idle() -> bool:
            return self.stop_request.is_urgent or all(
                m.exit or one.is_idle for m, one in tracker.of.items()
            )

        await group.until(are_idle, grace)

    def _judge(self, host_failure: str, where: str | None) -> Outcome:
        statuses = self._tracker.statuses
        causes = [] if host_failure or where is not None else report.culprits(statuses)
        outcome = Outcome(
            "failed", statuses, "\n".join([host_failure, *advice.for_text(host_failure)])
        )
        if where is not None:
            outcome.state, outcome.report = "stopped", f"the run was stopped.{where}"
        elif self._verdict and not host_failure:
            outcome.rank, outcome.report = self._verdict
        elif causes:
            first = report.groups_of(causes)[0][0]
            outcome.causes = [first, *(one for one in causes if one is not first)]
            outcome.rank = first.rank if first.is_numbered else None
            outcome.report = report.explain(causes, self.about_name)
        for worker, one in self._tracker.of.items():
            is_lost = bool(worker.link.lost) and not one.finished
            if one in outcome.causes or one.rank == outcome.rank or is_lost:
                self._tracker.show(one, "failed")
        return outcome

    async def _debug(self, outcome: Outcome) -> None:
        culprit = outcome.causes[0]
        worker = next(worker for worker, one in self._tracker.of.items() if one is culprit)
        if not await self.group.until(lambda: culprit.is_idle, _GRACE) or worker.exit:
            return
        rested, culprit.rebound = culprit.rebound, None
        self.prompts.admit(newcomers=True)
        self.prompts.ask(Question(culprit.rank, f"{outcome.report}\n", None))
        worker.send(PostMortem())
        if await self.group.until(lambda: culprit.is_idle or worker.exit or self.stop_request.stop):
            culprit.rebound = rested if culprit.rebound is not None else None

    async def _dismiss(self, seconds: float) -> None:
        """Open the exit barrier. Whatever has not left in time is killed."""
        tracker, group = self._tracker, self.group
        busy = {(m.link, m.plan.index) for m, one in tracker.of.items() if one.rebound is None}
        stuck = [worker for worker in tracker.of if (worker.link, worker.plan.index) in busy]
        self._kill(stuck)
        for worker in tracker.of.keys() - set(stuck):
            worker.send(Release())
        holds_chips = group.workers[0].plan.device != "cpu"

        def remaining() -> list[Worker]:
            there = [worker for worker in tracker.of if worker.pid and not worker.exit]
            return there if holds_chips else [one for one in there if not tracker.of[one].has_left]

        was_stopped = self.stop_request.stop

        def is_over() -> bool:
            return (
                not remaining()
                or self.stop_request.is_urgent
                or self.stop_request.stop != was_stopped
            )

        await group.until(is_over, seconds)
        if (
            self.stop_request.stop != was_stopped
        ):  # Those that are on their way out are not to blame.
            await group.until(
                lambda: not remaining() or self.stop_request.is_urgent, _LAST_CALL_SECONDS
            )
        if remaining():
            self._kill(remaining())
            await group.kill(_KILL_SECONDS)
        else:  # On CPU nothing is at stake, so the cell need not wait for the processes to end.
            asyncio.get_running_loop().call_later(0 if holds_chips or stuck else 0.5, group.close)

    def _kill(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._tracker.of[worker].is_signalled = True
        self.group.signal(workers, "SIGKILL")
