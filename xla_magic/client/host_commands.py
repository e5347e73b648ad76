"""Shell commands and files for all the hosts of a pod, outside any run."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine
from typing import Any

from xla_magic import phrases
from xla_magic.controller import event_loop, placement
from xla_magic.controller.hosts import transfers
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.errors import SpawnError, UsageError
from xla_magic.store.screen import Screen


def shell(command: str, hosts: str = "auto") -> dict[str, str]:
    """Run a shell command on every host at once, and give the end of each one's output.

    Raises:
        SpawnError: It failed on some host.
    """
    if not command.strip():
        raise UsageError("Give a command to run, as in %xla_sh pip install timm")
    ready = event_loop.wait(placement.reach(hosts, {}))
    screens = {host.name: Screen() for host in ready}

    async def run_all() -> list[Any]:
        runs = (transfers.shell(host, command, screens[host.name].feed) for host in ready)
        return await asyncio.gather(*runs)

    replies = event_loop.wait(run_all())
    outputs = {name: "".join(f"{one.text}\n" for one in own.lines) for name, own in screens.items()}
    failed = [(host.name, one.text) for host, one in zip(ready, replies, strict=True) if not one.ok]
    if failed:
        ends = [f"  {name}: {why}" for name, why in failed[:8]]
        said = [f"  | {line}" for line in outputs[failed[0][0]].splitlines()[-15:]]
        heading = f"the command failed on {len(failed)} of {phrases.count(len(ready), 'host')}."
        raise SpawnError("\n".join([heading, *ends, *said]))
    return outputs


def put(*paths: str, hosts: str = "auto") -> list[str]:
    """Copy files, folders or patterns from the notebook's directory to every host's."""
    return _copied(transfers.put(_reach(hosts, paths), os.getcwd(), paths), paths, "this machine")


def fetch(*paths: str, hosts: str = "auto") -> list[str]:
    """Copy files, folders or patterns here from the hosts. Of two with one name, the newer wins."""
    return _copied(transfers.fetch(_reach(hosts, paths), os.getcwd(), paths), paths, "any host")


def _reach(hosts: str, paths: tuple[str, ...]) -> list[ReadyHost]:
    if not paths:
        raise UsageError("Name a file, a folder or a pattern to copy.")
    transfers.check_patterns(paths, "Copying")
    return event_loop.wait(placement.reach(hosts, {}))


def _copied(work: Coroutine[Any, Any, list[str]], paths: tuple[str, ...], where: str) -> list[str]:
    try:
        names = event_loop.wait(work)
    except (transfers.TransferFailed, OSError) as error:
        raise SpawnError(str(error)) from None
    if not names:
        raise UsageError(f"Nothing on {where} matches {phrases.listed(paths, 'or')}.")
    return names
