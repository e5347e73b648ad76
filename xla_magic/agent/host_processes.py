"""The agent's side of one set of rank processes: their pipes, signals and exits.

A process has a pipe for faulthandler's traces, and one that names its files in /dev/shm. Each rank
in it has a *slot*, which is its number on this host, with a pipe for its output and a *channel* for
its messages. All that they say goes on to the controller, over the *uplink*.
"""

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
from xla_magic.protocol.messages import Message, openings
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
"""With more bytes than this waiting on the uplink, ranks wait for the controller to catch up."""
_ABOUT_STOPPING = openings(NeedsGrace, CanSave, Stopping)
"""How the only messages begin that the agent reads, as well as relaying them."""
_DYING_SECONDS = 0.2


class HostProcesses:
    def __init__(self, topic: int, uplink: FrameStream) -> None:
        self._topic = topic
        self._uplink = uplink
        self._channels: dict[int, FrameStream] = {}
        """By slot. The next two are by the process's index."""
        self._pids: dict[int, int] = {}
        self._leftovers: dict[int, _SharedMemoryLeftovers] = {}
        self._is_forgotten = False
        self._env: dict[str, str] = {}
        self._slots_that_can_save: set[int] = set()
        self._is_saving = False
        self._grace: float | None = None
        self._kills_before = system.out_of_memory_kills()

    async def start(self, order: Start, servers: ForkServers) -> None:
        self._env = order.warm.environment.env
        try:
            server = await servers.ready(order.warm)
            for index in range(len(order.processes)):
                if not self._is_forgotten:
                    await self._fork(server, order, index)
        except (CannotStart, OSError) as error:
            self._send(StartFailed(str(error)), AGENT)
        self._send_diagnostics()
        if self._is_forgotten:  # That came while a process was being forked.
            self.forget()

    def relay(self, frame: Frame) -> None:
        encoded = frame.encode()
        for slot, channel in self._channels.items():
            if frame.slot in (slot, EVERY_SLOT):
                channel.send_bytes(encoded)

    def signal(self, order: Signal) -> None:
        if pid := self._pids.get(order.process):
            if order.name == "SIGKILL":
                system.kill_tree(pid)
            else:
                system.send_signal(pid, signal.Signals[order.name])

    async def let_go(self) -> None:
        """Give the ranks time to save and clean up, when the controller or this host is going."""
        self.relay(Frame.of(SaveAndStop(StopReason.TERMINATED), slot=EVERY_SLOT))
        savers = self._slots_that_can_save
        await self._wait(
            self._grace_or(settings.SAVE_SECONDS.get(self._env)),
            until=lambda: self._is_saving or not savers,
        )
        await self._wait(WRITING_SECONDS, until=lambda: not (self._is_saving and savers))
        self.relay(Frame.of(Release(), slot=EVERY_SLOT))
        for pid in self._pids.values():
            system.send_signal(pid, signal.SIGINT)
        await self._wait(self._grace_or(GRACE_SECONDS), until=lambda: not self._pids)

    def _grace_or(self, default: float) -> float:
        return default if self._grace is None else self._grace

    async def _wait(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while self._pids and not until() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def forget(self) -> None:
        self._is_forgotten = True
        for pid in self._pids.values():
            system.kill_tree(pid)

    def remove_leftovers(self) -> None:
        """Clean up /dev/shm now, for an agent that ends before it hears of its ranks' exits."""
        for leftovers in self._leftovers.values():
            leftovers.remove()

    async def _fork(self, server: ForkServer, order: Start, index: int) -> None:
        plan = order.processes[index]
        slots = range(index * plan.threads, (index + 1) * plan.threads)
        trace = _Pipe(self._uplink, lambda data: self._send(Traced(data), slots[0]))
        self._leftovers[index] = _SharedMemoryLeftovers(self._uplink)
        pipes = [trace]
        their_ends = [trace.write_end, self._leftovers[index].pipe.write_end]
        for slot in slots:
            output = _Pipe(self._uplink, functools.partial(self._send_output, slot))
            pipes.append(output)
            ours, theirs = (end.detach() for end in socket.socketpair())
            their_ends += [output.write_end, theirs]
            on_frame = functools.partial(self._pass_on, slot, output)
            self._channels[slot] = FrameStream(ours, ours, on_frame, lambda: None)

        def on_exit(code: int | None) -> None:
            self._close(index, slots, pipes)
            self._send_diagnostics()
            for slot in slots:
                self._send(Exited(code, self._explain_death(code)), slot)

        try:
            pid = await server.fork(plan, order.warm, their_ends, on_exit)
        except CannotStart:
            self._close(index, slots, pipes)
            raise
        finally:
            for descriptor in their_ends:
                os.close(descriptor)
        if pid in server.ranks:  # Else it has exited already.
            self._pids[index] = pid
        for slot in slots:
            self._send(Started(pid), slot)

    def _close(self, index: int, slots: range, pipes: list[_Pipe]) -> None:
        """Pass on the last that a process has said, and free all that belongs to it."""
        self._pids.pop(index, None)
        for slot in slots:
            if channel := self._channels.pop(slot, None):
                while channel.read():
                    pass
                channel.close()
        for pipe in pipes:
            pipe.close()
        if leftovers := self._leftovers.pop(index, None):
            leftovers.remove()

    def _pass_on(self, slot: int, output: _Pipe, frame: Frame) -> None:
        if frame.body.startswith(_ABOUT_STOPPING):
            self._note_for_stopping(slot, frame.message())
        output.drain()  # What a rank printed comes before what it says next.
        self._uplink.send_soon(Frame(self._topic, slot, frame.body, frame.data))
        if self._uplink.backlog > _MOST_BACKLOG and slot in self._channels:
            self._channels[slot].pause_until_drained(self._uplink)

    def _note_for_stopping(self, slot: int, message: Message) -> None:
        match message:
            case NeedsGrace(seconds):
                self._grace = seconds
                self._is_saving = False
            case CanSave(True):
                self._slots_that_can_save.add(slot)
            case CanSave(False):
                self._slots_that_can_save.discard(slot)
            case Stopping():
                self._is_saving = True

    def _send_output(self, slot: int, data: bytes) -> None:
        self._send(Output(data), slot)

    def _send(self, message: Message, slot: int) -> None:
        self._uplink.send(Frame.of(message, self._topic, slot))

    def _send_diagnostics(self) -> None:
        if lines := diagnostics.take():
            self._uplink.send(Frame.of(Diagnostics(lines)))

    def _explain_death(self, code: int | None) -> str:
        if code == -signal.SIGKILL and system.out_of_memory_kills() > self._kills_before:
            return "The system ran out of memory and killed it."
        space = system.shared_memory_space()
        if code == -signal.SIGBUS and space:
            free, total = space
            if free < total // 10 or total <= 64 << 20:
                return (
                    f"/dev/shm is probably full: it holds {phrases.size(total)}, "
                    f"and {phrases.size(free)} is free now."
                )
        return ""


class _SharedMemoryLeftovers:
    """Removes what a rank leaves in /dev/shm: its runtime's files, and torch's shared tensors.

    torch has a manager process for the latter, but it is killed with the rank, whose chip it may
    hold.
    """

    def __init__(self, uplink: FrameStream) -> None:
        self.pipe = _Pipe(uplink, self._on_data)
        self._splitter = FrameSplitter()
        self._users: set[UsesSharedMemory] = set()
        self._paths: set[Path] = set()

    def _on_data(self, data: bytes) -> None:
        for frame in self._splitter.feed(data):
            match frame.message():
                case UsesSharedMemory() as user:
                    self._users.add(user)
                case Leftover(path):
                    self._paths.add(Path(path))

    def remove(self) -> None:
        self.pipe.close()
        for path in self._paths:
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        # A process that still lives is not the rank's: it only shared a tensor with the rank.
        deadline = time.monotonic() + _DYING_SECONDS
        while self._living_users() and time.monotonic() < deadline:
            time.sleep(0.01)
        living = self._living_users()
        folders_in_use = {user.folder for user in living}
        for user in self._users - living:
            for path in Path("/dev/shm").glob(f"torch_{user.pid}_*"):
                with suppress(OSError):
                    path.unlink()
            is_torchs = os.path.basename(user.folder).startswith("torch-shm-dir-")
            if is_torchs and user.folder not in folders_in_use:
                shutil.rmtree(user.folder, ignore_errors=True)

    def _living_users(self) -> set[UsesSharedMemory]:
        return {user for user in self._users if system.is_running(user.pid)}


class _Pipe:
    """A pipe from a rank. It is read until the rank exits, as a child may hold it open for ever."""

    def __init__(self, uplink: FrameStream, on_data: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._uplink = uplink
        self._on_data = on_data
        self._read_end, self.write_end = os.pipe()
        self._is_open = True
        os.set_blocking(self._read_end, False)
        system.widen_pipe(self._read_end)
        self._listen()

    def drain(self) -> int:
        """Pass on what is waiting, and return its size: 0 at the end, and -1 if more may come."""
        if not self._is_open:
            return 0
        try:
            data = os.read(self._read_end, CHUNK_BYTES)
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
        if size := self.drain():
            is_flooded = size >= 1 << 16
            self._loop.call_later(0 if is_flooded else _GATHER_SECONDS, self._listen)
