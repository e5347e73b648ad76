"""All that a kernel remembers between cells: its runs, its kept ranks and its links to hosts."""

import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xla_magic import settings, system
from xla_magic.backends.layout import Slot
from xla_magic.client import description, environment, resuming
from xla_magic.client.handle import Handle
from xla_magic.client.kept import KeptRanks, Statements
from xla_magic.client.known_runs import KnownRuns, StoredRun
from xla_magic.client.launches import Launch, Launches
from xla_magic.client.own_run import OwnRun
from xla_magic.client.prepare import Prepared, gathers, prepare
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
from xla_magic.protocol.hosts import DeviceRequest
from xla_magic.state.code.program import Program
from xla_magic.state.kept import SyncState
from xla_magic.state.modules.sending import Imports
from xla_magic.store import folders
from xla_magic.store.run import Run


class Session:
    def __init__(self) -> None:
        self.resources = Resources()
        self.loop = EventLoop()
        self.runs = KnownRuns(self._mirror)
        self.imports = Imports()
        self.launches = Launches()
        self.watched: dict[str, Any] | None = None
        """The namespace whose statements are read for resets while ranks are kept."""
        self.statements = Statements(lambda: self.kept.sync_state if self.kept else None)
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
        kept = self._kept_for(options)
        if kept and kept.options.data_parallel:
            options = dataclasses.replace(options, data_parallel=True)
        earlier = self._earlier(program, options)
        self.statements.launching()
        if kept:
            overrides = kept.env | options.overrides
            request = self.request(kept.options.hosts, kept.options.devices, overrides)
            hosts = self._reach_again(kept.holder.hosts, request)
            place = Placement(hosts, [Slot(tuple(range(len(hosts))), kept.layout, ())])
        else:
            overrides = {**program.environment, **options.overrides}
            request = self.request(options.hosts, options.devices, overrides)
            place = self._place(request, options)
        if options.keep and not kept:
            sync_state = SyncState(program.namespace)
            sync_state.writes.is_complete = self.watched is program.namespace
            has_monitor = settings.has_monitor(request.environment.env)
            kept = KeptRanks(options, place.layout, sync_state, {**request.overrides}, has_monitor)
        with self._packing:
            prepared = prepare(
                program,
                options,
                request,
                place,
                self.imports,
                self.launches,
                kept.sync_state if kept else None,
                is_first=not (kept and kept.holder.group),
                earlier=earlier,
            )
        try:
            if kept:
                kept.note_launch(program, options, prepared.packed)
                self._kept = kept
            if options.detach:
                handle = self._detach(prepared, place, options)
            else:
                handle = OwnRun(self.loop, self.resources, program, options, prepared, place, kept)
            handle.note_launch(program.namespace, self.runs.deliveries)
        except BaseException:
            prepared.files.close()
            raise
        self._remember(handle.run, program, options, prepared, kept)
        self.runs.add(handle)
        return handle

    def request(
        self,
        hosts: str = "auto",
        devices: DeviceRequest | None = None,
        overrides: Mapping[str, str] | None = None,
    ) -> PlacementRequest:
        """Describe where to run, with the notebook's environment as it is now."""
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
        notebook = description.notebook(self.watched or {})
        return self.runs.last.run if self.runs.last else self.runs.newest_stored(notebook)

    def is_own(self, handle: Handle) -> bool:
        """Say whether this notebook launched the run, also if that was before a restart."""
        notebook = description.notebook(self.watched or {})
        return handle.is_launched_here or (bool(notebook) and handle.run.notebook == notebook)

    def describe(self, handle: Handle) -> str:
        origin = f" of {handle.run.notebook or 'another kernel'}"
        return f"run {handle.run.id}{'' if self.is_own(handle) else origin}"

    def default_runs(self) -> list[Handle]:
        """Give the runs that a bare %xla_wait or %xla_stop means.

        Those of other notebooks count only if this one has neither runs nor kept ranks.
        """
        handles = self.runs.joinable()
        own_runs = list(filter(self.is_own, handles))
        return own_runs if own_runs or self.kept else handles

    def stop(self, *, spares_detached: bool = False) -> list[str]:
        """Stop the running runs and free the kept ranks. Describe each thing that was ended."""
        if spares_detached:
            handles = [handle for handle in self.runs.unjoined if not handle.is_detached]
        else:
            handles = self.default_runs()
        running = [handle for handle in handles if handle.is_running]
        for handle in running:
            handle.request_stop()
        for handle in running:
            handle.wait_until_ended()
            handle.join()
        ended = list(map(self.describe, running))
        if freed := self._free_kept():
            ended.append(freed)
        return ended

    def stop_kept(self, run: str) -> str:
        """Free the kept ranks and describe them, if they are idle and have served this run."""
        is_busy = any(handle.is_running for handle in self._kept_runs())
        return self._free_kept() if self.kept and run in self.kept.runs and not is_busy else ""

    def close(self) -> None:
        """End all of our processes, but for detached runs. The session can be used again."""
        self.stop(spares_detached=True)
        self.loop.call(self.resources.connections.close)
        self.launches.clear()

    def _reach_again(
        self, hosts: Sequence[ReadyHost], request: PlacementRequest
    ) -> list[ReadyHost]:
        """Kept ranks have their chips and ports already, so this machine needs no new survey."""
        if len(hosts) != 1 or not hosts[0].is_local:
            return self.loop.wait(placement.reach(self.resources.connections, request))
        memory = system.available_memory()
        facts = dataclasses.replace(hosts[0].facts, environment=request.environment, memory=memory)
        return [ReadyHost(hosts[0].link, facts)]

    def _remember(
        self,
        run: Run,
        program: Program,
        options: Options,
        prepared: Prepared,
        kept: KeptRanks | None,
    ) -> None:
        source = program.cell.source if program.cell else ""
        flags = program.cell.flags if program.cell else 0
        earlier = list(kept.runs) if kept else []
        launch = Launch(source, flags, description.flags(options), prepared.inputs, earlier)
        prepared.inputs = None
        if kept:
            kept.runs.append(run.id)
        with self._packing:
            self.launches.add(run.id, launch)

    def _mirror(self, directory: Path, remote: folders.Remote) -> Mirror:
        request = functools.partial(self.request, remote.hosts)
        return Mirror(directory, remote, self.loop, self.resources.connections, request)

    def _detach(self, prepared: Prepared, place: Placement, options: Options) -> Handle:
        spec = prepared.spec
        with prepared.files:
            directory = Path(self.loop.wait(detaching.start(spec, place.hosts)))
        if detaching.is_remote(place.hosts):
            cwd = spec.placement.notebook.cwd
            remote = folders.Remote(options.hosts, str(directory), cwd, list(spec.fetch))
            directory = folders.create_copy(remote)
        if prepared.earlier:
            prepared.earlier.carry_over(directory)
        handle = self.runs.open_handle(directory)
        if not isinstance(handle, StoredRun):
            raise UsageError(f"The run was detached, but its folder {directory} cannot be read.")
        handle.display = options.display
        handle.originals = prepared.packed.originals
        handle.uses_tpu = place.layout.first.device == "tpu"
        for token, definition in prepared.packed.definitions.items():
            handle.definitions.add(token, definition)
        return handle

    def _earlier(self, program: Program, options: Options) -> resuming.Earlier | None:
        if not (options.resume and options.each):
            return None
        runs = self.runs.newest_first()
        if isinstance(options.resume, str):
            runs = filter(None, [self.runs.open(self.runs.find(options.resume))])
        names = [*options.out, *gathers(program, options)]
        return resuming.find(runs, options.each, names, needs_files=options.detach)

    def _free_kept(self) -> str:
        """End the kept ranks, if there are any, and describe them."""
        kept = self.kept
        if not kept:
            return ""
        self._kept = None
        self.loop.wait(kept.holder.dismiss())
        return kept.describe()

    def _kept_runs(self) -> list[Handle]:
        return [
            handle for handle in self.runs.unjoined if isinstance(handle, OwnRun) and handle.kept
        ]

    def _kept_for(self, options: Options) -> KeptRanks | None:
        """Give the kept ranks in which this cell continues, if any."""
        kept_runs = self._kept_runs()
        is_busy = any(handle.is_running for handle in kept_runs)
        if options.keep and is_busy:
            wait = f"%xla_wait {kept_runs[-1].run.id}"
            raise UsageError(f"The kept ranks are busy with a background run. {wait} joins it.")
        for handle in kept_runs:
            handle.note_end()
        loss = self.kept.loss() if self.kept and not is_busy else ""
        if loss:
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
        """Place new ranks. Kept and detached ranks share the TPU with no others.

        Other runs may queue for chips, unless they would hold up the notebook meanwhile.
        """
        running = [handle for handle in self.runs.unjoined if handle.is_running and handle.uses_tpu]
        rivals = running
        if not (options.keep or options.detach):
            kept_runs = self._kept_runs()
            rivals = [handle for handle in running if handle.is_detached or handle in kept_runs]
        may_wait = options.background or threading.current_thread() is not threading.main_thread()
        refusal = self._who_has_the_tpu(rivals)
        if_full = "" if may_wait else self._who_has_the_tpu(running)
        resources = self.resources
        placing = placement.place(
            resources.connections, resources.devices, request, refusal, if_full
        )
        return self.loop.wait(placing)

    def _who_has_the_tpu(self, running: list[Handle]) -> str:
        if running:
            kind = "the detached" if running[0].is_detached else "a background"
            run = running[0].run.id
            return (
                f"The TPU is in use by {kind} run {run}. %xla_wait {run} joins it, "
                f"and %xla_stop {run} ends it."
            )
        if self.kept and self.kept.layout.first.device == "tpu":
            return (
                f"The TPU is in use by {self.kept.describe()}. Add --keep to continue in them, or "
                f"free them with {self.kept.stop_command}."
            )
        return ""


_current = Session()


def current() -> Session:
    """Give this process's session, which the magics and the Python API share."""
    return _current


def _leave_to_parent() -> None:
    """A fork has no event loop, and must not keep its parent's agents and locks alive."""
    global _current
    _current.resources.disown()
    _current = Session()


os.register_at_fork(after_in_child=_leave_to_parent)
