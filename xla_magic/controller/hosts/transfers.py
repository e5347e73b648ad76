"""Carries files between the notebook and hosts that share no file system with it.

The disk is used only from threads, and cancelling closes the file that such a thread works on.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.link import LinkLost
from xla_magic.machine import archives
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Archive, Chunk, Extract, Hold, Reply, Shell
from xla_magic.protocol.messages import Message


class TransferFailed(Exception):
    pass


async def carry_modules(hosts: Sequence[ReadyHost], archive: str) -> list[str]:
    """A folder on each host with the files of this tar file. Empty where none is needed."""
    if not archive:
        return [""] * len(hosts)
    digest = await in_thread(lambda: hashlib.sha256(Path(archive).read_bytes()).hexdigest())

    async def carry(host: ReadyHost) -> str:
        if host.is_local:
            return ""
        if digest not in host.link.carried:
            host.link.carried[digest] = await _send(host, archive, Extract())
        return host.link.carried[digest]

    return await asyncio.gather(*map(carry, hosts))


async def hold(hosts: Sequence[ReadyHost], path: str, held: contextlib.ExitStack) -> list[str]:
    """Where each host's ranks can map this machine's file at `path`, until `held` is closed."""

    async def send(host: ReadyHost) -> str:
        return path if host.is_local else await hold_copy(host, path, held)

    return await asyncio.gather(*map(send, hosts))


async def hold_copy(host: ReadyHost, path: str, held: contextlib.ExitStack) -> str:
    return await _send(host, path, Hold(), held)


async def put(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    files = await in_thread(lambda: archives.match(folder, patterns))
    remote = [host for host in hosts if not host.is_local]
    if files and remote:
        with tempfile.NamedTemporaryFile() as packed:
            await in_thread(lambda: archives.write(packed, files))
            await asyncio.gather(
                *(_send(host, packed.name, Extract(host.facts.environment.cwd)) for host in remote)
            )
    return sorted(files)


async def fetch(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    """Bring the files here, under their own names. Of two with one name, the newer wins."""
    found = set(await in_thread(lambda: archives.match(folder, patterns)))
    for host in (host for host in hosts if not host.is_local):
        with tempfile.TemporaryFile() as packed:
            await _receive(host, Archive(host.facts.environment.cwd, list(patterns)), packed)
            extract = functools.partial(archives.extract, packed, folder, keep_newer=True)
            found |= set(await in_thread(extract))
    return sorted(found)


async def shell(host: ReadyHost, command: str, on_data: Callable[[bytes], object]) -> Reply:
    request = Shell(command, host.facts.environment.cwd)
    try:
        return await host.link.request(request, on_message=functools.partial(_take, on_data))
    except LinkLost as error:
        return Reply(str(error), ok=False)


async def _send(
    host: ReadyHost, path: str, request: Message, held: contextlib.ExitStack | None = None
) -> str:
    with open(path, "rb", buffering=0) as file:
        return await _ask(host, request, file, held=held)


async def _receive(host: ReadyHost, request: Message, file: IO[bytes]) -> None:
    writer = concurrent.futures.ThreadPoolExecutor(1)
    writes: list[concurrent.futures.Future[int]] = []
    try:
        await _ask(
            host, request, on_data=lambda data: writes.append(writer.submit(file.write, data))
        )
        await in_thread(lambda: [write.result() for write in writes])
    finally:
        writer.shutdown(wait=False, cancel_futures=True)


async def _ask(
    host: ReadyHost,
    request: Message,
    file: IO[bytes] | None = None,
    on_data: Callable[[bytes], object] = len,
    held: contextlib.ExitStack | None = None,
) -> str:
    try:
        reply = await host.link.request(request, file, functools.partial(_take, on_data), held)
    except LinkLost as error:
        raise TransferFailed(f"Host {host.name} was lost: {error}.") from None
    if not reply.ok:
        raise TransferFailed(f"Copying to or from host {host.name} failed: {reply.text}")
    return reply.text


def _take(on_data: Callable[[bytes], object], message: Message) -> None:
    if isinstance(message, Chunk):
        on_data(message.data)
