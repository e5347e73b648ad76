"""Where a run will take place: its hosts, checked, and the processes planned for each."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_magic.backends import layout, registry
from xla_magic.backends.backend import Backend
from xla_magic.backends.layout import Layout
from xla_magic.controller import preloading
from xla_magic.controller.hosts import preflight
from xla_magic.controller.hosts.connections import Connections, Host, ReadyHost
from xla_magic.controller.spec import PlacementRequest
from xla_magic.errors import UsageError
from xla_magic.machine import facts, packages
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Environment, HostFacts, Start, Warm

_DYING_CHECKS = 5
"""A process that was just killed holds its chip a moment longer, so look more than once."""


@dataclass(frozen=True)
class Placement:
    hosts: list[ReadyHost]
    layout: Layout

    @property
    def is_local(self) -> bool:
        return all(host.is_local for host in self.hosts)

    def starts(
        self, modules: Iterable[str], carried: Sequence[str], is_turned: bool
    ) -> list[Start]:
        """`carried` is each host's folder of the user's modules."""
        found, processes = [], (self.layout.turned() if is_turned else self.layout).processes
        for host, plans, folder in zip(self.hosts, processes, carried, strict=True):
            environment = host.facts.environment
            if folder:
                environment = dataclasses.replace(environment, path=[folder, *environment.path])
            found.append(Start(_warm(self.layout.backend, host.facts, environment, modules), plans))
        return found


async def reach(connections: Connections, request: PlacementRequest) -> list[ReadyHost]:
    hosts = await connections.survey(request)
    return preflight.passed(hosts, preflight.unreachable(hosts))


async def place(
    connections: Connections, request: PlacementRequest, chips_in_use: str = ""
) -> Placement:
    """`chips_in_use` says why, if one of this kernel's own runs has the TPU."""
    device = request.devices.device
    checks_left = _DYING_CHECKS
    while True:
        hosts = await connections.survey(request)
        problems = preflight.unreachable(hosts)
        if any(not host.transport.is_local for host in hosts):
            own = await in_thread(lambda: packages.installed(request.notebook.folders))
            problems += preflight.mismatched(hosts, own, request.hosts)
        if device in (None, "tpu"):
            problems += preflight.uneven(hosts)
        if problems and not chips_in_use and device != "cpu":
            problems += _held(hosts, None)
        ready = preflight.passed(hosts, problems)
        plan = layout.plan(request.devices, [host.facts for host in ready])
        if plan.first.device == "tpu" and chips_in_use:
            raise UsageError(chips_in_use)
        held = _held(hosts, plan)
        checks_left -= not all(problem.is_passing for problem in held)
        if not held or not checks_left or held[0].is_lasting:
            break
        await asyncio.sleep(0.2)
    return Placement(preflight.passed(hosts, held), plan)


async def warm_up(
    connections: Connections, request: PlacementRequest, modules: Iterable[str]
) -> None:
    """Have this machine's fork server ready for the next run."""
    found = await in_thread(lambda: facts.gather(request.environment))
    backend, device = registry.choose(request.devices, found)
    if not backend.obstacle(found.versions, device):
        link = await connections.connect_locally(request.notebook)
        link.send(_warm(backend, found, request.environment, modules))


def _warm(
    backend: Backend, host: HostFacts, environment: Environment, modules: Iterable[str]
) -> Warm:
    for other in registry.others(backend.name):
        if other.package in host.versions:
            environment = environment.with_variables(other.environment_when_unused())
    environment = environment.with_variables(backend.import_environment())
    names = list(filter(backend.may_preload, preloading.preloadable(modules)))
    return Warm(backend.name, backend.package, environment, names)


def _held(hosts: Sequence[Host], plan: Layout | None) -> list[preflight.Problem]:
    found = []
    for number, host in enumerate(hosts):
        if host.facts and host.facts.tpu:
            chips = host.facts.tpu.nodes
            if plan:
                chips = [chip for process in plan.processes[number] for chip in process.chips]
            found += preflight.held(host.transport, host.facts, chips)
    return found
