"""The hosts of a run: connected once, kept between cells, and looked at afresh before each."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from xla_magic import system
from xla_magic.controller.hosts import discovery, transports
from xla_magic.controller.hosts.link import Link, LinkLost
from xla_magic.controller.hosts.transports import Transport
from xla_magic.errors import UsageError
from xla_magic.machine import facts, tpu
from xla_magic.protocol.hosts import Environment, HostFacts, Probe
from xla_magic.protocol.wire import Message

_REACH_SECONDS = 18
_OWN_TO_EACH_HOST = (
    "TPU_",
    "PTXLA_",
    "CLOUD_TPU_",
    "JPY_",
    "SSH_",
    "PATH",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "HOME",
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
)
_FIGURES = {"MPLBACKEND": "module://xla_magic.worker.matplotlib_backend"}
_FORCED_BY_KERNEL = ("FORCE_COLOR", "CLICOLOR_FORCE")
"""With these, libraries take a pipe for a terminal, and animate their bars into the log."""
_env_at_start = system.environment_at_start()
_links: dict[Transport, Link] = {}
_found: dict[str, list[Transport]] = {}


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


def here(env: Mapping[str, str]) -> Environment:
    """The notebook's environment as they are now, with `env` on top."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise UsageError(
            "The notebook's directory was deleted. Move to another with %cd."
        ) from None
    path = [entry for entry in sys.path if isinstance(entry, str)]
    own = {name: value for name, value in os.environ.items() if name not in _FORCED_BY_KERNEL}
    return Environment({**own, **_FIGURES, **env}, cwd, path)


async def survey(
    spec: str, environment: Environment, env: Mapping[str, str], *, on_cpu: bool = False
) -> list[Host]:
    """Reach every host at once, and bring back its facts or its complaint."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _REACH_SECONDS
    if spec not in ("auto", "local") or (spec == "auto" and not on_cpu and tpu.chips()[1]):
        own = await asyncio.to_thread(tpu.find, environment.env) if spec == "auto" else None
        is_costly = spec.startswith(("gcloud:", "ray"))
        found = _found.get(spec) if is_costly else None
        found = found or await asyncio.to_thread(discovery.find, spec, own)
    else:
        found = [transports.local()]
    changed = {
        name: value
        for name, value in environment.env.items()
        if name.startswith("XLA_MAGIC_")
        or (_env_at_start.get(name) != value and not name.startswith(_OWN_TO_EACH_HOST))
    }
    peers = [transport.peer for transport in found if transport.peer] if len(found) > 1 else []

    async def visit(transport: Transport) -> Host:
        peer = next((one for one in peers if one != transport.peer), "".join(peers[:1]))
        if transport.is_local:
            return Host(transport, await connect(transport), facts.gather(environment, peer))
        host = await _probe(transport, Probe(environment.cwd, {**changed, **env}, peer), deadline)
        if host.facts is None and transport.fallback:
            return await visit(transport.fallback)
        return host

    hosts = await asyncio.gather(*map(visit, found))
    _found[spec] = found if all(host.facts for host in hosts) else []
    return hosts


async def connect(transport: Transport) -> Link:
    if transport not in _links or _links[transport].lost:
        _links[transport] = Link(transport)
        await _links[transport].connect()
    return _links[transport]


def close() -> None:
    while _links:
        _links.popitem()[1].close("xla_magic was unloaded")


async def _probe(transport: Transport, probe: Probe, deadline: float) -> Host:
    answers: list[Message] = []

    async def ask() -> Link:
        is_reused = transport in _links and not _links[transport].lost
        link = await connect(transport)
        try:
            await asyncio.wait_for(
                link.request(probe, (), answers.append), 5 if is_reused else None
            )
        except (LinkLost, asyncio.TimeoutError):
            if not is_reused:
                raise
            link.close("it stopped answering")  # It may have dropped while the notebook was idle.
            return await ask()
        return link

    try:
        link = await asyncio.wait_for(ask(), max(deadline - asyncio.get_running_loop().time(), 1))
    except (LinkLost, asyncio.TimeoutError) as error:
        _links[transport].close("it did not answer")
        late = "" if isinstance(error, LinkLost) else f"\nno answer in {_REACH_SECONDS} s"
        return Host(transport, None, None, f"{_links[transport].said}{late}".strip() or str(error))
    found = next((answer for answer in answers if isinstance(answer, HostFacts)), None)
    return Host(transport, link, found, "" if found else "it could not be examined")


def _disown() -> None:
    while _links:
        _links.popitem()[1].disown()


os.register_at_fork(after_in_child=_disown)
