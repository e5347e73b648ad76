"""Opens stored runs, also other kernels' and damaged ones, and prunes the oldest."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from xla_magic import diagnostics, settings
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.events import (
    FORMAT_VERSION,
    About,
    Output,
    RunBegan,
    RunEnded,
    RunState,
)
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.messages import TAG, UnknownMessage, decode
from xla_magic.store import folders
from xla_magic.store.run import Rank, Run

_TAIL_BYTES = 1 << 16
_LAST_OUTPUT_SECONDS = 10
_LEAST_DIGITS = 6
_MOST_RANKS = 1 << 16
_CUT_SHORT = "The run was cut short: its kernel was restarted or killed."
_KILLED = "The run was cut short: its controller was killed, or its machine stopped."
_DAMAGED = (
    f"The run's {folders.EVENTS} is damaged, so how it ended is not known. Its logs are there."
)


def load(directory: Path) -> Run | None:
    """The run as its folder tells it, or None if it tells of none."""
    reader = Reader(directory)
    return reader.run if reader.has_run else None


class Reader:
    """Builds a Run from its folder, and can keep up with one that is still being written."""

    def __init__(self, directory: Path) -> None:
        self.run = run = Run(directory)
        self._position, self._moment, self._is_damaged = 0, 0.0, False
        self._log_positions: dict[Path, int] = {}
        self._end: RunEnded | None = None
        self._streams, self._drained = False, set[int]()
        self._is_copy = folders.remote_of(directory) is not None
        self.has_run = True
        is_live = self._is_live()
        if (version := format_of(directory)) > FORMAT_VERSION:
            report = (
                f"Run {run.id} is stored in format {version}, and this xla_magic reads formats "
                f"up to {FORMAT_VERSION}. Upgrade xla_magic to open it."
            )
            run.apply(run.started, None, RunEnded(RunState.STOPPED, report))
            return
        self._replay()
        if not is_live and (self._is_damaged or not run.attempts):
            self._is_damaged |= _add_unrecorded_logs(run)
        self.has_run = bool(run.world_size)
        for rank in (rank for attempt in run.attempts for rank in attempt.active):
            rank.screen.feed(self._new_output(rank))
            rank.screen.set_times(rank.line_times)
        run.started = min(run.started, self._moment)
        self._streams = True
        self._note_state(is_live)

    def read_on(self) -> None:
        is_live = self._is_live()
        self._replay()
        self._stream_output()
        self._note_state(is_live)

    def _is_live(self) -> bool:
        directory = self.run.directory
        return not folders.has_ended(directory) if self._is_copy else folders.is_live(directory)

    def _note_state(self, is_live: bool) -> None:
        """The end waits for the lock to go, since the last logs are written until then."""
        run = self.run
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            for attempt, rank, pulse in json.loads((run.directory / folders.PULSES).read_bytes()):
                if run.attempts[attempt].ended is None:
                    run.apply(self._moment, rank, decode(pulse), attempt)
        if not is_live or (self._end and not (run.directory / folders.DETACHED).exists()):
            cut_short = _KILLED if (run.directory / folders.DETACHED).exists() else _CUT_SHORT
            unknown = RunEnded(RunState.STOPPED, _DAMAGED if self._is_damaged else cut_short)
            run.apply(self._moment, None, self._end or unknown)

    def _stream_output(self) -> None:
        for index, attempt in enumerate(self.run.attempts if self._streams else ()):
            if index in self._drained:
                continue
            for rank in attempt.active:
                if data := self._new_output(rank):
                    self.run.apply(time.time(), rank.number, Output(data), index)
            if attempt.ended and attempt.ended < time.time() - _LAST_OUTPUT_SECONDS:
                self._drained.add(index)

    def _new_output(self, rank: Rank) -> bytes:
        with suppress(OSError), open(rank.log, "rb") as file:
            status, start = os.fstat(file.fileno()), self._log_positions.get(rank.log, 0)
            if not 0 <= status.st_size - start <= _TAIL_BYTES:
                start = max(status.st_size - _TAIL_BYTES, 0)
                rank.screen.is_partial, self.run.has_gap = True, self._streams
            data = os.pread(file.fileno(), status.st_size - start, start)
            self._log_positions[rank.log] = start + len(data)
            if not self._end:
                self._moment = max(self._moment, status.st_mtime)
            return data
        return b""

    def _replay(self) -> None:
        with suppress(OSError), open(self.run.directory / folders.EVENTS, "rb") as file:
            file.seek(self._position)
            # A full disk or a killed kernel leaves half a line at the end, which is no damage.
            for line in (line for line in file if line.endswith(b"\n")):
                self._position += len(line)
                try:
                    if line.strip():
                        self._apply(json.loads(line))
                except UnknownMessage:
                    continue
                except (
                    ValueError,
                    TypeError,
                    LookupError,
                    ArithmeticError,
                    RecursionError,
                ) as error:
                    diagnostics.note_error(error)
                    self._is_damaged = True

    def _apply(self, entry: Any) -> None:
        if entry["event"][TAG] == RunBegan.tag:
            _check_size(entry["event"]["world_size"])
        event, moment = decode(entry["event"]), float(entry["time"])
        if isinstance(event, RunEnded):
            self._end = event
        else:
            self.run.apply(moment, entry["rank"], event, entry.get("attempt", -1))
        self._moment = moment


def format_of(directory: Path) -> int:
    """Read before anything else, since a later format may have changed all the rest."""
    with suppress(OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        with open(directory / folders.EVENTS, "rb") as file:
            event = json.loads(file.readline())["event"]
        return int(event["format"])
    return FORMAT_VERSION


def about(directory: Path) -> About:
    with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        with open(directory / folders.EVENTS, "rb") as file:
            began = decode(json.loads(file.readline())["event"])
        return began.about if isinstance(began, RunBegan) else About()
    return About()


def find(known: Sequence[Path], name: str) -> Path:
    """The run that `name` picks: its id or the end of that, -1 for the last, or its name."""
    matches = []
    if re.fullmatch(r"-\d{1,4}", name):
        matches = [known[int(name)]] if 0 < -int(name) <= len(known) else []
    elif re.fullmatch(rf"[-\d]{{{_LEAST_DIGITS},}}", Path(name).name):
        matches = [path for path in known if path.name.endswith(Path(name).name)]
    if not matches and not re.fullmatch(r"[-\d]+", name):
        matches = [*itertools.islice((path for path in known[::-1] if about(path).name == name), 1)]
    if len(matches) != 1:
        latest = f"The latest: {', '.join(path.name for path in known[:-4:-1])}." if known else ""
        some = "Several runs match" if matches else "No run in this directory matches"
        ways = f"Give its name, or at least the last {_LEAST_DIGITS} digits of its id."
        raise UsageError(f"{some} {name!r}. {ways} {latest}".strip())
    return matches[0]


def _check_size(world_size: int) -> None:
    if not 0 < world_size <= _MOST_RANKS:
        raise ValueError("not a world size")


def _add_unrecorded_logs(run: Run) -> bool:
    """Make an attempt of each folder of logs that no event tells of. Says if there were any."""
    known = {rank.log_name for attempt in run.attempts for rank in attempt.active}
    found: dict[tuple[int, int], list[int]] = {}
    for path in run.directory.rglob("rank-*.log"):
        name = str(path.relative_to(run.directory))
        if name not in known and (parts := folders.RANK_LOG.fullmatch(name)):
            found.setdefault((int(parts[1] or -1), int(parts[2] or 1)), []).append(int(parts[3]))
    for (item, number), ranks in found.items():
        run.recover_attempt(item, number, ranks)
    return bool(found)


def prune(environment: Environment, own_live: Container[Path] = ()) -> None:
    """Keep the newest runs within both bounds.

    Live runs, detached ones that nobody has joined, runs in a later format and users' own files
    always stay. `own_live` are this process's live runs, for drives that have no locks.
    """
    most, room = settings.KEEP_RUNS.get(environment.env), settings.KEEP_GB.get(environment.env)
    used = count = 0
    for directory in reversed(folders.directories(environment.cwd)):
        events = directory / folders.EVENTS
        with suppress(OSError):  # Another kernel may be pruning too.
            if directory in own_live or directory.is_symlink() or not events.exists():
                continue
            status = events.stat()
            count += 1
            used += _size(directory, status.st_mtime_ns)
            is_over = 0 < most < count or (0 < room * 2**30 < used and count > 1)
            if is_over and _may_remove(directory):
                folders.remove(directory)


def _may_remove(directory: Path) -> bool:
    is_awaited = (directory / folders.DETACHED).exists() or folders.is_live(directory)
    return not is_awaited and format_of(directory) <= FORMAT_VERSION


@functools.lru_cache(maxsize=4096)
def _size(directory: Path, _modified: int) -> int:
    return sum(path.stat().st_size for path in folders.our_files(directory))
