"""The kernel's end of the line to one host's agent. Lives on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable

from xla_magic import settings, system
from xla_magic.controller.hosts.transports import Transport
from xla_magic.protocol.hosts import Chunk, Forget, Reply
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import AGENT, Frame, Message

Listener = Callable[[int, Message | None], None]
"""Takes a slot and its message, or None when the link is lost."""


class LinkLost(Exception):
    pass


class Link:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.lost = ""
        """Why, once it is."""
        self.said = ""
        """The last that the transport wrote to its standard error."""
        self.carried: dict[str, str] = {}
        """The host's folder for each bundle of local modules, by digest."""
        self._topics = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._stream: FrameStream | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        transport = self.transport
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  Closed with the link.
        (reading, their_output), (their_input, writing) = os.pipe(), os.pipe()
        system.widen_pipe(reading)
        try:
            # Its own session keeps the notebook's interrupts, and any password prompt, away.
            self._process = subprocess.Popen(
                transport.command,
                stdin=their_input,
                stdout=their_output,
                stderr=self._errors,
                start_new_session=True,
                env={**os.environ, **transport.env},
            )
        except OSError as error:
            self._errors.write(f"{transport.command[0]}: {error.strerror}".encode())
        finally:
            os.close(their_input)
            os.close(their_output)
        try:
            is_there = not transport.greeting or await _read_until(reading, transport.greeting)
        except asyncio.CancelledError:
            is_there = False
            raise
        finally:
            self._stream = FrameStream(reading, writing, self._on_frame, self._on_end)
            if not (is_there and self._process):
                self.close("it could not be reached")
        if self.lost:
            raise LinkLost(self.lost)
        if not transport.is_local:
            self._stream.send_bytes(transport.bootstrap())
            self._watcher = asyncio.create_task(self._watch(self._stream))

    def open_topic(self, listener: Listener) -> int:
        topic = next(self._topics)
        self._listeners[topic] = listener
        if self.lost:
            asyncio.get_running_loop().call_soon(listener, AGENT, None)
        return topic

    def forget(self, topic: int) -> None:
        if self._listeners.pop(topic, None):
            self.send(Forget(), topic)

    def send(self, message: Message, topic: int = 0, slot: int = AGENT) -> None:
        if self._stream:
            self._stream.send(Frame.of(message, topic, slot))

    async def request(
        self,
        message: Message,
        pieces: Iterable[bytes | memoryview] = (),
        on_message: Callable[[Message], object] = lambda message: None,
        held: contextlib.ExitStack | None = None,
    ) -> Reply:
        """Send the pieces and then the message. With `held`, the topic lives until that closes."""
        ended: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()

        def listen(_: int, answer: Message | None) -> None:
            if answer is not None and not isinstance(answer, Reply):
                on_message(answer)
            elif not ended.done():
                ended.set_result(answer)

        with contextlib.ExitStack() as stack:
            topic = self.open_topic(listen)
            (held or stack).callback(self.forget, topic)
            for piece in pieces:
                if self._stream and not self.lost:
                    self.send(Chunk(bytes(piece)), topic)
                    await self._stream.drained()
            self.send(message, topic)
            reply = await ended
        if reply is None:
            raise LinkLost(self.lost)
        return reply

    def close(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = reason
        if self._stream:
            self._stream.close()
        if self._watcher:
            self._watcher.cancel()
        with self._errors:
            self._errors.seek(0)
            self.said = self._errors.read()[-4000:].decode(errors="replace").strip()
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if self._process.poll() is None and not self.transport.is_local:
                    os.killpg(self._process.pid, signal.SIGTERM)
            self._reap(self._process, 40)
        for listener in list(self._listeners.values()):
            listener(AGENT, None)

    def disown(self) -> None:
        """In a fork of the kernel: let go, so that the agent still sees the kernel's end."""
        for descriptor in self._stream.descriptors if self._stream else ():
            os.close(descriptor)

    def _reap(self, process: subprocess.Popen[bytes], tries: int) -> None:
        if process.poll() is None:
            if tries <= 0:
                system.kill_tree(process.pid)
            asyncio.get_running_loop().call_later(0.05, self._reap, process, tries - 1)

    def _on_frame(self, frame: Frame) -> None:
        if listener := self._listeners.get(frame.topic):
            try:
                message = frame.message()
            except (ValueError, TypeError):
                self.close("its connection was garbled")
            else:
                listener(frame.slot, message)

    def _on_end(self) -> None:
        self.close("its agent was killed" if self.transport.is_local else "its connection closed")

    async def _watch(self, stream: FrameStream) -> None:
        patience = max(settings.LINK_SECONDS.get(), 1)
        await stream.until_silent(patience)
        self.close(f"it was silent for {patience:g} s")


async def _read_until(descriptor: int, greeting: bytes) -> bool:
    """Skip whatever a login prints. Nothing follows the greeting until we answer it."""
    loop, readable, seen = asyncio.get_running_loop(), asyncio.Event(), b""
    os.set_blocking(descriptor, False)
    loop.add_reader(descriptor, readable.set)
    try:
        while greeting not in seen:
            await readable.wait()
            readable.clear()
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(descriptor, 1 << 16)):
                    return False
                seen = seen[-len(greeting) :] + data
    finally:
        loop.remove_reader(descriptor)
    return True
