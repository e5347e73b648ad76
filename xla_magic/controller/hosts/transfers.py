"""Carries files between the notebook and hosts that share no file system with it.

The disk is used only from threads, and cancelling closes the file that such a thread works on.
"""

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
from xla_magic.controller.hosts.link import Link, LinkLost, ignore
from xla_magic.machine import archives
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Archive, Chunk, Extract, Hold, Reply, Shell
from xla_magic.protocol.messages import Message


class TransferFailed(Exception):
    pass


async def carry_modules(hosts: Sequence[ReadyHost], archive: str) -> list[str]:
    """Unpack this tar file on each host. Return the folders, with "" where none is needed."""
    if not archive:
        return [""] * len(hosts)
    digest = await in_thread(lambda: hashlib.sha256(Path(archive).read_bytes()).hexdigest())

    async def carry(host: ReadyHost) -> str:
        if host.is_local:
            return ""
        if digest not in host.link.carried:
            host.link.carried[digest] = await send_file(host.link, archive, Extract())
        return host.link.carried[digest]

    return await asyncio.gather(*map(carry, hosts))


async def hold(hosts: Sequence[ReadyHost], path: str, held: contextlib.ExitStack) -> list[str]:
    """Give each host a copy of this file until `held` is closed. Return its path on each."""
    if not path:
        return [""] * len(hosts)

    async def send(host: ReadyHost) -> str:
        return path if host.is_local else await send_file(host.link, path, Hold(), held)

    return await asyncio.gather(*map(send, hosts))


async def put(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    files = await in_thread(lambda: archives.match(folder, patterns))
    remote = [host for host in hosts if not host.is_local]
    if files and remote:
        with tempfile.NamedTemporaryFile() as packed:
            await in_thread(lambda: archives.write(packed, files))
            requests = {host.link: Extract(host.facts.environment.cwd) for host in remote}
            await asyncio.gather(
                *(send_file(link, packed.name, requests[link]) for link in requests)
            )
    return sorted(files)


async def fetch(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    """Bring the files here, under their own names. Of two with one name, the newer wins."""
    names = set(await in_thread(lambda: archives.match(folder, patterns)))
    for host in hosts:
        if host.is_local:
            continue
        with tempfile.TemporaryFile() as packed:
            await _receive(host.link, Archive(host.facts.environment.cwd, list(patterns)), packed)
            extract = functools.partial(archives.extract, packed, folder, keep_newer=True)
            names.update(await in_thread(extract))
    return sorted(names)


async def shell(host: ReadyHost, command: str, on_data: Callable[[bytes], object]) -> Reply:
    request = Shell(command, host.facts.environment.cwd)
    try:
        return await host.link.request(request, on_message=functools.partial(_take, on_data))
    except LinkLost as error:
        return Reply(str(error), ok=False)


async def send_file(
    link: Link, path: str, request: Message, held: contextlib.ExitStack | None = None
) -> str:
    with open(path, "rb", buffering=0) as file:
        return await _ask(link, request, file, held=held)


async def _receive(link: Link, request: Message, file: IO[bytes]) -> None:
    writer = concurrent.futures.ThreadPoolExecutor(1)
    writes: list[concurrent.futures.Future[int]] = []
    try:
        await _ask(link, request, None, lambda data: writes.append(writer.submit(file.write, data)))
        await in_thread(lambda: [write.result() for write in writes])
    finally:
        writer.shutdown(wait=False, cancel_futures=True)


async def _ask(
    link: Link,
    request: Message,
    file: IO[bytes] | None = None,
    on_data: Callable[[bytes], object] = ignore,
    held: contextlib.ExitStack | None = None,
) -> str:
    try:
        reply = await link.request(request, file, functools.partial(_take, on_data), held)
    except LinkLost as error:
        raise TransferFailed(f"Host {link.transport.name} was lost: {error}.") from None
    if not reply.ok:
        raise TransferFailed(f"Copying to or from host {link.transport.name} failed: {reply.text}")
    return reply.text


def _take(on_data: Callable[[bytes], object], message: Message) -> None:
    if isinstance(message, Chunk):
        on_data(message.data)
