"""Turns the ranks' messages into statuses, for the supervisor, and into events, for the Run."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from xla_magic.controller import event_loop
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.rank_status import RankStatus, traced_threads
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol import ranks as said
from xla_magic.protocol.events import Logged, Notice, Output, Pulse, RankChanged, RankState, Shown
from xla_magic.protocol.hosts import Chunk, Exited, Traced
from xla_magic.protocol.wire import Message
from xla_magic.worker.stacks import innermost_own

Emit = Callable[[Message, int | None], None]
_TAIL_BYTES = 4096


class RankTracker:
    def __init__(
        self, group: WorkerGroup, active: list[int], path: str, emit: Emit, prompts: PromptQueue
    ) -> None:
        self._group, self._path, self._emit, self._prompts = group, path, emit, prompts
        self._active = set(active)
        self._names_hosts = len(group.links) > 1 or not group.links[0].transport.is_local
        self.of = {
            worker: RankStatus(-1, False, worker.link.transport.name * self._names_hosts)
            for worker in group.workers
        }
        self.last_activity = time.monotonic()
        self.last_fault = 0.0
        self.is_quiet = False
        self.on_loading: Callable[[Worker], None] = lambda worker: None
        self._order = itertools.count(1)
        self._early: dict[Worker, list[Message]] = {}
        self._traces: dict[Worker, bytes] = {}
        self._progress: dict[Worker, object] = {}
        self._digests_by: dict[tuple[str, str], dict[int, str]] = {}
        for worker in group.workers:
            if worker.rank is not None:
                self._number(worker, worker.rank)
        group.listen(self._hear)

    @property
    def statuses(self) -> list[RankStatus]:
        return sorted(self.of.values(), key=lambda one: one.rank)

    def number_the_rest(self) -> None:
        """Give a log to each worker whose device never told it its rank."""
        unused = sorted(set(range(len(self.of))) - {one.rank for one in self.of.values()})
        for worker, status in self.of.items():
            if status.rank < 0:
                self._number(worker, unused.pop(0))
                status.is_numbered = False

    def show(self, status: RankStatus, state: RankState) -> None:
        if status.is_active and status.rank >= 0:
            self._emit(RankChanged(state, status.host), status.rank)

    def read_traces(self, worker: Worker) -> None:
        """Take a stack from faulthandler's text, which the first rank of a process receives."""
        family = [one for one in self.of if one.link is worker.link and one.plan is worker.plan]
        threads = traced_threads(self._traces.get(family[0], b""), self._group.sources, self._path)
        status, running = self.of[worker], threads.get(None)
        own = threads.get(worker.thread) if worker.thread else None
        is_crash = len(family) == 1 and worker.exit and running and innermost_own(running)
        status.stack = running if is_crash else own or running or status.stack
        others = [threads.get(one.thread) for one in family if one is not worker and one.thread]
        if worker.exit and running is not None and any(running is other for other in others):
            status.is_blameless = True

    def forget_stacks(self) -> None:
        self._traces.clear()
        for status in self.of.values():
            status.stack = status.stack if status.exit else None

    def _number(self, worker: Worker, rank: int) -> None:
        status = self.of[worker]
        is_taken = (
            any(one.rank == rank for one in self.of.values()) if worker.plan.rank is None else False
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
                status.tail = (status.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                self._pass_on(worker, message, is_activity=True)
            case Pulse(bars, health):
                progress = [bar.done for bar in bars], health.steps
                moved = progress != self._progress.get(worker, ([], 0))
                self._progress[worker] = progress
                self._pass_on(worker, message, is_activity=moved)
            case Logged() | Shown():
                self._pass_on(worker, message, is_activity=True)
            case Notice():
                self._emit(message, None)
            case Chunk(data):
                status.results += data
                self.last_activity = time.monotonic()
            case said.Digest():
                self._compare(status, message)
            case _:
                self._change(worker, status, message)
                self._group.wake()

    def _pass_on(self, worker: Worker, message: Message, *, is_activity: bool) -> None:
        if is_activity:
            self.last_activity = time.monotonic()
            if self.is_quiet:
                self.is_quiet = False
                self._emit(Notice("", "status"), None)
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
                if stage == "loading":
                    self.on_loading(worker)
                elif stage == "running":
                    self.show(status, "running")
            case said.Waiting(group, _, operation):
                status.waiting = message if group else None
                if not (status.finished or status.failed) and (operation or not group):
                    self.show(status, "waiting" if group else "running")
            case said.Finished():
                status.finished = message
                self.show(status, "done")
            case said.Failed():
                status.failed = message
                self._note_fault(status)
            case said.Idle(rebound):
                status.rebound = rebound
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
                self._prompts.release(status.rank)
            case said.Prompt(ticket, text, prompt, secret):

                def answer(line: str, refusal: str) -> None:
                    reply = said.Answer(ticket, refusal, line.encode(errors="replace"))
                    event_loop.call(lambda: worker.send(reply))

                self._prompts.ask(Question(status.rank, text, prompt, secret, answer))
            case said.YieldInput(text):
                self._prompts.release(status.rank, text)
                self.last_activity = time.monotonic()

    def _note_fault(self, status: RankStatus) -> None:
        if status.is_faulty and not status.order:
            status.order = next(self._order)
            self.last_fault = time.monotonic()
            self._prompts.admit(newcomers=False)

    def _compare(self, status: RankStatus, digest: said.Digest) -> None:
        digests = self._digests_by.setdefault((digest.kind, digest.name), {})
        digests.setdefault(status.rank, digest.digest)
        if len(digests) < len(self._active):
            return
        are_same = len(set(digests.values())) == 1
        if digest.kind == "loader" and are_same:
            text = (
                f"Every rank reads the same batches ({digest.name}), so they repeat each other's "
                "work. Give the DataLoader sampler=DistributedSampler(data, world_size, rank)."
            )
        elif digest.kind == "model" and not are_same:
            text = (
                f"`{digest.name}` differs between the ranks, and --out returns only rank "
                f"{min(digests)}'s. Use xm.optimizer_step(optimizer) or DDP, not a plain "
                "optimizer.step(). For FSDP shards, use --gather."
            )
        else:
            return
        self._emit(Notice(text), None)
