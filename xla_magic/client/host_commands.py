"""Shell commands and files for all the hosts of a pod, outside any run."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from xla_magic import phrases
from xla_magic.client.session import Session
from xla_magic.controller.hosts import transfers
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.errors import SpawnError, UsageError
from xla_magic.options import value_types
from xla_magic.protocol.hosts import Reply, Shell
from xla_magic.store.screen import Screen


def shell(session: Session, command: str, hosts: str) -> dict[str, str]:
    if not command.strip():
        raise UsageError("Give a command to run, as in %xla_sh pip install timm")
    ready = session.reach(hosts)
    screens = {host.name: Screen() for host in ready}

    async def run(host: ReadyHost) -> Reply:
        request = Shell(command, host.facts.environment.cwd)
        return await host.link.request(request, lambda chunk: screens[host.name].feed(chunk.data))

    async def run_all() -> list[Reply]:
        return await asyncio.gather(*map(run, ready))

    replies = session.loop.wait(run_all())
    outputs = {}
    failed = []
    for host, reply in zip(ready, replies, strict=True):
        outputs[host.name] = "".join(f"{line.text}\n" for line in screens[host.name].lines)
        if not reply.ok:
            failed.append((host.name, reply.text))
    if failed:
        ends = [f"  {name}: {why}" for name, why in failed[:8]]
        said = [f"  | {line}" for line in outputs[failed[0][0]].splitlines()[-15:]]
        heading = f"the command failed on {len(failed)} of {phrases.count(len(ready), 'host')}."
        raise SpawnError("\n".join([heading, *ends, *said]))
    return outputs


def put(session: Session, paths: Sequence[str], hosts: str) -> list[str]:
    return _copy(session, transfers.put, paths, hosts, "this machine")


def fetch(session: Session, paths: Sequence[str], hosts: str) -> list[str]:
    return _copy(session, transfers.fetch, paths, hosts, "any host")


def _copy(
    session: Session,
    transfer: Callable[[list[ReadyHost], str, Sequence[str]], Coroutine[Any, Any, list[str]]],
    paths: Sequence[str],
    hosts: str,
    where: str,
) -> list[str]:
    if not paths:
        raise UsageError("Name a file, a folder or a pattern to copy.")
    value_types.paths("Copying", paths)
    try:
        names = session.loop.wait(transfer(session.reach(hosts), os.getcwd(), paths))
    except OSError as error:
        raise SpawnError(str(error)) from None
    if not names:
        raise UsageError(f"Nothing on {where} matches {phrases.listed(paths, 'or')}.")
    return names
