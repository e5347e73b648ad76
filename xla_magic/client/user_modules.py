"""Finds the files of the user's own modules."""

import functools
import importlib.util
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.protocol.hosts import Environment
from xla_magic.state import digests

_LARGEST_DATA_FILE = 1 << 20
_MOST_PINNED_FILES = 3000
_MOST_PINNED_BYTES = 32 << 20
_IMPORT = re.compile(
    r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import|import[ \t]([\w., \t]+))"
)
"""This finds a statement that imports. Parsing a large package would slow the launch."""


class _Source(NamedTuple):
    digest: str
    imports: set[str]


def files(names: Iterable[str]) -> dict[str, Path]:
    """Find the user's files that other hosts need for these modules and all that they import."""
    return {inside: path for name in imports(names) for inside, path in _files_of(name)}


def digests_of(names: Iterable[str]) -> dict[str, str]:
    """Give digests of the user's source files that these modules lead to, by their short paths."""
    by_path: dict[str, str] = {}
    for package in imports(names):
        by_path |= {name: source.digest for name, source in _sources_of(package)}
    return dict(sorted(by_path.items()))


def imports(names: Iterable[str]) -> set[str]:
    """Give the top-level names of these modules, and of all that the user's among them import."""
    waiting = list(names)
    packages: set[str] = set()
    while waiting:
        package = waiting.pop().partition(".")[0]
        if package in packages or package in ("", "__main__", "xla_magic"):
            continue
        packages.add(package)
        for _, source in _sources_of(package):
            waiting += source.imports
    return packages


def sources(notebook: Environment, names: Iterable[str]) -> dict[str, bytes]:
    """Read each of the user's modules that ranks may import, the likeliest first, by real path."""
    loaded = [str(module.__file__) for module in origins.users_modules().values()]
    specs = list(filter(None, map(_spec, {name.partition(".")[0] for name in names})))
    named = [spec.origin for spec in specs if spec.has_location and spec.origin]
    folders = [folder for spec in specs for folder in _folders_of(spec)]
    nearby = itertools.chain.from_iterable(map(_modules_in, [*folders, *notebook.folders]))
    texts: dict[str, bytes] = {}
    room = _MOST_PINNED_BYTES
    for path in itertools.islice(itertools.chain(loaded, named, nearby), _MOST_PINNED_FILES):
        real = os.path.realpath(path)
        if path.endswith(".py") and origins.is_users(path) and real not in texts:
            with suppress(OSError):
                if os.path.getsize(real) <= room:
                    texts[real] = Path(real).read_bytes()
                    room -= len(texts[real])
    return texts


def _modules_in(folder: str) -> Iterator[str]:
    """List the modules. Only packages are entered: another folder may hold a million images."""
    if not (origins.is_users(folder + os.sep) and os.path.isdir(folder)):
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py") and entry.is_file():
                yield entry.path
            elif entry.is_dir() and os.path.isfile(os.path.join(entry.path, "__init__.py")):
                yield from _modules_in(entry.path)


def _spec(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def _folders_of(spec: ModuleSpec) -> list[str]:
    """A package may list its folders as Paths, as transformers does."""
    return list(map(str, spec.submodule_search_locations or ()))


def _files_of(name: str, *, has_data: bool = True) -> Iterator[tuple[str, Path]]:
    """List the files of a module or a package of the user's, each with its short path."""
    spec = _spec(name)
    if spec and spec.submodule_search_locations:
        for folder in map(Path, filter(origins.is_users, _folders_of(spec))):
            for path in _files_in(folder, has_data=has_data):
                yield str(name / path.relative_to(folder)), path
    elif spec and spec.has_location and spec.origin and origins.is_users(spec.origin):
        yield Path(spec.origin).name, Path(spec.origin)


def _files_in(package: Path, *, has_data: bool) -> Iterator[Path]:
    """Files such as .env hold secrets, and folders such as .git are of no use on another host."""
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name[0] != "." and name != "__pycache__"]
        visible = [name for name in names if name[0] != "."]
        wanted = [name for name in visible if has_data or name.endswith(".py")]
        if not (has_data or wanted or package.samefile(folder)):  # It may hold a million images.
            inner.clear()
        for path in filter(Path.is_file, (Path(folder, name) for name in wanted)):
            if path.suffix == ".py" or path.stat().st_size <= _LARGEST_DATA_FILE:
                yield path


def _sources_of(package: str) -> Iterator[tuple[str, _Source]]:
    for name, path in _files_of(package, has_data=False):
        with suppress(OSError):
            status = path.stat()
            yield name, _read(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8192)
def _read(path: Path, _modified: int, _size: int) -> _Source:
    data = path.read_bytes()
    text = re.sub(r"\\\r?\n", " ", data.decode("utf-8-sig", errors="replace"))
    names = {name for match in _IMPORT.findall(text) for name in ",".join(match).split(",")}
    packages = {re.split(r"[.\s]", name.strip())[0] for name in names}
    return _Source(f"<{digests.of_bytes(data)}>", packages)
