"""Writes a run's folder. A disk that refuses costs one warning, and never the run."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from xla_magic import phrases, settings
from xla_magic.protocol.events import AttemptBegan, AttemptEnded, Notice, Output, Pulse
from xla_magic.protocol.wire import CHUNK_BYTES, Message, to_json
from xla_magic.store.run import Run

EVENTS = "events.jsonl"
MODULE = "cell.py"
REPORT = "report.txt"
_PULSE_EVERY_SECONDS = 30


def roots(cwd: str) -> list[Path]:
    """Where this directory's runs are kept: beside the notebook, or else in a temporary folder."""
    name = hashlib.sha256(os.fsencode(cwd)).hexdigest()[:16]
    spare = Path(tempfile.gettempdir(), f"xla-magic-{os.getuid()}-{name}")
    is_anothers = os.path.lexists(spare) and spare.lstat().st_uid != os.getuid()
    return [Path(cwd, ".xla_magic", "runs"), *([] if is_anothers else [spare / "runs"])]


def is_live(directory: Path) -> bool:
    """Whether some process is still writing this run."""
    try:
        with open(directory / EVENTS, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return False
    return False


class Recorder:
    """Applies each event to the Run, and stores it."""

    live: dict[Path, Run] = {}  # noqa: RUF012  This process's own, which its lock does not show.

    def __init__(self, cwd: str) -> None:
        self._events: int | None = None
        self._has_warned = False
        self._limit = int(settings.LOG_MB.get() * 2**20)
        self._pulses: dict[int, tuple[float, Pulse | None]] = {}
        self._complaint = ""
        self.run = Run(self._create(roots(cwd)))
        self.live[self.run.directory] = self.run

    def emit(self, event: Message, rank: int | None = None) -> None:
        now = time.time()
        with self.run.lock:
            if isinstance(event, Notice) and event in self.run.notices:
                return
            self.run.apply(now, rank, event)
            with self._tolerating_disk():
                self._store(now, rank, event)
            if self._complaint and not self._has_warned:
                self._has_warned = True
                self.emit(Notice(self._complaint))

    def write(self, name: str, text: str) -> None:
        with self._tolerating_disk():
            self._append(self.run.directory / name, text.encode(errors="backslashreplace"))

    def close(self) -> None:
        with self.run.lock:
            if self._events is not None:
                os.close(self._events)
            self._events = None
            self.live.pop(self.run.directory, None)

    def _create(self, candidates: list[Path]) -> Path:
        for root in candidates:
            try:
                directory = self._create_in(root)
            except OSError as error:
                self._complaint = self._complaint or f"{root} is not writable ({error.strerror})"
            else:
                self._complaint = self._complaint and f"{self._complaint}. Logs go to {directory}."
                return directory
        self._complaint += ". The run goes on without logs."
        return candidates[0] / _new_name()

    def _create_in(self, root: Path) -> Path:
        for folder in (root.parent, root):
            folder.mkdir(mode=0o700, exist_ok=True)
        ignore = root.parent / ".gitignore"
        if not ignore.exists() or not ignore.stat().st_size:
            ignore.write_text("*\n")
        while True:
            with contextlib.suppress(FileExistsError):  # Another kernel, in the same microsecond.
                (directory := root / _new_name()).mkdir(mode=0o700)
                break
        self._events = os.open(directory / EVENTS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # Unlike flock's, this lock does not pass to forks of the kernel, which may outlive it.
        with contextlib.suppress(OSError):  # Some network drives have no locks.
            fcntl.lockf(self._events, fcntl.LOCK_EX)
        return directory

    @contextlib.contextmanager
    def _tolerating_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._complaint = self._complaint or (
                f"The run's logs in {self.run.directory} are incomplete ({error.strerror}). "
                "The run goes on."
            )

    def _store(self, now: float, rank: int | None, event: Message) -> None:
        if isinstance(event, Output) and rank is not None:
            self._append(self.run.ranks[rank].log, event.data)
            return
        if isinstance(event, Pulse) and rank is not None:
            stored_at, _ = self._pulses.get(rank, (0, None))
            is_due = now - stored_at > _PULSE_EVERY_SECONDS
            self._pulses[rank] = (now, None) if is_due else (stored_at, event)
            if not is_due:
                return
        if isinstance(event, AttemptEnded):
            while self._pulses:
                number, (_, pulse) = self._pulses.popitem()
                if pulse:
                    self._record(now, number, pulse)
        self._record(now, rank, event)
        if isinstance(event, AttemptBegan):
            folder = self.run.directory
            for part in Path(event.folder).parts:
                (folder := folder / part).mkdir(mode=0o700, exist_ok=True)
            for one in self.run.attempts[-1].active:
                self._append(one.log, b"")

    def _record(self, now: float, rank: int | None, event: Message) -> None:
        if self._events is not None:
            line = to_json({"time": round(now, 3), "rank": rank, "event": event})
            _write_all(self._events, f"{line}\n".encode())

    def _append(self, path: Path, data: bytes) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            size = os.lseek(descriptor, 0, os.SEEK_END) + len(data)
            _write_all(descriptor, data)
            if 0 < self._limit < size and path.suffix == ".log":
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
            _write_all(descriptor, os.pread(descriptor, CHUNK_BYTES, start))
        os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR))


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _new_name() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%d-%H%M%S-%f")
