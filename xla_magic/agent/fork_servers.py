"""Starts an agent's fork servers early, and replaces them when they go stale.

A fork server has imported torch, so it forks a rank in milliseconds. It *suits* a run if importing
afresh would give the same modules. After `pip install` or a new OMP_NUM_THREADS, say, it does not.
A server that is *retired* forks no more ranks, and ends when its last rank has.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable

from xla_magic import diagnostics, system
from xla_magic.agent import freshness
from xla_magic.diagnostics import suppress
from xla_magic.machine import boot
from xla_magic.protocol.forks import Fork, Imported, Preload, Reaped
from xla_magic.protocol.hosts import Diagnostics, ProcessPlan, Started, StartFailed, Warm
from xla_magic.protocol.messages import Message
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import Frame

_MOST_SERVERS = 2
"""Enough to alternate between two backends, or between runs with and without an --env."""
_ALIKE_ON_ALL_HOSTS = {"PYTHONHASHSEED": "0"}  # Else `list(set(labels))` would differ between them.
_FOR_FORKING = {
    # Else a library that asks for a GPU as it is imported starts CUDA, which no fork can then use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # Else macOS aborts the forks.
}
OnExit = Callable[[int | None], None]
"""Takes a rank's exit code, or None if its server died and took the code with it."""


class CannotStart(Exception):
    pass


class ForkServer:
    """The agent's handle on one server. `unsafe` names the packages that no server may import."""

    def __init__(self, warm: Warm, unsafe: set[str], on_end: Callable[[ForkServer], None]) -> None:
        self._first_request = warm
        self._unsafe = unsafe
        self._on_end = on_end
        self._path = _import_path(warm)
        self._installs = freshness.installs(self._path)
        self._imported = Imported([], {}, [])
        self._preloaded: set[str] | None = None
        self._asking = asyncio.Lock()
        self._answers: asyncio.Queue[Message] = asyncio.Queue()
        self._on_next_exit: OnExit = lambda code: None
        self._failure = ""
        self.ranks: dict[int, OnExit] = {}
        """What to call when each running rank process ends, by pid."""
        self.is_retired = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed when the server ends.
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                boot.command(
                    "xla_magic.worker.fork_server", self._path, warm.backend, str(theirs.fileno())
                ),
                env={**_ALIKE_ON_ALL_HOSTS, **warm.environment.env, **_FOR_FORKING},
                cwd=warm.environment.cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )
        descriptor = os.dup(self._socket.fileno())
        self._stream = FrameStream(descriptor, descriptor, self._on_frame, self._ended)

    def is_stale(self) -> bool:
        """Say whether the server has died, or packages were installed or removed since it began."""
        return bool(self._failure) or freshness.installs(self._path) != self._installs

    def has_backend(self, warm: Warm) -> bool:
        return warm.backend == self._first_request.backend

    def suits(self, warm: Warm) -> bool:
        began = self._first_request.environment.env
        return (
            self.has_backend(warm)
            and freshness.same_environment(began, self._imported, warm.environment.env)
            and freshness.same_sources(self._path, _import_path(warm), self._imported.packages)
        )

    @property
    def has_started_cuda(self) -> bool:
        return bool(self._imported.started_cuda)

    async def preload(self, warm: Warm) -> None:
        """Import the run's libraries. If one starts CUDA, no fork can use it, so retire."""
        async with self._asking:
            modules = [name for name in warm.modules if name.partition(".")[0] not in self._unsafe]
            has_all = self._preloaded is not None and self._preloaded.issuperset(modules)
            if not has_all and not self.has_started_cuda:
                await self._import(modules, warm)
        if self.has_started_cuda:
            self.retire()

    async def _import(self, modules: list[str], warm: Warm) -> None:
        # A library looks for its optional parts once, so it needs the folders added since.
        added = [folder for folder in _import_path(warm) if folder not in self._path]
        self._path += added
        self._installs |= freshness.installs(added)
        self._stream.send(Frame.of(Preload(modules, added, warm.environment.cwd)))
        imported = await self._answer()
        assert isinstance(imported, Imported)
        self._imported = imported
        self._preloaded = set(modules).union(self._preloaded or [])
        if imported.started_cuda:
            self._unsafe.add(imported.started_cuda.partition(".")[0])
            diagnostics.note(f"{imported.started_cuda} starts CUDA, and is not preloaded")

    async def fork(self, plan: ProcessPlan, warm: Warm, ends: list[int], on_exit: OnExit) -> int:
        """Start a rank process that inherits the descriptors `ends`, and return its pid."""
        began = self._first_request.environment.env
        writes = freshness.writes_for(began, self._imported, warm.environment.env)
        request = Frame.of(Fork(plan, warm.environment, writes)).encode()
        async with self._asking:
            self._on_next_exit = on_exit
            with suppress(OSError):  # If it has died, the answer says so.
                socket.send_fds(self._socket, [request[:1]], ends)
                self._stream.send_bytes(request[1:])
            answer = await self._answer()
        assert isinstance(answer, Started)
        return answer.pid

    def retire(self) -> None:
        self.is_retired = True
        if not self.ranks and not self._asking.locked() and not self._failure:
            system.send_signal(self.process.pid, signal.SIGTERM)

    async def _answer(self) -> Message:
        if not self._failure:
            answer = await self._answers.get()
        if self._failure:  # It may have died while we waited.
            raise CannotStart(self._failure)
        if isinstance(answer, StartFailed):
            raise CannotStart(answer.text)
        return answer

    def _on_frame(self, frame: Frame) -> None:
        message = frame.message()
        match message:
            case Reaped(pid, code):
                self.ranks.pop(pid)(code)
            case Diagnostics(lines):
                for line in lines:
                    diagnostics.note(line)
            case Started(pid):  # Reaped may be the next frame, before `fork` has resumed.
                self.ranks[pid] = self._on_next_exit
                self._answers.put_nowait(message)
            case _:
                self._answers.put_nowait(message)
        if self.is_retired:
            asyncio.get_running_loop().call_later(0.1, self.retire)

    def _ended(self) -> None:
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        self.process.kill()
        self._failure = self._describe_death(self.process.wait())
        self._answers.put_nowait(StartFailed(self._failure))
        for pid, on_exit in self.ranks.items():
            system.kill_tree(pid)
            on_exit(None)
        self.ranks.clear()
        self._on_end(self)

    def _describe_death(self, code: int) -> str:
        with self._log:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        summary = f"The process that imports {self._first_request.package} for the ranks {how}."
        if code == -signal.SIGKILL:
            return summary
        return "\n".join([summary, *lines[-3:]])


