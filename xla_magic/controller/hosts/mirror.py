"""Keeps a copy of the folder of a detached run whose controller is on another host."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts import transfers
from xla_magic.controller.hosts.connections import Connections, ReadyHost
from xla_magic.controller.hosts.link import LinkLost
from xla_magic.controller.spec import PlacementRequest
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
                for piece in (own for own in pieces if isinstance(own, FolderPiece)):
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
