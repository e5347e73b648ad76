"""Where run folders are, what is in them, and the lock that marks one as live."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
import re
import tempfile
from pathlib import Path

from xla_magic import system
from xla_magic.diagnostics import suppress

EVENTS = "events.jsonl"
MODULE = "cell.py"
REPORT = "report.txt"
DEBUG_LOG = "debug.log"
RANK_LOG = re.compile(r"(?:item-(\d{1,5})/)?(?:attempt-(\d+)/)?rank-(\d{1,5})\.log")
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{6}")
_TIME_FORMAT = "%Y%m%d-%H%M%S-%f"


def roots(cwd: str) -> list[Path]:
    """Where this directory's runs are kept: beside the notebook, or else in a temporary folder."""
    name = hashlib.sha256(os.fsencode(cwd)).hexdigest()[:16]
    spare = Path(tempfile.gettempdir(), f"xla-magic-{os.getuid()}-{name}")
    is_anothers = os.path.lexists(spare) and spare.lstat().st_uid != os.getuid()
    return [Path(cwd, ".xla_magic", "runs"), *([] if is_anothers else [spare / "runs"])]


def directories(cwd: str) -> list[Path]:
    """Oldest first."""
    found: list[Path] = []
    for root in filter(os.path.isdir, roots(cwd)):
        with suppress(OSError):
            found += [root / name for name in os.listdir(root) if _RUN_NAME.fullmatch(name)]
    return sorted(found, key=lambda path: path.name)


def new_name() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime(_TIME_FORMAT)


def attempt_folder(item: int, number: int) -> str:
    return "/".join([f"item-{item}"] * (item >= 0) + [f"attempt-{number}"] * (number > 1))


def create(root: Path) -> tuple[Path, int]:
    """A new run's folder, and the locked descriptor of its events file."""
    for folder in (root.parent, root):
        folder.mkdir(mode=0o700, exist_ok=True)
    ignore = root.parent / ".gitignore"
    if not ignore.exists() or not ignore.stat().st_size:
        ignore.write_text("*\n")
    while True:
        with contextlib.suppress(FileExistsError):  # Another kernel, in the same microsecond.
            (directory := root / new_name()).mkdir(mode=0o700)
            break
    events = os.open(directory / EVENTS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with suppress(OSError):  # Some network drives have no locks.
        system.lock(events)
    return directory, events


def is_live(directory: Path) -> bool:
    """Whether some process is still writing this run."""
    try:
        with open(directory / EVENTS, "rb") as file:
            system.lock(file.fileno(), shared=True)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return False
    return False
