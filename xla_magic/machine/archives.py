"""Files in transit between hosts, as tar files of regular files with relative names."""

import glob
import os
import shutil
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO


def match(folder: str, patterns: Iterable[str]) -> dict[str, Path]:
    """Find the files that the patterns name, and the files in the folders that they name."""
    paths: list[Path] = []
    for pattern in patterns:
        for name in glob.glob(pattern, root_dir=folder, recursive=True) or [pattern]:
            path = Path(folder, name)
            paths += path.rglob("*") if path.is_dir() else [path]
    files = {}
    for path in filter(Path.is_file, paths):
        relative = path.relative_to(folder)
        if ".xla_magic" not in relative.parts:
            files[str(relative)] = path
    return files


def write(file: IO[bytes], files: Mapping[str, Path]) -> None:
    with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        for name, path in sorted(files.items()):
            archive.add(path, name)
    file.seek(0)


def extract(file: IO[bytes], folder: str, *, keep_newer: bool = False) -> dict[str, bool]:
    """Unpack the archive, and return for each file's name whether it was written."""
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
                _replace(target, source, member)
    return written


def _is_inside(name: str) -> bool:
    return not name.startswith(("/", "~")) and ".." not in PurePosixPath(name).parts


def _replace(target: Path, source: IO[bytes], member: tarfile.TarInfo) -> None:
    """Write under another name first, so that half a file is never left under the true one."""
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
