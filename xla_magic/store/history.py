"""Opens the runs in a directory, also those of other kernels, and prunes the oldest."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from xla_magic import settings
from xla_magic.errors import UsageError
from xla_magic.protocol.events import FORMAT_VERSION, RunBegan, RunEnded
from xla_magic.protocol.wire import from_json
from xla_magic.store import recorder
from xla_magic.store.run import Run

_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{6}")
_OUR_FILES = re.compile(
    r"events\.jsonl|cell\.py|report\.txt|(item-\d+/)?(attempt-\d+/)?rank-\d+\.log"
)
_OUR_FOLDERS = re.compile(r"item-\d+|attempt-\d+")
_TAIL_BYTES = 1 << 16
_CUT_SHORT = "The run was cut short: its kernel was restarted or killed."
_due: set[str] = set()


def directories(cwd: str) -> list[Path]:
    """Oldest first."""
    found: list[Path] = []
    for root in recorder.roots(cwd):
        with contextlib.suppress(OSError):
            found += [root / name for name in os.listdir(root) if _RUN_NAME.fullmatch(name)]
    return sorted(found, key=lambda path: path.name)


def load(directory: Path) -> Run | None:
    """The run as its folder tells it, or None if it tells of none."""
    if live := recorder.Recorder.live.get(directory):
        return live  # Opening its file, and closing it, would drop this process's lock.
    run, is_live, moment = Run(directory), recorder.is_live(directory), 0.0
    with contextlib.suppress(OSError), open(directory / recorder.EVENTS, "rb") as file:
        for line in file:
            # A full disk or a killed kernel leaves half a line.
            with contextlib.suppress(ValueError, TypeError, LookupError, ZeroDivisionError):
                entry = from_json(line)
                if isinstance(entry["event"], RunBegan) and entry["event"].format > FORMAT_VERSION:
                    return _too_new(directory)
                run.apply(moment := entry["time"], entry["rank"], entry["event"])
    if not run.world_size:
        return None
    for rank in (rank for attempt in run.attempts for rank in attempt.active):
        with contextlib.suppress(OSError), open(rank.log, "rb") as file:
            if rank.log.stat().st_size > _TAIL_BYTES:
                file.seek(-_TAIL_BYTES, os.SEEK_END)
                rank.screen.is_partial = True
            rank.screen.feed(file.read())
            moment = max(moment, rank.log.stat().st_mtime)
    if run.ended is None and not is_live:
        run.apply(moment, None, RunEnded("stopped", _CUT_SHORT))
    return run


def _too_new(directory: Path) -> Run:
    run = Run(directory)
    run.apply(run.started, None, RunEnded("stopped", "A newer xla_magic made this run. Upgrade."))
    return run


def find(cwd: str, name: str) -> Path:
    """The run that `name` picks: its id, the end of its id, or -1 for the last."""
    known = directories(cwd)
    if re.fullmatch(r"-\d{1,4}", name):
        matches = known[int(name) :][:1] if 0 < -int(name) <= len(known) else []
    else:
        matches = [path for path in known if path.name.endswith(Path(name).name)]
    if len(matches) != 1:
        latest = f"The latest: {', '.join(path.name for path in known[:-4:-1])}." if known else ""
        some = "Several runs match" if matches else "No run in this directory matches"
        raise UsageError(f"{some} {name!r}. {latest}".strip())
    return matches[0]


def prune_soon(cwd: str) -> None:
    """On the hub, once the cell has returned. A burst of runs is pruned once."""
    if cwd not in _due:
        _due.add(cwd)
        asyncio.get_running_loop().call_later(0.5, prune, cwd)


def prune(cwd: str) -> None:
    """Keep the newest runs within both bounds. Live runs and users' own files always stay."""
    _due.discard(cwd)
    most, room = settings.KEEP_RUNS.get(), settings.KEEP_GB.get() * 2**30
    used = count = 0
    for directory in reversed(directories(cwd)):
        with contextlib.suppress(OSError):  # Another kernel may be pruning too.
            if directory in recorder.Recorder.live or directory.is_symlink():
                continue
            status = (directory / recorder.EVENTS).stat()
            count += 1
            used += _size(directory, status.st_mtime_ns)
            is_over = 0 < most < count or (0 < room < used and count > 1)
            is_being_made = not status.st_size and time.time() - status.st_mtime < 60
            if is_over and not is_being_made and not recorder.is_live(directory):
                _remove(directory)


def _our_files(directory: Path) -> Iterator[Path]:
    for path in directory.rglob("*"):
        if _OUR_FILES.fullmatch(str(path.relative_to(directory))) and not path.is_symlink():
            yield path


@functools.lru_cache(maxsize=4096)
def _size(directory: Path, _modified: int) -> int:
    return sum(path.stat().st_size for path in _our_files(directory))


def _remove(directory: Path) -> None:
    for path in list(_our_files(directory)):
        path.unlink()
    inner = [path for path in directory.rglob("*") if _OUR_FOLDERS.fullmatch(path.name)]
    for path in [*sorted(inner, reverse=True), directory]:
        with contextlib.suppress(OSError):  # It holds something of the user's.
            path.rmdir()
