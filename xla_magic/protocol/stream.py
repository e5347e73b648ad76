"""Pipes and sockets on an asyncio loop, which they never block."""

from __future__ import annotations

import asyncio
import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable

from xla_magic.protocol.hosts import Ping
from xla_magic.protocol.wire import CHUNK_BYTES, Frame, FrameSplitter

_BEATS = 5
"""How many pings are sent within the time that a peer may be silent."""
_MOST_BACKLOG = 4 << 20
_FLOOD_BYTES = 1 << 16


class DescriptorReader:
    """Passes on the bytes that arrive at a descriptor, which it owns."""

    read_bytes = CHUNK_BYTES
    outlet: FrameStream | None = None
    """Where the bytes go next. While that is backed up, the writer has to wait too."""
    gather_seconds = 0.0
    """How long to pause after a small read, so that a chatty writer costs few calls."""

    def __init__(self, reading: int, on_data: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._reading = reading
        self._on_data = on_data
        self.closed = False
        os.set_blocking(reading, False)
        self._listen()

    def read(self) -> int:
        """Pass on what has arrived, and return its size."""
        try:
            data = b"" if self.closed else os.read(self._reading, self.read_bytes)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if data:
            self._on_data(data)
        elif not self.closed:
            self._end()
        return len(data)

    def finish(self) -> None:
        """Pass on what is waiting, and close."""
        while self.read() == self.read_bytes:
            pass
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._reading)
            os.close(self._reading)

    def _end(self) -> None:
        self.close()

    def _listen(self, *_: object) -> None:
        if not self.closed:
            self._loop.add_reader(self._reading, self._on_readable)

    def _on_readable(self) -> None:
        if self.outlet and self.outlet.backlog > _MOST_BACKLOG:
            self._loop.remove_reader(self._reading)
            self.outlet.drained().add_done_callback(self._listen)
        elif 0 < self.read() < _FLOOD_BYTES and self.gather_seconds:
            self._loop.remove_reader(self._reading)
            self._loop.call_later(self.gather_seconds, self._listen)


class FrameStream(DescriptorReader):
    """Reads and writes frames. It owns its two descriptors, which may be the same socket.

    `on_end` is called when the peer closes the stream, but not when this side does.
    """

    read_bytes = CHUNK_BYTES // 4

    def __init__(
        self,
        reading: int,
        writing: int,
        on_frame: Callable[[Frame], object],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(reading, self._split)
        os.set_blocking(writing, False)
        self._writing = writing
        self._on_frame = on_frame
        self._on_end = on_end
        self._splitter = FrameSplitter()
        self._silent_beats = 0
        self._lock = threading.RLock()  # The thread of the heartbeats writes too.
        self._unsent: collections.deque[memoryview] = collections.deque()
        self._when_drained: list[asyncio.Future[None]] = []
        self._is_blocked = False
        self.backlog = 0
        """How many bytes wait to be written."""

    @property
    def descriptors(self) -> set[int]:
        return set() if self.closed else {self._reading, self._writing}

    def send(self, frame: Frame) -> None:
        self.send_bytes(frame.encode())

    def send_bytes(self, data: bytes) -> None:
        self._enqueue(data)
        self._flush()

    def send_soon(self, frame: Frame) -> None:
        """Send the frame in one write with the others of this turn of the loop."""
        data = frame.encode()
        with self._lock:  # Else a heartbeat could take what is unsent, and leave this behind.
            if not self._unsent:
                self._loop.call_soon(self._flush)
            self._enqueue(data)

    def drained(self) -> asyncio.Future[None]:
        """Give a future that is done once all has been written, or the stream is closed."""
        future = self._loop.create_future()
        self._when_drained.append(future)
        self._flush()
        return future

    async def skip_past(self, greeting: bytes) -> None:
        """Drop whatever a login prints. Nothing follows the greeting until we answer it."""
        seen = b""
        pieces: asyncio.Queue[bytes] = asyncio.Queue()
        self._on_data = pieces.put_nowait
        while greeting not in seen:
            seen = seen[-len(greeting) :] + await pieces.get()
        self._on_data = self._split

    async def until_silent(self, patience: float) -> None:
        """Ping the peer until it has sent nothing for `patience` seconds.

        Beats are counted instead of seconds, so that this side's own stall is not held against it.
        Pings come from a thread, so that the peer does not take such a stall for our death.
        """
        done = threading.Event()
        beating = functools.partial(self._beat, patience, done)
        threading.Thread(target=beating, name="xla_magic heartbeat", daemon=True).start()
        try:
            while self._silent_beats < _BEATS and not self.closed:
                self._silent_beats += 1
                await asyncio.sleep(patience / _BEATS)
        finally:
            done.set()

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self._loop.remove_writer(self._writing)
                super().close()
                if self._writing != self._reading:
                    os.close(self._writing)
                self._flush()

    def _end(self) -> None:
        self.close()
        self._on_end()

    def _split(self, data: bytes) -> None:
        self._silent_beats = 0
        for frame in self._splitter.feed(data):
            if not self.closed:
                self._on_frame(frame)

    def _beat(self, patience: float, done: threading.Event) -> None:
        while not (done.is_set() or self._loop.is_closed()):
            self._enqueue(Frame.of(Ping(patience)).encode())
            if not self._write_what_fits():
                self._loop.call_soon_threadsafe(self._flush)
            done.wait(patience / _BEATS)

    def _enqueue(self, data: bytes) -> None:
        with self._lock:
            self._unsent.append(memoryview(data))
            self.backlog += len(data)

    def _flush(self) -> None:
        was_blocked = self._is_blocked
        self._is_blocked = not self._write_what_fits()
        if self._is_blocked and not was_blocked:
            self._loop.add_writer(self._writing, self._flush)
        elif was_blocked and not (self._is_blocked or self.closed):
            self._loop.remove_writer(self._writing)
        while self._when_drained and not self._is_blocked:
            future = self._when_drained.pop()
            if not future.cancelled():
                future.set_result(None)

    def _write_what_fits(self) -> bool:
        """Write until the descriptor would block, and say whether that was all."""
        with self._lock:
            while self._unsent and not self.closed:
                try:
                    sent = os.writev(self._writing, list(itertools.islice(self._unsent, 256)))
                except BlockingIOError:
                    return False
                except OSError:  # The peer is gone. Its last frames may still be there to read.
                    break
                self.backlog -= sent
                while self._unsent and sent >= len(self._unsent[0]):
                    sent -= len(self._unsent.popleft())
                if sent:
                    self._unsent[0] = self._unsent[0][sent:]
            self._unsent.clear()
            self.backlog = 0
        return True
