"""Writes a run's files on a thread of its own, so that a stalled disk holds up nothing else."""

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.store import folders

MOST_BACKLOG = 64 << 20
"""Bytes that may wait for the disk. Beyond them, logs lose text."""
_GATHER_SECONDS = 0.02
_PULSE_SECONDS = 0.5
_GAP = b"\n[xla_magic: text is missing here, since the disk did not keep up]\n"


class FolderWriter:
    """Queues what is to be written, and writes it in batches.

    `events` is the descriptor of the events file, and `limit` the bound on a log's size. `pulses`
    gives the content of the file of pulses. `on_problem` is told why a write was lost.
    """

    def __init__(
        self,
        directory: Path,
        events: int | None,
        limit: int,
        pulses: Callable[[], bytes],
        on_problem: Callable[[str], None],
    ) -> None:
        self._directory = directory
        self._events = events
        self._limit = limit
        self._pulses = pulses
        self._on_problem = on_problem
        self._changed = threading.Condition()
        self._pending: dict[str, list[bytes]] = {}
        self._flushes: list[concurrent.futures.Future[None]] = []
        self._is_closing = self._is_closed = False
        self._unwritten = bytearray()
        self.backlog = 0
        self._pulses_due: float | None = None
        threading.Thread(target=self._serve, name="xla_magic writer", daemon=True).start()

    def append(self, name: str, data: bytes, *, may_drop: bool = False) -> None:
        """Queue data for the file that has the path `name` within the run's folder."""
        with self._changed:
            if not self._pending:
                self._changed.notify()
            parts = self._pending.setdefault(name, [])
            is_dropped = may_drop and self.backlog + len(self._unwritten) > MOST_BACKLOG
            if not is_dropped:
                parts.append(data)
                self.backlog += len(data)
            elif name != folders.EVENTS and parts[-1:] != [_GAP]:
                parts.append(_GAP)
                self.backlog += len(_GAP)
        if is_dropped:
            self._on_problem("the disk did not keep up")

    def write_pulses_soon(self) -> None:
        with self._changed:
            if self._pulses_due is None:
                self._pulses_due = time.monotonic() + _PULSE_SECONDS
                self._changed.notify()

    def flush(self, *, close: bool = False) -> concurrent.futures.Future[None]:
        """Give a future that is done once the queue is written. Closing also frees the lock."""
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()  # So that a caller who gives up cannot cancel it.
        with self._changed:
            self._is_closing |= close
            if self._is_closed:
                done.set_result(None)
            else:
                self._flushes.append(done)
                self._changed.notify()
        return done

    def disown(self) -> None:
        """Close the locked file. A fork of the kernel does so too, or the run would seem live."""
        events, self._events = self._events, None
        if events is not None:
            os.close(events)

    def _serve(self) -> None:
        while not self._is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._flushes or self._pulses_due)
                due = self._pulses_due - time.monotonic() if self._pulses_due else 0
                self._changed.wait_for(lambda: self._pending or self._flushes, due)
                self._changed.wait_for(lambda: self._flushes, _GATHER_SECONDS)
                pending, self._pending = self._pending, {}
                flushes, self._flushes = self._flushes, []
                is_last = self._is_closing
            for name, parts in pending.items():
                self._write(name, parts)
            self._update_pulses(is_last=is_last)
            if is_last:
                self.disown()
                with self._changed:
                    self._is_closed = True
                    flushes += self._flushes
            for done in flushes:
                done.set_result(None)

    def _update_pulses(self, *, is_last: bool) -> None:
        path = self._directory / folders.PULSES
        with suppress(OSError):
            if is_last:
                path.unlink(missing_ok=True)
            elif self._pulses_due and self._pulses_due <= time.monotonic():
                self._pulses_due = None
                path.with_suffix(".partial").write_bytes(self._pulses())
                path.with_suffix(".partial").replace(path)

    def _write(self, name: str, parts: list[bytes]) -> None:
        data = b"".join(parts)
        try:
            if name != folders.EVENTS:
                self._append_to_file(name, data)
            elif self._events is not None:
                self._unwritten += data  # What a full disk refuses is tried again with the next.
                while self._unwritten:
                    del self._unwritten[: os.write(self._events, self._unwritten)]
        except OSError as error:
            self._on_problem(str(error.strerror))
        with self._changed:
            self.backlog -= len(data)

    def _append_to_file(self, name: str, data: bytes) -> None:
        *inner_folders, file_name = name.split("/")
        folder = self._directory
        for inner in inner_folders:
            folder /= inner
            folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(f"{folder}/{file_name}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            size = os.lseek(descriptor, 0, os.SEEK_END) + len(data)
            _write_all(descriptor, data)
            if 0 < self._limit < size and name.endswith(".log"):
                self._cut_middle(descriptor, size)
        finally:
            os.close(descriptor)

    def _cut_middle(self, descriptor: int, size: int) -> None:
        """Keep the first and the last quarter of the bound."""
        quarter = self._limit // 4
        note = f"\n[xla_magic: cut here, to keep this log under {phrases.size(self._limit)}]\n"
        os.lseek(descriptor, quarter, os.SEEK_SET)
        _write_all(descriptor, note.encode())
        for start in range(size - quarter, size, CHUNK_BYTES):
            _write_all(descriptor, os.pread(descriptor, min(CHUNK_BYTES, size - start), start))
        os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR))


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
