"""Opens stored runs, also other kernels' and damaged ones, and prunes the oldest."""

import collections
import contextlib
import functools
import json
import re
import time
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from xla_magic import diagnostics, settings, system
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol import events
from xla_magic.protocol.events import FORMAT_VERSION, About, RunBegan, RunEnded, RunState
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.messages import UnknownMessage, decode
from xla_magic.protocol.ranks import CELL_HEADER
from xla_magic.store import folders
from xla_magic.store.run import Attempt, Rank, Run

_TAIL_BYTES = 1 << 16
_LAST_OUTPUT_SECONDS = 10
_MOST_RANKS = 1 << 16
_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
"""What reading a damaged line of JSON, or applying its event, can raise."""
_CUT_SHORT = "The run was cut short: its kernel was restarted or killed."
_KILLED = "The run was cut short: its controller was killed, or its folder is full or deleted."
_PROMISE = re.compile(r"^%xla_recover \S+ will bring .*\n", re.MULTILINE)
_DAMAGED = "The run's events.jsonl is damaged, so how it ended is not known. Its logs are there."
_LATER = "Run {} is stored in format {}, which this version cannot read. Upgrade xla_magic."


def load(directory: Path) -> Run | None:
    """Build the run from its folder. Give None if the folder tells of no run."""
    reader = Reader(directory)
    return reader.run if reader.has_run else None


class Reader:
    """Builds a Run from its folder, and can keep up with one that is still being written."""

    def __init__(self, directory: Path) -> None:
        self.run = run = Run(directory)
        self._events_position = 0
        self._log_positions: dict[Path, int] = {}
        self._drained: set[Attempt] = set()
        """The attempts whose logs will not grow any more."""
        self._moment = 0.0
        """The time of the latest sign of life."""
        self._is_damaged = False
        self._end: RunEnded | None = None
        self._is_copy = folders.remote_of(directory) is not None
        self._is_detached = (directory / folders.DETACHED).exists()
        version = format_of(directory)
        if version > FORMAT_VERSION:
            run.apply(run.started, None, RunEnded(RunState.STOPPED, _LATER.format(run.id, version)))
        else:
            self.read_on()
            run.started = min(run.started, self._moment)
        self.has_run = bool(run.world_size) or version > FORMAT_VERSION
        for attempt in run.attempts:
            for rank in attempt.ranks:
                rank.screen.set_times(rank.line_times)
        run.take_unread()  # Output from before now was never going to be streamed.
        run.has_gap = False

    def read_on(self) -> None:
        """Apply the new events and output, the ranks' latest progress, and the run's end."""
        run = self.run
        directory = run.directory
        is_live = not folders.has_ended(directory) if self._is_copy else folders.is_live(directory)
        self._read_events()
        if not is_live and (self._is_damaged or not run.attempts):
            self._add_unrecorded_attempts()
        self._read_logs()
        with contextlib.suppress(OSError, *_DAMAGE):
            for attempt, rank, pulse in json.loads((directory / folders.PULSES).read_bytes()):
                if run.attempts[attempt].ended is None:
                    run.apply(self._moment, rank, decode(pulse), attempt)
        # A detached run's end waits for the lock to go, since its last logs are written until then.
        if not is_live or (self._end and not self._is_detached):
            cut_short = _KILLED if self._is_detached else _CUT_SHORT
            unknown = RunEnded(RunState.STOPPED, _DAMAGED if self._is_damaged else cut_short)
            run.apply(self._moment, None, self._end or unknown)

    def _read_logs(self) -> None:
        now = time.time()
        for index, attempt in enumerate(self.run.attempts):
            if attempt in self._drained:
                continue
            for rank in attempt.active:
                if data := self._new_output(rank):
                    self.run.apply(now, rank.number, events.Output(data), index)
            if attempt.ended and attempt.ended < now - _LAST_OUTPUT_SECONDS:
                self._drained.add(attempt)

    def _new_output(self, rank: Rank) -> bytes:
        """Read what a log has gained. If that is much, or the log was cut, read only its end."""
        with suppress(OSError):
            reached = self._log_positions.get(rank.log, 0)
            start, data = folders.read_end(rank.log, _TAIL_BYTES, reached)
            self._log_positions[rank.log] = start + len(data)
            if start != reached:
                rank.screen.is_partial = self.run.has_gap = True
            if not self._end:
                self._moment = max(self._moment, rank.log.stat().st_mtime)
            return data
        return b""

    def _read_events(self) -> None:
        with suppress(OSError), open(self.run.directory / folders.EVENTS, "rb") as file:
            file.seek(self._events_position)
            for line in file:
                if not line.endswith(b"\n"):
                    break  # A full disk or a killed kernel leaves half a line, which is no damage.
                self._events_position += len(line)
                try:
                    if line.strip():
                        self._apply(json.loads(line))
                except UnknownMessage:
                    continue
                except _DAMAGE as error:
                    diagnostics.note_error(error)
                    self._is_damaged = True

    def _apply(self, entry: Any) -> None:
        event = decode(entry["event"])
        moment = float(entry["time"])
        if isinstance(event, RunBegan) and not 0 < event.world_size <= _MOST_RANKS:
            raise ValueError("not a world size")
        if isinstance(event, RunEnded):
            self._end = event
            if not self.run.stored:  # Its results were only in the memory of its kernel.
                self._end = replace(event, report=_PROMISE.sub("", event.report))
        else:
            self.run.apply(moment, entry["rank"], event, entry.get("attempt", -1))
        self._moment = max(self._moment, moment)  # What --resume has copied is older.

    def _add_unrecorded_attempts(self) -> None:
        """Make an attempt of each folder of logs that no event tells of."""
        run = self.run
        known = {rank.log_name for attempt in run.attempts for rank in attempt.active}
        unrecorded: dict[tuple[int, int], list[int]] = {}
        for path in run.directory.rglob("rank-*.log"):
            name = str(path.relative_to(run.directory))
            parts = folders.RANK_LOG.fullmatch(name)
            if parts and name not in known:
                item_and_number = int(parts[1] or -1), int(parts[2] or 1)
                unrecorded.setdefault(item_and_number, []).append(int(parts[3]))
        for (item, number), ranks in unrecorded.items():
            self._is_damaged = True
            run.hardware = run.hardware or "unknown hardware"
            run.world_size = max(run.world_size, max(ranks) + 1)
            run.items += [f"item {index}" for index in range(len(run.items), item + 1)]
            folder = folders.attempt_folder(item, number)
            run.apply(run.started, None, events.AttemptBegan(item, number, folder, ranks))
            run.apply(run.started, None, events.AttemptEnded(RunState.STOPPED))
            run.attempts.sort(key=lambda attempt: (attempt.item, attempt.number))


