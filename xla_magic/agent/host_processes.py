"""One topic's rank processes on this host, as the agent sees them: pipes, signals and exits."""

from __future__ import annotations

import asyncio
import functools
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from xla_magic import diagnostics, phrases, settings, system
from xla_magic.agent.fork_servers import CannotStart, ForkServer, ForkServers
from xla_magic.diagnostics import suppress
from xla_magic.protocol.events import Output
from xla_magic.protocol.forks import Leftover, UsesSharedMemory
from xla_magic.protocol.hosts import (
    Diagnostics,
    Exited,
    Signal,
    Start,
    Started,
    StartFailed,
    Traced,
)
from xla_magic.protocol.messages import TAG, Message
from xla_magic.protocol.ranks import (
    GRACE_SECONDS,
    WRITING_SECONDS,
    CanSave,
    NeedsGrace,
    Release,
    SaveAndStop,
    Stopping,
    StopReason,
)
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import AGENT, CHUNK_BYTES, EVERY_SLOT, Frame, FrameSplitter

_GATHER_SECONDS = 0.01
"""Output waits this long for more, so that a chatty rank costs few frames."""
_MOST_BACKLOG = 4 << 20
"""Beyond it, ranks wait for the controller to catch up."""
_FOR_THE_AGENT = tuple(f'{{"{TAG}":"{own.tag}"'.encode() for own in (NeedsGrace, CanSave, Stopping))
_DYING_SECONDS = 0.2


class SharedMemoryLeftovers:
    """Removes what a rank leaves in /dev/shm: its runtime's files, and torch's shared tensors.

    torch has a manager process for the latter, but it is killed with the rank, whose chip it may
    hold.
    """

    """Those of one rank process and its children."""

    def __init__(self) -> None:
        self.catch_up: Callable[[], object] = lambda: None
        """Feeds what the processes have sent so far."""
        self._splitter = FrameSplitter()
        self._users: set[UsesSharedMemory] = set()
        self._paths: set[Path] = set()

    def feed(self, data: bytes) -> None:
        for message in (frame.message() for frame in self._splitter.feed(data)):
            if isinstance(message, UsesSharedMemory):
                self._users.add(message)
            elif isinstance(message, Leftover):
                self._paths.add(Path(message.path))

    def remove(self) -> None:
        """A process that still lives is not the rank's: it only shared a tensor with the rank."""
        self.catch_up()
        for path in filter(os.path.lexists, self._paths):
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        deadline = time.monotonic() + _DYING_SECONDS
        pids = {user.pid for user in self._users}
        while (alive := set(filter(system.is_running, pids))) and time.monotonic() < deadline:
            time.sleep(0.01)
        for path in Path("/dev/shm").glob("torch_*_*") if pids else ():
            creator = path.name.split("_")[1]
            if creator.isdecimal() and int(creator) in pids - alive:
                with suppress(OSError):
                    path.unlink()
        in_use = {user.folder for user in self._users if user.pid in alive}
        for folder in {user.folder for user in self._users} - in_use:
            if os.path.basename(folder).startswith("torch-shm-dir-"):
                shutil.rmtree(folder, ignore_errors=True)


