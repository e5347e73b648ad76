"""An agent's fork servers: started early, and replaced when they go stale."""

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
from xla_magic.protocol.hosts import (
    Diagnostics,
    Environment,
    ProcessPlan,
    Started,
    StartFailed,
    Warm,
)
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


class CannotStart(Exception):
    pass


class ForkServer:
    """`unsafe` are the packages that it must not import. It adds those that it finds."""

    def __init__(self, warm: Warm, unsafe: set[str], on_end: Callable[[ForkServer], None]) -> None:
        self._unsafe = unsafe
        self._backend, self._package = warm.backend, warm.package
        self._env = warm.environment.env
        self._path = boot.without_folder(warm.environment.path, warm.environment.cwd)
        self._installs = freshness.installs(self._path)
        self._on_end = on_end
        self._imported = Imported([], {}, [])
        self._modules: set[str] | None = None
        self._turn = asyncio.Lock()
        self._reply: asyncio.Future[Message] | None = None
        self._on_exit: Callable[[int | None], None] | None = None
        self.exits: dict[int, Callable[[int | None], None]] = {}
        """What to call when each rank process ends."""
        self.is_retired = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed when the server ends.
        self._line, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                boot.command(
                    "xla_magic.worker.fork_server", self._path, warm.backend, str(theirs.fileno())
                ),
                env={**_ALIKE_ON_ALL_HOSTS, **self._env, **_FOR_FORKING},
                cwd=warm.environment.cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )
        descriptor = os.dup(self._line.fileno())
        self._stream = FrameStream(descriptor, descriptor, self._on_frame, self._ended)
        self._failure = ""

    def is_installed(self) -> bool:
        return not self._failure and freshness.installs(self._path) == self._installs

    def could_suit(self, warm: Warm) -> bool:
        return warm.backend == self._backend and not self.is_retired and self.is_installed()

    def suits(self, warm: Warm) -> bool:
        now = warm.environment
        path = boot.without_folder(now.path, now.cwd)
        return (
            warm.backend == self._backend
            and freshness.same_environment(self._env, self._imported, now.env)
            and freshness.same_sources(self._path, path, self._imported.packages)
        )

    async def preload(self, warm: Warm) -> None:
        """Retire the server if a library starts CUDA in it, and never preload that one again."""
        async with self._turn:
            modules = [name for name in warm.modules if name.partition(".")[0] not in self._unsafe]
            if self.is_spoiled:
                return
            if self._modules is None or not self._modules.issuperset(modules):
                # A library looks for its optional parts once, so it needs the folders added since.
                path = boot.without_folder(warm.environment.path, warm.environment.cwd)
                added = [folder for folder in path if folder not in self._path]
                self._path += added
                self._installs |= freshness.installs(added)
                self._stream.send(Frame.of(Preload(modules, added, warm.environment.cwd)))
                imported = await self._answer()
                assert isinstance(imported, Imported)
                self._imported, self._modules = imported, {*(self._modules or ()), *modules}
                if imported.started_cuda:
                    self._unsafe.add(imported.started_cuda.partition(".")[0])
                    diagnostics.note(f"{imported.started_cuda} starts CUDA, and is not preloaded")
        if self.is_spoiled:
            self.retire()

    @property
    def is_spoiled(self) -> bool:
        return bool(self._imported.started_cuda)

    async def fork(
        self,
        plan: ProcessPlan,
        environment: Environment,
        descriptors: list[int],
        on_exit: Callable[[int | None], None],
    ) -> int:
        writes = freshness.writes_for(self._env, self._imported, environment.env)
        encoded = Frame.of(Fork(plan, environment, writes)).encode()
        async with self._turn:
            self._on_exit = on_exit
            with suppress(OSError):  # If it has died, the answer says so.
                socket.send_fds(self._line, [encoded[:1]], descriptors)
                self._stream.send_bytes(encoded[1:])
            answer = await self._answer()
        if isinstance(answer, StartFailed):
            raise CannotStart(answer.text)
        assert isinstance(answer, Started)
        return answer.pid

    def retire(self) -> None:
        """End the server once its ranks have."""
        self.is_retired = True
        if not self.exits and not self._turn.locked() and not self._failure:
            system.send_signal(self.process.pid, signal.SIGTERM)

    async def _answer(self) -> Message:
        if self._failure:
            raise CannotStart(self._failure)
        self._reply = asyncio.get_running_loop().create_future()
        answer = await self._reply
        if self._failure:
            raise CannotStart(self._failure)
        return answer

    def _on_frame(self, frame: Frame) -> None:
        message = frame.message()
        if isinstance(message, Reaped):
            self.exits.pop(message.pid)(message.code)
        elif isinstance(message, Diagnostics):
            for line in message.lines:
                diagnostics.note(line)
        elif self._reply:
            if isinstance(message, Started) and self._on_exit:  # Reaped may be the next frame.
                self.exits[message.pid] = self._on_exit
            self._reply.set_result(message)
        if self.is_retired:
            asyncio.get_running_loop().call_later(0.1, self.retire)

    def _ended(self) -> None:
        self._line.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        self.process.kill()
        code = self.process.wait()
        with self._log:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        said = [] if code == -signal.SIGKILL else lines[-3:]
        self._failure = "\n".join(
            [f"The process that imports {self._package} for the ranks {how}.", *said]
        )
        if self._reply and not self._reply.done():
            self._reply.set_result(StartFailed(self._failure))
        for pid, on_exit in self.exits.items():
            system.kill_tree(pid)
            on_exit(None)
        self.exits.clear()
        self._on_end(self)


class ForkServers:
    def __init__(self) -> None:
        self.living: list[ForkServer] = []
        """The most recently used is last."""
        self.commands: set[int] = set()
        """The agent's other children, which are no orphans."""
        self._unsafe: set[str] = set()

    async def ready(self, warm: Warm) -> ForkServer:
        # What a server depends on, and what it writes itself, is known only once it has imported.
        # So a verdict on the latest one waits for that, and is checked again afterwards.
        latest = next((other for other in self.living[::-1] if other.could_suit(warm)), None)
        if latest and not any(other.suits(warm) for other in self.living):
            with suppress(CannotStart):
                await latest.preload(warm)
        while True:
            server, is_new = self._choose(warm)
            try:
                await server.preload(warm)
            except CannotStart:
                if is_new:
                    raise
                continue
            if server.is_spoiled:
                continue
            if is_new or (server.suits(warm) and not server.is_retired):
                return server

    def _choose(self, warm: Warm) -> tuple[ForkServer, bool]:
        for server in self.living:
            if not server.is_installed():
                server.retire()
        active = [server for server in self.living if not server.is_retired]
        chosen = next((server for server in reversed(active) if server.suits(warm)), None)
        if chosen:
            self.living.remove(chosen)
        else:
            for server in active[: max(len(active) - _MOST_SERVERS + 1, 0)]:
                server.retire()
        try:
            self.living.append(chosen or ForkServer(warm, self._unsafe, self._ended))
        except OSError as error:
            raise CannotStart(f"The fork server could not be started: {error}") from None
        return self.living[-1], chosen is None

    def _ended(self, server: ForkServer) -> None:
        self.living.remove(server)
        asyncio.get_running_loop().call_soon(self.kill_orphans)

    def kill_orphans(self) -> None:
        """A dead server's ranks, and their children, fall to the agent."""
        own = {server.process.pid for server in self.living} | self.commands
        orphans = set(system.children(os.getpid())) - own
        for orphan in orphans:
            system.kill_tree(orphan)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan, os.WNOHANG)
        if orphans:
            asyncio.get_running_loop().call_later(0.05, self.kill_orphans)
