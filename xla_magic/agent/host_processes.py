"""The agent's side of one set of rank processes: their pipes, signals and exits.

A process has a pipe for faulthandler's traces, and one that names its files in /dev/shm. Each rank
in it has a *slot*, which is its number on this host, with a pipe for its output and a *channel* for
its messages. All that they say goes on to the controller, over the *uplink*.
"""

import asyncio
import contextlib
import functools
import os
import shutil
import socket
import time
from collections.abc import Callable, Collection
from pathlib import Path
from signal import Signals

from xla_magic import diagnostics, phrases, settings, system
from xla_magic.agent.fork_servers import ForkServer, ForkServers
from xla_magic.diagnostics import suppress
from xla_magic.protocol import hosts, ranks
from xla_magic.protocol.events import Output
from xla_magic.protocol.forks import Leftover, UsesSharedMemory
from xla_magic.protocol.messages import Message, openings
from xla_magic.protocol.stream import DescriptorReader, FrameStream
from xla_magic.protocol.wire import AGENT, EVERY_SLOT, Frame

_JOB = openings(ranks.Job)
_ABOUT_STOPPING = openings(ranks.CanSave, ranks.Stopping)
"""How the only messages begin that the agent looks into, as well as relaying them."""
_GATHER_SECONDS = 0.01
_DYING_SECONDS = 0.2


