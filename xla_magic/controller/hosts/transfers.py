"""Carries things between the notebook and hosts that share no file system with it."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import hashlib
import importlib.util
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.link import LinkLost
from xla_magic.errors import UsageError
from xla_magic.machine import archives
from xla_magic.origins import is_users
from xla_magic.protocol.hosts import Archive, Chunk, Extract, Hold, Reply, Shell
from xla_magic.protocol.wire import CHUNK_BYTES, Message
from xla_magic.serialization.names import analyse

_LARGEST_DATA_FILE = 1 << 20


class TransferFailed(Exception):
    pass


def check_patterns(patterns: Iterable[str], flag: str) -> None:
    for pattern in patterns:
        if not archives.is_inside(pattern):
            raise UsageError(f"{flag} takes paths inside the notebook's directory, not {pattern}.")


def local_modules(names: Iterable[str]) -> dict[str, Path]:
    """The files of those modules that are the user's own, and of their own that they import."""
    files: dict[str, Path] = {}
    waiting = {name.partition(".")[0] for name in names}
    seen = {"__main__", "xla_magic"}
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        for inside, path in _files_of(name):
            files[inside] = path
            if path.suffix == ".py":
                with contextlib.suppress(SyntaxError, ValueError, OSError):
                    imports = analyse(ast.parse(path.read_bytes())).imports
                    waiting |= {one.partition(".")[0] for one in imports}
    return files


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    if spec and spec.submodule_search_locations:
        for folder in map(Path, filter(is_users, spec.submodule_search_locations)):
            for path in filter(Path.is_file, folder.rglob("*")):
                is_wanted = path.suffix == ".py" or path.stat().st_size <= _LARGEST_DATA_FILE
                if is_wanted and "__pycache__" not in path.parts:
                    yield str(name / path.relative_to(folder)), path
    elif spec and spec.has_location and spec.origin and is_users(spec.origin):
        yield Path(spec.origin).name, Path(spec.origin)


async def carry_modules(hosts: Sequence[ReadyHost], files: dict[str, Path]) -> list[str]:
    """A folder on each host that holds these files. Empty where none is needed."""
    packed = io.BytesIO()
    archives.write(packed, files)
    data = packed.getvalue()
    digest = hashlib.sha256(data).hexdigest()

    async def carry(host: ReadyHost) -> str:
        if host.link.transport.is_local or not files:
            return ""
        if digest not in host.link.carried:
            host.link.carried[digest] = await _ask(host, Extract(), _pieces(io.BytesIO(data)))
        return host.link.carried[digest]

    return await asyncio.gather(*map(carry, hosts))


async def hold(hosts: Sequence[ReadyHost], path: str, held: contextlib.ExitStack) -> list[str]:
    """Where each host's ranks can map the kernel's file at `path`, until `held` is closed."""

    async def send(host: ReadyHost) -> str:
        if host.link.transport.is_local:
            return path
        with open(path, "rb") as file:
            return await _ask(host, Hold(), _pieces(file), held=held)

    return await asyncio.gather(*map(send, hosts))


async def put(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    files = archives.match(folder, patterns)
    remote = [host for host in hosts if not host.link.transport.is_local]
    if files and remote:
        with tempfile.NamedTemporaryFile() as packed:
            await asyncio.to_thread(archives.write, packed, files)

            async def send(host: ReadyHost) -> None:
                with open(packed.name, "rb") as file:
                    await _ask(host, Extract(host.facts.environment.cwd), _pieces(file))

            await asyncio.gather(*map(send, remote))
    return sorted(files)


async def fetch(hosts: Sequence[ReadyHost], folder: str, patterns: Sequence[str]) -> list[str]:
    """Bring the files here, under their own names. Of two with one name, the newer wins."""
    found = set(archives.match(folder, patterns))
    for host in hosts:
        if host.link.transport.is_local:
            continue
        with tempfile.TemporaryFile() as packed:
            request = Archive(host.facts.environment.cwd, list(patterns))
            await _ask(host, request, on_data=packed.write)
            found |= set(await asyncio.to_thread(archives.extract, packed, folder, keep_newer=True))
    return sorted(found)


async def shell(host: ReadyHost, command: str, on_data: Callable[[bytes], object]) -> Reply:
    request = Shell(command, host.facts.environment.cwd)
    try:
        return await host.link.request(request, (), lambda chunk: _take(chunk, on_data))
    except LinkLost as error:
        return Reply(str(error), ok=False)


async def _ask(
    host: ReadyHost,
    request: Message,
    pieces: Iterable[bytes] = (),
    on_data: Callable[[bytes], object] = len,
    held: contextlib.ExitStack | None = None,
) -> str:
    try:
        reply = await host.link.request(request, pieces, lambda one: _take(one, on_data), held)
    except LinkLost as error:
        raise TransferFailed(f"Host {host.name} was lost: {error}.") from None
    if not reply.ok:
        raise TransferFailed(f"Copying to or from host {host.name} failed: {reply.text}")
    return reply.text


def _take(message: Message, on_data: Callable[[bytes], object]) -> None:
    if isinstance(message, Chunk):
        on_data(message.data)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")
