"""What an agent does besides ranks: facts, files, a detached run's folder, and shell commands."""

import asyncio
import collections
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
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

_MOST_BYTES_A_REPLY = 16 << 20


class RequestHandler:
    """Answers requests, each on its own topic. A request's file comes before it, in chunks."""

    def __init__(self, uplink: FrameStream, commands: set[int]) -> None:
        self._uplink = uplink
        self._commands = commands
        """The pids of the running shell commands, for whoever kills this process's orphans."""
        self._command_of: dict[int, int] = {}
        self._files: dict[int, system.SharedFile] = collections.defaultdict(system.SharedFile)
        self._write_errors: dict[int, OSError] = {}
        self._temporary_folders: list[str] = []
        self._answering: dict[int, asyncio.Task[None]] = {}

    def take(self, topic: int, message: Message) -> None:
        """Store a chunk, or begin to answer a request."""
        if not isinstance(message, Chunk):
            self._answering[topic] = asyncio.create_task(self._answer(topic, message))
            return
        try:
            self._files[topic].file.write(message.data)
        except OSError as error:
            self._write_errors[topic] = error

    def forget(self, topic: int) -> None:
        answering = self._answering.pop(topic, None)
        if topic in self._command_of:
            system.kill_tree(self._command_of[topic])  # Its task then ends by itself.
        elif answering:
            answering.cancel()
        if topic in self._files:
            self._files.pop(topic).close()

    def close(self) -> None:
        for topic in {*self._files, *self._command_of, *self._answering}:
            self.forget(topic)
        for folder in self._temporary_folders:
            shutil.rmtree(folder, ignore_errors=True)

    async def _answer(self, topic: int, request: Message) -> None:
        try:
            if topic in self._write_errors:
                raise self._write_errors.pop(topic)
            reply = await self._carry_out(topic, request)
        except (OSError, ValueError, tarfile.TarError) as error:
            reply = Reply(str(error), ok=False)
        self._uplink.send(Frame.of(reply, topic))

    async def _carry_out(self, topic: int, request: Message) -> Reply:
        match request:
            case Probe():
                host = await in_thread(lambda: facts.of_agent(request))
                self._uplink.send(Frame.of(host, topic))
            case Hold():
                self._files[topic].file.flush()
                return Reply(self._files[topic].path)
            case Extract(folder):
                if not folder:
                    folder = tempfile.mkdtemp(prefix="xla-magic-")
                    self._temporary_folders.append(folder)
                received = self._files[topic].file
                await in_thread(lambda: archives.extract(received, folder))
                return Reply(folder)
            case Archive(folder, patterns):
                with tempfile.TemporaryFile() as file:
                    await in_thread(lambda: archives.write(file, archives.match(folder, patterns)))
                    await self._send_chunks(topic, lambda: file.read(CHUNK_BYTES))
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
            output = process.stdout.fileno()
            await self._send_chunks(topic, lambda: os.read(output, CHUNK_BYTES))
            code = await in_thread(process.wait)
        self._commands.discard(self._command_of.pop(topic))
        return Reply(f"exit code {code}", ok=code == 0)

    async def _send_chunks(self, topic: int, read: Callable[[], bytes]) -> None:
        while data := await in_thread(read):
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
    pieces = []
    room = _MOST_BYTES_A_REPLY
    for name, size in _measure_files(directory):
        piece = _read_new_part(directory, name, size, request.sizes.get(name, 0), room)
        if piece and (piece.data or name not in request.sizes):
            pieces.append(piece)
            room -= len(piece.data)
        if not room:
            return pieces, Reply(ReadFolder.MORE)
    return pieces, Reply(ReadFolder.LIVE if is_live else "")


def _measure_files(directory: Path) -> list[tuple[str, int | None]]:
    """List the files to copy, each with the size to stop at, or None for all of it."""
    # The record is measured first and sent last, so that it never names a file that is not there.
    events = directory / folders.EVENTS
    record = [(folders.EVENTS, events.stat().st_size)] if events.exists() else []
    others = []
    for path in folders.our_files(directory):
        is_private = path.suffix == ".partial" or path.name in (folders.STOP, folders.DETACHED)
        if not is_private and path != events:
            others.append((str(path.relative_to(directory)), None))
    return [*reversed(others), *record]


def _read_new_part(
    directory: Path, name: str, size: int | None, copied: int, room: int
) -> FolderPiece | None:
    """Read up to `room` bytes after the `copied` ones. Return None if the file is gone."""
    try:
        with open(directory / name, "rb") as file:
            if size is None:
                size = file.seek(0, os.SEEK_END)
            is_rewritten = name == folders.PULSES or copied > size
            start = file.seek(0 if is_rewritten else copied)
            return FolderPiece(name, start, file.read(min(size - start, room)))
    except FileNotFoundError:
        return None
