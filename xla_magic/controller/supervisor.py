"""Takes a team through one attempt at a cell, and brings it to rest however that ends.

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
from xla_magic.controller.prompt_queue import Desk, Question
from xla_magic.controller.rank_status import Standing
from xla_magic.controller.rank_tracker import Emit, Roll
from xla_magic.controller.worker_group import Member, Team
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
class Brake:
    """Set from any thread, followed by Team.wake() on the hub."""

    stop: bool = False
    hurry: bool = False


@dataclass
class Outcome:
    state: RunState
    standings: list[Standing]
    report: str = ""
    rank: int | None = None
    causes: list[Standing] = field(default_factory=list)
    is_kept: bool = False


@dataclass
class Supervisor:
    team: Team
    jobs: Sequence[Job]
    """One for each host."""
    ports: Sequence[int]
    """A free one on each host."""
    options: Options
    emit: Emit
    desk: Desk
    brake: Brake
    about_name: Callable[[str], str]

    async def run(self) -> Outcome:
        team, job = self.team, self.jobs[0]
        self.desk.admit(newcomers=True)
        self._roll = Roll(team, job.active, job.path, self.emit, self.desk)
        self._all = list(self._roll.of.values())
        self._began: float | None = None
        self._is_sent = False
        self._verdict: tuple[int | None, str] | None = None
        try:
            if await self._watch(lambda: all(one.is_open for one in team.members)):
                self._send_jobs()
                if await self._watch(lambda: all(one.is_at_rest for one in self._all)):
                    return await self._succeed()
            return await self._fail()
        finally:
            team.listen(None)

    def _send_jobs(self) -> None:
        team = self.team
        if not team.master:
            first = next(one for one in team.members if one.rank == 0)
            team.master = f"{first.plan.address}:{self.ports[team.links.index(first.link)]}"
        for link, job in zip(team.links, self.jobs, strict=True):
            job = dataclasses.replace(job, master=team.master, generation=team.generation)
            link.send(job, next(one.topic for one in team.members if one.link is link), EVERY_SLOT)
        self._is_sent = True

    def _is_troubled(self) -> bool:
        if self.brake.stop or self.team.mishap:
            return True
        if self.desk.holder is not None:  # Let the user finish at the prompt.
            return False
        if self._roll.last_fault:
            return True
        self._verdict = self._verdict or hangs.stranded(self._all)
        return self._verdict is not None

    async def _watch(self, is_done: Callable[[], bool]) -> bool:
        """Wait for `is_done`. Says no if trouble or the timeout comes first."""
        roll, timeout = self._roll, self.options.timeout
        quiet = settings.QUIET_SECONDS.get() or float("inf")
        looked_at, was_busy = 0.0, False

        def wakes() -> bool:
            begins = self._began is None and any(one.pid for one in self.team.members)
            return begins or self.desk.is_busy != was_busy or is_done() or self._is_troubled()

        while not self._is_troubled():
            if is_done():
                return True
            now, was_busy = time.monotonic(), self.desk.is_busy
            if self._began is None and any(one.pid for one in self.team.members):
                self._began = roll.last_activity = now  # Importing torch is not the cell's time.
            if self._began is None or was_busy:
                await self.team.until(wakes)
                self._began = self._began and self._began + time.monotonic() - now
                continue
            if timeout and now >= self._began + timeout:
                await self._look()
                late = f"the run timed out after {timeout:g} s (--timeout). Where the ranks were:"
                self._verdict = None, f"{late}\n{hangs.picture(roll.standings)}"
                return False
            silence = now - roll.last_activity
            due = max(roll.last_activity + quiet, 2 * looked_at - roll.last_activity)
            if now >= due:
                await self._look()
                looked_at, roll.is_quiet = now, True
                text = f"No output or progress for {silence:.0f} s. Compiling is quiet too."
                self.emit(Notice(f"{text}\n{hangs.picture(roll.standings)}", "status"), None)
            else:
                end = min(due, self._began + timeout if timeout else due, now + 3600)
                await self.team.until(wakes, end - now)
        return False

    async def _look(self) -> None:
        """Ask each rank for its stack. One whose native code holds the GIL needs a signal."""
        roll, team = self._roll, self.team
        roll.forget_stacks()

        def silent() -> list[Member]:
            busy = [(member, one) for member, one in roll.of.items() if not one.is_at_rest]
            return [member for member, one in busy if one.stack is None and member.pid]

        for member in silent():
            member.send(Where())
        if not await team.until(lambda: not silent() or self.brake.hurry, _LOOK_SECONDS):
            team.signal(signalled := silent(), "SIGUSR2")
            await team.until(lambda: self.brake.hurry, _LOOK_SECONDS)
            for member in signalled:
                roll.read_traces(member)

    async def _succeed(self) -> Outcome:
        is_kept = self.options.keep and self.team.is_whole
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
        return Outcome("succeeded", self._roll.standings, is_kept=is_kept)

    async def _fail(self) -> Outcome:
        roll, team, options = self._roll, self.team, self.options
        is_stop = self.brake.stop and not roll.last_fault and not self._verdict
        mishap, where = team.mishap, ""
        if roll.last_fault and not mishap:
            await self._settle()
        elif self._verdict and self._verdict[0] is not None:  # Let the other waiters speak up.
            await team.until(self._is_settled, _SETTLE_SECONDS)
            self._verdict = hangs.stranded(roll.standings) or self._verdict
        elif is_stop and self._began is not None:
            await self._look()
            where = f" Where the ranks were:\n{hangs.picture(roll.standings)}"
        self.desk.admit(newcomers=False)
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
        mishap = mishap or (team.mishap if not self._verdict and not is_stop else "")
        roll.number_the_rest()
        outcome = self._judge(mishap, where if is_stop else None)
        if options.debug and outcome.causes and outcome.causes[0].failed and not self.brake.stop:
            await self._debug(outcome)
        team.generation += 1
        are_rested = all(one.rested is not None for one in self._all)
        outcome.is_kept = options.keep and team.is_whole and are_rested
        if not outcome.is_kept:
            await self._dismiss(max(deadline - time.monotonic(), 0.2))
        return outcome

    def _is_settled(self) -> bool:
        return self.brake.stop or all(
            one.is_at_rest or (one.waiting and one.waiting.operation) for one in self._all
        )

    async def _settle(self) -> None:
        """Give the other ranks a moment to reach the same error, or their own."""
        roll = self._roll
        last = time.monotonic() + _MOST_SETTLE_SECONDS
        while (left := min(roll.last_fault + _SETTLE_SECONDS, last) - time.monotonic()) > 0:
            if await self.team.until(self._is_settled, left):
                return

    async def _interrupt(self, grace: float) -> None:
        roll, team = self._roll, self.team
        if not self._is_sent:
            return

        def interrupt(member: Member) -> None:
            roll.of[member].is_signalled = True
            team.signal([member], "SIGINT")

        roll.on_loading = interrupt  # A rank that has yet to take the job would miss the signal.
        for member, one in roll.of.items():
            if one.stage != "opening" and not (one.is_at_rest or one.failed or one.finished):
                interrupt(member)

        def are_at_rest() -> bool:
            return self.brake.hurry or all(m.exit or one.is_at_rest for m, one in roll.of.items())

        await team.until(are_at_rest, grace)

    def _judge(self, mishap: str, where: str | None) -> Outcome:
        standings = self._roll.standings
        causes = [] if mishap or where is not None else report.culprits(standings)
        outcome = Outcome("failed", standings, "\n".join([mishap, *advice.for_text(mishap)]))
        if where is not None:
            outcome.state, outcome.report = "stopped", f"the run was stopped.{where}"
        elif self._verdict and not mishap:
            outcome.rank, outcome.report = self._verdict
        elif causes:
            first = report.groups_of(causes)[0][0]
            outcome.causes = [first, *(one for one in causes if one is not first)]
            outcome.rank = first.rank if first.is_numbered else None
            outcome.report = report.explain(causes, self.about_name)
        for member, one in self._roll.of.items():
            is_lost = bool(member.link.lost) and not one.finished
            if one in outcome.causes or one.rank == outcome.rank or is_lost:
                self._roll.show(one, "failed")
        return outcome

    async def _debug(self, outcome: Outcome) -> None:
        culprit = outcome.causes[0]
        member = next(member for member, one in self._roll.of.items() if one is culprit)
        if not await self.team.until(lambda: culprit.is_at_rest, _GRACE) or member.exit:
            return
        rested, culprit.rested = culprit.rested, None
        self.desk.admit(newcomers=True)
        self.desk.ask(Question(culprit.rank, f"{outcome.report}\n", None))
        member.send(PostMortem())
        if await self.team.until(lambda: culprit.is_at_rest or member.exit or self.brake.stop):
            culprit.rested = rested if culprit.rested is not None else None

    async def _dismiss(self, seconds: float) -> None:
        """Open the exit barrier. Whatever has not left in time is killed."""
        roll, team = self._roll, self.team
        busy = {(m.link, m.plan.index) for m, one in roll.of.items() if one.rested is None}
        stuck = [member for member in roll.of if (member.link, member.plan.index) in busy]
        self._kill(stuck)
        for member in roll.of.keys() - set(stuck):
            member.send(Release())
        holds_chips = team.members[0].plan.device != "cpu"

        def remaining() -> list[Member]:
            there = [member for member in roll.of if member.pid and not member.exit]
            return there if holds_chips else [one for one in there if not roll.of[one].has_left]

        was_stopped = self.brake.stop

        def is_over() -> bool:
            return not remaining() or self.brake.hurry or self.brake.stop != was_stopped

        await team.until(is_over, seconds)
        if self.brake.stop != was_stopped:  # Those that are on their way out are not to blame.
            await team.until(lambda: not remaining() or self.brake.hurry, _LAST_CALL_SECONDS)
        if remaining():
            self._kill(remaining())
            await team.kill(_KILL_SECONDS)
        else:  # On CPU nothing is at stake, so the cell need not wait for the processes to end.
            asyncio.get_running_loop().call_later(0 if holds_chips or stuck else 0.5, team.disband)

    def _kill(self, members: list[Member]) -> None:
        for member in members:
            self._roll.of[member].is_signalled = True
        self.team.signal(members, "SIGKILL")
