"""Opens stored runs, also those of other kernels and those whose record is damaged."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from xla_magic import diagnostics
from xla_magic.diagnostics import suppress
from xla_magic.errors import SpawnError, UsageError
from xla_magic.protocol.events import FORMAT_VERSION, RunBegan, RunEnded, RunState
from xla_magic.protocol.messages import TAG, UnknownMessage, decode
from xla_magic.store import folders
from xla_magic.store.run import Run

_TAIL_BYTES = 1 << 16
_MOST_RANKS = 1 << 16
_CUT_SHORT = "The run was cut short: its kernel was restarted or killed."
_DAMAGED = (
    f"The run's {folders.EVENTS} is damaged, so how it ended is not known. Its logs are there."
)


def load(directory: Path) -> Run | None:
    """The run as its folder tells it, or None if it tells of none."""
    run, is_live = Run(directory), folders.is_live(directory)
    run.owner = _Stored(run)
    if (version := format_of(directory)) > FORMAT_VERSION:
        report = (
            f"Run {run.id} is stored in format {version}, and this xla_magic reads formats up to "
            f"{FORMAT_VERSION}. Upgrade xla_magic to open it."
        )
        run.apply(run.started, None, RunEnded(RunState.STOPPED, report))
        return run
    moment, is_damaged = _replay(run)
    if not is_live and (is_damaged or not run.attempts):
        is_damaged |= _add_unrecorded_logs(run)
    if not run.world_size:
        return None
    for rank in (rank for attempt in run.attempts for rank in attempt.active):
        with suppress(OSError), open(rank.log, "rb") as file:
            if rank.log.stat().st_size > _TAIL_BYTES:
                file.seek(-_TAIL_BYTES, os.SEEK_END)
                rank.screen.is_partial = True
            rank.screen.feed(file.read())
            moment = max(moment, rank.log.stat().st_mtime)
    run.started = min(run.started, moment)
    if run.ended is None and not is_live:
        run.apply(moment, None, RunEnded(RunState.STOPPED, _DAMAGED if is_damaged else _CUT_SHORT))
    return run


def format_of(directory: Path) -> int:
    """Read before anything else, since a later format may have changed all the rest."""
    with suppress(OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        with open(directory / folders.EVENTS, "rb") as file:
            event = json.loads(file.readline())["event"]
        return int(event["format"])
    return FORMAT_VERSION


def find(cwd: str, name: str) -> Path:
    """The run that `name` picks: its id, the end of its id, or -1 for the last."""
    known = folders.directories(cwd)
    if re.fullmatch(r"-\d{1,4}", name):
        matches = known[int(name) :][:1] if 0 < -int(name) <= len(known) else []
    else:
        matches = [path for path in known if path.name.endswith(Path(name).name)]
    if len(matches) != 1:
        latest = f"The latest: {', '.join(path.name for path in known[:-4:-1])}." if known else ""
        some = "Several runs match" if matches else "No run in this directory matches"
        raise UsageError(f"{some} {name!r}. {latest}".strip())
    return matches[0]


def _replay(run: Run) -> tuple[float, bool]:
    """Apply the stored events. Gives the time of the last, and whether any line was unreadable."""
    moment, is_damaged = 0.0, False
    with suppress(OSError), open(run.directory / folders.EVENTS, "rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
                if entry["event"][TAG] == RunBegan.tag:
                    _check_size(entry["event"]["world_size"])
                run.apply(float(entry["time"]), entry["rank"], decode(entry["event"]))
                moment = float(entry["time"])
            except UnknownMessage:
                continue
            except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
                diagnostics.note_error(error)
                # A full disk or a killed kernel leaves half a line at the end, which is no damage.
                is_damaged |= line.endswith(b"\n")
    return moment, is_damaged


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


class _Stored:
    """Stands for the owner of a run that this process did not launch."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.results: dict[str, Any] = {}

    def wait(self, timeout: float | None) -> Any:
        self.stop()
        if self._run.state != RunState.SUCCEEDED:
            raise SpawnError(self._run.report, None, self._run)
        return self.results

    def stop(self) -> None:
        if self._run.ended is None:
            raise UsageError(
                f"Run {self._run.id} belongs to another kernel. Wait or stop it there."
            )
