"""What an agent does besides ranks: facts, files, a detached run's folder, and shell commands."""

from __future__ import annotations

import asyncio
import functools
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from xla_magic import system
from xla_magic.machine import archives, facts
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import (
    Archive,
    Chunk,
    Extract,
    FolderPiece,
    Hold,
    Probe,
    ReadFolder,
    Reply,
    Shell,
)
from xla_magic.protocol.messages import Message
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import CHUNK_BYTES, Frame
from xla_magic.store import folders

_MOST_BYTES = 16 << 20


class RequestHandler:
    def __init__(self, uplink: FrameStream, commands: set[int]) -> None:
        self._uplink = uplink
        self._commands = commands
        self._command_of: dict[int, int] = {}
        self._files: dict[int, system.SharedFile] = {}
        self._problems: dict[int, OSError] = {}
        self._folders: list[str] = []
        self._answering: dict[int, asyncio.Task[None]] = {}

    def take(self, topic: int, message: Message) -> None:
        """Store a chunk, or begin to answer a request."""
        if not isinstance(message, Chunk):
            self._answering[topic] = asyncio.create_task(self._answer(topic, message))
            return
        try:
            self._file(topic).file.write(message.data)
        except OSError as error:
            self._problems[topic] = error

    def forget(self, topic: int) -> None:
        answering = self._answering.pop(topic, None)
        if answering and topic not in self._command_of:  # A command's task ends with it.
            answering.cancel()
        if topic in self._files:
            self._files.pop(topic).close()
        if topic in self._command_of:
            system.kill_tree(self._command_of[topic])

    def close(self) -> None:
        for topic in {*self._files, *self._command_of, *self._answering}:
            self.forget(topic)
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _file(self, topic: int) -> system.SharedFile:
        if topic not in self._files:
            self._files[topic] = system.SharedFile()
        return self._files[topic]

    async def _answer(self, topic: int, request: Message) -> None:
        try:
            if topic in self._problems:
                raise self._problems.pop(topic)
            reply = await self._do(topic, request)
        except (OSError, ValueError, tarfile.TarError) as error:
            reply = Reply(str(error), ok=False)
        self._uplink.send(Frame.of(reply, topic))

    async def _do(self, topic: int, request: Message) -> Reply:
        match request:
            case Probe():
                found = await in_thread(lambda: facts.of_agent(request))
                self._uplink.send(Frame.of(found, topic))
            case Hold():
                self._file(topic).file.flush()
                return Reply(self._file(topic).path)
            case Extract(folder):
                if not folder:
                    self._folders.append(folder := tempfile.mkdtemp(prefix="xla-magic-"))
                await in_thread(functools.partial(archives.extract, self._file(topic).file, folder))
                return Reply(folder)
            case Archive(folder, patterns):
                with tempfile.TemporaryFile() as file:
                    await in_thread(lambda: archives.write(file, archives.match(folder, patterns)))
                    while data := await in_thread(lambda: file.read(CHUNK_BYTES)):
                        await self._send_chunk(topic, data)
            case ReadFolder():
                pieces, reply = await in_thread(lambda: _serve_folder(request))
                for piece in pieces:
                    self._uplink.send(Frame.of(piece, topic))
                return reply
            case Shell():
                return await self._run(topic, request)
        return Reply()

    async def _run(self, topic: int, request: Shell) -> Reply:
        # So that `pip` is the one that belongs to the ranks' Python.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        with subprocess.Popen(
            request.command,
            shell=True,
            cwd=request.folder,
            env={**os.environ, "PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            assert process.stdout is not None
            self._command_of[topic] = process.pid
            self._commands.add(process.pid)
            while data := await asyncio.to_thread(os.read, process.stdout.fileno(), CHUNK_BYTES):
                await self._send_chunk(topic, data)
            code = await asyncio.to_thread(process.wait)
        self._commands.discard(self._command_of.pop(topic))
        return Reply(f"exit code {code}", ok=code == 0)

    async def _send_chunk(self, topic: int, data: bytes) -> None:
        self._uplink.send(Frame.of(Chunk(data), topic))
        await self._uplink.drained()


def _serve_folder(request: ReadFolder) -> tuple[list[FolderPiece], Reply]:
    directory = Path(request.folder)
    is_live = folders.is_live(directory)
    if request.stops and is_live:
        folders.request_stop(directory)
    if request.removes and not is_live:
        folders.remove(directory)
    if request.sizes is None:
        return [], Reply()
    # The record is measured first and sent last, so that it never names a file that is not there.
    events = directory / folders.EVENTS
    sizes = {folders.EVENTS: events.stat().st_size} if events.exists() else {}
    for path in folders.our_files(directory):
        if path.suffix != ".partial" and path.name not in (folders.STOP, folders.DETACHED):
            sizes.setdefault(str(path.relative_to(directory)), -1)
    pieces, room = [], _MOST_BYTES
    for name, size in reversed(sizes.items()):
        try:
            with open(directory / name, "rb") as file:
                size = file.seek(0, 2) if size < 0 else size
                has = request.sizes.get(name)
                is_rewritten = name == folders.PULSES or (has or 0) > size
                start = file.seek(0 if is_rewritten or has is None else has)
                data = file.read(min(size - start, room))
        except FileNotFoundError:
            continue
        if data or has is None:
            pieces.append(FolderPiece(name, start, data))
        if not (room := room - len(data)):
            return pieces, Reply(ReadFolder.MORE)
    return pieces, Reply(ReadFolder.LIVE if is_live else "")
