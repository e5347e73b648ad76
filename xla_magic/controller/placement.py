"""Where a run will take place: its hosts, checked, and its devices, which runs share out."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from xla_magic.backends import layout, registry
from xla_magic.backends.backend import Backend
from xla_magic.backends.layout import Layout, Slot
from xla_magic.controller.event_loop import wake
from xla_magic.controller.hosts import preflight
from xla_magic.controller.hosts.connections import Connections, Host, ReadyHost
from xla_magic.controller.spec import PlacementRequest
from xla_magic.errors import UsageError
from xla_magic.integrations import registry as libraries
from xla_magic.machine import facts
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import HostFacts, Warm

_DYING_CHECKS = 5
"""A process that was just killed holds its chip a moment longer, so look more than once."""
Device = tuple[str, str]
"""A host's name, and one of its devices."""


class DevicePool:
    """Knows which of this process's runs use which devices."""

    def __init__(self) -> None:
        self._users: list[tuple[str, set[Device]]] = []

    def users(self, devices: set[Device]) -> list[str]:
        """Give the ids of the runs that have any of these devices."""
        return [run for run, held in self._users if held & devices]

    @contextlib.contextmanager
    def hold(self, run: str, devices: set[Device]) -> Iterator[None]:
        self._users.append((run, devices))
        try:
            yield
        finally:
            self._users.remove((run, devices))
            wake()


@dataclass(frozen=True)
class Placement:
    hosts: list[ReadyHost]
    slots: Sequence[Slot]
    """The sets of devices on which an attempt can run."""

    @property
    def layout(self) -> Layout:
        return self.slots[0].layout

    @property
    def is_local(self) -> bool:
        return all(host.is_local for host in self.hosts)

    def devices(self, slot: Slot) -> set[Device]:
        names = [self.hosts[index].name for index in slot.hosts]
        return set(itertools.product(names, slot.devices))


async def reach(connections: Connections, request: PlacementRequest) -> list[ReadyHost]:
    hosts = await connections.survey(request)
    return preflight.passed(hosts, preflight.unreachable(hosts))


async def place(
    connections: Connections,
    pool: DevicePool,
    request: PlacementRequest,
    tpu_refusal: str = "",
    refusal_if_full: str = "",
) -> Placement:
    """Check the hosts and plan the run's devices, or raise UsageError.

    A run on a TPU is refused with `tpu_refusal`, if there is one. If the runs in `pool` leave it no
    chips, it is refused with `refusal_if_full`, or else it will wait for them.
    """
    checks_left = _DYING_CHECKS
    while True:
        hosts = await connections.survey(request)
        problems = await _problems(hosts, request)
        if problems and not tpu_refusal and request.devices.device != "cpu":
            problems += _held(hosts, None)
        ready = preflight.passed(hosts, problems)
        slots = layout.plan_slots(request.devices, [host.facts for host in ready])
        placement = Placement(ready, slots)
        users = [pool.users(placement.devices(slot)) for slot in slots]
        refusal = tpu_refusal or (refusal_if_full if all(users) else "")
        if refusal and placement.layout.first.device == "tpu":
            raise UsageError(refusal)
        if any(users):  # The chips' holders may be our ranks.
            return placement
        held = _held(hosts, slots if request.devices.parallel else slots[:1])
        if not all(problem.is_passing for problem in held):
            checks_left -= 1
        if not held or not checks_left:
            preflight.passed(hosts, held)
            return placement
        await asyncio.sleep(0.2)


async def _problems(hosts: list[Host], request: PlacementRequest) -> list[preflight.Problem]:
    problems = preflight.unreachable(hosts)
    if not all(host.transport.is_local for host in hosts):
        versions = await in_thread(lambda: facts.installed(request.notebook.folders))
        problems += preflight.mismatched(hosts, versions, request.hosts)
    if request.devices.device in (None, "tpu"):
        problems += preflight.uneven(hosts)
    return problems


async def warm_up(
    connections: Connections, request: PlacementRequest, modules: Iterable[str]
) -> None:
    """Have this machine's fork server ready for the next run."""
    host = await in_thread(lambda: facts.gather(request.environment))
    backend, device = registry.choose(request.devices, host)
    if not backend.obstacle(host.versions, device):
        link = await connections.connect_locally(request.notebook)
        link.send(warm_order(backend, host, modules))


def warm_order(
    backend: Backend, host: HostFacts, modules: Iterable[str], module_folder: str = ""
) -> Warm:
    """Describe the fork server that ranks need. `module_folder` has the user's carried modules."""
    environment = host.environment
    if module_folder:
        environment = dataclasses.replace(environment, path=[module_folder, *environment.path])
    for other in registry.BACKENDS:
        if other.package in host.versions:
            variables = other.fork_server_variables(is_used=other is backend)
            environment = environment.with_variables(variables)
    names = list(filter(backend.may_preload, libraries.preloadable(modules)))
    return Warm(backend.name, backend.package, environment, names)


def _held(hosts: Sequence[Host], needed: Sequence[Slot] | None) -> list[preflight.Problem]:
    """Find the other processes that hold the chips of these slots, or any chips if it is None."""
    chips: dict[int, list[str]] = {index: [] for index in range(len(hosts))}
    for slot in needed or ():
        for index, processes in zip(slot.hosts, slot.layout.processes, strict=True):
            chips[index] += [chip for process in processes for chip in process.chips]
    problems = []
    for index, host in enumerate(hosts):
        if host.facts and host.facts.tpu:
            wanted = chips[index] if needed else host.facts.tpu.nodes
            problems += preflight.held(host.transport, host.facts, wanted)
    return problems
