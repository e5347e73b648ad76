"""Tells the user's own source files from ours, Python's and those of installed packages."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import ModuleType

OURS = os.path.dirname(__file__) + os.sep
STDLIB = sysconfig.get_path("stdlib") + os.sep


def is_users(path: str) -> bool:
    return not path.startswith((OURS, STDLIB)) and f"-packages{os.sep}" not in path


def is_users_module(module: object) -> bool:
    # A lazy module may import something when it is asked for an attribute.
    path = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(path, str) and os.path.isabs(path) and is_users(path)


def users_modules() -> dict[str, ModuleType]:
    """Those that are imported, apart from the main one."""
    loaded = list(sys.modules.items())
    return {name: one for name, one in loaded if name != "__main__" and is_users_module(one)}
