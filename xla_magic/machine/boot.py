"""Starts our processes with this very copy of xla_magic, and reads why one has ended."""

import json
import os
import sys
from collections.abc import Iterable
from typing import IO

ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_SCRIPT = (
    "import sys;name,root,path=sys.argv[1:4];del sys.argv[1:4];"
    "sys.path[:]=filter(None,sys.path);import __future__,importlib,json,typing;"
    "sys.path.insert(0,root);import xla_magic;sys.path[:]=json.loads(path);"
    "importlib.import_module(name).main()"
)


def command(module: str, path: Iterable[str], *arguments: str) -> list[str]:
    """Build the command that calls `main()` of one of our modules, with this import path."""
    return [sys.executable, "-u", "-c", _SCRIPT, module, ROOT, json.dumps(list(path)), *arguments]


def without_folder(path: Iterable[str], folder: str) -> list[str]:
    """Take the user's folder off an import path, so that their modules cannot shadow ours."""
    return [entry for entry in path if os.path.isabs(entry) and entry != folder]


def last_words(log: IO[bytes]) -> str:
    """Read the end of the file that took a process's errors, and close it."""
    with log:
        log.seek(0)
        return log.read()[-4000:].decode(errors="replace").strip()
