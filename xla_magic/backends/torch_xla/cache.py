"""torch_xla's persistent compilation cache: a folder for each rank, within a size bound."""

from __future__ import annotations

import os
from pathlib import Path

from xla_magic import settings
from xla_magic.diagnostics import suppress

_VARIABLE = "XLA_PERSISTENT_CACHE_PATH"


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xla_magic", "compiled")


def use(version: str, rank: int) -> None:
    """Turn the cache on, unless the user has turned it off or chosen a folder."""
    if not settings.CACHE_GB.get(os.environ) or _VARIABLE in os.environ:
        return
    folder = root() / version / f"rank-{rank}"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[_VARIABLE] = str(folder)


def prune() -> None:
    """Remove the least recently used programs that exceed the bound."""
    room = settings.CACHE_GB.get(os.environ) * 2**30
    if not room:
        return
    with suppress(OSError):  # Another kernel may be pruning too.
        files = [(path.stat(), path) for path in root().glob("*/rank-*/*")]
        for status, path in sorted(
            files, key=lambda file: -max(file[0].st_atime, file[0].st_mtime)
        ):
            room -= status.st_size
            if room < 0:
                path.unlink()
