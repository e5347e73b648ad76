"""Turns the ranks' messages into statuses, for the supervisor, and into events, for the Run."""

from __future__ import annotations

import asyncio
import itertools
import re
from collections.abc import Callable

from xla_magic.backends import registry
from xla_magic.checks.comparisons import Comparisons
from xla_magic.checks.mistakes import Mistake
from xla_magic.controller.event_loop import now
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.rank_status import RankStatus, traced_threads
from xla_magic.controller.reports import report
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol import ranks as said
from xla_magic.protocol.events import (
    Logged,
    Notice,
    Output,
    Pulse,
    RankChanged,
    RankState,
    Shown,
)
from xla_magic.protocol.hosts import Chunk, Diagnostics, Exited, Traced
from xla_magic.protocol.messages import Message
from xla_magic.protocol.places import innermost_own
from xla_magic.protocol.profiles import Profiled, TraceFile
from xla_magic.protocol.ranks import Job, Stage
from xla_magic.store import profile
from xla_magic.store.recorder import AttemptRecorder

_TAIL_BYTES = 4096
_SECONDS_BEFORE_ADVICE = 10.0


class RankTracker:
    def __init__(
        self,
        group: WorkerGroup,
        job: Job,
        recorder: AttemptRecorder,
        prompts: PromptQueue,
        failed_patches: list[said.PatchFailed],
    ) -> None:
        """`failed_patches` are the notices that the user has had. New ones are added."""
        self.recorder, self.prompts = recorder, prompts
        self._group, self._path, self._emit = group, job.path, recorder.emit
        self._failed_patches = failed_patches
        self._active = set(job.active)
        self._names_hosts = len(group.links) > 1 or not group.links[0].transport.is_local
        self.of = {
            worker: RankStatus(-1, False, worker.link.transport.name * self._names_hosts)
            for worker in group.workers
        }
        self.last_activity = now()
        self.last_fault: float | None = None
        self.refusal = ""
        """Why the ranks must not run the cell: a required patch has failed."""
        self.stop_reason: said.StopReason | None = None
        """Why the ranks have agreed to save and stop."""
        self.how_to_go_on = ""
        self.is_quiet = False
        self.on_loading: Callable[[Worker], None] = lambda worker: None
        self.on_loaded: Callable[[], None] = lambda: None
        self._running, self._speed_due = 0, _SECONDS_BEFORE_ADVICE
        pattern = registry.named(group.workers[0].plan.backend).startup_lines
        self._startup_lines = re.compile(rb"(?m)^(?:%s).*\n?" % pattern) if pattern else None
        self._within_line: set[Worker] = set()
        self._order = itertools.count(1)
        self._early: dict[Worker, list[Message]] = {}
        self._traces: dict[Worker, bytes] = {}
        self._progress: dict[Worker, object] = {}
        self._comparisons = Comparisons(len(job.active))
        prompts.admit(newcomers=True)
        for worker in group.workers:
            if worker.rank is not None:
                self._number(worker, worker.rank)
        group.listen(self._hear)

    @property
    def statuses(self) -> list[RankStatus]:
        return sorted(self.of.values(), key=lambda known: known.rank)

    def number_the_rest(self) -> None:
        """Give a log to each worker whose device never told it its rank."""
        unused = sorted(set(range(len(self.of))) - {known.rank for known in self.of.values()})
        for worker, status in self.of.items():
            if status.rank < 0:
                self._number(worker, unused.pop(0))
                status.is_numbered = False

    def show(self, status: RankStatus, state: RankState) -> None:
        if status.is_active and status.rank >= 0:
            error = report.in_a_line(status) if state is RankState.FAILED else ""
            self._emit(RankChanged(state, status.host, error), status.rank)

    def read_traces(self, worker: Worker) -> None:
        """Take a stack from faulthandler's text, which the first rank of a process receives."""
        family = [other for other in self.of if other.process == worker.process]
        threads = traced_threads(self._traces.get(family[0], b""), self._group.sources, self._path)
        status, running = self.of[worker], threads.get(None)
        own = threads.get(worker.thread) if worker.thread else None
        is_crash = len(family) == 1 and worker.exit and running and innermost_own(running)
        status.stack = running if is_crash else own or running or status.stack
        others = [
            threads.get(sibling.thread)
            for sibling in family
            if sibling is not worker and sibling.thread
        ]
        if worker.exit and running is not None and any(running is other for other in others):
            status.is_blameless = True

    def forget_stacks(self) -> None:
        self._traces.clear()
        for status in self.of.values():
            status.stack = status.stack if status.exit else None

    def _number(self, worker: Worker, rank: int) -> None:
        status = self.of[worker]
        is_taken = (
            any(known.rank == rank for known in self.of.values())
            if worker.plan.rank is None
            else False
        )
        if is_taken or not 0 <= rank < len(self.of):
            self._group.host_failure = (
                f"The TPU runtime gave ordinal {rank} to a rank of {len(self.of)}, twice or out of "
                "range. Please report this, with the output of %xla_doctor."
            )
            return
        status.rank, status.is_numbered = rank, True
        status.is_active = rank in self._active
        for message in self._early.pop(worker, ()):
            self._emit(message, rank)

    def _hear(self, worker: Worker, message: Message) -> None:
        status = self.of[worker]
        match message:
            case Output(data):
                if self._startup_lines:
                    data = self._drop_startup_lines(worker, data)
                    if not data:
                        return
                    message = Output(data)
                status.tail = (status.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                self._pass_on(worker, message, is_activity=True)
            case Pulse(bars, health):
                progress = [bar.done for bar in bars], health.steps
                moved = progress != self._progress.get(worker, ([], 0))
                self._progress[worker], status.doing = progress, message.doing
                self._pass_on(worker, message, is_activity=moved)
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
            case said.Digest():
                for warning in self._comparisons.add_batch(status.rank, message):
                    self._emit(warning)
            case said.Observed():
                for warning in self._comparisons.add(status.rank, message):
                    self._emit(warning)
            case Diagnostics(lines):
                self.recorder.debug(lines, f"rank {status.rank}" if status.rank >= 0 else "a rank")
            case _:
                self._change(worker, status, message)
                self._group.wake()

    def _check_speed(self, latest: Profiled) -> None:
        run = self.recorder.whole.run
        if latest.seconds < self._speed_due:
            return
        self._speed_due = latest.seconds + 1
        has_said = any(own.name in (Mistake.SLOW, Mistake.RECOMPILES) for own in run.notices)
        found = (
            profile.findings([run.attempts[self.recorder.index].reports]) if not has_said else []
        )
        if (main := profile.main_avoidable(found)) and main[1] > 1 / 3:
            own, share = main
            self._emit(
                Mistake.SLOW.warning(
                    f"{share:.0%} of this run's time is avoidable ({own.where}: {own.code}): "
                    f"{own.cause}. {own.fix} %xla_profile {run.id} has more."
                )
            )

    def _drop_startup_lines(self, worker: Worker, data: bytes) -> bytes:
        """Such a line may arrive in two parts, the second of them its newline."""
        assert self._startup_lines
        if worker in self._within_line:
            _, newline, data = data.partition(b"\n")
            if newline:
                self._within_line.remove(worker)
        if self._startup_lines.match(data.rpartition(b"\n")[2]):
            self._within_line.add(worker)
        return self._startup_lines.sub(b"", data)

    def _pass_on(self, worker: Worker, message: Message, *, is_activity: bool) -> None:
        if is_activity:
            self.last_activity = now()
            if self.is_quiet:
                self.is_quiet = False
                self._emit(Notice("", "status"))
        if self.of[worker].rank < 0:
            self._early.setdefault(worker, []).append(message)
        else:
            self._emit(message, self.of[worker].rank)

    def _change(self, worker: Worker, status: RankStatus, message: Message) -> None:
        match message:
            case said.Opened(rank) if status.rank < 0:
                self._number(worker, rank)
            case said.Reached(stage):
                status.stage = stage
                if stage is Stage.LOADING:
                    self.on_loading(worker)
                elif stage is Stage.RUNNING:
                    self.show(status, RankState.RUNNING)
                    self._running += 1
                    if self._running == len(self.of):
                        self.on_loaded()
            case said.Waiting(group, _, operation):
                status.waiting = message if group else None
                if not (status.finished or status.failed) and (operation or not group):
                    self.show(status, RankState.WAITING if group else RankState.RUNNING)
            case said.Finished():
                status.finished = message
                status.take_results(message.names)
                self.show(status, RankState.DONE)
            case said.Failed():
                status.failed, status.incoming = message, bytearray()
                self._note_fault(status)
            case said.Rescued(names):
                status.take_results(names)
            case said.RescuingAside(is_true):
                status.is_rescuing_aside = is_true
            case said.RescueEnded():
                status.has_rescued = True
            case said.Compiling(is_true):
                status.is_compiling = is_true
            case said.CanSave(is_true):
                status.can_save = is_true
            case said.Stopping(reason):
                self.stop_reason = self.stop_reason or reason
            case said.Stopped(text):
                status.can_save, self.how_to_go_on = False, self.how_to_go_on or text
            case said.Idle():
                status.idle = message
            case said.PatchFailed(text, is_required, is_untested):
                if is_required:
                    self.refusal = self.refusal or text
                if message not in self._failed_patches:
                    self._failed_patches.append(message)
                    if not is_required:
                        self._emit(Notice(text, "note") if is_untested else Notice(text))
            case said.Compiled(seconds):
                status.compiled = seconds
            case said.Leaving():
                status.has_left = True
            case said.Stack(places):
                status.stack = places
            case Traced(data):
                self._traces[worker] = self._traces.get(worker, b"")[-(1 << 18) :] + data
            case Exited():
                status.exit = message
                status.is_blameless = status.is_signalled
                if not status.has_left:
                    self.read_traces(worker)
                    self._note_fault(status)
                self.prompts.release(status.rank)
            case said.Prompt(ticket, text, prompt, secret):
                loop = asyncio.get_running_loop()

                def answer(line: str, refusal: str) -> None:
                    reply = said.Answer(ticket, refusal, line.encode(errors="replace"))
                    loop.call_soon_threadsafe(worker.send, reply)

                if not status.failed:
                    self.show(status, RankState.PAUSED)
                self.prompts.ask(Question(status.rank, text, prompt, secret, answer))
            case said.YieldInput(text):
                self.prompts.release(status.rank, text)
                if not (status.failed or status.finished):
                    self.show(status, RankState.RUNNING)
                self.last_activity = now()

    def _note_fault(self, status: RankStatus) -> None:
        if status.is_faulty and not status.order:
            status.order = next(self._order)
            self.last_fault = now()
            self.prompts.admit(newcomers=False)
