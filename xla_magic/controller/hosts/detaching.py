"""Detached runs: handing one to a process of its own, and copying its folder from another host."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts import transfers, transports
from xla_magic.controller.hosts.connections import Connections, ReadyHost
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.spec import Detach, PlacementRequest, RunSpec
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.events import RunEnded, RunState
from xla_magic.protocol.hosts import FolderPiece, Hold, ReadFolder
from xla_magic.protocol.messages import to_json
from xla_magic.store import folders
from xla_magic.store.folders import Remote

_EVERY_SECONDS = 0.5
_RETRY_SECONDS = 10
_CUT_SHORT = "The run was cut short: its controller, or the host of that, was killed."
_ENTRY = "xla_magic.detached"
_ENDS_WITH_KERNEL = "WANDB_SERVICE"
"""This variable names a socket that a child of the kernel serves."""


def is_remote(hosts: list[ReadyHost]) -> bool:
    """Whether the controller goes to the first host, since this machine is none of them."""
    return not any(host.is_local for host in hosts)


async def start(spec: RunSpec, hosts: list[ReadyHost]) -> str:
    """Hand the run to a new process. Return the run's folder on that process's host."""
    notebook = spec.placement.notebook
    env = {name: value for name, value in notebook.env.items() if name != _ENDS_WITH_KERNEL}
    transport = transports.local(notebook, _ENTRY)
    if is_remote(hosts):
        transport = replace(hosts[0].link.transport, entry=_ENTRY)
    link = Link(transport, replace(notebook, env=env))
    try:
        await link.connected()
        if is_remote(hosts):
            await transfers.put(hosts, notebook.cwd, spec.put)
            spec = replace(spec, put=(), pinned_modules="")
            env = {}  # That host gets no more of the notebook's environment than the others do.
        changes: dict[str, Any] = {}
        changes["placement"] = replace(spec.placement, notebook=replace(notebook, env=env))
        for field in ("payload", "pinned_modules", "carried_modules"):
            if path := getattr(spec, field):  # The process keeps it for as long as it lives.
                changes[field] = await transfers.send_file(link, path, Hold())
        names = {host.name: host.link.transport.peer for host in hosts}
        reply = await link.request(Detach(replace(spec, **changes), names))
        if link.lost and not reply.ok:
            raise ConnectionError(link.lost)
    except OSError as error:
        link.close("it failed")
        raise UsageError(f"The run could not be detached: {error}\n{link.said}".strip()) from None
    finally:
        link.close("the run is detached")
        await asyncio.sleep(0)
    if reply.ok:
        return reply.text
    if is_remote(hosts):
        raise UsageError(
            f"A detached run is controlled from its first host, {hosts[0].name}, which must reach "
            f"the others by itself. From there:\n{reply.text}"
        )
    raise UsageError(reply.text)


@dataclass
class Mirror:
    """Copies a detached run's folder from its host. Use it from any thread but the event loop's."""

    directory: Path
    remote: Remote
    loop: EventLoop
    connections: Connections
    make_request: Callable[[], PlacementRequest]

    def __post_init__(self) -> None:
        self.problem = ""
        self._host: ReadyHost | None = None
        self._due = 0.0

    def update_if_due(self) -> None:
        if time.monotonic() < self._due:
            return
        try:
            self._update()
            self.problem = ""
        except UsageError as error:
            self.problem = f"{str(error).rstrip('.')}. This is as it was last seen."
        self._due = time.monotonic() + (_RETRY_SECONDS if self.problem else _EVERY_SECONDS)

    def request_stop(self) -> None:
        self._ask(ReadFolder(self.remote.folder, None, stops=True))

    def finish(self) -> str:
        """Remove the ended run's folder on the host, and bring its files. Say why, if they stay."""
        with suppress(UsageError):
            self._ask(ReadFolder(self.remote.folder, None, removes=True))
        try:
            if self.remote.fetch:
                self.loop.wait(transfers.fetch([self._reach()], self.remote.cwd, self.remote.fetch))
        except (UsageError, OSError) as error:
            return f"--fetch failed. {error}\n%xla_fetch can still bring the files."
        return ""

    def _update(self) -> None:
        files = filter(Path.is_file, self.directory.rglob("*"))
        sizes = {str(path.relative_to(self.directory)): path.stat().st_size for path in files}
        is_live = self._ask(ReadFolder(self.remote.folder, sizes))
        if not is_live and not folders.has_ended(self.directory):
            end = RunEnded(RunState.STOPPED, _CUT_SHORT)
            line = to_json({"time": time.time(), "rank": None, "event": end})
            with open(self.directory / folders.EVENTS, "a") as events:
                events.write(f"\n{line}\n")

    def _write(self, piece: FolderPiece) -> None:
        if not folders.is_ours(piece.name) or piece.name == folders.DETACHED:
            return
        path = self.directory / piece.name
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(piece.offset)
                file.write(piece.data)
                if not piece.offset and piece.name != folders.EVENTS:
                    file.truncate()
        except OSError as error:
            raise UsageError(f"The run's folder cannot be copied here: {error.strerror}.") from None

    def _ask(self, request: ReadFolder) -> str:
        for _ in range(2):  # A link may have dropped unnoticed.
            link = self._reach().link
            try:
                return self.loop.wait(transfers.ask(link, request, on_answer=self._write))
            except OSError as error:
                if not link.lost:
                    raise UsageError(f"{error}.") from None
        raise UsageError("The host of the run's controller does not answer.")

    def _reach(self) -> ReadyHost:
        if not self._host or self._host.link.lost:
            (first,) = self.loop.wait(self.connections.survey(self.make_request(), most=1))
            if not (first.link and first.facts):
                name = first.transport.name
                raise UsageError(f"Host {name} does not answer: {first.complaint[-200:]}")
            self._host = ReadyHost(first.link, first.facts)
        return self._host
