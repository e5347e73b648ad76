"""Where a run will take place: its hosts, checked, and the processes planned for each."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from xla_magic.agent import freshness
from xla_magic.backends import layout
from xla_magic.backends.layout import Layout
from xla_magic.controller.hosts import connections, preflight, transports
from xla_magic.controller.hosts.connections import Host, ReadyHost
from xla_magic.errors import UsageError
from xla_magic.machine import facts, packages
from xla_magic.options import Options
from xla_magic.protocol.hosts import BackendName, Environment, Start, Warm

_DYING_CHECKS = 5
"""A process that was just killed holds its chip a moment longer, so look more than once."""


@dataclass(frozen=True)
class Placement:
    hosts: list[ReadyHost]
    layout: Layout

    @property
    def is_local(self) -> bool:
        return all(host.link.transport.is_local for host in self.hosts)

    def starts(self, modules: Iterable[str], carried: Sequence[str]) -> list[Start]:
        """`carried` is each host's folder of the notebook's local modules."""
        found = []
        for host, plans, folder in zip(self.hosts, self.layout.processes, carried, strict=True):
            environment = host.facts.environment
            if folder:
                environment = dataclasses.replace(environment, path=[folder, *environment.path])
            found.append(Start(_warm(plans[0].backend, environment, modules), plans))
        return found


async def reach(spec: str, env: Mapping[str, str], *, on_cpu: bool = False) -> list[ReadyHost]:
    hosts = await connections.survey(spec, connections.here(env), env, on_cpu=on_cpu)
    return preflight.passed(hosts, preflight.unreachable(hosts))


async def prepare(options: Options, env: Mapping[str, str], chips_in_use: str) -> Placement:
    """`chips_in_use` says why, if one of this kernel's own runs has the TPU."""
    here = connections.here(env)
    for checks_left in reversed(range(_DYING_CHECKS)):
        hosts = await connections.survey(options.hosts, here, env, on_cpu=options.device == "cpu")
        problems = preflight.unreachable(hosts)
        if any(not host.transport.is_local for host in hosts):
            problems += preflight.mismatched(hosts, packages.installed(here.path), options.hosts)
        if options.device in (None, "tpu"):
            problems += preflight.uneven(hosts)
        if problems and not chips_in_use:
            problems += _held(hosts, None) if options.device != "cpu" else []
        ready = preflight.passed(hosts, problems)
        plan = layout.plan(options, [host.facts for host in ready])
        if plan.first.device == "tpu" and chips_in_use:
            raise UsageError(chips_in_use)
        held = _held(hosts, plan)
        if not held or not checks_left or "This kernel" in held[0].why:
            break
        await asyncio.sleep(0.2)
    return Placement(preflight.passed(hosts, held), plan)


async def warm_up(modules: Iterable[str]) -> None:
    """Have this machine's fork server ready for the next run."""
    here = connections.here({})
    found = facts.gather(here)
    backend, device = layout.choose(Options(), found)
    if not packages.problem(found.versions, backend, device):
        (await connections.connect(transports.local())).send(_warm(backend, here, modules))


def _warm(backend: BackendName, environment: Environment, modules: Iterable[str]) -> Warm:
    names = freshness.preloadable(modules)
    if backend == "torch":  # Else accelerate and transformers choose XLA wherever it is installed.
        env = {**environment.env, "USE_TORCH_XLA": "0"}
        environment = dataclasses.replace(environment, env=env)
        names = [name for name in names if not name.startswith("torch_xla")]
    return Warm(backend, environment, names)


def _held(hosts: Sequence[Host], plan: Layout | None) -> list[preflight.Problem]:
    found = []
    for number, host in enumerate(hosts):
        if host.facts and host.facts.tpu:
            chips = host.facts.tpu.nodes
            if plan:
                chips = [chip for process in plan.processes[number] for chip in process.chips]
            found += preflight.held(host.transport, host.facts, chips)
    return found
