"""Detached runs: handing one to a process of its own, and copying its folder from another host."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts import transfers, transports
from xla_magic.controller.hosts.connections import Connections, ReadyHost
from xla_magic.controller.hosts.link import Link, LinkLost
from xla_magic.controller.spec import Detach, HostName, PlacementRequest, RunSpec
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.events import RunEnded, RunState
from xla_magic.protocol.hosts import FolderPiece, ReadFolder, Reply
from xla_magic.protocol.messages import Message, to_json
from xla_magic.store import folders
from xla_magic.store.folders import Remote

_EVERY_SECONDS = 0.5
_RETRY_SECONDS = 10
_CUT_SHORT = "The run was cut short: its controller, or the host of that, was killed."
_ENTRY = "xla_magic.detached"
_END_WITH_KERNEL = ("WANDB_SERVICE",)
"""These name a socket that a child of the kernel serves."""


def is_remote(hosts: list[ReadyHost]) -> bool:
    """Whether the controller goes to the first host, since this machine is none of them."""
    return not any(host.is_local for host in hosts)


async def start(spec: RunSpec, hosts: list[ReadyHost]) -> str:
    """Gives the run's folder, where its controller is."""
    notebook, first = spec.placement.notebook, hosts[0]
    lasting = {name: value for name, value in notebook.env.items() if name not in _END_WITH_KERNEL}
    notebook = replace(notebook, env=lasting)
    spec = replace(spec, placement=replace(spec.placement, notebook=notebook))
    transport = transports.local(notebook, _ENTRY)
    if is_remote(hosts):
        transport = replace(first.link.transport, entry=_ENTRY)
    link = Link(transport, notebook)
    try:
        await link.connected()
        if is_remote(hosts):
            await transfers.put(hosts, notebook.cwd, spec.put)
            # That host gets no more of the notebook's environment than the others do.
            request = replace(spec.placement, notebook=replace(notebook, env={}))
            spec = replace(spec, placement=request, put=(), pinned_modules="")
        with contextlib.ExitStack() as held:
            files = {
                name: getattr(spec, name)
                for name in ("payload", "pinned_modules", "carried_modules")
            }
            there = ReadyHost(link, first.facts)
            for name in (name for name in files if files[name]):
                files[name] = await transfers.hold_copy(there, files[name], held)
            names = [HostName(host.name, host.link.transport.peer) for host in hosts]
            reply = await link.request(Detach(replace(spec, **files), names))
    except (LinkLost, transfers.TransferFailed, OSError) as error:
        link.close("it failed")
        raise UsageError(f"The run could not be detached: {error}\n{link.said}".strip()) from None
    finally:
        link.close("the run is detached")
        await asyncio.sleep(0)
    if not reply.ok and is_remote(hosts):
        raise UsageError(
            f"A detached run is controlled from its first host, {first.name}, which must reach the "
            f"others by itself. From there:\n{reply.text}"
        )
    if not reply.ok:
        raise UsageError(reply.text)
    return reply.text


class Mirror:
    """Use it from any thread but the event loop's. `request` gives the way to the hosts."""

    def __init__(
        self,
        directory: Path,
        remote: Remote,
        loop: EventLoop,
        connections: Connections,
        request: Callable[[], PlacementRequest],
    ) -> None:
        self._directory, self._remote = directory, remote
        self._loop, self._connections, self._request = loop, connections, request
        self._host: ReadyHost | None = None
        self._lock, self._due = threading.Lock(), 0.0
        self.problem = ""

    def update_if_due(self) -> None:
        if time.monotonic() < self._due:
            return
        try:
            self._update()
        except UsageError as error:
            self.problem, self._due = (
                f"{error} This is as it was last seen.",
                time.monotonic() + _RETRY_SECONDS,
            )
        else:
            self.problem, self._due = "", time.monotonic() + _EVERY_SECONDS

    def request_stop(self) -> None:
        self._ask(ReadFolder(self._remote.folder, None, stops=True))

    def finish(self) -> None:
        """Once the run has ended: bring its files, and remove its folder on the host."""
        with suppress(UsageError, transfers.TransferFailed, OSError):
            self._ask(ReadFolder(self._remote.folder, None, removes=True))
            if self._remote.fetch and self._host:
                self._loop.wait(transfers.fetch([self._host], self._remote.cwd, self._remote.fetch))

    def _update(self) -> None:
        with self._lock:
            paths = (path for path in self._directory.rglob("*") if path.is_file())
            sizes = {str(path.relative_to(self._directory)): path.stat().st_size for path in paths}
            pieces: list[Message] = []
            while (reply := self._ask(ReadFolder(self._remote.folder, sizes), pieces.append)).ok:
                for piece in (part for part in pieces if isinstance(part, FolderPiece)):
                    self._write(piece)
                    sizes[piece.name] = piece.offset + len(piece.data)
                pieces.clear()
                if reply.text != ReadFolder.MORE:
                    break
            if reply.text != ReadFolder.LIVE and not folders.has_ended(self._directory):
                end = {
                    "time": time.time(),
                    "rank": None,
                    "event": RunEnded(RunState.STOPPED, _CUT_SHORT),
                }
                with open(self._directory / folders.EVENTS, "a") as events:
                    events.write(f"\n{to_json(end)}\n")

    def _write(self, piece: FolderPiece) -> None:
        if not folders.is_ours(piece.name) or piece.name == folders.DETACHED:
            return
        path = self._directory / piece.name
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(piece.offset)
                file.write(piece.data)
                if not piece.offset and piece.name != folders.EVENTS:
                    file.truncate()
        except OSError as error:
            raise UsageError(f"The run's folder cannot be copied here: {error.strerror}.") from None

    def _ask(self, request: ReadFolder, on_message: Callable[[Message], object] = repr) -> Reply:
        async def ask(placement: PlacementRequest) -> Reply:
            for _ in range(2):
                if not self._host or self._host.link.lost:
                    self._host = await self._connections.reach_first(placement)
                with contextlib.suppress(LinkLost):
                    return await self._host.link.request(request, on_message=on_message)
            raise UsageError("The host of the run's controller does not answer.")

        return self._loop.wait(ask(self._request()))
