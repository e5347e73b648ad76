"""Turns the ranks' messages into standings, for the supervisor, and into events, for the Run."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from xla_magic.controller import event_loop as hub
from xla_magic.controller.prompt_queue import Desk, Question
from xla_magic.controller.rank_status import Standing, traced_threads
from xla_magic.controller.worker_group import Member, Team
from xla_magic.protocol import ranks as said
from xla_magic.protocol.events import Logged, Notice, Output, Pulse, RankChanged, RankState, Shown
from xla_magic.protocol.hosts import Chunk, Exited, Traced
from xla_magic.protocol.wire import Message
from xla_magic.worker.stacks import innermost_own

Emit = Callable[[Message, int | None], None]
_TAIL_BYTES = 4096


class Roll:
    def __init__(self, team: Team, active: list[int], path: str, emit: Emit, desk: Desk) -> None:
        self._team, self._path, self._emit, self._desk = team, path, emit, desk
        self._active = set(active)
        self._names_hosts = len(team.links) > 1 or not team.links[0].route.is_local
        self.of = {
            member: Standing(-1, False, member.link.route.name * self._names_hosts)
            for member in team.members
        }
        self.last_activity = time.monotonic()
        self.last_fault = 0.0
        self.is_quiet = False
        self.on_loading: Callable[[Member], None] = lambda member: None
        self._order = itertools.count(1)
        self._early: dict[Member, list[Message]] = {}
        self._traces: dict[Member, bytes] = {}
        self._progress: dict[Member, object] = {}
        self._clues: dict[tuple[str, str], dict[int, str]] = {}
        for member in team.members:
            if member.rank is not None:
                self._number(member, member.rank)
        team.listen(self._hear)

    @property
    def standings(self) -> list[Standing]:
        return sorted(self.of.values(), key=lambda one: one.rank)

    def number_the_rest(self) -> None:
        """Give a log to each member whose device never told it its rank."""
        unused = sorted(set(range(len(self.of))) - {one.rank for one in self.of.values()})
        for member, standing in self.of.items():
            if standing.rank < 0:
                self._number(member, unused.pop(0))
                standing.is_numbered = False

    def show(self, standing: Standing, state: RankState) -> None:
        if standing.is_active and standing.rank >= 0:
            self._emit(RankChanged(state, standing.host), standing.rank)

    def read_traces(self, member: Member) -> None:
        """Take a stack from faulthandler's text, which the first rank of a process receives."""
        family = [one for one in self.of if one.link is member.link and one.plan is member.plan]
        threads = traced_threads(self._traces.get(family[0], b""), self._team.sources, self._path)
        standing, running = self.of[member], threads.get(None)
        own = threads.get(member.thread) if member.thread else None
        is_crash = len(family) == 1 and member.exit and running and innermost_own(running)
        standing.stack = running if is_crash else own or running or standing.stack
        others = [threads.get(one.thread) for one in family if one is not member and one.thread]
        if member.exit and running is not None and any(running is other for other in others):
            standing.is_blameless = True

    def forget_stacks(self) -> None:
        self._traces.clear()
        for standing in self.of.values():
            standing.stack = standing.stack if standing.exit else None

    def _number(self, member: Member, rank: int) -> None:
        standing = self.of[member]
        is_taken = (
            any(one.rank == rank for one in self.of.values()) if member.plan.rank is None else False
        )
        if is_taken or not 0 <= rank < len(self.of):
            self._team.mishap = (
                f"The TPU runtime gave ordinal {rank} to a rank of {len(self.of)}, twice or out of "
                "range. Please report this, with the output of %xla_doctor."
            )
            return
        standing.rank, standing.is_numbered = rank, True
        standing.is_active = rank in self._active
        for message in self._early.pop(member, ()):
            self._emit(message, rank)

    def _hear(self, member: Member, message: Message) -> None:
        standing = self.of[member]
        match message:
            case Output(data):
                standing.tail = (standing.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
                self._pass_on(member, message, is_activity=True)
            case Pulse(bars, health):
                progress = [bar.done for bar in bars], health.steps
                moved = progress != self._progress.get(member, ([], 0))
                self._progress[member] = progress
                self._pass_on(member, message, is_activity=moved)
            case Logged() | Shown():
                self._pass_on(member, message, is_activity=True)
            case Notice():
                self._emit(message, None)
            case Chunk(data):
                standing.results += data
                self.last_activity = time.monotonic()
            case said.Clue():
                self._compare(standing, message)
            case _:
                self._change(member, standing, message)
                self._team.wake()

    def _pass_on(self, member: Member, message: Message, *, is_activity: bool) -> None:
        if is_activity:
            self.last_activity = time.monotonic()
            if self.is_quiet:
                self.is_quiet = False
                self._emit(Notice("", "status"), None)
        if self.of[member].rank < 0:
            self._early.setdefault(member, []).append(message)
        else:
            self._emit(message, self.of[member].rank)

    def _change(self, member: Member, standing: Standing, message: Message) -> None:
        match message:
            case said.Opened(rank) if standing.rank < 0:
                self._number(member, rank)
            case said.Reached(stage):
                standing.stage = stage
                if stage == "loading":
                    self.on_loading(member)
                elif stage == "running":
                    self.show(standing, "running")
            case said.Waiting(group, _, operation):
                standing.waiting = message if group else None
                if not (standing.finished or standing.failed) and (operation or not group):
                    self.show(standing, "waiting" if group else "running")
            case said.Finished():
                standing.finished = message
                self.show(standing, "done")
            case said.Failed():
                standing.failed = message
                self._note_fault(standing)
            case said.Rested(rebound):
                standing.rested = rebound
            case said.Leaving():
                standing.has_left = True
            case said.Stack(places):
                standing.stack = places
            case Traced(data):
                self._traces[member] = self._traces.get(member, b"")[-(1 << 18) :] + data
            case Exited():
                standing.exit = message
                standing.is_blameless = standing.is_signalled
                if not standing.has_left:
                    self.read_traces(member)
                    self._note_fault(standing)
                self._desk.release(standing.rank)
            case said.Prompt(ticket, text, prompt, secret):

                def answer(line: str, refusal: str) -> None:
                    reply = said.Answer(ticket, refusal, line.encode(errors="replace"))
                    hub.call(lambda: member.send(reply))

                self._desk.ask(Question(standing.rank, text, prompt, secret, answer))
            case said.YieldInput(text):
                self._desk.release(standing.rank, text)
                self.last_activity = time.monotonic()

    def _note_fault(self, standing: Standing) -> None:
        if standing.is_faulty and not standing.order:
            standing.order = next(self._order)
            self.last_fault = time.monotonic()
            self._desk.admit(newcomers=False)

    def _compare(self, standing: Standing, clue: said.Clue) -> None:
        digests = self._clues.setdefault((clue.kind, clue.name), {})
        digests.setdefault(standing.rank, clue.digest)
        if len(digests) < len(self._active):
            return
        are_same = len(set(digests.values())) == 1
        if clue.kind == "loader" and are_same:
            text = (
                f"Every rank reads the same batches ({clue.name}), so they repeat each other's "
                "work. Give the DataLoader sampler=DistributedSampler(data, world_size, rank)."
            )
        elif clue.kind == "model" and not are_same:
            text = (
                f"`{clue.name}` differs between the ranks, and --out returns only rank "
                f"{min(digests)}'s. Use xm.optimizer_step(optimizer) or DDP, not a plain "
                "optimizer.step(). For FSDP shards, use --gather."
            )
        else:
            return
        self._emit(Notice(text), None)
