"""Carries files between the notebook and hosts that share no file system with it.

The disk is used only from threads, and cancelling closes the file that such a thread works on.
A transfer that fails raises OSError.
"""

import asyncio
import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.spec import RunSpec
from xla_magic.machine import archives
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Archive, Extract, Hold
from xla_magic.protocol.messages import Message


async def send_inputs(
    host: ReadyHost, spec: RunSpec, held: contextlib.ExitStack
) -> tuple[str, str]:
    """Give a host the file of variables until `held` closes, and unpack the user's modules there.

    Return the paths of both on that host. Either is empty if there is nothing to send.
    """
    payload = spec.payload
    folder = ""
    if spec.carried_modules and not host.is_local:
        archive = Path(spec.carried_modules)
        digest = await in_thread(lambda: hashlib.sha256(archive.read_bytes()).hexdigest())
        if digest not in host.link.carried:
            host.link.carried[digest] = await send_file(host.link, spec.carried_modules, Extract())
        folder = host.link.carried[digest]
    if payload and not host.is_local:
        payload = await send_file(host.link, payload, Hold(), held)
    return payload, folder


async def put(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    files = await in_thread(lambda: archives.match(folder, patterns))
    orders = {host.link: Extract(host.facts.environment.cwd) for host in hosts if not host.is_local}
    if files and orders:
        with tempfile.NamedTemporaryFile() as packed:
            await in_thread(lambda: archives.write(packed, files))
            await asyncio.gather(*(send_file(link, packed.name, orders[link]) for link in orders))
    return sorted(files)


async def fetch(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    """Bring the files here, under their own names. Of two with one name, the newer wins."""
    names = set(await in_thread(lambda: archives.match(folder, patterns)))
    for host in hosts:
        if not host.is_local:
            with tempfile.TemporaryFile() as packed:
                request = Archive(host.facts.environment.cwd, list(patterns))
                await ask(host.link, request, on_answer=lambda chunk: packed.write(chunk.data))
                extract = functools.partial(archives.extract, packed, folder, keep_newer=True)
                names.update(await in_thread(extract))
    return sorted(names)


async def send_file(
    link: Link, path: str, request: Message, held: contextlib.ExitStack | None = None
) -> str:
    with open(path, "rb", buffering=0) as file:
        return await ask(link, request, file=file, held=held)


async def ask(link: Link, request: Message, **options: Any) -> str:
    """Make a request with the options of `Link.request`, and return the text of its reply."""
    reply = await link.request(request, **options)
    if reply.ok:
        return reply.text
    if link.lost:
        raise OSError(f"Host {link.transport.name} was lost: {link.lost}.")
    raise OSError(f"Copying to or from host {link.transport.name} failed: {reply.text}")
