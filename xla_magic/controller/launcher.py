"""Starts a run's attempts: it gets each one's ranks, jobs and ports, and outlasts busy chips."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xla_magic import settings
from xla_magic.backends.layout import Slot
from xla_magic.controller import event_loop
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.attempt.supervisor import Supervisor
from xla_magic.controller.hosts import transfers
from xla_magic.controller.outcome import Outcome, StoppableWaiter
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.resources import Resources
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.worker_group import KeptGroup, WorkerGroup
from xla_magic.protocol.events import Cause, Notice, RankChanged, RankState
from xla_magic.protocol.hosts import STORE_PORTS, Environment
from xla_magic.protocol.messages import shared_fields
from xla_magic.protocol.ranks import Job
from xla_magic.store import folders
from xla_magic.store.recorder import AttemptRecorder, Recorder

_BUSY_PAUSE_SECONDS = 1.5


@dataclass(frozen=True)
class Attempt:
    item: int
    number: int
    slot: Slot
    recorder: AttemptRecorder


@dataclass
class Launcher:
    spec: RunSpec
    placement: Placement
    resources: Resources
    recorder: Recorder
    prompts: PromptQueue
    waiter: StoppableWaiter
    kept: KeptGroup | None
    on_loaded: Callable[[], None]

    def __post_init__(self) -> None:
        self.ranks = list(self.spec.ranks or range(self.placement.layout.first.world_size))
        self.deadline: float | None = None
        self.has_used_ranks = False
        self.live: dict[WorkerGroup, set[tuple[int, int]]] = {}
        """The groups at work, each with the ports that it has on each host."""
        self._path = str(self.recorder.run.directory / folders.MODULE)
        self._payloads: Sequence[str] = ()
        self._carried: Sequence[str] = ()
        """By host, where the variables and the user's modules are."""

    async def send_inputs(self, placement: Placement, held: contextlib.ExitStack) -> None:
        """Attempts run on these hosts from now on. The inputs stay there until `held` closes."""
        self.placement, hosts = placement, placement.hosts
        carried = await transfers.carry_modules(hosts, self.spec.carried_modules)
        self._payloads = await transfers.hold(hosts, self.spec.payload, held)
        self._carried = carried

    async def run(self, attempt: Attempt) -> Outcome:
        """Chips can stay busy for a while after a kill, with no owner to be seen."""
        patience = settings.BUSY_SECONDS.get(self.spec.placement.environment.env)
        deadline, stop = event_loop.now() + patience, self.waiter.request
        while True:
            outcome = await self._run_either_way(attempt)
            if outcome.cause is not Cause.CHIPS_BUSY or event_loop.now() > deadline or stop.is_set:
                return outcome
            text = (
                f"The TPU is busy, with no owner in sight. Trying again for up to {patience:g} s."
            )
            self._restart_ranks(attempt, text)
            await self.waiter.until(lambda: stop.is_set, _BUSY_PAUSE_SECONDS)

    async def _run_either_way(self, attempt: Attempt) -> Outcome:
        """If libtpu rejects the chips' mesh, try it turned, and start with that from then on."""
        is_turned = self.resources.turns_chips
        outcome = await self._run_once(attempt, is_turned)
        has_other_way = outcome.cause is Cause.MESH and attempt.slot.layout.alternative
        if not has_other_way or self.waiter.request.is_set:
            return outcome
        self._restart_ranks(
            attempt, "libtpu rejected the two chips' orientation, so the other one is used."
        )
        outcome = await self._run_once(attempt, not is_turned)
        if outcome.cause is not Cause.MESH:
            self.resources.turns_chips = not is_turned
        return outcome

    def _restart_ranks(self, attempt: Attempt, why: str) -> None:
        for rank in self.ranks:
            attempt.recorder.emit(RankChanged(RankState.STARTING), rank)
        self.recorder.emit(Notice(why, "note"))

    async def _run_once(self, attempt: Attempt, is_turned: bool) -> Outcome:
        spec, indices = self.spec, attempt.slot.hosts
        place, carried = self.placement.within(attempt.slot), [self._carried[n] for n in indices]
        starts = place.starts(spec.preloads, carried, is_turned)
        jobs = self._jobs(attempt, [start.warm.environment for start in starts])
        group = self.kept.group if self.kept else None
        if not (group and group.master):  # Kept ranks that never got a job have been dismissed.
            links = [host.link for host in place.hosts]
            group = WorkerGroup(links, starts)
        self.has_used_ranks = True
        if self.kept:
            self.kept.group = group
        group.sources |= spec.sources | ({self._path: spec.cell} if spec.cell else {})
        turn = self._take_ports(group, attempt)
        ports = [host.facts.ports[-1 - turn] for host in place.hosts]
        tracker = RankTracker(
            group, jobs[0], attempt.recorder, self.prompts, self.resources.failed_patches
        )
        if not spec.pinned_modules:  # Then there is no later attempt.
            tracker.on_loaded = self.on_loaded
        stop = self.waiter.request
        outcome = await Supervisor(spec, group, tracker, jobs, ports, stop, self.deadline).run()
        del self.live[group]
        return outcome

    def _jobs(self, attempt: Attempt, environments: Sequence[Environment]) -> list[Job]:
        """One for each of the attempt's hosts."""
        spec, hosts = self.spec, self.placement.hosts
        shared = shared_fields(spec, Job)
        del shared["payload"], shared["pinned_modules"]  # Each host has its own.
        return [
            Job(
                **shared,
                run=self.recorder.run.id,
                path=self._path,
                payload=self._payloads[host],
                pinned_modules=spec.pinned_modules if hosts[host].is_local else "",
                environment=environment.with_variables(spec.secrets),
                active=self.ranks,
                attempt=attempt.number,
                item=attempt.item,
                generation=0,
                master="",
                item_label=spec.items[attempt.item] if spec.items else "",
            )
            for host, environment in zip(attempt.slot.hosts, environments, strict=True)
        ]

    def _take_ports(self, group: WorkerGroup, attempt: Attempt) -> int:
        """Gives their place in each host's list: one that no live group has on those hosts."""
        hosts = attempt.slot.hosts
        taken = {turn for own in self.live.values() for host, turn in own if host in hosts}
        turns = ((attempt.recorder.index + 1 + n) % STORE_PORTS for n in range(STORE_PORTS))
        turn = next(own for own in turns if own not in taken)
        self.live[group] = {(host, turn) for host in hosts}
        return turn
