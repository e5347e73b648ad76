"""Tells the user's own source files from ours, Python's and those of installed packages."""

import functools
import glob
import os
import re
import sys
import sysconfig
from types import FunctionType, ModuleType

OURS = os.path.dirname(__file__) + os.sep
STDLIB = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = re.compile(r"(?:^|/)(?:site|dist)-packages(?:/|$)")


@functools.lru_cache(maxsize=8192)
def is_users(path: str) -> bool:
    is_generated = os.path.basename(path).startswith("_remote_module_")  # By torch, in /tmp.
    if path.startswith((OURS, STDLIB)) or _PACKAGES.search(path) or is_generated:
        return False
    return not _within_distribution(path)


def _within_distribution(path: str) -> str:
    """Give the path within the folder that `pip install --target` has put this file into, if any.

    The user's own modules may lie beside the libraries there.
    """
    folder = path.rstrip(os.sep)
    while os.path.isabs(folder) and folder != os.sep:
        folder, entry = os.path.split(folder)
        if entry in installed_in(folder):
            return os.path.relpath(path, folder)
    return ""


def installed_in(folder: str) -> frozenset[str]:
    """Name the files and folders that distributions have installed directly in this folder."""
    try:
        return _installed_in(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return frozenset()


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str, _modified: int) -> frozenset[str]:
    names: set[str] = set()
    for record in glob.glob("*.dist-info/RECORD", root_dir=folder):
        with open(os.path.join(folder, record), errors="replace") as file:
            names.update(re.split("[/,]", line, maxsplit=1)[0] for line in file)
    return frozenset(names)


@functools.lru_cache(maxsize=8192)
def is_ours(path: str) -> bool:
    """Say whether the file is xla_magic's, here or in the copy of it on another host."""
    _, package, inside = path.rpartition(f"{os.sep}xla_magic{os.sep}")
    return path.startswith(OURS) or bool(package and os.path.isfile(OURS + inside))


def holds_packages(folder: str) -> bool:
    return os.path.basename(folder.rstrip(os.sep)) in ("site-packages", "dist-packages")


def within_library(path: str) -> str:
    """Shorten `/usr/lib/python3/dist-packages/a/b.py` to `a/b.py`."""
    short = _PACKAGES.split(path)[-1].removeprefix(STDLIB)
    if short != path:
        return short
    return _within_distribution(path) or path


def is_users_module(module: object) -> bool:
    # A lazy module may import something when it is asked for an attribute.
    path = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(path, str) and path.startswith(os.sep) and is_users(path)


def is_users_definition(definition: type | FunctionType) -> bool:
    """Say whether the notebook or one of the user's modules made this class or function."""
    if isinstance(definition, FunctionType):
        name = definition.__globals__.get("__name__")
    else:
        name = vars(definition).get("__module__")
    return name == "__main__" or (isinstance(name, str) and is_users_module(sys.modules.get(name)))


def users_modules() -> dict[str, ModuleType]:
    """Return the user's modules that are imported, apart from the notebook itself."""
    modules = sys.modules.copy()  # Another thread may be importing.
    modules.pop("__main__", None)
    return {name: module for name, module in modules.items() if is_users_module(module)}
