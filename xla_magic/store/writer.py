"""Writes a run's files on a thread of its own, so that a stalled disk holds up nothing else."""

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.protocol.messages import to_json
from xla_magic.store import folders
from xla_magic.store.run import Run

MOST_BACKLOG = 64 << 20
"""Bytes that may wait for the disk. Beyond them, logs lose text."""
_GATHER_SECONDS = 0.02
_PULSE_SECONDS = 0.5
_GAP = b"\n[xla_magic: text is missing here, since the disk did not keep up]\n"


class FolderWriter:
    """Queues what is to be written, and writes it in batches.

    `events` is the descriptor of the events file, and `limit` the bound on a log's size.
    `on_problem` is told why a write was lost. The ranks' progress changes too often to be queued,
    so the writer looks at it twice a second, and keeps the latest in a file of its own.
    """

    def __init__(
        self, run: Run, events: int | None, limit: int, on_problem: Callable[[str], None]
    ) -> None:
        self._run = run
        self._events = events
        self._limit = limit
        self._on_problem = on_problem
        self._changed = threading.Condition()
        self._pending: dict[str, list[bytes]] = {}
        self._written = _batch()
        self._is_awaited = self._is_closing = False
        self._unwritten = bytearray()
        self._backlog = 0
        self._pulses: list[list[object]] = []
        self._pulses_due = time.monotonic() + _PULSE_SECONDS
        threading.Thread(target=self._serve, name="xla_magic writer", daemon=True).start()

    def append(self, name: str, data: bytes, *, may_drop: bool = False) -> None:
        """Queue data for the file that has the path `name` within the run's folder."""
        with self._changed:
            if not self._pending:
                self._changed.notify()
            parts = self._pending.setdefault(name, [])
            is_dropped = may_drop and self._backlog + len(self._unwritten) > MOST_BACKLOG
            if not is_dropped:
                parts.append(data)
                self._backlog += len(data)
            elif name != folders.EVENTS and parts[-1:] != [_GAP]:
                parts.append(_GAP)
                self._backlog += len(_GAP)
        if is_dropped:
            self._on_problem("the disk did not keep up")

    def flush(self, *, close: bool = False) -> concurrent.futures.Future[None]:
        """Give a future that is done once the queue is written. Closing also frees the lock."""
        with self._changed:
            self._is_closing |= close
            self._is_awaited = True
            self._changed.notify()
            return self._written

    def disown(self) -> None:
        """Close the locked file. A fork of the kernel does so too, or the run would seem live."""
        events, self._events = self._events, None
        if events is not None:
            os.close(events)

    def _serve(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._is_awaited, _PULSE_SECONDS)
                self._changed.wait_for(lambda: self._is_awaited, _GATHER_SECONDS)
                pending, self._pending = self._pending, {}
                written = self._written
                self._is_awaited = False
                is_last = self._is_closing
                if not is_last:
                    self._written = _batch()
            for name, parts in pending.items():
                self._write(name, parts)
            with suppress(OSError):
                self._update_pulses(is_last=is_last)
            if is_last:
                self.disown()
            written.set_result(None)

    def _update_pulses(self, *, is_last: bool) -> None:
        path = self._run.directory / folders.PULSES
        if is_last:
            path.unlink(missing_ok=True)
        elif self._pulses_due <= time.monotonic():
            self._pulses_due = time.monotonic() + _PULSE_SECONDS
            rows = []
            for index, attempt in enumerate(self._run.attempts):
                if attempt.ended is None:
                    rows += [[index, *pulse] for pulse in attempt.pulses]
            if rows != self._pulses:
                path.with_suffix(".partial").write_text(to_json(rows))
                path.with_suffix(".partial").replace(path)
                self._pulses = rows

    def _write(self, name: str, parts: list[bytes]) -> None:
        data = b"".join(parts)
        try:
            if name != folders.EVENTS:
                _append_to_file(self._run.directory, name, data, self._limit)
            elif self._events is not None:
                self._unwritten += data  # What a full disk refuses is tried again with the next.
                while self._unwritten:
                    del self._unwritten[: os.write(self._events, self._unwritten)]
        except OSError as error:
            self._on_problem(str(error.strerror))
        with self._changed:
            self._backlog -= len(data)


def _append_to_file(directory: Path, name: str, data: bytes, limit: int) -> None:
    """A log that passes `limit` keeps only its first and its last quarter of that."""
    *inner_folders, file_name = name.split("/")
    for inner in inner_folders:  # A run's folder that has been deleted is not made again.
        directory /= inner
        directory.mkdir(mode=0o700, exist_ok=True)
    with open(f"{directory}/{file_name}", "a+b", opener=folders.open_for_user) as file:
        file.write(data)
        if 0 < limit < file.tell() and name.endswith(".log"):
            file.seek(-(limit // 4), os.SEEK_END)
            end = file.read()
            file.truncate(limit // 4)
            note = f"\n[xla_magic: cut here, to keep this log under {phrases.size(limit)}]\n"
            file.write(note.encode() + end)


def _batch() -> concurrent.futures.Future[None]:
    """Make the future that is done once a batch is written."""
    written: concurrent.futures.Future[None] = concurrent.futures.Future()
    written.set_running_or_notify_cancel()  # So that a caller who gives up cannot cancel it.
    return written
