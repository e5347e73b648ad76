"""The links to hosts: connected once, kept between cells, and looked at afresh before each."""

import asyncio
from dataclasses import dataclass

from xla_magic import settings
from xla_magic.controller import event_loop
from xla_magic.controller.hosts import transports
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.hosts.transports import Transport
from xla_magic.controller.spec import PlacementRequest
from xla_magic.machine import facts, tpu
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Environment, HostFacts, Probe

_REUSED_SECONDS = 5


@dataclass(frozen=True)
class Host:
    transport: Transport
    link: Link | None
    facts: HostFacts | None
    complaint: str = ""
    """Why there are no facts."""


@dataclass(frozen=True)
class ReadyHost:
    """A host that has passed the checks."""

    link: Link
    facts: HostFacts

    @property
    def name(self) -> str:
        return self.link.transport.name

    @property
    def is_local(self) -> bool:
        return self.link.transport.is_local


class Connections:
    def __init__(self) -> None:
        self._links: dict[Transport, Link] = {}
        self.fixed: list[Transport] = []
        """The hosts of every request, for a controller that is on one of them."""
        self._discovered: dict[str, list[Transport]] = {}
        """What gcloud and Ray last said, since they are slow to ask."""

    async def survey(self, request: PlacementRequest, most: int | None = None) -> list[Host]:
        """Reach every host at once, or the first `most`. Bring back its facts or its complaint."""
        notebook = request.notebook
        deadline = event_loop.now() + settings.REACH_SECONDS.get(notebook.env)
        wanted = await self._discover(request)

        async def visit(transport: Transport) -> Host:
            peer = _peer_of(transport, wanted)
            if transport.is_local:
                link = await self.connect_locally(notebook)
                host_facts = await in_thread(lambda: facts.gather(request.environment, peer))
                return Host(link.transport, link, host_facts)
            probe = Probe(notebook.cwd, request.forwarded | request.overrides, peer)
            probing = self._probe(transport, notebook, probe)
            try:
                return await asyncio.wait_for(probing, max(deadline - event_loop.now(), 1))
            except (ConnectionError, asyncio.TimeoutError) as error:
                link = self._links[transport]
                link.close("it did not answer")
                complaint = link.said or str(error)
                if isinstance(error, asyncio.TimeoutError):
                    complaint = f"{link.said}\n{transports.no_answer(notebook)}".strip()
            if transport.fallback:
                return await visit(transport.fallback)
            return Host(transport, None, None, complaint)

        hosts = await asyncio.gather(*map(visit, wanted[:most]))
        self._discovered[request.hosts] = wanted if all(host.facts for host in hosts) else []
        return hosts

    async def connect(self, transport: Transport, notebook: Environment) -> Link:
        """Every caller gets the link only once it is up."""
        if transport not in self._links or self._links[transport].lost:
            self._links[transport] = Link(transport, notebook)
        link = self._links[transport]
        await link.connected()
        return link

    async def connect_locally(self, notebook: Environment) -> Link:
        """One agent serves this machine, whatever becomes of the notebook's import path."""
        known = next((transport for transport in self._links if transport.is_local), None)
        return await self.connect(known or transports.local(notebook), notebook)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close("xla_magic was unloaded")

    def disown(self) -> None:
        while self._links:
            self._links.popitem()[1].disown()

    async def _discover(self, request: PlacementRequest) -> list[Transport]:
        spec = request.hosts
        if self.fixed:
            return self.fixed
        may_be_pod = request.devices.device != "cpu" and tpu.chips()[1]
        if spec == "local" or (spec == "auto" and not may_be_pod):
            return [transports.local(request.notebook)]
        if spec.startswith(("gcloud:", "ray")) and self._discovered.get(spec):
            return self._discovered[spec]
        local_tpu = None
        if spec == "auto":
            local_tpu = await in_thread(lambda: tpu.find(request.environment.env))
        return await in_thread(lambda: transports.find(spec, local_tpu, request.notebook))

    async def _probe(self, transport: Transport, notebook: Environment, probe: Probe) -> Host:
        link = await self.connect(transport, notebook)
        answers: list[HostFacts] = []
        patience = _REUSED_SECONDS if link.has_answered else None
        try:
            await asyncio.wait_for(link.request(probe, answers.append), patience)
        except asyncio.TimeoutError:
            link.close("it stopped answering")
        if answers and not link.lost:
            return Host(transport, link, answers[0])
        if patience and link.lost:  # It has dropped while the notebook idled.
            return await self._probe(transport, notebook, probe)
        raise ConnectionError(link.lost or "it could not be examined")


def _peer_of(transport: Transport, everyone: list[Transport]) -> str:
    """Name another host. The route to it tells this host which of its addresses to give out."""
    if len(everyone) == 1:
        return ""
    others = [other.peer for other in everyone if other.peer and other.peer != transport.peer]
    return others[0] if others else transport.peer
