"""All that a kernel remembers between cells: its runs, its kept ranks and its links to hosts."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from xla_magic import settings, system
from xla_magic.backends.request import DeviceRequest
from xla_magic.client import environment
from xla_magic.client.handle import RunHandle
from xla_magic.client.kept import KeptRanks
from xla_magic.client.prepare import prepare
from xla_magic.client.program import Program
from xla_magic.controller import placement
from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.placement import Placement
from xla_magic.controller.resources import Resources
from xla_magic.controller.run_controller import KEPT_LEAVE_SECONDS, KEPT_STATE_GONE
from xla_magic.controller.spec import PlacementRequest
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.serialization.modules.sending import Imports
from xla_magic.serialization.sync_state import SyncState
from xla_magic.store import folders, history
from xla_magic.store.run import Run


class Session:
    def __init__(self, resources: Resources | None = None) -> None:
        self.resources = resources or Resources()
        self.loop = EventLoop()
        self.last: RunHandle | None = None
        self.imports = Imports()
        self.watched: dict[str, Any] | None = None
        """The namespace whose statements are watched while ranks are kept."""
        self._packing = threading.Lock()
        self._handles: list[RunHandle] = []
        self._lock = threading.Lock()
        """spawn() may be called from several threads."""
        self._kept: KeptRanks | None = None
        self._env_at_start = system.environment_at_start()

    @property
    def unjoined(self) -> list[RunHandle]:
        """The runs whose end nobody has waited for yet."""
        with self._lock:
            self._handles = [handle for handle in self._handles if not handle.is_joined]
            return list(self._handles)

    @property
    def kept(self) -> KeptRanks | None:
        if self._kept and self._kept.holder.is_gone:
            self._kept = None
        return self._kept

    def submit(self, program: Program, options: Options) -> RunHandle:
        """Start a run, or refuse it with UsageError."""
        self.imports.log.start()
        kept = self._kept_for(options)
        if kept:
            request = self.request(
                kept.options.hosts, kept.options.devices, kept.env | {**options.env}
            )
            hosts = self.loop.wait(placement.reach(self.resources.connections, request))
            place = Placement(hosts, kept.layout)
        else:
            overrides = {**program.environment, **options.env}
            request = self.request(options.hosts, options.devices, overrides)
            placing = placement.place(self.resources.connections, request, self._who_has_the_tpu())
            place = self.loop.wait(placing)
        is_first = not (kept and kept.holder.group)
        if options.keep and not kept:
            sync_state = SyncState(program.namespace)
            sync_state.writes.is_complete = self.watched is program.namespace
            kept = KeptRanks(options, place.layout, sync_state, dict(request.overrides))
        state = kept.sync_state if kept else None
        with self._packing:
            prepared = prepare(
                program, options, request, place, self.imports, state, is_first=is_first
            )
        try:
            if kept:
                kept.note_launch(program, options, prepared.packed)
                self._kept = kept
            handle = RunHandle(self.loop, self.resources, program, options, prepared, place, kept)
        except BaseException:
            prepared.files.close()
            raise
        with self._lock:
            self._handles.append(handle)
            self.last = handle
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

    def open_run(self, directory: Path) -> Run | None:
        own = {handle.run.directory: handle.run for handle in (*self.unjoined, self.last) if handle}
        return own.get(directory) or history.load(directory)

    def runs(self) -> list[Run]:
        return list(filter(None, map(self.open_run, folders.directories(os.getcwd()))))

    def last_run(self) -> Run | None:
        if self.last:
            return self.last.run
        return next(filter(None, map(history.load, folders.directories(os.getcwd())[::-1])), None)

    def stop(self) -> list[str]:
        """Stop the running runs and free the kept ranks. Says what it ended."""
        running = [handle for handle in self.unjoined if handle.is_running]
        for handle in running:
            handle.request_stop()
        for handle in running:
            handle.wait_until_ended()
            handle.is_joined = True
        freed = self._free_kept()
        return [f"run {handle.run.id}" for handle in running] + (
            [freed.describe()] if freed else []
        )

    def close(self) -> None:
        """End all of our processes. The session can be used again."""
        self.stop()
        self.loop.call(self.resources.close)

    def _free_kept(self) -> KeptRanks | None:
        kept, self._kept = self.kept, None
        if kept and kept.holder.group:
            self.loop.wait(kept.holder.group.dismiss(KEPT_LEAVE_SECONDS))
        return kept

    def _kept_for(self, options: Options) -> KeptRanks | None:
        """The kept ranks that this cell continues in."""
        kept_runs = [handle for handle in self.unjoined if handle.options.keep]
        is_busy = any(handle.is_running for handle in kept_runs)
        if options.keep and is_busy:
            raise UsageError("The kept ranks are busy with a background run. %xla_wait for it.")
        for handle in kept_runs:
            handle.update_kept()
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

    def _who_has_the_tpu(self) -> str:
        if any(own.is_running and own.layout.first.device == "tpu" for own in self.unjoined):
            return "The TPU is in use by a background run. %xla_wait for it, or %xla_stop it."
        if self.kept and self.kept.layout.first.device == "tpu":
            return (
                f"The TPU is in use by {self.kept.describe()}. Add --keep to continue in them, or "
                "free them with %xla_stop."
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
