"""Hands a run over to a controller in a process of its own."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace

from xla_magic.controller.hosts import transfers, transports
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.link import Link, LinkLost
from xla_magic.controller.spec import Detach, HostName, RunSpec
from xla_magic.errors import UsageError

_ENTRY = "xla_magic.detached"
_END_WITH_KERNEL = ("WANDB_SERVICE",)
"""These name a socket that a child of the kernel serves."""


def is_remote(hosts: list[ReadyHost]) -> bool:
    """Whether the controller goes to the first host, since this machine is none of them."""
    return not any(host.is_local for host in hosts)


async def start(spec: RunSpec, hosts: list[ReadyHost]) -> str:
    """Gives the run's folder, where its controller is."""
    notebook, first = spec.placement.notebook, hosts[0]
    lasting = {name: value for name, value in notebook.env.items() if name not in _END_WITH_KERNEL}
    notebook = replace(notebook, env=lasting)
    spec = replace(spec, placement=replace(spec.placement, notebook=notebook))
    transport = transports.local(notebook, _ENTRY)
    if is_remote(hosts):
        transport = replace(first.link.transport, entry=_ENTRY)
    link = Link(transport, notebook)
    try:
        await link.connected()
        if is_remote(hosts):
            await transfers.put(hosts, notebook.cwd, spec.put)
            # That host gets no more of the notebook's environment than the others do.
            request = replace(spec.placement, notebook=replace(notebook, env={}))
            spec = replace(spec, placement=request, put=(), pinned_modules="")
        with contextlib.ExitStack() as held:
            files = {
                name: getattr(spec, name)
                for name in ("payload", "pinned_modules", "carried_modules")
            }
            there = ReadyHost(link, first.facts)
            for name in (name for name in files if files[name]):
                files[name] = await transfers.hold_copy(there, files[name], held)
            names = [HostName(host.name, host.link.transport.peer) for host in hosts]
            reply = await link.request(Detach(replace(spec, **files), names))
    except (LinkLost, transfers.TransferFailed, OSError) as error:
        link.close("it failed")
        raise UsageError(f"The run could not be detached: {error}\n{link.said}".strip()) from None
    finally:
        link.close("the run is detached")
        await asyncio.sleep(0)
    if not reply.ok and is_remote(hosts):
        raise UsageError(
            f"A detached run is controlled from its first host, {first.name}, which must reach the "
            f"others by itself. From there:\n{reply.text}"
        )
    if not reply.ok:
        raise UsageError(reply.text)
    return reply.text
