"""All that a kernel remembers between cells: its runs, its kept ranks and its links to hosts."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from xla_magic import settings, system
from xla_magic.backends.request import DeviceRequest
from xla_magic.client import description, environment, resuming
from xla_magic.client.handle import Deliveries, Handle
from xla_magic.client.kept import KeptRanks, Statements
from xla_magic.client.known_runs import KnownRuns, StoredRun
from xla_magic.client.launches import Launch, Launches
from xla_magic.client.own_run import OwnRun
from xla_magic.client.prepare import Prepared, gathers, labels, prepare
from xla_magic.controller import placement
from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts import detaching
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.detaching import Mirror
from xla_magic.controller.placement import Placement
from xla_magic.controller.resources import Resources
from xla_magic.controller.spec import PlacementRequest
from xla_magic.controller.worker_group import KEPT_STATE_GONE
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.state.code.program import Program
from xla_magic.state.kept import SyncState
from xla_magic.state.modules.sending import Imports
from xla_magic.store import folders
from xla_magic.store.run import Run


class Session:
    def __init__(self, resources: Resources | None = None) -> None:
        self.resources = resources or Resources()
        self.loop = EventLoop()
        self.runs = KnownRuns(self._mirror)
        self.imports, self.launches = Imports(), Launches()
        self.watched: dict[str, Any] | None = None
        """The namespace whose statements are read for resets while ranks are kept."""
        self.statements = Statements(lambda: self.kept.sync_state if self.kept else None)
        self._deliveries: Deliveries = {}
        self._packing = threading.Lock()
        self._kept: KeptRanks | None = None
        self._env_at_start = system.environment_at_start()

    @property
    def kept(self) -> KeptRanks | None:
        if self._kept and self._kept.holder.is_gone:
            self._kept = None
        return self._kept

    def submit(self, program: Program, options: Options) -> Handle:
        """Start a run, or refuse it with UsageError."""
        self.imports.log.start()
        kept, earlier = self._kept_for(options), self._earlier(program, options)
        self.statements.launching()
        if kept:
            request = self.request(
                kept.options.hosts, kept.options.devices, kept.env | options.overrides
            )
            hosts = self.loop.wait(placement.reach(self.resources.connections, request))
            place = Placement(hosts, kept.layout)
        else:
            overrides = {**program.environment, **options.overrides}
            request = self.request(options.hosts, options.devices, overrides)
            place = self._place(request, options)
        is_first = not (kept and kept.holder.group)
        if options.keep and not kept:
            sync_state = SyncState(program.namespace)
            sync_state.writes.is_complete = self.watched is program.namespace
            has_monitor = settings.has_monitor(request.environment.env)
            kept = KeptRanks(options, place.layout, sync_state, {**request.overrides}, has_monitor)
        state = kept.sync_state if kept else None
        with self._packing:
            prepared = prepare(
                program,
                options,
                request,
                place,
                self.imports,
                self.launches,
                state,
                is_first=is_first,
                earlier=earlier,
            )
        if options.detach:
            handle = self.runs.last = self._detach(prepared, place, options)
            handle.note_launch(program.namespace, self._deliveries)
            self._remember(handle.run, program, options, prepared, None)
            return handle
        try:
            if kept:
                kept.note_launch(program, options, prepared.packed)
                self._kept = kept
            handle = OwnRun(self.loop, self.resources, program, options, prepared, place, kept)
            handle.note_launch(program.namespace, self._deliveries)
        except BaseException:
            prepared.files.close()
            raise
        self._remember(handle.run, program, options, prepared, kept)
        if kept:
            kept.runs.append(handle.run.id)
        self.runs.add(handle)
        return handle

    def request(
        self,
        hosts: str = "auto",
        devices: DeviceRequest | None = None,
        overrides: Mapping[str, str] | None = None,
    ) -> PlacementRequest:
        """With the notebook's environment as it is now."""
        notebook = environment.capture()
        forwarded = environment.for_other_hosts(notebook, self._env_at_start)
        devices = devices or DeviceRequest()
        request = PlacementRequest(notebook, hosts, devices, dict(overrides or {}), forwarded)
        settings.check(notebook.env)
        settings.check(request.environment.env)
        return request

    def reach(self, hosts: str) -> list[ReadyHost]:
        return self.loop.wait(placement.reach(self.resources.connections, self.request(hosts)))

    def warm_up(self, modules: Iterable[str], *, wait: bool = False) -> None:
        """Have this machine's fork server import these modules ahead of the next run."""
        warming = placement.warm_up(self.resources.connections, self.request(), modules)
        if wait:
            self.loop.wait(warming)
        else:
            self.loop.submit(warming)

    def last_run(self) -> Run | None:
        if self.runs.last:
            return self.runs.last.run
        return self.runs.newest_stored(description.notebook(self.watched) if self.watched else "")

    def stop(self, *, spares_detached: bool = False) -> list[str]:
        """Stop the running runs and free the kept ranks. Says what it ended."""
        handles = self.runs.unjoined if spares_detached else self.runs.joinable()
        running = [
            own for own in handles if own.is_running and not (spares_detached and own.is_detached)
        ]
        for handle in running:
            handle.request_stop()
        for handle in running:
            handle.wait_until_ended()
            handle.join()
        freed = self._free_kept()
        return [f"run {handle.run.id}" for handle in running] + (
            [freed.describe()] if freed else []
        )

    def stop_kept(self, run: str) -> str:
        """Free the kept ranks, if this run has ended and was one of theirs. Says what it freed."""
        is_busy = any(
            isinstance(own, OwnRun) and own.kept and own.is_running for own in self.runs.unjoined
        )
        freed = self._free_kept() if self.kept and run in self.kept.runs and not is_busy else None
        return freed.describe() if freed else ""

    def close(self) -> None:
        """End all of our processes, but for detached runs. The session can be used again."""
        self.stop(spares_detached=True)
        self.loop.call(self.resources.close)
        self.launches.clear()

    def _remember(
        self,
        run: Run,
        program: Program,
        options: Options,
        prepared: Prepared,
        kept: KeptRanks | None,
    ) -> None:
        source, flags = (program.cell.source, program.cell.flags) if program.cell else ("", 0)
        inputs, prepared.inputs = prepared.inputs, None
        launch = Launch(
            source, flags, description.flags(options), inputs, [*kept.runs] if kept else ()
        )
        with self._packing:
            self.launches.add(run.id, launch)

    def _mirror(self, directory: Path, remote: folders.Remote) -> Mirror:
        request = functools.partial(self.request, remote.hosts)
        return Mirror(directory, remote, self.loop, self.resources.connections, request)

    def _detach(self, prepared: Prepared, place: Placement, options: Options) -> Handle:
        spec, packed = prepared.spec, prepared.packed
        with prepared.files:
            directory = Path(self.loop.wait(detaching.start(spec, place.hosts)))
        if detaching.is_remote(place.hosts):
            cwd = spec.placement.notebook.cwd
            directory = folders.create_copy(
                folders.Remote(options.hosts, str(directory), cwd, [*spec.fetch])
            )
        if prepared.earlier:
            prepared.earlier.carry_over(directory)
        handle = self.runs.open_handle(directory)
        if not isinstance(handle, StoredRun):
            raise UsageError(f"The run was detached, but its folder {directory} cannot be read.")
        handle.display, handle.originals = options.display, packed.originals
        handle.uses_tpu = place.layout.first.device == "tpu"
        for token, definition in packed.definitions.items():
            handle.definitions.add(token, definition)
        return handle

    def _earlier(self, program: Program, options: Options) -> resuming.Earlier | None:
        if not options.resume:
            return None
        runs = self.runs.newest_first()
        if is_named := isinstance(options.resume, str):
            runs = filter(None, [self.runs.open(self.runs.find(str(options.resume)))])
        names = [*options.out, *gathers(program, options)]
        return resuming.find(
            runs, labels(options), names, is_named=is_named, needs_files=options.detach
        )

    def _free_kept(self) -> KeptRanks | None:
        kept, self._kept = self.kept, None
        if kept:
            self.loop.wait(kept.holder.dismiss())
        return kept

    def _kept_for(self, options: Options) -> KeptRanks | None:
        """The kept ranks that this cell continues in."""
        kept_runs = [own for own in self.runs.unjoined if isinstance(own, OwnRun) and own.kept]
        is_busy = any(handle.is_running for handle in kept_runs)
        if options.keep and is_busy:
            wait = f"%xla_wait {kept_runs[-1].run.id}"
            raise UsageError(f"The kept ranks are busy with a background run. {wait} joins it.")
        for handle in kept_runs:
            handle.note_end()
        if self.kept and not is_busy and (loss := self.kept.loss()):
            self._free_kept()
            if options.keep:
                raise UsageError(f"{loss} {KEPT_STATE_GONE}")
        if options.ranks is not None and not self.kept:
            raise UsageError(
                "--ranks picks among kept ranks, and none are kept. Run a --keep cell first."
            )
        if not (options.keep and self.kept):
            return None
        self.kept.check(options)
        return self.kept

    def _place(self, request: PlacementRequest, options: Options) -> Placement:
        """Kept and detached ranks share the TPU with none. A cell does not wait for its turn."""
        running = [own for own in self.runs.unjoined if own.is_running and own.uses_tpu]
        is_alone = options.keep or options.detach
        loners = [
            own for own in running if own.is_detached or is_alone or getattr(own, "kept", None)
        ]
        may_wait = options.background or threading.current_thread() is not threading.main_thread()
        if_none_is_free = "" if may_wait else self._who_has_the_tpu(running)
        connections, pool = self.resources.connections, self.resources.devices
        refusal = self._who_has_the_tpu(loners)
        return self.loop.wait(placement.place(connections, request, refusal, pool, if_none_is_free))

    def _who_has_the_tpu(self, running: list[Handle]) -> str:
        for own in running:
            kind = "the detached" if own.is_detached else "a background"
            return (
                f"The TPU is in use by {kind} run {own.run.id}. %xla_wait {own.run.id} joins it, "
                f"and %xla_stop {own.run.id} ends it."
            )
        if self.kept and self.kept.layout.first.device == "tpu":
            return (
                f"The TPU is in use by {self.kept.describe()}. Add --keep to continue in them, or "
                f"free them with {self.kept.stop_command}."
            )
        return ""


_current = Session()


def current() -> Session:
    """This process's session, which the magics and the Python API share."""
    return _current


def _leave_to_parent() -> None:
    """A fork has no event loop, and must not keep its parent's agents and locks alive."""
    global _current
    _current.resources.disown()
    _current = Session()


os.register_at_fork(after_in_child=_leave_to_parent)
