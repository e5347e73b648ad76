"""The pickles of a run's results in its folder. Nothing here unpickles."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from xla_magic.errors import UsageError
from xla_magic.protocol.events import ResultsStored
from xla_magic.store import folders


def write(directory: Path, event: ResultsStored, by_rank: Mapping[int, bytearray]) -> None:
    """A file has its name only once it is whole."""
    for rank, data in by_rank.items():
        path = _path(directory, event, rank)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        try:
            with open(
                partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read(directory: Path, event: ResultsStored) -> dict[int, bytearray]:
    """Refuses what someone else could have written, since loading a pickle runs its code."""
    found = {}
    for rank in event.senders:
        path = _path(directory, event, rank)
        try:
            with open(path, "rb", opener=_open_own) as file:
                _check_own(directory, directory.lstat())
                found[rank] = bytearray(os.fstat(file.fileno()).st_size)
                file.readinto(found[rank])
        except OSError as error:
            raise UsageError(
                f"The results of run {directory.name} cannot be read: {error}"
            ) from None
    return found


def carry_over(earlier: Path, directory: Path, events: Iterable[ResultsStored]) -> None:
    """So that a run which goes on from another has its results, also once that is pruned."""
    for event in events:
        for rank in event.senders:
            source, target = _path(earlier, event, rank), _path(directory, event, rank)
            os.close(_open_own(source, os.O_RDONLY))
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            shutil.copy(source, target)


def _path(directory: Path, event: ResultsStored, rank: int) -> Path:
    name = (
        f"{folders.attempt_folder(int(event.item), int(event.attempt))}/results-{int(rank)}.pickle"
    )
    return directory / name.removeprefix("/")


def _open_own(path: str | Path, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        _check_own(Path(path), os.fstat(descriptor))
    except UsageError:
        os.close(descriptor)
        raise
    return descriptor


def _check_own(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        why = "others may write to it" if status.st_uid == os.getuid() else "it is not your own"
        raise UsageError(
            f"{path} is not loaded, since {why}, and loading results can run any code. If you "
            "trust it, make it yours alone with chown and chmod -R go-w."
        )
