"""One agent for each host. It runs no user code, and nothing that it started outlives it.

controller <-- frames on stdin and stdout --> agent --> fork server --fork--> rank
                                                ^------- output, trace, channel --'
"""

import asyncio
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Coroutine
from typing import Any

from xla_magic import system
from xla_magic.agent.fork_servers import CannotStart, ForkServers
from xla_magic.agent.host_processes import HostProcesses
from xla_magic.agent.requests import RequestHandler
from xla_magic.diagnostics import suppress
from xla_magic.machine import facts
from xla_magic.protocol.hosts import Forget, Ping, Signal, Start, Warm
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import AGENT, Frame


def main(carried: str = "") -> None:
    """Run the agent. On another host, `carried` is the folder that xla_magic was unpacked into."""
    if not carried:
        system.signal_on_parent_death(signal.SIGTERM)
    system.adopt_orphans()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Each rank takes three, and gloo one a peer.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    # The frames move off descriptors 0 and 1, so that no child can read or write among them.
    reading = os.dup(0)
    writing = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        asyncio.run(_Agent().serve(reading, writing))
    finally:
        for child in system.children(os.getpid()):
            system.kill_tree(child)
        if carried:
            shutil.rmtree(carried, ignore_errors=True)


class _Agent:
    async def serve(self, reading: int, writing: int) -> None:
        self._done = asyncio.Event()
        self._uplink = FrameStream(reading, writing, self._on_frame, self._done.set)
        self._servers = ForkServers()
        self._requests = RequestHandler(self._uplink, self._servers.commands)
        self._process_sets: dict[int, HostProcesses] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_pinging = False
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._done.set)
        await self._done.wait()
        with system.marked(facts.LEAVING):
            await asyncio.gather(*map(HostProcesses.let_go, self._process_sets.values()))
        for processes in self._process_sets.values():
            processes.forget()
        self._requests.close()
        for server in self._servers.living:
            server.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(0.5)
        for processes in self._process_sets.values():
            processes.remove_leftovers()

    def _on_frame(self, frame: Frame) -> None:
        processes = self._process_sets.get(frame.topic)
        if frame.slot != AGENT:
            if processes:
                processes.relay(frame)
            return
        message = frame.message()
        match message:
            case Warm():
                self._begin(self._warm(message))
            case Start():
                processes = HostProcesses(frame.topic, self._uplink)
                self._process_sets[frame.topic] = processes
                self._begin(processes.start(message, self._servers))
            case Signal():
                if processes:
                    processes.signal(message)
            case Forget():
                self._requests.forget(frame.topic)
                if processes:
                    self._process_sets.pop(frame.topic).forget()
            case Ping(patience):
                if not self._is_pinging:
                    self._is_pinging = True
                    self._begin(self._end_after_silence(patience))
            case _:
                self._requests.take(frame.topic, message)

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop itself holds a task only weakly.
        task.add_done_callback(self._tasks.discard)

    async def _warm(self, warm: Warm) -> None:
        with suppress(CannotStart):  # The next run meets the same fault, and reports it.
            await self._servers.ready(warm)

    async def _end_after_silence(self, patience: float) -> None:
        await self._uplink.until_silent(patience)
        self._done.set()
