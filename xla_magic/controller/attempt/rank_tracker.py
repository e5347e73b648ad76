"""Turns the ranks' messages into statuses, for the supervisor, and into events, for the Run."""

import asyncio
import re
from collections.abc import Callable

from xla_magic.backends import registry
from xla_magic.checks import mistakes
from xla_magic.checks.comparisons import Comparisons
from xla_magic.controller.event_loop import now
from xla_magic.controller.outcome import StopRequest
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.rank_status import RankStatus, traced_threads
from xla_magic.controller.reports import hangs, report
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol import ranks as said
from xla_magic.protocol.events import Logged, Notice, Output, Pulse, RankChanged, RankState, Shown
from xla_magic.protocol.hosts import Chunk, Diagnostics, Exited, Traced
from xla_magic.protocol.messages import Message
from xla_magic.protocol.places import innermost_own
from xla_magic.protocol.profiles import Profiled, TraceFile
from xla_magic.protocol.ranks import Job, Stage
from xla_magic.store import profile
from xla_magic.store.recorder import AttemptRecorder

_TAIL_BYTES = 4096
_TRACE_BYTES = 1 << 18
_ANSWER_SECONDS = 0.3
_SECONDS_BEFORE_ADVICE = 10.0


class RankTracker:
    def __init__(
        self,
        group: WorkerGroup,
        job: Job,
        recorder: AttemptRecorder,
        prompts: PromptQueue,
        failed_patches: list[said.PatchFailed],
        on_loaded: Callable[[], None],
    ) -> None:
        """`failed_patches` are the notices that the user has had. New ones are added."""
        self.recorder = recorder
        self.prompts = prompts
        self.of = {worker: RankStatus() for worker in group.workers}
        self.last_activity = now()
        self.on_loading: Callable[[Worker], None] = lambda worker: None
        self._on_loaded = on_loaded
        self._group = group
        self._job = job
        self._emit = recorder.emit
        self._failed_patches = failed_patches
        self._shows_silence = False
        self._speed_due = _SECONDS_BEFORE_ADVICE
        pattern = registry.named(group.workers[0].plan.backend).startup_lines
        self._startup_lines = re.compile(rb"(?m)^(?:%s).*\n?" % pattern) if pattern else None
        self._within_line: set[Worker] = set()
        self._early: dict[Worker, list[Message]] = {}
        """What each worker said before it knew its rank."""
        self._traces: dict[Worker, bytes] = {}
        self._progress: dict[Worker, object] = {}
        self._comparisons = Comparisons(len(job.active))
        prompts.admit(newcomers=True)
        for worker, status in self.of.items():
            if len(group.links) > 1 or not worker.link.transport.is_local:
                status.host = worker.link.transport.name
            if worker.rank is not None:
                self._number(worker, worker.rank)
        group.listen(self._hear)

    @property
    def statuses(self) -> list[RankStatus]:
        return sorted(self.of.values(), key=lambda status: status.rank)

    def number_the_rest(self) -> None:
        """Give a log to each worker whose device never told it its rank."""
        unused = sorted(set(range(len(self.of))) - {status.rank for status in self.of.values()})
        for worker, status in self.of.items():
            if status.rank < 0:
                self._number(worker, unused.pop(0))
                status.is_numbered = False

    def show(self, status: RankStatus, state: RankState) -> None:
        if status.is_active and status.rank >= 0:
            error = report.in_a_line(status) if state is RankState.FAILED else ""
            self._emit(RankChanged(state, status.host, error), status.rank)

    async def show_silence(self, stop: StopRequest) -> None:
        """Show where the ranks are, until their next output or progress."""
        text = f"No output or progress for {now() - self.last_activity:.0f} s."
        places = await self.locate_ranks(stop)
        self._shows_silence = True
        self._emit(Notice(f"{text}\n{places}", "status"))

    async def locate_ranks(self, stop: StopRequest) -> str:
        """Ask each rank for its stack. A rank whose native code holds the GIL needs a signal."""
        self._traces.clear()
        for status in self.of.values():
            if not status.exit:
                status.stack = None

        def silent() -> list[Worker]:
            busy = [worker for worker, status in self.of.items() if not status.is_idle]
            return [worker for worker in busy if worker.pid and self.of[worker].stack is None]

        for worker in silent():
            worker.send(said.Where())
        if not await self._group.until(lambda: not silent() or stop.is_urgent, _ANSWER_SECONDS):
            signalled = silent()
            self._group.signal(signalled, "SIGUSR2")
            await self._group.until(lambda: stop.is_urgent, _ANSWER_SECONDS)
            for worker in signalled:
                self._read_traces(worker)
        return hangs.picture(self.statuses)

    def _read_traces(self, worker: Worker) -> None:
        """Take a stack from faulthandler's text, which the first rank of a process receives."""
        status = self.of[worker]
        family = [other for other in self.of if other.process == worker.process]
        trace = self._traces.get(family[0], b"")
        stacks, current_thread = traced_threads(trace, self._group.sources, self._job.path)
        current = stacks.get(current_thread)
        if worker.exit and len(family) == 1 and innermost_own(current or []):
            status.stack = current  # It crashed in a thread that ran the user's code.
        else:
            status.stack = stacks.get(worker.thread) or current or status.stack
        siblings = [other.thread for other in family if other is not worker and other.thread]
        if worker.exit and current_thread in siblings:
            status.is_blameless = True

    def _number(self, worker: Worker, rank: int) -> None:
        status = self.of[worker]
        is_from_device = worker.plan.rank is None
        is_taken = is_from_device and any(other.rank == rank for other in self.of.values())
        if is_taken or not 0 <= rank < len(self.of):
            self._group.host_failure = (
                f"The TPU runtime gave ordinal {rank} to a rank of {len(self.of)}, twice or out of "
                "range. Please report this, with the output of %xla_doctor."
            )
            return
        status.rank = rank
        status.is_numbered = True
        status.is_active = rank in self._job.active
        for message in self._early.pop(worker, ()):
            self._emit(message, rank)

    def _hear(self, worker: Worker, message: Message) -> None:
        status = self.of[worker]
        match message:
            case Output(data):
                self._take_output(worker, data)
            case Pulse(bars, health):
                progress = [bar.done for bar in bars], health.steps
                has_moved = progress != self._progress.get(worker, ([], 0))
                self._progress[worker] = progress
                status.doing = message.doing
                self._pass_on(worker, message, is_activity=has_moved)
            case Logged() | Shown():
                self._pass_on(worker, message, is_activity=True)
            case Profiled():
                self._pass_on(worker, message, is_activity=False)
                self._check_speed(message)
            case TraceFile():
                self.recorder.whole.write_trace(message, self.recorder.index)
            case Notice():
                self._emit(message)
            case Chunk(data):
                status.incoming += data
                self.last_activity = now()
            case said.Digest() | said.Observed():
                self._compare(status.rank, message)
            case said.Suspicion():
                for warning in self._comparisons.add_suspicion(status.rank, message):
                    self._emit(warning)
            case Diagnostics(lines):
                self.recorder.debug(lines, f"rank {status.rank}" if status.rank >= 0 else "a rank")
            case _:
                self._change(worker, status, message)
                self._group.wake()

    def _compare(self, rank: int, message: said.Digest | said.Observed) -> None:
        if isinstance(message, said.Digest):
            warnings = self._comparisons.add_batch(rank, message)
        else:
            warnings = self._comparisons.add(rank, message)
        for warning in warnings:
            self._emit(warning)

    def _check_speed(self, latest: Profiled) -> None:
        run = self.recorder.whole.run
        if latest.seconds < self._speed_due:
            return
        self._speed_due = latest.seconds + 1
        if any(
            notice.name in (mistakes.SLOW.name, mistakes.RECOMPILES.name) for notice in run.notices
        ):
            return
        main = profile.main_avoidable(profile.findings([run.attempts[self.recorder.index].reports]))
        if main and main[1] > 1 / 3:
            finding, share = main
            self._emit(mistakes.SLOW.warning(**vars(finding) | {"share": share, "run": run.id}))

    def _take_output(self, worker: Worker, data: bytes) -> None:
        """Drop the backend's startup lines. The newline of such a line may arrive on its own."""
        if self._startup_lines:
            if worker in self._within_line:
                _, newline, data = data.partition(b"\n")
                if newline:
                    self._within_line.remove(worker)
            if self._startup_lines.match(data.rpartition(b"\n")[2]):
                self._within_line.add(worker)
            data = self._startup_lines.sub(b"", data)
        if data:
            status = self.of[worker]
            status.tail = (status.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            self._pass_on(worker, Output(data), is_activity=True)

    def _pass_on(self, worker: Worker, message: Message, *, is_activity: bool) -> None:
        if is_activity:
            self.last_activity = now()
            if self._shows_silence:
                self._shows_silence = False
                self._emit(Notice("", "status"))
        if self.of[worker].rank < 0:
            self._early.setdefault(worker, []).append(message)
        else:
            self._emit(message, self.of[worker].rank)

    def _change(self, worker: Worker, status: RankStatus, message: Message) -> None:
        """Take a message that the supervisor may be waiting for."""
        match message:
            case said.Opened(rank) if status.rank < 0:
                self._number(worker, rank)
            case said.Reached(stage):
                self._note_stage(worker, stage)
            case said.Waiting():
                self._note_wait(status, message)
            case said.Finished():
                status.finished = message
                status.take_results(message.names)
                self.show(status, RankState.DONE)
            case said.Failed():
                status.failed = message
                status.incoming = bytearray()
                self._note_fault(status)
            case said.PatchFailed():
                self._note_failed_patch(status, message)
            case Traced(data):
                self._traces[worker] = self._traces.get(worker, b"")[-_TRACE_BYTES:] + data
            case Exited():
                status.exit = message
                status.is_blameless = status.is_signalled
                if not status.has_left:
                    self._read_traces(worker)
                    self._note_fault(status)
                self.prompts.release(status.rank)
            case said.Prompt():
                self._ask_user(worker, message)
            case said.YieldInput(text):
                self.prompts.release(status.rank, text)
                self._show_unless_ended(status, RankState.RUNNING)
                self.last_activity = now()
            case _:
                status.update(message)

    def _note_stage(self, worker: Worker, stage: Stage) -> None:
        self.of[worker].stage = stage
        if stage is Stage.LOADING:
            self.on_loading(worker)
        elif stage is Stage.RUNNING:
            self.show(self.of[worker], RankState.RUNNING)
            if all(status.stage in (Stage.RUNNING, Stage.RETURNING) for status in self.of.values()):
                self._on_loaded()

    def _note_wait(self, status: RankStatus, wait: said.Waiting) -> None:
        status.waiting = wait if wait.group else None
        if not status.waiting:
            self._show_unless_ended(status, RankState.RUNNING)
        elif status.collective:
            self._show_unless_ended(status, RankState.WAITING)

    def _note_failed_patch(self, status: RankStatus, failure: said.PatchFailed) -> None:
        if failure.is_required:
            status.refusal = status.refusal or failure.text
        if failure not in self._failed_patches:
            self._failed_patches.append(failure)
            if not failure.is_required:
                self._emit(Notice(failure.text, "note" if failure.is_untested else "warning"))

    def _ask_user(self, worker: Worker, prompt: said.Prompt) -> None:
        status = self.of[worker]
        loop = asyncio.get_running_loop()

        def answer(line: str, refusal: str) -> None:
            reply = said.Answer(prompt.ticket, refusal, line.encode(errors="replace"))
            loop.call_soon_threadsafe(worker.send, reply)

        self._show_unless_ended(status, RankState.PAUSED)
        self.prompts.ask(Question(status.rank, prompt.text, prompt.prompt, prompt.secret, answer))

    def _show_unless_ended(self, status: RankStatus, state: RankState) -> None:
        if not (status.finished or status.failed):
            self.show(status, state)

    def _note_fault(self, status: RankStatus) -> None:
        if status.is_faulty and status.fault_time is None:
            status.fault_time = now()
            self.prompts.admit(newcomers=False)
