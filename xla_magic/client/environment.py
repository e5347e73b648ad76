"""Reads the notebook's environment variables, directory and import path, and Colab's secrets."""

import os
import re
import sys
from collections.abc import Iterable, Mapping

from xla_magic.client import user_modules
from xla_magic.errors import UsageError
from xla_magic.integrations import hub
from xla_magic.protocol.hosts import Environment

_PER_HOST = re.compile(
    r"TPU_WORKER_ID|CLOUD_TPU_TASK_ID|(PTXLA_)?TPU_LIBRARY_PATH|(JPY|SSH)_\w+"
    r"|PATH|PYTHONPATH|LD_LIBRARY_PATH|HOME|TMPDIR|TORCHINDUCTOR_CACHE_DIR|WANDB_SERVICE"
)
"""These variables name a host, or a place on it."""
_FIGURES = {"MPLBACKEND": "module://xla_magic.worker.frontend.matplotlib_backend"}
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
    env = {name: value for name, value in os.environ.items() if name not in _FORCED_BY_KERNEL}
    return Environment({**env, **_FIGURES}, cwd, path)


def for_other_hosts(notebook: Environment, at_start: Mapping[str, str]) -> dict[str, str]:
    """Pick our settings, and the variables that have changed since the kernel started."""
    return {
        name: value
        for name, value in notebook.env.items()
        if name.startswith("XLA_MAGIC_")
        or (at_start.get(name) != value and not _PER_HOST.fullmatch(name))
    }


def colab_secrets(modules: Iterable[str]) -> dict[str, str]:
    """Look up the secrets that these modules need. Only the kernel can ask Colab for them."""
    if "google.colab" not in sys.modules:
        return {}
    return hub.token_variables(user_modules.imports(modules))
