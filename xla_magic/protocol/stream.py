"""Frames over a pair of descriptors, on an asyncio loop, never blocking it."""

from __future__ import annotations

import asyncio
import collections
import os
import threading
from collections.abc import Callable

from xla_magic.protocol.hosts import Ping
from xla_magic.protocol.wire import CHUNK_BYTES, Frame, FrameSplitter

_BEATS = 5
"""How many pings are sent within the time that a peer may be silent."""


class FrameStream:
    """Reads and writes frames. It owns its two descriptors, which may be the same socket.

    `on_end` is called when the peer closes the stream, but not when this side does.
    """

    def __init__(
        self,
        reading: int,
        writing: int,
        on_frame: Callable[[Frame], None],
        on_end: Callable[[], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._reading = reading
        self._writing = writing
        self._on_frame = on_frame
        self._on_end = on_end
        self._splitter = FrameSplitter()
        self._queue: collections.deque[memoryview] = collections.deque()
        self._gathered: list[bytes] = []
        self._queue_lock = threading.RLock()  # The thread of the heartbeats writes too.
        self._empty = asyncio.Event()
        self._empty.set()
        self._when_drained: set[Callable[[], None]] = set()
        self.backlog = 0
        """How many bytes wait to be written."""
        self._received = 0
        self.closed = False
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)
        self._listen()

    @property
    def descriptors(self) -> set[int]:
        return set() if self.closed else {self._reading, self._writing}

    def send(self, frame: Frame) -> None:
        self.send_bytes(frame.encode())

    def send_soon(self, frame: Frame) -> None:
        """Send the frame in one write with the others of this turn of the loop."""
        if not self._gathered:
            self._loop.call_soon(self.send_bytes, b"")
        self._gathered.append(frame.encode())

    def send_bytes(self, data: bytes) -> None:
        data = b"".join([*self._gathered, data])
        self._gathered.clear()
        with self._queue_lock:
            if data and not self.closed:
                self._enqueue(data)
                if len(self._queue) == 1:
                    self._write()

    async def drained(self) -> None:
        await self._empty.wait()

    async def until_silent(self, patience: float) -> None:
        """Ping the peer until it has sent nothing for `patience` seconds.

        Beats are counted instead of seconds, so that this side's own stall is not held against it.
        Pings come from a thread, so that the peer does not take such a stall for our death.
        """
        done = threading.Event()
        threading.Thread(
            target=self._beat, args=(patience, done), name="xla_magic heartbeat", daemon=True
        ).start()
        try:
            silent_beats = 0
            while silent_beats < _BEATS and not self.closed:
                before = self._received
                await asyncio.sleep(patience / _BEATS)
                silent_beats = silent_beats + 1 if self._received == before else 0
        finally:
            done.set()

    def _beat(self, patience: float, done: threading.Event) -> None:
        ping = Frame.of(Ping(patience)).encode()
        while not done.is_set():
            with self._queue_lock:
                if self.closed or self._loop.is_closed():
                    return
                if not self._queue:
                    self._enqueue(ping)
                if not self._write_what_fits():
                    self._loop.call_soon_threadsafe(self._write)
            done.wait(patience / _BEATS)

    def pause_until_drained(self, other: FrameStream) -> None:
        """Read no more until the other stream has written all that it holds."""
        if not self.closed:
            self._loop.remove_reader(self._reading)
            other._when_drained.add(self._listen)

    def _listen(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._reading, self.read)

    def read(self) -> bool:
        """Handle what has arrived, and say whether there was anything."""
        if self.closed:
            return False
        try:
            data = os.read(self._reading, CHUNK_BYTES // 4)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._received += len(data)
        for frame in self._splitter.feed(data):
            if not self.closed:
                self._on_frame(frame)
        if not data and not self.closed:
            self.close()
            self._on_end()
        return bool(data)

    def close(self) -> None:
        with self._queue_lock:
            if not self.closed:
                self._loop.remove_reader(self._reading)
                self._mark_drained()
                for descriptor in self.descriptors:
                    os.close(descriptor)
                self.closed = True

    def _enqueue(self, data: bytes) -> None:
        self._queue.append(memoryview(data))
        self.backlog += len(self._queue[-1])

    def _write(self) -> None:
        with self._queue_lock:
            if self._write_what_fits():
                self._mark_drained()
            else:
                self._empty.clear()
                self._loop.add_writer(self._writing, self._write)

    def _write_what_fits(self) -> bool:
        """Write until the descriptor would block, and say whether the queue is empty now."""
        while self._queue:
            try:
                sent = os.write(self._writing, self._queue[0])
            except BlockingIOError:
                return False
            except OSError:  # The peer is gone. Its last frames may still be there to read.
                sent = len(self._queue[0])
            self.backlog -= sent
            if rest := self._queue.popleft()[sent:]:
                self._queue.appendleft(rest)
        return True

    def _mark_drained(self) -> None:
        self._queue.clear()
        self.backlog = 0
        if not self._empty.is_set():
            self._loop.remove_writer(self._writing)
            self._empty.set()
        while self._when_drained:
            self._when_drained.pop()()
