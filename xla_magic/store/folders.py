"""Where run folders are, the files and pickled results in them, and the lock of a live one."""

import contextlib
import datetime
import functools
import hashlib
import io
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from xla_magic import system
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.events import ResultsStored, RunEnded
from xla_magic.protocol.messages import TAG, Message, from_json, to_json

EVENTS = "events.jsonl"
MODULE = "cell.py"
REPORT = "report.txt"
DEBUG_LOG = "debug.log"
DETACHED = "detached.json"
"""This file says where a detached run's controller is, until the run has been joined."""
PULSES = "pulses.json"
STOP = "stop"
"""This file has a byte for each request to stop a detached run."""
_FILES = (EVENTS, MODULE, REPORT, DEBUG_LOG, DETACHED, PULSES, "pulses.partial", STOP)
RANK_LOG = re.compile(r"(?:item-(\d{1,5})/)?(?:attempt-(\d+)/)?rank-(\d{1,5})\.log")
RESULT_FILE = re.compile(r"(?:item-\d{1,5}/)?(?:attempt-\d+/)?results-\d{1,5}\.(?:pickle|partial)")
_OUR_FOLDERS = re.compile(r"item-\d+|attempt-\d+|trace|plugins|profile")
_TRACE = re.compile(r"trace/plugins/profile/attempt-\d+/host-\d+-\d+\.xplane\.pb")
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{6}")
_TIME_FORMAT = "%Y%m%d-%H%M%S-%f"
open_for_user = functools.partial(os.open, mode=0o600)


class Remote(Message, tag="Remote"):
    """Where the original is, for a folder that is a copy of a detached run's."""

    hosts: str
    folder: str
    cwd: str
    fetch: list[str]


def remote_of(directory: Path) -> Remote | None:
    """Say what this folder is a copy of. Another user's folder never makes us contact a host."""
    with contextlib.suppress(OSError, ValueError), open(directory / DETACHED, "rb") as file:
        message = from_json(file.read())
        if isinstance(message, Remote) and os.fstat(file.fileno()).st_uid == os.getuid():
            return message
    return None


def request_stop(directory: Path) -> None:
    """Lengthen the file of requests. It exists, and gets only a hole, so a full disk allows it."""
    # A run whose folder is gone stops by itself.
    with suppress(FileNotFoundError), open(directory / STOP, "ab") as file:
        file.truncate(file.tell() + 1)


def read_end(path: Path | str, most: int, start: int = 0) -> tuple[int, bytes]:
    """Read a file from `start`, or only its last bytes if it has more than `most`, or was cut.

    Give the place at which the reading began, and the bytes.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not 0 <= size - start <= most:
            start = max(size - most, 0)
        file.seek(start)
        return start, file.read(size - start)


def has_ended(directory: Path) -> bool:
    """Tell whether the last stored event is the run's end."""
    with contextlib.suppress(OSError, ValueError, LookupError):
        _, data = read_end(directory / EVENTS, 1 << 20)
        return bool(json.loads(data.splitlines()[-1])["event"][TAG] == RunEnded.tag)
    return False


def roots(cwd: str) -> list[Path]:
    """Where this directory's runs are kept: beside the notebook, or else in a temporary folder."""
    name = hashlib.sha256(os.fsencode(cwd)).hexdigest()[:16]
    spare = Path(tempfile.gettempdir(), f"xla-magic-{os.getuid()}-{name}")
    usual = Path(cwd, ".xla_magic", "runs")
    if os.path.lexists(spare) and spare.lstat().st_uid != os.getuid():
        return [usual]
    return [usual, spare / "runs"]


def directories(cwd: str) -> list[Path]:
    """List this directory's run folders, oldest first."""
    paths: list[Path] = []
    for root in filter(os.path.isdir, roots(cwd)):
        with suppress(OSError):
            paths += [root / name for name in os.listdir(root) if _RUN_NAME.fullmatch(name)]
    return sorted((path for path in paths if not _is_being_made(path)), key=lambda path: path.name)


def _is_being_made(directory: Path) -> bool:
    """Until its first line is written, a folder has no lock and tells of no run.

    A reader would take the run for a dead one, and its look at the lock could keep the run from
    getting it. So such a folder is not listed.
    """
    with contextlib.suppress(OSError):
        if (directory / EVENTS).stat().st_size:
            return False
    with contextlib.suppress(OSError):
        return set(os.listdir(directory)) <= {EVENTS}
    return False


def new_name() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime(_TIME_FORMAT)


