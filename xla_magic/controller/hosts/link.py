"""The controller's end of the line to one host's agent. It lives on the event loop.

One link carries many conversations, called "topics", such as a file transfer or a worker group.
Within a topic, a "slot" is one rank, or the agent itself.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from typing import IO, Any

from xla_magic import diagnostics, settings, system
from xla_magic.controller.hosts.transports import Transport
from xla_magic.machine import boot
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.hosts import Chunk, Diagnostics, Environment, Forget, Reply, Taken
from xla_magic.protocol.messages import Message, from_json, openings
from xla_magic.protocol.ranks import Finished, Idle, Observed, Reached
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import AGENT, CHUNK_BYTES, Frame

Listener = Callable[[int, Message], None]
"""A listener takes a slot and its message."""
_REPEATED = openings(Reached, Observed, Finished, Idle)
"""Most ranks say these in the same words. They have no bytes beside them, and nobody edits one."""
_decode_once = functools.lru_cache(maxsize=8)(from_json)


class Link:
    def __init__(self, transport: Transport, notebook: Environment) -> None:
        self.transport = transport
        self.has_answered = False
        self.lost = ""
        """Why the link was lost. It is empty until then."""
        self.said = ""
        """The last that the transport wrote to its standard error."""
        self.carried: dict[str, str] = {}
        """The host's folder for each archive of the user's modules, by digest."""
        self._topics = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._stream: FrameStream | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  Closed with the link.
        self._is_settled = asyncio.Event()
        """This is set once the link is up, or lost."""
        self._task = asyncio.create_task(self._serve(notebook))

    async def connected(self) -> None:
        await self._is_settled.wait()
        if self.lost:
            raise ConnectionError(self.lost)

    def open_topic(self, listener: Listener) -> int:
        topic = next(self._topics)
        self._listeners[topic] = listener
        if self.lost:
            asyncio.get_running_loop().call_soon(listener, AGENT, Reply(self.lost, ok=False))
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
        on_answer: Callable[[Any], object] = lambda answer: None,
        file: IO[bytes] | None = None,
        held: contextlib.ExitStack | None = None,
    ) -> Reply:
        """Send the file and then the message. With `held`, the topic lives until that closes.

        A thread calls `on_answer` with each answer in turn. The agent sends only a few ahead, so
        a slow disk here holds up that request, and neither fills the memory nor stalls the link.
        """
        answers: asyncio.Queue[Message] = asyncio.Queue()
        with contextlib.ExitStack() as stack:
            topic = self.open_topic(lambda _, answer: answers.put_nowait(answer))
            (held or stack).callback(self.forget, topic)
            while file and self._stream and not self.lost:
                piece = await in_thread(functools.partial(file.read, CHUNK_BYTES))
                if not piece:
                    break
                self.send(Chunk(piece), topic)
                await self._stream.drained()
            self.send(message, topic)
            while not isinstance(answer := await answers.get(), Reply):
                await in_thread(functools.partial(on_answer, answer))
                self.send(Taken(), topic)
            return answer

    def close(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = reason
        if self._stream:
            self._stream.close()
        self._task.cancel()
        self._is_settled.set()
        self.said = boot.last_words(self._errors)
        if self._process:
            if self._process.poll() is None and not self.transport.is_local:
                system.send_signal(-self._process.pid, signal.SIGTERM)
            self._reap(self._process, 40)
        for listener in list(self._listeners.values()):
            listener(AGENT, Reply(reason, ok=False))

    def disown(self) -> None:
        """In a fork of the kernel: let go, so that the agent still sees the kernel's end."""
        if self._stream:
            for descriptor in self._stream.descriptors:
                os.close(descriptor)

    async def _serve(self, notebook: Environment) -> None:
        transport = self.transport
        reading, their_output = os.pipe()
        their_input, writing = os.pipe()
        system.widen_pipe(reading)
        self._stream = FrameStream(reading, writing, self._on_frame, self._on_end)
        try:
            # Its own session keeps the notebook's interrupts, and any password prompt, away.
            self._process = subprocess.Popen(
                transport.command,
                stdin=their_input,
                stdout=their_output,
                stderr=self._errors,
                start_new_session=True,
                env=notebook.env,
                cwd=notebook.cwd if os.path.isdir(notebook.cwd) else os.sep,
            )
        except OSError as error:
            self._errors.write(f"{transport.command[0]}: {error.strerror}".encode())
            self._on_end()
            return
        finally:
            os.close(their_input)
            os.close(their_output)
        await self._stream.skip_past(transport.greeting)
        self._is_settled.set()
        if not transport.is_local:
            self._stream.send_bytes(transport.bootstrap())
            patience = max(settings.LINK_SECONDS.get(notebook.env), 1)
            await self._stream.until_silent(patience)
            self.close(f"it was silent for {patience:g} s")

    def _reap(self, process: subprocess.Popen[bytes], tries: int) -> None:
        if process.poll() is None:
            if tries <= 0:
                system.kill_tree(process.pid)
            asyncio.get_running_loop().call_later(0.05, self._reap, process, tries - 1)

    def _on_frame(self, frame: Frame) -> None:
        self.has_answered = True
        try:
            is_repeated = frame.body.startswith(_REPEATED)
            message = _decode_once(frame.body) if is_repeated else frame.message()
        except ValueError as error:
            diagnostics.note_error(error)
            self.close("its connection was garbled")
            return
        if frame.topic in self._listeners:
            self._listeners[frame.topic](frame.slot, message)
        elif isinstance(message, Diagnostics) and not frame.topic:
            for line in message.lines:
                diagnostics.note(f"an agent: {line}")

    def _on_end(self) -> None:
        if not self._is_settled.is_set():
            self.close("it could not be reached")
        self.close("the agent was killed" if self.transport.is_local else "its connection closed")
