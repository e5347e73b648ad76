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
from collections.abc import Callable, Collection
from typing import Any

from xla_magic import diagnostics, phrases, system
from xla_magic.agent import freshness
from xla_magic.diagnostics import suppress
from xla_magic.machine import boot
from xla_magic.protocol.forks import Fork, Imported, Preload, Reaped
from xla_magic.protocol.hosts import Diagnostics, ProcessPlan, Started, StartFailed, Warm
from xla_magic.protocol.messages import Message
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import Frame

_MODULE = "xla_magic.worker.fork_server"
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


class ForkServer:
    """The agent's handle on one server."""

    def __init__(self, warm: Warm, on_end: Callable[[ForkServer], None]) -> None:
        self.backend = warm.backend
        self.imported = Imported([], {}, [])
        self.ranks: dict[int, OnExit] = {}
        """What to call when each running rank process ends, by pid."""
        self.is_retired = False
        self._package = warm.package
        self._env = warm.environment.env
        self._on_end = on_end
        self._path = _import_path(warm)
        self._installs = freshness.installs(self._path)
        self._preloaded: set[str] = set()
        self._asking = asyncio.Lock()
        self._answers: asyncio.Queue[Message] = asyncio.Queue()
        self._on_next_exit: OnExit = lambda code: None
        self._death: StartFailed | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed when the server ends.
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                boot.command(_MODULE, self._path, warm.backend, str(theirs.fileno())),
                env={**_ALIKE_ON_ALL_HOSTS, **self._env, **_FOR_FORKING},
                cwd=warm.environment.cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )
        descriptor = os.dup(self._socket.fileno())
        self._stream = FrameStream(descriptor, descriptor, self._on_frame, self._ended)

    def is_stale(self) -> bool:
        """Say whether packages were installed or removed since the server began."""
        return freshness.installs(self._path) != self._installs

    def suits(self, warm: Warm) -> bool:
        # The server has these values whatever the notebook has, and Lightning sets one there too.
        began = self._env | _FOR_FORKING
        now = warm.environment.env | _FOR_FORKING
        if not freshness.same_environment(began, self.imported, now):
            return False
        return freshness.same_sources(self._path, _import_path(warm), self.imported.packages)

    async def preload(self, warm: Warm, unsafe: set[str]) -> None:
        """Import the run's libraries, but for the `unsafe` packages.

        One that starts CUDA becomes unsafe, and retires the server, as no fork can then use CUDA.
        """
        async with self._asking:
            modules = [name for name in warm.modules if name.partition(".")[0] not in unsafe]
            has_all = self.imported.packages and self._preloaded.issuperset(modules)
            if has_all or self.imported.started_cuda:
                return
            # A library looks for its optional parts once, so it needs the folders added since.
            added = [folder for folder in _import_path(warm) if folder not in self._path]
            self._path += added
            self._installs |= freshness.installs(added)
            self._stream.send(Frame.of(Preload(modules, added, warm.environment.cwd)))
            self.imported = await self._answer()
            self._preloaded.update(modules)
        if module := self.imported.started_cuda:
            unsafe.add(module.partition(".")[0])
            diagnostics.note(f"{module} starts CUDA, and is not preloaded")
            self.retire()

    async def fork(self, plan: ProcessPlan, warm: Warm, ends: list[int], on_exit: OnExit) -> int:
        """Start a rank process that inherits the descriptors `ends`, and return its pid."""
        writes = freshness.writes_for(self._env, self.imported, warm.environment.env)
        request = Frame.of(Fork(plan, warm.environment, writes)).encode()
        async with self._asking:
            self._on_next_exit = on_exit
            with suppress(OSError):  # If it has died, the answer says so.
                socket.send_fds(self._socket, [request[:1]], ends)
                self._stream.send_bytes(request[1:])
            started: Started = await self._answer()
        return started.pid

    def retire(self) -> None:
        self.is_retired = True
        if not self.ranks and not self._asking.locked():
            self.process.terminate()

    async def _answer(self) -> Any:
        answer = self._death or await self._answers.get()
        if isinstance(answer, StartFailed):
            raise ChildProcessError(answer.text)
        return answer

    def _on_frame(self, frame: Frame) -> None:
        match message := frame.message():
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
        self.is_retired = True
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        self.process.kill()
        code = self.process.wait()
        how = f"was killed by {phrases.signal_name(-code)}" if code < 0 else "failed"
        lines = [f"The process that imports {self._package} for the ranks {how}."]
        said = boot.last_words(self._log)
        if code != -signal.SIGKILL:
            lines += said.splitlines()[-3:]
        self._death = StartFailed("\n".join(lines))
        self._answers.put_nowait(self._death)
        while self.ranks:
            pid, on_exit = self.ranks.popitem()
            system.kill_tree(pid)
            on_exit(None)
        self._on_end(self)


def _import_path(warm: Warm) -> list[str]:
    return boot.without_folder(warm.environment.path, warm.environment.cwd)


class ForkServers:
    """`commands` has the pids of the agent's other children, which are not orphans."""

    def __init__(self, commands: Collection[int]) -> None:
        self._commands = commands
        self._living: list[ForkServer] = []
        """The most recently used server is first."""
        self._unsafe: set[str] = set()

    async def ready(self, warm: Warm) -> ForkServer:
        """Return a server that suits the run and has imported its libraries."""
        # What a server depends on, and what it writes itself, is known only once it has imported.
        # So the latest one gets a try even if it seems not to suit, and the verdict comes after.
        is_first_try = True
        while True:
            for server in self._living:
                if server.is_stale():
                    server.retire()
            active = [server for server in self._living if not server.is_retired]
            alike = [server for server in active if server.backend == warm.backend]
            candidates = [server for server in alike if server.suits(warm)]
            if is_first_try:
                candidates += alike
                is_first_try = False
            if not candidates:
                server = self._start(warm, active)
                await server.preload(warm, self._unsafe)
                if not server.imported.started_cuda:
                    return server
                continue
            server = candidates[0]
            with suppress(ChildProcessError):  # It has died, so try another.
                await server.preload(warm, self._unsafe)
                if server.suits(warm) and not server.is_retired:
                    self._living.remove(server)
                    self._living.insert(0, server)
                    return server

    def close(self) -> None:
        for server in self._living:
            server.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(0.5)

    def _start(self, warm: Warm, active: list[ForkServer]) -> ForkServer:
        if len(active) >= _MOST_SERVERS:
            active[-1].retire()
        try:
            self._living.insert(0, ForkServer(warm, self._ended))
        except OSError as error:
            raise OSError(f"The fork server could not be started: {error}") from None
        return self._living[0]

    def _ended(self, server: ForkServer) -> None:
        self._living.remove(server)
        asyncio.get_running_loop().call_soon(self._kill_orphans)

    def _kill_orphans(self) -> None:
        """Kill a dead server's ranks and their children, which the agent has adopted."""
        expected = {server.process.pid for server in self._living}.union(self._commands)
        orphans = set(system.children(os.getpid())) - expected
        for orphan in orphans:
            system.kill_tree(orphan)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan, os.WNOHANG)
        if orphans:
            asyncio.get_running_loop().call_later(0.05, self._kill_orphans)
