"""Starts a run's attempts: it gets each one's ranks, jobs and ports, and outlasts busy chips."""

import asyncio
import contextlib
from typing import Any

from xla_magic import settings
from xla_magic.backends.layout import Slot
from xla_magic.controller.attempt.rank_tracker import RankTracker
from xla_magic.controller.attempt.supervisor import Supervisor
from xla_magic.controller.event_loop import now, until
from xla_magic.controller.hosts import transfers
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.placement import warm_order
from xla_magic.controller.resources import RunContext
from xla_magic.controller.worker_group import WorkerGroup
from xla_magic.protocol.events import AttemptBegan, Cause, Notice, RankChanged, RankState
from xla_magic.protocol.hosts import STORE_PORTS, Start
from xla_magic.protocol.messages import shared_fields
from xla_magic.protocol.ranks import Job
from xla_magic.protocol.wire import EVERY_SLOT
from xla_magic.store import folders

_BUSY_PAUSE_SECONDS = 1.5


class Launcher:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._path = str(context.recorder.run.directory / folders.MODULE)
        self._inputs: list[tuple[str, str]] = []
        """For each host, the paths of the variables and of the user's modules."""
        self._ports: dict[Link, list[int]] = {}
        """For each host, the free ports for torch's store, the longest unused first."""
        self.has_used_ranks = False

    async def send_inputs(self, held: contextlib.ExitStack) -> None:
        """Get the placement's hosts ready. The variables stay on them until `held` closes."""
        spec = self._context.spec
        hosts = self._context.placement.hosts
        self._ports |= {host.link: host.facts.ports[-STORE_PORTS:] for host in hosts}
        self._inputs = await asyncio.gather(
            *(transfers.send_inputs(host, spec, held) for host in hosts)
        )

    async def run(self, attempt: AttemptBegan, slot: Slot, index: int) -> Outcome:
        """Run the attempt, and again while its chips are busy, as they can be after a kill.

        If libtpu rejects the chips' mesh, try it turned, and start with that from then on.
        `index` is the attempt's place among all of the run's.
        """
        context = self._context
        stop = context.stop_request
        patience = settings.BUSY_SECONDS.get(context.spec.placement.environment.env)
        deadline = now() + patience
        was_turned = is_turned = context.resources.turns_chips
        while True:
            outcome = await self._run_once(attempt, slot, index, is_turned)
            if outcome.cause is not Cause.MESH and is_turned != was_turned:
                context.resources.turns_chips = is_turned
            may_turn = slot.layout.alternative and is_turned == was_turned
            if outcome.cause is Cause.MESH and may_turn and not stop.is_set:
                is_turned = not is_turned
                why = "libtpu rejected the two chips' orientation, so the other one is used."
            elif outcome.cause is Cause.CHIPS_BUSY and now() <= deadline and not stop.is_set:
                why = "The TPU is busy, with no owner in sight. "
                why += f"Trying again for up to {patience:g} s."
            else:
                return outcome
            for rank in attempt.ranks:
                context.recorder.emit(RankChanged(RankState.STARTING), rank, index)
            context.recorder.emit(Notice(why, "note"))
            if outcome.cause is Cause.CHIPS_BUSY:
                await until(lambda: stop.is_set, _BUSY_PAUSE_SECONDS)

    async def _run_once(
        self, attempt: AttemptBegan, slot: Slot, index: int, is_turned: bool
    ) -> Outcome:
        context = self._context
        spec = context.spec
        layout = slot.layout.turned() if is_turned else slot.layout
        starts: dict[Link, Start] = {}
        for number, plans in zip(slot.hosts, layout.processes, strict=True):
            host = context.placement.hosts[number]
            _, module_folder = self._inputs[number]
            warm = warm_order(layout.backend, host.facts, spec.preloads, module_folder)
            starts[host.link] = Start(warm, plans)
        group = self._group(starts)

        def send_jobs() -> None:
            if not group.master:
                first = next(worker for worker in group.workers if worker.rank == 0)
                ports = self._ports[first.link]
                group.master = f"{first.plan.address}:{ports[0]}"
                borrowed.callback(ports.append, ports.pop(0))  # It goes back when the attempt ends.
            for number, start, link in zip(slot.hosts, starts.values(), group.topics, strict=True):
                own: dict[str, Any] = {"payload": self._inputs[number][0]}
                if not link.transport.is_local:
                    own["pinned_modules"] = ""
                job = Job(
                    **shared_fields(spec, Job) | own,
                    run=context.recorder.run.id,
                    path=self._path,
                    environment=start.warm.environment.with_variables(spec.secrets),
                    active=attempt.ranks,
                    attempt=attempt.number,
                    item=attempt.item,
                    item_label=spec.items[attempt.item] if spec.items else "",
                    generation=group.generation,
                    master=group.master,
                    seconds_left=context.stop_request.seconds_left,
                )
                link.send(job, group.topics[link], EVERY_SLOT)

        try:
            with contextlib.ExitStack() as borrowed:
                tracker = RankTracker(context, group, attempt.ranks, index)
                return await Supervisor(tracker, send_jobs).run()
        except Exception:  # Our own fault must leave no rank behind.
            group.close()
            raise
        finally:
            group.listen(None)

    def _group(self, starts: dict[Link, Start]) -> WorkerGroup:
        """Give the kept ranks, or else start new ones."""
        spec = self._context.spec
        kept = self._context.kept
        group = kept.group if kept else None
        if not (group and group.master):  # Kept ranks that never got a job have been dismissed.
            group = WorkerGroup(starts)
        self.has_used_ranks = True
        if kept:
            kept.group = group
            kept.hosts = self._context.placement.hosts
        group.sources |= spec.sources
        if spec.cell:
            group.sources[self._path] = spec.cell
        return group