def read_end_of_log(rank: Rank, path: str) -> None:
    with suppress(OSError):
        start, data = folders.read_end(path, _TAIL_BYTES)
        rank.screen.is_partial = start > 0
        rank.screen.feed(data)


def format_of(directory: Path) -> int:
    """Read the format's number without decoding, since a later format may change all the rest."""
    with suppress(OSError, *_DAMAGE), open(directory / folders.EVENTS, "rb") as file:
        return int(json.loads(file.readline())["event"]["format"])
    return FORMAT_VERSION


def about(directory: Path) -> About:
    with suppress(OSError, *_DAMAGE), open(directory / folders.EVENTS, "rb") as file:
        began = decode(json.loads(file.readline())["event"])
        if isinstance(began, RunBegan):
            return began.about
    return About()


def find(known: Sequence[Path], name: str) -> Path:
    """Give the run that `name` picks: by its id or the end of that, -1 for the last, or by name."""
    matches = []
    if re.fullmatch(r"-\d{1,4}", name) and 0 < -int(name) <= len(known):
        return known[int(name)]
    if re.fullmatch(r"[-\d]{6,}", Path(name).name):
        matches = [path for path in known if path.name.endswith(Path(name).name)]
    if len(matches) == 1:
        return matches[0]
    if not matches and not re.fullmatch(r"[-\d]+", name):
        for path in reversed(known):
            if about(path).name == name:
                return path
    latest = f"The latest: {', '.join(path.name for path in known[:-4:-1])}." if known else ""
    some = "Several runs match" if matches else "No run in this directory matches"
    ways = "Give its name, or at least the last 6 digits of its id. %xla_runs lists them."
    raise UsageError(f"{some} {name!r}. {ways} {latest}".strip())


def prune(environment: Environment, live_here: Container[Path] = ()) -> None:
    """Keep the newest runs within both bounds.

    Live runs, detached ones that nobody has joined, runs in a later format and users' own files
    always stay. `live_here` are this process's live runs, for drives that have no locks.
    """
    most_runs = settings.KEEP_RUNS.get(environment.env)
    most_bytes = settings.KEEP_GB.get(environment.env) * 2**30
    used = 0
    counts = collections.Counter[bool]()
    for directory in reversed(folders.directories(environment.cwd)):
        record = directory / folders.EVENTS
        with suppress(OSError):  # Another kernel may be pruning too.
            if directory in live_here or directory.is_symlink() or not record.exists():
                continue
            used += _size(directory, record.stat().st_mtime_ns)
            is_auto = _is_auto(directory)
            counts[is_auto] += 1
            is_too_large = 0 < most_bytes < used and counts.total() > 1
            if (0 < most_runs < counts[is_auto] or is_too_large) and _may_remove(directory):
                folders.remove(directory)


@functools.lru_cache(maxsize=4096)
def _is_auto(directory: Path) -> bool:
    """Under %xla_auto every cell is a run. These are counted apart, or they would push out all."""
    source = system.read(directory / folders.MODULE)
    return bool(source) and not source.startswith(CELL_HEADER)


def _may_remove(directory: Path) -> bool:
    is_awaited = (directory / folders.DETACHED).exists() or folders.is_live(directory)
    return not is_awaited and format_of(directory) <= FORMAT_VERSION


@functools.lru_cache(maxsize=4096)
def _size(directory: Path, _modified: int) -> int:
    return sum(path.stat().st_size for path in folders.our_files(directory))
