"""The folders in which runtimes keep compiled programs between runs, within one size bound."""

import os
from pathlib import Path

from xla_magic import settings
from xla_magic.diagnostics import suppress


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xla_magic", "compiled")


def use(variable: str, name: str) -> None:
    """Point a runtime's variable at a folder, unless the user has set it or turned caching off."""
    if not settings.CACHE_GB.get(os.environ) or variable in os.environ:
        return
    folder = root() / name
    with suppress(OSError):
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[variable] = str(folder)


def prune() -> None:
    """Remove the least recently used programs that exceed the bound."""
    room = settings.CACHE_GB.get(os.environ) * 2**30
    if not room:
        return
    with suppress(OSError):  # Another kernel may be pruning too.
        files = [(path, path.stat()) for path in root().rglob("*") if path.is_file()]
        files.sort(key=lambda file: max(file[1].st_atime, file[1].st_mtime), reverse=True)
        for path, status in files:
            room -= status.st_size
            if room < 0:
                path.unlink()
