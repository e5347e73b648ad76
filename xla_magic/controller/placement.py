"""Where a run will take place: its hosts, checked, and its devices, which runs share out."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from xla_magic.backends import layout, registry
from xla_magic.backends.backend import Backend
from xla_magic.backends.layout import Layout, Slot
from xla_magic.controller.hosts import preflight
from xla_magic.controller.hosts.connections import Connections, Host, ReadyHost
from xla_magic.controller.spec import PlacementRequest
from xla_magic.errors import UsageError
from xla_magic.integrations import preloading
from xla_magic.machine import facts
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Environment, HostFacts, Start, Warm

_DYING_CHECKS = 5
"""A process that was just killed holds its chip a moment longer, so look more than once."""
Device = tuple[str, str]
"""A host's name, and one of its devices."""


class DevicePool:
    def __init__(self) -> None:
        self._users: list[tuple[str, frozenset[Device]]] = []
        self.changes = 0
        self.listeners: set[Callable[[], None]] = set()
        """Called whenever devices come free."""

    def users(self, devices: Collection[Device]) -> list[str]:
        """The ids of the runs that have any of them."""
        return [run for run, held in self._users if not held.isdisjoint(devices)]

    @contextlib.contextmanager
    def hold(self, run: str, devices: Collection[Device]) -> Iterator[None]:
        self._users.append(entry := (run, frozenset(devices)))
        self.changes += 1
        try:
            yield
        finally:
            self._users.remove(entry)
            self.changes += 1
            for listener in list(self.listeners):
                listener()


@dataclass(frozen=True)
class Placement:
    hosts: list[ReadyHost]
    layout: Layout
    choices: Sequence[Slot] = ()

    @property
    def slots(self) -> Sequence[Slot]:
        """Where an attempt can run. `layout` is that of the first."""
        return self.choices or [Slot(tuple(range(len(self.hosts))), self.layout, ())]

    def devices(self, slot: Slot) -> set[Device]:
        names = [self.hosts[index].link.transport.name for index in slot.hosts]
        return set(itertools.product(names, slot.devices))

    def within(self, slot: Slot) -> Placement:
        return Placement([self.hosts[index] for index in slot.hosts], slot.layout)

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
    connections: Connections,
    request: PlacementRequest,
    chips_in_use: str = "",
    pool: DevicePool | None = None,
    if_none_is_free: str = "",
) -> Placement:
    """`chips_in_use` says why, if this kernel's other runs leave the TPU to no one.

    Those in `pool` share it. Unless `if_none_is_free` gives a refusal, the run may wait for them.
    """
    pool = pool or DevicePool()
    device = request.devices.device
    checks_left = _DYING_CHECKS
    while True:
        changes = pool.changes
        hosts = await connections.survey(request)
        problems = preflight.unreachable(hosts)
        if any(not host.transport.is_local for host in hosts):
            own = await in_thread(lambda: facts.installed(request.notebook.folders))
            problems += preflight.mismatched(hosts, own, request.hosts)
        if device in (None, "tpu"):
            problems += preflight.uneven(hosts)
        if problems and not chips_in_use and device != "cpu":
            problems += _held(hosts, None)
        ready = preflight.passed(hosts, problems)
        choices = layout.plan_slots(request.devices, [host.facts for host in ready])
        found = Placement(ready, choices[0].layout, choices)
        users = [pool.users(found.devices(slot)) for slot in choices]
        refusal = chips_in_use or (if_none_is_free if all(users) else "")
        if found.layout.first.device == "tpu" and refusal:
            raise UsageError(refusal)
        is_shared = any(users) or changes != pool.changes  # Then the holders may be our ranks.
        needed = choices if request.devices.parallel else choices[:1]
        held = [] if is_shared else _held(hosts, needed)
        checks_left -= not all(problem.is_passing for problem in held)
        if not held or not checks_left or held[0].is_lasting:
            break
        await asyncio.sleep(0.2)
    preflight.passed(hosts, held)
    return found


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


def _held(hosts: Sequence[Host], needed: Sequence[Slot] | None) -> list[preflight.Problem]:
    found = []
    for number, host in enumerate(hosts):
        if host.facts and host.facts.tpu:
            chips = host.facts.tpu.nodes
            if needed:
                rows = (
                    own.layout.processes[own.hosts.index(number)]
                    for own in needed
                    if number in own.hosts
                )
                chips = [chip for row in rows for process in row for chip in process.chips]
            found += preflight.held(host.transport, host.facts, chips)
    return found