def attempt_folder(item: int, number: int) -> str:
    """Give the path of an attempt's logs within its run's folder. It may be empty."""
    folder = f"item-{item}" if item >= 0 else ""
    return os.path.join(folder, f"attempt-{number}") if number > 1 else folder


def is_ours(name: str) -> bool:
    """Tell whether a run makes the file with this path within its folder."""
    return name in _FILES or any(form.fullmatch(name) for form in (RANK_LOG, RESULT_FILE, _TRACE))


def our_files(directory: Path) -> Iterator[Path]:
    for path in directory.rglob("*"):
        if is_ours(str(path.relative_to(directory))) and not path.is_symlink():
            yield path


def remove(directory: Path) -> None:
    """Delete a run's folder, except for what the user has put there."""
    for path in list(our_files(directory)):
        path.unlink()
    inner = [path for path in directory.rglob("*") if _OUR_FOLDERS.fullmatch(path.name)]
    for path in [*sorted(inner, reverse=True), directory]:
        with suppress(OSError):  # It holds something of the user's.
            path.rmdir()


def _make_root(root: Path) -> None:
    for folder in (root.parent, root):
        folder.mkdir(mode=0o700, exist_ok=True)
    ignore = root.parent / ".gitignore"
    if not ignore.exists() or not ignore.stat().st_size:
        ignore.write_text("*\n")


def create(root: Path, first_line: bytes) -> tuple[Path, int]:
    """Make a new run's folder. Give it, and the locked descriptor of its events file."""
    _make_root(root)
    while True:
        with contextlib.suppress(FileExistsError):  # Another kernel, in the same microsecond.
            directory = root / new_name()
            directory.mkdir(mode=0o700)
            break
    events = os.open(directory / EVENTS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with suppress(OSError):  # Some network drives have no locks.
        system.lock(events)
    with suppress(OSError):  # If the disk is full, the next write says so.
        os.write(events, first_line)
    return directory, events


def create_copy(remote: Remote) -> Path:
    """Make the local folder of a detached run whose original is on another host."""
    for root in roots(remote.cwd):
        with suppress(OSError):
            _make_root(root)
            directory = root / Path(remote.folder).name
            directory.mkdir(mode=0o700)
            (directory / DETACHED).write_text(to_json(remote))
            return directory
    raise UsageError(
        f"The run was detached, with its folder at {remote.folder} on its first host. "
        "None can be made here."
    )


def is_live(directory: Path) -> bool:
    """Tell whether some process is still writing this run."""
    try:
        with open(directory / EVENTS, "rb") as file:
            system.lock(file.fileno(), shared=True)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def write_results(directory: Path, event: ResultsStored, by_rank: Mapping[int, bytearray]) -> None:
    """Store each rank's pickled results. A file gets its name only once it is whole."""
    for rank, data in by_rank.items():
        path = _result_path(directory, event, rank)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        try:
            with open(partial, "wb", opener=open_for_user) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_results(directory: Path, event: ResultsStored) -> dict[int, bytearray]:
    """Read each rank's pickled results, unless someone else could have written them."""
    by_rank = {}
    try:
        for rank in event.senders:
            with _open_private(_result_path(directory, event, rank)) as file:
                _check_private(directory, directory.lstat())
                by_rank[rank] = bytearray(os.fstat(file.fileno()).st_size)
                file.readinto(by_rank[rank])
    except OSError as error:
        raise UsageError(f"The results of run {directory.name} cannot be read: {error}") from None
    return by_rank


def carry_over(earlier: Path, item: int, directory: Path, event: ResultsStored) -> None:
    """Copy an earlier run's `item` to the run that resumes it, so that it survives pruning."""
    for rank in event.senders:
        source = _result_path(earlier, replace(event, item=item), rank)
        with _open_private(source):
            copy(source, _result_path(directory, event, rank))


def copy(source: Path, target: Path) -> None:
    for folder in (target.parent.parent, target.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    shutil.copy(source, target)


def _result_path(directory: Path, event: ResultsStored, rank: int) -> Path:
    folder = attempt_folder(int(event.item), int(event.attempt))
    return directory / folder / f"results-{int(rank)}.pickle"


@contextlib.contextmanager
def _open_private(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file that only this user can have written. No link is followed, no pipe waited for."""
    safely = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | safely)) as file:
        _check_private(path, os.fstat(file.fileno()))
        yield file


def _check_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        why = "others may write to it" if status.st_uid == os.getuid() else "it is not your own"
        raise UsageError(
            f"{path} is not loaded, since {why}, and loading results can run any code. If you "
            "trust it, make it yours alone with chown and chmod -R go-w."
        )
