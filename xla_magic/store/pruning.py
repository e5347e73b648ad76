"""Removes the oldest run folders."""

from __future__ import annotations

import functools
from collections.abc import Container
from pathlib import Path

from xla_magic import settings
from xla_magic.diagnostics import suppress
from xla_magic.protocol.events import FORMAT_VERSION
from xla_magic.protocol.hosts import Environment
from xla_magic.store import folders, history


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
    return not is_awaited and history.format_of(directory) <= FORMAT_VERSION


@functools.lru_cache(maxsize=4096)
def _size(directory: Path, _modified: int) -> int:
    return sum(path.stat().st_size for path in folders.our_files(directory))
