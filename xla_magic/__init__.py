"""Run a notebook cell on every TPU core with PyTorch/XLA.

In a notebook: `%load_ext xla_magic`, then `%%xla_spawn?`. Elsewhere: `xla_magic.spawn`.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from xla_magic import aliases
from xla_magic.errors import SpawnError, UsageError

if TYPE_CHECKING:
    from xla_magic.api import fetch, last_run, put, runs, shell, spawn, stop
    from xla_magic.checkpoint.checkpoint import Checkpoint
    from xla_magic.export.side_file import SavedInputs
    from xla_magic.store.run import Rank, Run
    from xla_magic.worker.calls import attempt, log
    from xla_magic.worker.gathering import gather
    from xla_magic.worker.mapping import map as map

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Rank",
    "Run",
    "SavedInputs",
    "SpawnError",
    "UsageError",
    "attempt",
    "fetch",
    "gather",
    "last_run",
    "log",
    "put",
    "runs",
    "shell",
    "spawn",
    "stop",
]
_PUBLIC = (*__all__, "map")  # `from xla_magic import *` must not hide Python's own.
__path__.append(aliases.FOLDER)


def load_ipython_extension(ipython: Any) -> None:
    ipython.meta["xla_magic"] = _import("ipython.extension").Extension(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    ipython.meta.pop("xla_magic").close()


def _import(module: str) -> Any:
    if sys.platform == "win32":
        raise UsageError(
            "xla_magic needs Linux or macOS, since Windows cannot fork. Run Jupyter inside WSL: "
            "https://learn.microsoft.com/windows/wsl/install"
        )
    return importlib.import_module(f"xla_magic.{module}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Imported on first use, since agents and ranks import this package, and need little of it.
        if name not in _PUBLIC:
            return aliases.submodule(__name__, name)
        globals()[name] = _import("stable").find(name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_PUBLIC})