def _import_path(warm: Warm) -> list[str]:
    return boot.without_folder(warm.environment.path, warm.environment.cwd)


class ForkServers:
    def __init__(self) -> None:
        self.living: list[ForkServer] = []
        """The most recently used server is last."""
        self.commands: set[int] = set()
        """The pids of the agent's other children, which are not orphans."""
        self._unsafe: set[str] = set()

    async def ready(self, warm: Warm) -> ForkServer:
        """Return a server that suits the run and has imported its libraries."""
        # What a server depends on, and what it writes itself, is known only once it has imported.
        # So a verdict on the latest one waits for that, and is checked again afterwards.
        candidates = [server for server in self._active() if server.has_backend(warm)]
        if candidates and not any(server.suits(warm) for server in candidates):
            with suppress(CannotStart):
                await candidates[-1].preload(warm)
        while True:
            server = self._reuse(warm)
            if server is None:
                server = self._start(warm)
                await server.preload(warm)
                if not server.has_started_cuda:
                    return server
                continue
            with suppress(CannotStart):  # It has died, so try another.
                await server.preload(warm)
                if server.suits(warm) and not server.is_retired:
                    return server

    def _active(self) -> list[ForkServer]:
        """Retire the stale servers, and return those that are left."""
        for server in self.living:
            if server.is_stale():
                server.retire()
        return [server for server in self.living if not server.is_retired]

    def _reuse(self, warm: Warm) -> ForkServer | None:
        for server in reversed(self._active()):
            if server.suits(warm):
                self.living.remove(server)
                self.living.append(server)
                return server
        return None

    def _start(self, warm: Warm) -> ForkServer:
        active = self._active()
        if len(active) >= _MOST_SERVERS:
            active[0].retire()
        try:
            self.living.append(ForkServer(warm, self._unsafe, self._ended))
        except OSError as error:
            raise CannotStart(f"The fork server could not be started: {error}") from None
        return self.living[-1]

    def _ended(self, server: ForkServer) -> None:
        self.living.remove(server)
        asyncio.get_running_loop().call_soon(self._kill_orphans)

    def _kill_orphans(self) -> None:
        """Kill a dead server's ranks and their children, which the agent has adopted."""
        expected = {server.process.pid for server in self.living} | self.commands
        orphans = set(system.children(os.getpid())) - expected
        for orphan in orphans:
            system.kill_tree(orphan)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan, os.WNOHANG)
        if orphans:
            asyncio.get_running_loop().call_later(0.05, self._kill_orphans)
