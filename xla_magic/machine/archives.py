"""Files in transit between hosts, as tar files of regular files with relative names."""

from __future__ import annotations

import glob
import os
import shutil
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO


def _is_inside(name: str) -> bool:
    return not name.startswith(("/", "~")) and ".." not in PurePosixPath(name).parts


def match(folder: str, patterns: Iterable[str]) -> dict[str, Path]:
    """The files that these patterns name, and those in the folders that they name."""
    found = {}
    for pattern in patterns:
        names = glob.glob(pattern, root_dir=folder, recursive=True) or [pattern]
        for path in (Path(folder, name) for name in names):
            for file in filter(Path.is_file, [path, *(path.rglob("*") if path.is_dir() else ())]):
                if ".xla_magic" not in file.relative_to(folder).parts:
                    found[str(file.relative_to(folder))] = file
    return found


def write(file: IO[bytes], files: Mapping[str, Path]) -> None:
    with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        for name, path in sorted(files.items()):
            archive.add(path, name)
    file.seek(0)


def extract(file: IO[bytes], folder: str, *, keep_newer: bool = False) -> dict[str, bool]:
    """Unpack, never leaving half a file under its name. Says of each whether it was written."""
    file.seek(0)
    written = {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            source = archive.extractfile(member) if member.isfile() else None
            if source is None or not _is_inside(member.name):
                continue
            target = Path(folder, member.name)
            is_newer = target.exists() and target.stat().st_mtime > member.mtime + 1e-3
            written[member.name] = not (keep_newer and is_newer)
            if written[member.name]:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
                try:
                    with open(partial, "wb") as copy:
                        shutil.copyfileobj(source, copy)
                    os.chmod(partial, member.mode & 0o777)
                    os.utime(partial, (member.mtime, member.mtime))
                    os.replace(partial, target)
                finally:
                    partial.unlink(missing_ok=True)
    return written