class HostProcesses:
    """Making one starts the processes."""

    def __init__(
        self, topic: int, uplink: FrameStream, order: hosts.Start, servers: ForkServers
    ) -> None:
        self._topic = topic
        self._uplink = uplink
        self._order = order
        self._channels: dict[int, FrameStream] = {}
        """By slot. The next two are by the process's index."""
        self._pids: dict[int, int] = {}
        self._cleanups = [contextlib.ExitStack() for _ in order.processes]
        """Each passes on the last that a process has said, and frees all that belongs to it."""
        self._is_killed = False
        self._job: Frame | None = None
        self._slots_that_can_save: set[int] = set()
        self._is_saving = False
        self._kills_before = system.out_of_memory_kills()
        self._starting = asyncio.create_task(self._start(servers))

    def relay(self, frame: Frame) -> None:
        if frame.body.startswith(_JOB):
            self._job = frame
            self._is_saving = False
        encoded = frame.encode()
        for slot, channel in self._channels.items():
            if frame.slot in (slot, EVERY_SLOT):
                channel.send_bytes(encoded)

    def signal(self, index: int, number: Signals) -> None:
        if index in self._pids and number is Signals.SIGKILL:
            system.kill_tree(self._pids[index])
        elif index in self._pids:
            system.send_signal(self._pids[index], number)

    def kill(self) -> None:
        self._is_killed = True
        for pid in self._pids.values():
            system.kill_tree(pid)

    def close(self) -> None:
        """Clean up now, for an agent that ends before it hears of its ranks' exits."""
        for cleanup in self._cleanups:
            cleanup.close()

    async def let_go(self) -> None:
        """Give the ranks time to save and clean up, when the controller or this host is going."""
        job = self._job.message() if self._job else None
        to_save = settings.SAVE_SECONDS.get(self._order.warm.environment.env)
        to_leave = ranks.GRACE_SECONDS
        if isinstance(job, ranks.Job) and job.grace is not None:
            to_save = to_leave = job.grace
        savers = self._slots_that_can_save
        self.relay(Frame.of(ranks.SaveAndStop(ranks.StopReason.TERMINATED), slot=EVERY_SLOT))
        await self._wait(to_save, until=lambda: self._is_saving or not savers)
        await self._wait(ranks.WRITING_SECONDS, until=lambda: not (self._is_saving and savers))
        self.relay(Frame.of(ranks.Release(), slot=EVERY_SLOT))
        for index in self._pids:
            self.signal(index, Signals.SIGINT)
        await self._wait(to_leave, until=lambda: not self._pids)
        self.kill()

    async def _wait(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while self._pids and not until() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _start(self, servers: ForkServers) -> None:
        try:
            server = await servers.ready(self._order.warm)
            for index in range(len(self._order.processes)):
                if not self._is_killed:
                    await self._fork(server, index)
        except OSError as error:
            self._send(hosts.Reply(str(error), ok=False), AGENT)
        self._send_diagnostics()
        if self._is_killed:  # That came while a process was being forked.
            self.kill()

    async def _fork(self, server: ForkServer, index: int) -> None:
        plan = self._order.processes[index]
        slots = range(index * plan.threads, (index + 1) * plan.threads)

        def on_exit(code: int | None) -> None:
            self._pids.pop(index, None)
            self._cleanups[index].close()
            self._send_diagnostics()
            for slot in slots:
                self._send(hosts.Exited(code, self._explain_death(code)), slot)

        with contextlib.ExitStack() as handed_over:
            their_ends = self._connect(slots, self._cleanups[index])
            for descriptor in their_ends:
                handed_over.callback(os.close, descriptor)
            pid = await server.fork(plan, self._order.warm, their_ends, on_exit)
        if pid in server.ranks:  # Else it has exited already.
            self._pids[index] = pid
        for slot in slots:
            self._send(hosts.Started(pid), slot)

    def _connect(self, slots: range, cleanup: contextlib.ExitStack) -> list[int]:
        """Make a process's pipes and channels, and return its ends of them.

        They are read until the process exits, and not to their end: a child may hold one open.
        """

        def pipe(kind: Callable[[bytes], Message], slot: int) -> DescriptorReader:
            ours, theirs = os.pipe()
            their_ends.append(theirs)
            system.widen_pipe(ours)
            reader = DescriptorReader(ours, lambda data: self._send(kind(data), slot))
            reader.outlet = self._uplink
            reader.gather_seconds = _GATHER_SECONDS
            cleanup.callback(reader.finish)
            return reader

        their_ends: list[int] = []
        pipe(hosts.Traced, slots[0])
        ours, theirs = os.pipe()
        their_ends.append(theirs)
        reports: set[Frame] = set()
        cleanup.callback(_clean_shared_memory, reports)
        cleanup.callback(FrameStream(ours, ours, reports.add).finish)
        for slot in slots:
            on_frame = functools.partial(self._pass_on, slot, pipe(Output, slot))
            ours, theirs = (end.detach() for end in socket.socketpair())
            their_ends.append(theirs)
            self._channels[slot] = FrameStream(ours, ours, on_frame)
            self._channels[slot].outlet = self._uplink
            cleanup.callback(self._channels[slot].finish)
        return their_ends

    def _pass_on(self, slot: int, output: DescriptorReader, frame: Frame) -> None:
        if frame.body.startswith(_ABOUT_STOPPING):
            match frame.message():
                case ranks.CanSave(True):
                    self._slots_that_can_save.add(slot)
                case ranks.CanSave(False):
                    self._slots_that_can_save.discard(slot)
                case ranks.Stopping():
                    self._is_saving = True
        output.read()  # What a rank printed comes before what it says next.
        self._uplink.send_soon(Frame(self._topic, slot, frame.body, frame.data))

    def _send(self, message: Message, slot: int) -> None:
        self._uplink.send(Frame.of(message, self._topic, slot))

    def _send_diagnostics(self) -> None:
        if lines := diagnostics.take():
            self._uplink.send(Frame.of(hosts.Diagnostics(lines)))

    def _explain_death(self, code: int | None) -> str:
        if code == -Signals.SIGKILL and system.out_of_memory_kills() > self._kills_before:
            return "The system ran out of memory and killed it."
        free, total = system.shared_memory_space()
        if code == -Signals.SIGBUS and total and (free < total // 10 or total <= 64 << 20):
            return (
                f"/dev/shm is probably full: it holds {phrases.size(total)}, "
                f"and {phrases.size(free)} is free now."
            )
        return ""


def _clean_shared_memory(frames: Collection[Frame]) -> None:
    """Remove what a rank has left in /dev/shm: its runtime's files, and torch's shared tensors.

    torch has a manager process for the latter, but it is killed with the rank, whose chip it may
    hold. A process that still lives is not the rank's: it only shared a tensor with the rank.
    """
    reports = [frame.message() for frame in frames]
    paths = [Path(report.path) for report in reports if isinstance(report, Leftover)]
    users = {report for report in reports if isinstance(report, UsesSharedMemory)}
    deadline = time.monotonic() + _DYING_SECONDS
    while True:
        living = {user for user in users if system.is_running(user.pid)}
        if not living or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    folders_in_use = {user.folder for user in living}
    for user in users - living:
        paths += Path("/dev/shm").glob(f"torch_{user.pid}_*")
        is_torchs = os.path.basename(user.folder).startswith("torch-shm-dir-")
        if is_torchs and user.folder not in folders_in_use:
            paths.append(Path(user.folder))
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
