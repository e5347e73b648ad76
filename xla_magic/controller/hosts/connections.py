"""The hosts of a run: connected once, kept between cells, and looked at afresh before each."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from xla_magic import system
from xla_magic.controller.hosts import discovery
from xla_magic.controller.hosts import transports as routes
from xla_magic.controller.hosts.link import Link, LinkLost
from xla_magic.controller.hosts.transports import Route
from xla_magic.errors import UsageError
from xla_magic.machine import facts, tpu
from xla_magic.protocol.hosts import HostFacts, Probe, Surroundings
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
_links: dict[Route, Link] = {}
_found: dict[str, list[Route]] = {}


@dataclass(frozen=True)
class Host:
    route: Route
    link: Link | None
    facts: HostFacts | None
    complaint: str = ""
    """Why there are no facts."""


@dataclass(frozen=True)
class Ready:
    """A host that has passed the checks."""

    link: Link
    facts: HostFacts

    @property
    def name(self) -> str:
        return self.link.route.name


def here(env: Mapping[str, str]) -> Surroundings:
    """The notebook's surroundings as they are now, with `env` on top."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise UsageError(
            "The notebook's directory was deleted. Move to another with %cd."
        ) from None
    path = [entry for entry in sys.path if isinstance(entry, str)]
    own = {name: value for name, value in os.environ.items() if name not in _FORCED_BY_KERNEL}
    return Surroundings({**own, **_FIGURES, **env}, cwd, path)


async def survey(
    spec: str, surroundings: Surroundings, env: Mapping[str, str], *, on_cpu: bool = False
) -> list[Host]:
    """Reach every host at once, and bring back its facts or its complaint."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _REACH_SECONDS
    if spec not in ("auto", "local") or (spec == "auto" and not on_cpu and tpu.chips()[1]):
        own = await asyncio.to_thread(tpu.find, surroundings.env) if spec == "auto" else None
        is_costly = spec.startswith(("gcloud:", "ray"))
        found = _found.get(spec) if is_costly else None
        found = found or await asyncio.to_thread(discovery.find, spec, own)
    else:
        found = [routes.local()]
    changed = {
        name: value
        for name, value in surroundings.env.items()
        if name.startswith("XLA_MAGIC_")
        or (_env_at_start.get(name) != value and not name.startswith(_OWN_TO_EACH_HOST))
    }
    peers = [route.peer for route in found if route.peer] if len(found) > 1 else []

    async def visit(route: Route) -> Host:
        peer = next((one for one in peers if one != route.peer), "".join(peers[:1]))
        if route.is_local:
            return Host(route, await connect(route), facts.gather(surroundings, peer))
        host = await _probe(route, Probe(surroundings.cwd, {**changed, **env}, peer), deadline)
        if host.facts is None and route.fallback:
            return await visit(route.fallback)
        return host

    hosts = await asyncio.gather(*map(visit, found))
    _found[spec] = found if all(host.facts for host in hosts) else []
    return hosts


async def connect(route: Route) -> Link:
    if route not in _links or _links[route].lost:
        _links[route] = Link(route)
        await _links[route].connect()
    return _links[route]


def close() -> None:
    while _links:
        _links.popitem()[1].close("xla_magic was unloaded")


async def _probe(route: Route, probe: Probe, deadline: float) -> Host:
    answers: list[Message] = []

    async def ask() -> Link:
        is_reused = route in _links and not _links[route].lost
        link = await connect(route)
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
        _links[route].close("it did not answer")
        late = "" if isinstance(error, LinkLost) else f"\nno answer in {_REACH_SECONDS} s"
        return Host(route, None, None, f"{_links[route].said}{late}".strip() or str(error))
    found = next((answer for answer in answers if isinstance(answer, HostFacts)), None)
    return Host(route, link, found, "" if found else "it could not be examined")


def _disown() -> None:
    while _links:
        _links.popitem()[1].disown()


os.register_at_fork(after_in_child=_disown)
