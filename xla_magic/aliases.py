"""Keeps importable the module paths that tracebacks, reprs and pickles of release 0.1 showed.

The folder `earlier` is on the package's path, and has a file for each. So no import hook is needed.
"""

import importlib
import os
import sys
from types import ModuleType

FOLDER = os.path.join(os.path.dirname(__file__), "earlier")


def moved(name: str, now: str) -> None:
    """Make the module that is being imported under `name` the one that is at `now` today."""
    sys.modules[name] = importlib.import_module(f"xla_magic.{now}")


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: these were there after a run, with no import of the user's."""
    path = f"{package}.{name}"
    file = os.path.join(FOLDER, *path.split(".")[1:])
    is_earlier = name[0] != "_" and (os.path.isdir(file) or os.path.isfile(f"{file}.py"))
    if not is_earlier and path != "xla_magic.api":
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(path)
