"""One agent for each host. It runs no user code, and nothing that it started outlives it.

controller <-- frames on stdin and stdout --> agent --> fork server --fork--> rank
                                                ^------- output, trace, channel --'
"""

import asyncio
import os
import resource
import signal

from xla_magic import system
from xla_magic.agent.fork_servers import ForkServers
from xla_magic.agent.host_processes import HostProcesses
from xla_magic.agent.requests import RequestServer
from xla_magic.diagnostics import suppress
from xla_magic.machine import facts
from xla_magic.protocol.hosts import Forget, Reply, Signal, Start, Warm
from xla_magic.protocol.messages import Message
from xla_magic.protocol.wire import AGENT, Frame


def main(is_remote: bool = False) -> None:
    if not is_remote:
        system.signal_on_parent_death(signal.SIGTERM)
    system.adopt_orphans()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Each rank takes three, and gloo one a peer.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    try:
        asyncio.run(_serve())
    finally:
        for child in system.children(os.getpid()):
            system.kill_tree(child)


async def _serve() -> None:
    agent = _Agent()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, agent.ended.set)
    await agent.ended.wait()
    with system.marked(facts.LEAVING):
        await asyncio.gather(*map(HostProcesses.let_go, agent.process_sets.values()))
    agent.close()
    agent.servers.close()
    for processes in agent.process_sets.values():
        processes.close()


class _Agent(RequestServer):
    def __init__(self) -> None:
        super().__init__()
        self.servers = ForkServers(self.commands.values())
        self.process_sets: dict[int, HostProcesses] = {}

    def on_frame(self, frame: Frame) -> None:
        if frame.slot == AGENT:
            super().on_frame(frame)
        elif frame.topic in self.process_sets:
            self.process_sets[frame.topic].relay(frame)

    def take(self, topic: int, message: Message) -> None:
        match message:
            case Start():
                self.process_sets[topic] = HostProcesses(topic, self.uplink, message, self.servers)
            case Signal(name, index):
                if topic in self.process_sets:
                    self.process_sets[topic].signal(index, signal.Signals[name])
            case Forget() if topic in self.process_sets:
                self.process_sets.pop(topic).kill()
            case _:
                super().take(topic, message)

    async def carry_out(self, topic: int, request: Message) -> Reply:
        if isinstance(request, Warm):  # If it fails, the next run meets that too, and reports it.
            await self.servers.ready(request)
        return await super().carry_out(topic, request)
