"""Finds the files of the user's own modules."""

import importlib.util
import itertools
import os
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.protocol.hosts import Environment
from xla_magic.state.code.names import analyse

_LARGEST_DATA_FILE = 1 << 20
_MOST_PINNED_FILES = 3000
_MOST_PINNED_BYTES = 32 << 20


def files(names: Iterable[str]) -> dict[str, Path]:
    """Find the user's files that other hosts need for these modules and all that they import."""
    return {inside: path for name in imports(names) for inside, path in _files_of(name)}


def imports(names: Iterable[str]) -> set[str]:
    """Give the top-level names of these modules, and of all that the user's among them import."""
    waiting = list(names)
    packages: set[str] = set()
    while waiting:
        package = waiting.pop().partition(".")[0]
        if package in packages or package in ("__main__", "xla_magic"):
            continue
        packages.add(package)
        for _, path in _files_of(package):
            if path.suffix == ".py":
                with suppress(SyntaxError, ValueError, OSError, RecursionError):
                    waiting += analyse(path.read_bytes()).imports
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


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    spec = _spec(name)
    if spec and spec.submodule_search_locations:
        for folder in map(Path, filter(origins.is_users, _folders_of(spec))):
            for path in filter(Path.is_file, folder.rglob("*")):
                is_wanted = path.suffix == ".py" or path.stat().st_size <= _LARGEST_DATA_FILE
                # Files such as .env hold secrets, and folders such as .git are of no use there.
                inner = path.relative_to(folder).parts
                if is_wanted and not any(part[0] == "." or part == "__pycache__" for part in inner):
                    yield str(name / path.relative_to(folder)), path
    elif spec and spec.has_location and spec.origin and origins.is_users(spec.origin):
        yield Path(spec.origin).name, Path(spec.origin)
