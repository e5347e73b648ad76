"""What there is to know about this host before a run, found without opening a device."""

from __future__ import annotations

import os
import re
import socket
import sys

from xla_magic import phrases, system
from xla_magic.diagnostics import suppress
from xla_magic.machine import gpus, packages, tpu
from xla_magic.protocol.hosts import STORE_PORTS, Environment, Holder, HostFacts, Probe

LEAVING, DETACHED = "leaving", "detached "
"""Marks of the processes above a rank. The second is followed by a run's id."""
_SECRET = re.compile(r"(?i)((?:token|secret|passw|key|auth|credential)[\w.-]*[= ])\S+|(://)[^/ ]+@")


def gather(environment: Environment, peer: str = "") -> HostFacts:
    found = tpu.find(environment.env)
    holders = system.holders(found.nodes if found else ())
    space = system.shared_memory_space()
    return HostFacts(
        name=socket.gethostname(),
        address=_address_facing(peer) if peer else "127.0.0.1",
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        executable=sys.executable,
        versions=packages.installed(environment.folders),
        tpu=found,
        gpus=gpus.count(environment.env),
        holders=[_holder(*found) for found in holders],
        ports=system.free_ports(STORE_PORTS + (len(found.nodes) if found else 0)),
        memory=system.available_memory(),
        shared_memory=space[1] if space else None,
        environment=environment,
    )


def of_agent(probe: Probe) -> HostFacts:
    """Ranks work in the notebook's directory if this host has one of that name."""
    cwd = probe.cwd if os.path.isdir(probe.cwd) else os.getcwd()
    path = [entry for entry in sys.path if entry]
    return gather(Environment({**os.environ, **probe.env}, cwd, [*path, cwd]), probe.peer)


def _holder(node: str, pid: int, command: str) -> Holder:
    marks = system.marks_above(pid)
    run = next((mark.removeprefix(DETACHED) for mark in marks if mark.startswith(DETACHED)), "")
    return Holder(node, pid, _without_secrets(command), LEAVING in marks, run)


def _address_facing(peer: str) -> str:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # Picks a route, and sends nothing.
        return str(probe.getsockname()[0])
    if len(connection := os.environ.get("SSH_CONNECTION", "").split()) == 4:
        return connection[2]
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "127.0.0.1"


def _without_secrets(command: str) -> str:
    if "xla_magic.worker.fork_server" in command:
        return f"{command.split()[0]} (a rank of xla_magic, perhaps kept by another notebook)"
    return phrases.shortened(_SECRET.sub(lambda found: f"{found[1] or found[2]}***", command), 160)
