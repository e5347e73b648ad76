"""Turns the ranks' messages into statuses, for the supervisor, and into events, for the Run."""

import asyncio
import collections
import functools
import re

from xla_magic import phrases
from xla_magic.backends import registry
from xla_magic.checks import mistakes
from xla_magic.checks.comparisons import Comparisons
from xla_magic.controller.event_loop import now, until, wake
from xla_magic.controller.outcome import RankStatus
from xla_magic.controller.prompt_queue import Question
from xla_magic.controller.reports import hangs, report
from xla_magic.controller.resources import RunContext
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol import ranks
from xla_magic.protocol.events import Logged, Notice, Output, Pulse, RankChanged, RankState, Shown
from xla_magic.protocol.hosts import Chunk, Diagnostics, Exited
from xla_magic.protocol.messages import Message
from xla_magic.protocol.places import innermost_own
from xla_magic.protocol.profiles import Profiled, TraceFile
from xla_magic.protocol.ranks import Stage
from xla_magic.store import folders, profile

ANSWER_SECONDS = 0.3
_TAIL_BYTES = 4096
_SECONDS_BEFORE_ADVICE = 10.0


class RankTracker:
    """Listens to a group for the attempt at `index`, in which the `active` ranks take part."""

    def __init__(
        self, context: RunContext, group: WorkerGroup, active: list[int], index: int
    ) -> None:
        self.context = context
        self.group = group
        self.emit = functools.partial(context.recorder.emit, attempt=index)
        self.statuses = [RankStatus(worker) for worker in group.workers]
        """After `finish_numbering`, these are in the order of the ranks."""
        self.last_activity = now()
        self.refusal = ""
        """Why the cell must not run: a required patch has failed."""
        self.is_interrupting = False
        self._status_of = {status.worker: status for status in self.statuses}
        self._unused_ranks = set(range(len(group.workers)))
        self._active = active
        self._index = index
        self._shows_silence = False
        self._speed_due = _SECONDS_BEFORE_ADVICE
        pattern = registry.named(group.workers[0].plan.backend).startup_lines
        self._startup_lines = re.compile(rb"(?m)^(?:%s).*\n?" % pattern) if pattern else None
        self._within_line: set[RankStatus] = set()
        self._early: dict[RankStatus, list[Message]] = collections.defaultdict(list)
        """What each worker said before it knew its rank."""
        self._comparisons = Comparisons(len(active))
        context.prompts.admit(newcomers=True)
        for worker, status in self._status_of.items():
            if len(group.topics) > 1 or not worker.link.transport.is_local:
                status.host = worker.link.transport.name
            if worker.rank is not None:
                self._number(status, worker.rank)
        group.listen(self._hear)

    def finish_numbering(self) -> None:
        """Give a log to each worker whose device never told it its rank."""
        for status in self.statuses:
            if status.rank < 0:
                self._number(status, min(self._unused_ranks))
        self.statuses.sort(key=lambda status: status.rank)

    def show(self, status: RankStatus, state: RankState) -> None:
        if status.is_active and status.rank >= 0:
            error = report.in_a_line(status) if state is RankState.FAILED else ""
            self.emit(RankChanged(state, status.host, error), status.rank)

    def signal(self, statuses: list[RankStatus], name: str) -> None:
        """Send a signal that is meant to end the cell, so that dying of it is no fault."""
        for status in statuses:
            status.is_signalled = True
        if statuses:
            who = phrases.ranks(status.rank for status in statuses)
            self.context.recorder.debug([f"{name} to {who}"])
        self.group.signal([status.worker for status in statuses], name)

    async def show_silence(self) -> None:
        """Show where the ranks are, until their next output or progress."""
        text = f"No output or progress for {now() - self.last_activity:.0f} s."
        self.emit(Notice(f"{text}\n{await self.locate_ranks()}", "status"))
        self._shows_silence = True

    async def locate_ranks(self) -> str:
        """Ask each rank for its stack. A rank whose native code holds the GIL needs a signal."""
        stop = self.context.stop_request
        for status in self.statuses:
            if not status.exit:
                status.trace = b""
                status.stack = None

        def silent() -> list[RankStatus]:
            busy = [status for status in self.statuses if not status.is_idle]
            return [status for status in busy if status.worker.pid and status.stack is None]

        for status in silent():
            status.worker.send(ranks.Where())
        if not await until(lambda: not silent() or stop.is_urgent, ANSWER_SECONDS):
            signalled = silent()
            self.group.signal([status.worker for status in signalled], "SIGUSR2")
            await until(lambda: stop.is_urgent, ANSWER_SECONDS)
            for status in signalled:
                self._read_trace(status)
        return hangs.picture(self.statuses)

    def _read_trace(self, status: RankStatus) -> None:
        """Take a stack from faulthandler's text, which the first rank of a process receives."""
        worker = status.worker
        family = [other for other in self.group.workers if other.process == worker.process]
        this_cell = str(self.context.recorder.run.directory / folders.MODULE)
        trace = self._status_of[family[0]].trace
        stacks, current_thread = hangs.traced_threads(trace, self.group.sources, this_cell)
        current = stacks.get(current_thread)
        if worker.exit and len(family) == 1 and innermost_own(current or []):
            status.stack = current  # It crashed in a thread that ran the user's code.
        else:
            status.stack = stacks.get(worker.thread) or current or status.stack
        siblings = [other.thread for other in family if other is not worker and other.thread]
        if worker.exit and current_thread in siblings:
            status.is_blameless = True

    def _number(self, status: RankStatus, rank: int) -> None:
        if rank not in self._unused_ranks:
            self.group.host_failure = (
                f"The TPU runtime gave ordinal {rank} to a rank of {len(self.statuses)}, twice or "
                "out of range. Please report this, with the output of %xla_doctor."
            )
            return
        self._unused_ranks.remove(rank)
        status.rank = rank
        status.is_active = rank in self._active
        for message in self._early.pop(status, ()):
            self.emit(message, rank)

    def _hear(self, worker: Worker, message: Message) -> None:
        status = self._status_of[worker]
        match message:
            case Output(data):
                self._take_output(status, data)
            case Pulse():
                has_moved = _progress(message) != _progress(status.pulse)
                status.pulse = message
                self._pass_on(status, message, is_activity=has_moved)
            case Logged() | Shown():
                self._pass_on(status, message, is_activity=True)
            case Profiled():
                self._pass_on(status, message, is_activity=False)
                self._check_speed(message)
            case TraceFile():
                self.context.recorder.write_trace(message, self._index)
            case Notice():
                self.emit(message)
            case Chunk(data):
                status.incoming += data
                self.last_activity = now()
            case ranks.Observed() | ranks.Suspicion():
                for warning in self._comparisons.add(status.rank, message):
                    self.emit(warning)
            case Diagnostics(lines):
                source = f"rank {status.rank}" if status.rank >= 0 else "a rank"
                self.context.recorder.debug(lines, source)
            case _:
                self._change(status, message)
                wake()

    def _check_speed(self, latest: Profiled) -> None:
        run = self.context.recorder.run
        told = (mistakes.SLOW.name, mistakes.RECOMPILES.name)
        if latest.seconds < self._speed_due or any(notice.name in told for notice in run.notices):
            return
        self._speed_due = latest.seconds + 1
        main = profile.main_avoidable(profile.findings([run.attempts[self._index].reports]))
        if main and main[1] > 1 / 3:
            finding, share = main
            self.emit(mistakes.SLOW.warning(**vars(finding) | {"share": share, "run": run.id}))

    def _take_output(self, status: RankStatus, data: bytes) -> None:
        """Drop the backend's startup lines. The newline of such a line may arrive on its own."""
        if self._startup_lines:
            if status in self._within_line:
                _, newline, data = data.partition(b"\n")
                if newline:
                    self._within_line.remove(status)
            if self._startup_lines.match(data.rpartition(b"\n")[2]):
                self._within_line.add(status)
            data = self._startup_lines.sub(b"", data)
        if data:
            status.tail = (status.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            self._pass_on(status, Output(data), is_activity=True)

    def _pass_on(self, status: RankStatus, message: Message, *, is_activity: bool) -> None:
        if is_activity:
            self.last_activity = now()
            if self._shows_silence:
                self._shows_silence = False
                self.emit(Notice("", "status"))
        if status.rank < 0:
            self._early[status].append(message)
        else:
            self.emit(message, status.rank)

    def _change(self, status: RankStatus, message: Message) -> None:
        """Take a message that the supervisor may be waiting for."""
        prompts = self.context.prompts
        status.update(message)
        match message:
            case ranks.Opened(rank) if status.rank < 0:
                self._number(status, rank)
            case ranks.Reached(Stage.LOADING) if self.is_interrupting:
                self.signal([status], "SIGINT")  # It would have missed an earlier one.
            case ranks.Reached(Stage.RUNNING):
                self.show(status, RankState.RUNNING)
                if all(other.stage in (Stage.RUNNING, Stage.RETURNING) for other in self.statuses):
                    self.context.on_loaded()
            case ranks.Waiting() if status.collective or not status.waiting:
                self._show_live(status, RankState.WAITING if status.waiting else RankState.RUNNING)
            case ranks.Finished():
                self.show(status, RankState.DONE)
            case ranks.PatchFailed():
                self._note_failed_patch(message)
            case Exited():
                status.is_blameless = status.is_signalled or ranks.Leaving in status.said
                if ranks.Leaving not in status.said:
                    self._read_trace(status)
                prompts.release(status.rank)
            case ranks.Prompt():
                self._ask_user(status, message)
            case ranks.YieldInput(text):
                prompts.release(status.rank, text)
                self._show_live(status, RankState.RUNNING)
                self.last_activity = now()
        if status.is_faulty and status.fault_time is None:
            status.fault_time = now()
            prompts.admit(newcomers=False)

    def _note_failed_patch(self, failure: ranks.PatchFailed) -> None:
        """Each notice is given once in a session."""
        told = self.context.resources.failed_patches
        if failure.is_required:
            self.refusal = self.refusal or failure.text
        elif failure not in told:
            self.emit(Notice(failure.text, "note" if failure.is_untested else "warning"))
        if failure not in told:
            told.append(failure)

    def _ask_user(self, status: RankStatus, prompt: ranks.Prompt) -> None:
        loop = asyncio.get_running_loop()

        def answer(line: str, refusal: str) -> None:
            reply = ranks.Answer(prompt.ticket, refusal, line.encode(errors="replace"))
            loop.call_soon_threadsafe(status.worker.send, reply)

        self._show_live(status, RankState.PAUSED)
        question = Question(status.rank, prompt.text, prompt.prompt, prompt.secret, answer)
        self.context.prompts.ask(question)

    def _show_live(self, status: RankStatus, state: RankState) -> None:
        if not (status.finished or status.failed):
            self.show(status, state)


def _progress(pulse: Pulse) -> object:
    return [bar.done for bar in pulse.bars], pulse.health.steps