class HostProcesses:
    def __init__(self, topic: int, uplink: FrameStream) -> None:
        self._topic, self._uplink = topic, uplink
        self._channels: dict[int, FrameStream] = {}
        self._pids: dict[int, int] = {}
        self._leftovers: dict[int, SharedMemoryLeftovers] = {}
        self._forgotten = self._is_saving = False
        self._env: dict[str, str] = {}
        self._savers: set[int] = set()
        self._grace: float | None = None
        self._kills_before = system.out_of_memory_kills()

    async def start(self, order: Start, servers: ForkServers) -> None:
        self._env = order.warm.environment.env
        try:
            server = await servers.ready(order.warm)
            for process in range(len(order.processes)):
                if not self._forgotten:
                    await self._fork(server, order, process)
        except (CannotStart, OSError) as error:
            self._send(StartFailed(str(error)), AGENT)
        self._send_diagnostics()
        if self._forgotten:
            self.forget()

    def relay(self, frame: Frame) -> None:
        for slot, channel in self._channels.items():
            if frame.slot in (slot, EVERY_SLOT):
                channel.send(frame)

    def signal(self, order: Signal) -> None:
        if pid := self._pids.get(order.process):
            if order.name == "SIGKILL":
                system.kill_tree(pid)
            else:
                system.send_signal(pid, signal.Signals[order.name])

    async def let_go(self, reason: StopReason) -> None:
        """The controller is gone, or this host is going. Give the ranks their time to clean up."""
        self.relay(Frame.of(SaveAndStop(reason), slot=EVERY_SLOT))
        to_next_item = settings.SAVE_SECONDS.get(self._env) if self._grace is None else self._grace
        await self._until(lambda: self._is_saving or not self._savers, to_next_item)
        await self._until(lambda: not (self._is_saving and self._savers), WRITING_SECONDS)
        self.relay(Frame.of(Release(), slot=EVERY_SLOT))
        for process in self._pids:
            self.signal(Signal("SIGINT", process))
        await self._until(lambda: False, GRACE_SECONDS if self._grace is None else self._grace)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._pids and not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def forget(self) -> None:
        self._forgotten = True
        for pid in self._pids.values():
            system.kill_tree(pid)

    def remove_leftovers(self) -> None:
        """For an agent that ends before it hears of its ranks' exits."""
        for leftovers in self._leftovers.values():
            leftovers.remove()

    async def _fork(self, server: ForkServer, order: Start, process: int) -> None:
        plan = order.processes[process]
        slots = range(process * plan.threads, (process + 1) * plan.threads)
        leftovers = self._leftovers[process] = SharedMemoryLeftovers()
        pipes = [_Pipe(self._uplink, lambda data: self._send(Traced(data), slots[0]))]
        pipes.append(_Pipe(self._uplink, leftovers.feed))
        leftovers.catch_up = pipes[-1].drain
        theirs = [pipe.write_end for pipe in pipes]
        for slot in slots:
            pipes.append(_Pipe(self._uplink, functools.partial(self._send_output, slot)))
            ours, other = (end.detach() for end in socket.socketpair())
            theirs += [pipes[-1].write_end, other]
            on_frame = functools.partial(self._pass_on, slot, pipes[-1])
            self._channels[slot] = FrameStream(ours, ours, on_frame, lambda: None)

        def close() -> None:
            for slot in slots:
                channel = self._channels.pop(slot, None)
                while channel and channel.read():
                    pass
                if channel:
                    channel.close()
            for pipe in pipes:
                pipe.close()

        def exited(code: int | None) -> None:
            self._pids.pop(process, None)
            close()
            self._leftovers.pop(process).remove()
            self._send_diagnostics()
            for slot in slots:
                self._send(Exited(code, self._evidence(code)), slot)

        try:
            pid = await server.fork(plan, order.warm.environment, theirs, exited)
        except CannotStart:
            close()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        if pid in server.exits:
            self._pids[process] = pid
        for slot in slots:
            self._send(Started(pid), slot)

    def _pass_on(self, slot: int, output: _Pipe, frame: Frame) -> None:
        if frame.body.startswith(_FOR_THE_AGENT):
            self._overhear(slot, frame.message())
        output.drain()  # What a rank printed comes before what it says next.
        self._uplink.send(frame._replace(topic=self._topic, slot=slot))
        if self._uplink.backlog > _MOST_BACKLOG and slot in self._channels:
            self._channels[slot].pause_until_drained(self._uplink)

    def _overhear(self, slot: int, message: Message) -> None:
        match message:
            case NeedsGrace(seconds):
                self._grace, self._is_saving = seconds, False
            case CanSave(is_true):
                (self._savers.add if is_true else self._savers.discard)(slot)
            case Stopping():
                self._is_saving = True

    def _send_output(self, slot: int, data: bytes) -> None:
        self._send(Output(data), slot)

    def _send(self, message: Message, slot: int) -> None:
        self._uplink.send(Frame.of(message, self._topic, slot))

    def _send_diagnostics(self) -> None:
        if lines := diagnostics.take():
            self._uplink.send(Frame.of(Diagnostics(lines)))

    def _evidence(self, code: int | None) -> str:
        if code == -signal.SIGKILL and system.out_of_memory_kills() > self._kills_before:
            return "The system ran out of memory and killed it."
        space = system.shared_memory_space() if code == -signal.SIGBUS else None
        if space and (space[0] < space[1] // 10 or space[1] <= 64 << 20):
            free, total = map(phrases.size, space)
            return f"/dev/shm is probably full: it holds {total}, and {free} is free now."
        return ""


class _Pipe:
    """Read until its process exits, and not to the end: a child may hold it open for ever."""

    def __init__(self, uplink: FrameStream, on_data: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._uplink, self._on_data = uplink, on_data
        self._read_end, self.write_end = os.pipe()
        self._is_open = True
        os.set_blocking(self._read_end, False)
        system.widen_pipe(self._read_end)
        self._listen()

    def drain(self) -> int:
        try:
            data = os.read(self._read_end, CHUNK_BYTES) if self._is_open else b""
        except BlockingIOError:
            return -1
        if data:
            self._on_data(data)
        return len(data)

    def close(self) -> None:
        if self._is_open:
            self.drain()
            self._loop.remove_reader(self._read_end)
            os.close(self._read_end)
            self._is_open = False

    def _listen(self) -> None:
        if self._is_open and self._uplink.backlog > _MOST_BACKLOG:
            self._loop.call_later(_GATHER_SECONDS, self._listen)
        elif self._is_open:
            self._loop.add_reader(self._read_end, self._on_readable)

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._read_end)
        if count := self.drain():
            self._loop.call_later(_GATHER_SECONDS if count < 1 << 16 else 0, self._listen)
