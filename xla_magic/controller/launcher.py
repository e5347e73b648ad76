"""Starts a run's attempts: it gets each one's ranks, jobs and ports, and outlasts busy chips."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xla_magic import settings
from xla_magic.backends.layout import Slot
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.attempt.supervisor import Supervisor
from xla_magic.controller.event_loop import now
from xla_magic.controller.hosts import transfers
from xla_magic.controller.outcome import Outcome, StopRequest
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
class AttemptPlan:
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
    stop: StopRequest
    kept: KeptGroup | None
    on_loaded: Callable[[], None]

    def __post_init__(self) -> None:
        self.ranks = list(self.spec.ranks or range(self.placement.layout.first.world_size))
        self.has_used_ranks = False
        self.live: dict[WorkerGroup, set[tuple[int, int]]] = {}
        """The groups at work, each with the ports that it has on each host."""
        self._path = str(self.recorder.run.directory / folders.MODULE)
        self._payloads: Sequence[str] = ()
        """Where each host has the pickled variables."""
        self._module_folders: Sequence[str] = ()

    async def send_inputs(self, placement: Placement, held: contextlib.ExitStack) -> None:
        """Use these hosts from now on. The variables stay on them until `held` closes."""
        self.placement = placement
        carried = await transfers.carry_modules(placement.hosts, self.spec.carried_modules)
        self._payloads = await transfers.hold(placement.hosts, self.spec.payload, held)
        self._module_folders = carried

    async def run(self, attempt: AttemptPlan) -> Outcome:
        """Run the attempt, and again if its chips are busy, as they can be after a kill."""
        patience = settings.BUSY_SECONDS.get(self.spec.placement.environment.env)
        deadline = now() + patience
        while True:
            outcome = await self._run_either_way(attempt)
            if outcome.cause is not Cause.CHIPS_BUSY or now() > deadline or self.stop.is_set:
                return outcome
            why = f"The TPU is busy, with no owner in sight. Trying again for up to {patience:g} s."
            self._restart_ranks(attempt, why)
            await self.stop.until(lambda: self.stop.is_set, _BUSY_PAUSE_SECONDS)

    async def _run_either_way(self, attempt: AttemptPlan) -> Outcome:
        """If libtpu rejects the chips' mesh, try it turned, and start with that from then on."""
        is_turned = self.resources.turns_chips
        outcome = await self._run_once(attempt, is_turned)
        has_other_way = outcome.cause is Cause.MESH and attempt.slot.layout.alternative
        if not has_other_way or self.stop.is_set:
            return outcome
        why = "libtpu rejected the two chips' orientation, so the other one is used."
        self._restart_ranks(attempt, why)
        outcome = await self._run_once(attempt, not is_turned)
        if outcome.cause is not Cause.MESH:
            self.resources.turns_chips = not is_turned
        return outcome

    def _restart_ranks(self, attempt: AttemptPlan, why: str) -> None:
        for rank in self.ranks:
            attempt.recorder.emit(RankChanged(RankState.STARTING), rank)
        self.recorder.emit(Notice(why, "note"))

    async def _run_once(self, attempt: AttemptPlan, is_turned: bool) -> Outcome:
        spec = self.spec
        hosts = [self.placement.hosts[index] for index in attempt.slot.hosts]
        starts = self.placement.starts(attempt.slot, spec.preloads, self._module_folders, is_turned)
        jobs = self._jobs(attempt, [start.warm.environment for start in starts])
        group = self.kept.group if self.kept else None
        if not (group and group.master):  # Kept ranks that never got a job have been dismissed.
            group = WorkerGroup([host.link for host in hosts], starts)
        self.has_used_ranks = True
        if self.kept:
            self.kept.group = group
            self.kept.hosts = self.placement.hosts
        group.sources |= spec.sources
        if spec.cell:
            group.sources[self._path] = spec.cell
        turn = self._take_ports(group, attempt)
        ports = [host.facts.ports[-1 - turn] for host in hosts]
        told = self.resources.failed_patches
        tracker = RankTracker(group, jobs[0], attempt.recorder, self.prompts, told, self.on_loaded)
        outcome = await Supervisor(spec, group, tracker, jobs, ports, self.stop).run()
        del self.live[group]
        return outcome

    def _jobs(self, attempt: AttemptPlan, environments: Sequence[Environment]) -> list[Job]:
        spec = self.spec
        shared = shared_fields(spec, Job)
        del shared["payload"], shared["pinned_modules"]  # Each host has its own.
        return [
            Job(
                **shared,
                run=self.recorder.run.id,
                path=self._path,
                payload=self._payloads[host],
                pinned_modules=spec.pinned_modules if self.placement.hosts[host].is_local else "",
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

    def _take_ports(self, group: WorkerGroup, attempt: AttemptPlan) -> int:
        """Return an index into each host's list of ports that no live group uses on those hosts."""
        taken = set().union(*self.live.values())
        for offset in range(1, STORE_PORTS + 1):
            turn = (attempt.recorder.index + offset) % STORE_PORTS
            ports = {(host, turn) for host in attempt.slot.hosts}
            if ports.isdisjoint(taken):
                self.live[group] = ports
                return turn
        raise RuntimeError("Every port for torch.distributed's store is in use.")
