"""Reads the notebook's environment variables, directory and import path."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import Environment

_OWN_TO_EACH_HOST = re.compile(
    r"TPU_WORKER_ID|CLOUD_TPU_TASK_ID|(PTXLA_)?TPU_LIBRARY_PATH|(JPY|SSH)_\w+"
    r"|PATH|PYTHONPATH|LD_LIBRARY_PATH|HOME|TMPDIR|TORCHINDUCTOR_CACHE_DIR|WANDB_SERVICE"
)
"""They name a host, or a place on it."""
_FIGURES = {"MPLBACKEND": "module://xla_magic.worker.matplotlib_backend"}
_FORCED_BY_KERNEL = ("FORCE_COLOR", "CLICOLOR_FORCE")
"""With these, libraries take a pipe for a terminal, and animate their bars into the log."""


def capture() -> Environment:
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise UsageError(
            "The notebook's directory was deleted. Move to another with %cd. If it has been made "
            "again, %cd to it by its full path."
        ) from None
    path = [entry for entry in sys.path if isinstance(entry, str)]
    own = {name: value for name, value in os.environ.items() if name not in _FORCED_BY_KERNEL}
    return Environment({**own, **_FIGURES}, cwd, path)


def for_other_hosts(notebook: Environment, at_start: Mapping[str, str]) -> dict[str, str]:
    """Our settings, and what the notebook has changed since its kernel started."""
    return {
        name: value
        for name, value in notebook.env.items()
        if name.startswith("XLA_MAGIC_")
        or (at_start.get(name) != value and not _OWN_TO_EACH_HOST.fullmatch(name))
    }
