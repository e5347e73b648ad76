"""What an agent does besides ranks: facts, files, a detached run's folder, and shell commands.

A detached run's controller takes its files and its spec in the same way.
"""

import asyncio
import collections
import contextlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from xla_magic import system
from xla_magic.machine import archives, facts
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol import hosts
from xla_magic.protocol.hosts import Chunk, FolderPiece, ReadFolder, Reply
from xla_magic.protocol.messages import Message
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import CHUNK_BYTES, Frame
from xla_magic.store import folders

_MOST_AHEAD = 16
"""How many answers to one request may be on their way before the other side has taken them."""


class RequestServer:
    """Answers the requests on stdin, each on its topic. A request's file comes first, in chunks."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()
        """This is set when the other side has gone, or fallen silent."""
        # The frames move off descriptors 0 and 1, so that no child can read or write among them.
        self.uplink = FrameStream(os.dup(0), os.dup(1), self.on_frame, self.ended.set)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.commands: dict[int, int] = {}
        """The pid of each running shell command, by topic."""
        self.answers: dict[int, asyncio.Task[None]] = {}
        self._files: dict[int, system.SharedFile] = collections.defaultdict(system.SharedFile)
        self._write_errors: dict[int, OSError] = {}
        self._windows: dict[int, asyncio.Semaphore] = {}
        self._temporary_folders: list[str] = []
        self._pinging: asyncio.Task[None] | None = None

    def on_frame(self, frame: Frame) -> None:
        self.take(frame.topic, frame.message())

    def take(self, topic: int, message: Message) -> None:
        match message:
            case Chunk(data):
                try:
                    self._files[topic].file.write(data)
                except OSError as error:
                    self._write_errors[topic] = error
            case hosts.Taken():
                if topic in self._windows:
                    self._windows[topic].release()
            case hosts.Forget():
                self.forget(topic)
            case hosts.Ping(patience):
                if not self._pinging:
                    self._pinging = asyncio.create_task(self.uplink.until_silent(patience))
                    self._pinging.add_done_callback(lambda _: self.ended.set())
            case _:
                self.answers[topic] = asyncio.create_task(self._answer(topic, message))

    def forget(self, topic: int) -> None:
        if topic in self.answers:
            self.answers.pop(topic).cancel()
        if topic in self.commands:
            system.kill_tree(self.commands.pop(topic))
        self._windows.pop(topic, None)
        if topic in self._files:
            self._files.pop(topic).close()

    def close(self) -> None:
        for shared in self._files.values():
            shared.close()
        for folder in self._temporary_folders:
            shutil.rmtree(folder, ignore_errors=True)

    async def _answer(self, topic: int, request: Message) -> None:
        try:
            if topic in self._write_errors:
                raise self._write_errors.pop(topic)
            reply = await self.carry_out(topic, request)
        except (OSError, ValueError, tarfile.TarError) as error:
            reply = Reply(str(error), ok=False)
        self.uplink.send(Frame.of(reply, topic))

    async def carry_out(self, topic: int, request: Message) -> Reply:
        match request:
            case hosts.Probe():
                host = await in_thread(lambda: facts.of_agent(request))
                self.uplink.send(Frame.of(host, topic))
            case hosts.Hold():
                self._files[topic].file.flush()
                return Reply(self._files[topic].path)
            case hosts.Extract(folder):
                if not folder:
                    folder = tempfile.mkdtemp(prefix="xla-magic-")
                    self._temporary_folders.append(folder)
                received = self._files[topic].file
                await in_thread(lambda: archives.extract(received, folder))
                return Reply(folder)
            case hosts.Archive(folder, patterns):
                with tempfile.TemporaryFile() as file:
                    await in_thread(lambda: archives.write(file, archives.match(folder, patterns)))
                    await self._send_all(topic, _chunks(file))
            case ReadFolder(folder, sizes):
                is_live = await in_thread(lambda: _tend_folder(request))
                if sizes is not None:
                    await self._send_all(topic, _new_pieces(Path(folder), sizes))
                return Reply("live" if is_live else "")
            case hosts.Shell():
                return await self._run(topic, request)
        return Reply()

    async def _run(self, topic: int, request: hosts.Shell) -> Reply:
        # So that `pip` is the one that belongs to the ranks' Python.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        process = subprocess.Popen(
            request.command,
            bufsize=0,
            shell=True,
            cwd=request.folder,
            env={**os.environ, "PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdout is not None
        self.commands[topic] = process.pid
        reaping = asyncio.create_task(in_thread(process.wait))  # It outlasts a cancellation.
        await self._send_all(topic, _chunks(process.stdout))
        code = await reaping
        del self.commands[topic]
        return Reply(f"exit code {code}", ok=code == 0)

    async def _send_all(self, topic: int, messages: Iterator[Message]) -> None:
        window = self._windows[topic] = asyncio.Semaphore(_MOST_AHEAD)
        while message := await in_thread(lambda: next(messages, None)):
            await window.acquire()
            self.uplink.send(Frame.of(message, topic))
            await self.uplink.drained()


def _chunks(file: IO[bytes]) -> Iterator[Chunk]:
    with file:
        while data := file.read(CHUNK_BYTES):
            yield Chunk(data)


def _tend_folder(request: ReadFolder) -> bool:
    """Stop the run or remove its folder, if that is asked for. Say whether the run lives."""
    directory = Path(request.folder)
    is_live = folders.is_live(directory)
    if request.stops and is_live:
        folders.request_stop(directory)
    if request.removes and not is_live:
        folders.remove(directory)
    return is_live


def _new_pieces(directory: Path, sizes: Mapping[str, int]) -> Iterator[FolderPiece]:
    # The record is read first and sent last, so that it never names a file that is not there.
    record = list(_new_part(directory, folders.EVENTS, sizes))
    for path in folders.our_files(directory):
        is_private = path.suffix == ".partial" or path.name in (folders.STOP, folders.DETACHED)
        if not is_private and path.name != folders.EVENTS:
            yield from _new_part(directory, str(path.relative_to(directory)), sizes)
    yield from record


def _new_part(directory: Path, name: str, sizes: Mapping[str, int]) -> Iterator[FolderPiece]:
    """Read what follows the part of a file that has been copied, or all if it was rewritten."""
    with contextlib.suppress(FileNotFoundError), open(directory / name, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        copied = sizes.get(name, 0)
        start = file.seek(0 if name == folders.PULSES or copied > size else copied)
        if not size and name not in sizes:
            yield FolderPiece(name, 0)
        for offset in range(start, size, CHUNK_BYTES):
            yield FolderPiece(name, offset, file.read(min(size - offset, CHUNK_BYTES)))
