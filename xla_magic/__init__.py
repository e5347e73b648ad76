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

# Imported on first use, since agents and ranks import this package too, and need little of it.
_HOMES = {
    **dict.fromkeys(("last_run", "runs", "spawn", "stop", "fetch", "put", "shell"), "api"),
    **dict.fromkeys(("attempt", "log"), "worker.calls"),
    **dict.fromkeys(("Rank", "Run"), "store.run"),
    "gather": "worker.gathering",
    "Checkpoint": "checkpoint.checkpoint",
    "SavedInputs": "export.side_file",
}
__path__.append(aliases.FOLDER)


def load_ipython_extension(ipython: Any) -> None:
    _import("ipython.extension").load(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    _import("ipython.extension").unload(ipython)


def _import(module: str) -> Any:
    if sys.platform == "win32":
        raise UsageError(
            "xla_magic needs Linux or macOS, since Windows cannot fork. Run Jupyter inside WSL: "
            "https://learn.microsoft.com/windows/wsl/install"
        )
    return importlib.import_module(f"xla_magic.{module}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            return aliases.submodule(__name__, name)
        globals()[name] = getattr(_import(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
