"""Reads the notebook's environment variables, directory and import path, and Colab's secrets."""

import importlib
import importlib.metadata
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping

from xla_magic.client import user_modules
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import Environment

_PER_HOST = re.compile(
    r"TPU_WORKER_ID|CLOUD_TPU_TASK_ID|(PTXLA_)?TPU_LIBRARY_PATH|(JPY|SSH)_\w+"
    r"|PATH|PYTHONPATH|LD_LIBRARY_PATH|HOME|TMPDIR|TORCHINDUCTOR_CACHE_DIR|WANDB_SERVICE"
)
"""These variables name a host, or a place on it."""
_FIGURES = {"MPLBACKEND": "module://xla_magic.worker.frontend.matplotlib_backend"}
_FORCED_BY_KERNEL = ("FORCE_COLOR", "CLICOLOR_FORCE")
"""With these, libraries take a pipe for a terminal, and animate their bars into the log."""
_HUB = re.compile(r"huggingface[-_]hub\b", re.IGNORECASE)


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
    """Look up the Hub's token, but only if the Hub is in use: Colab may ask the user for access."""
    if "google.colab" not in sys.modules:
        return {}
    if not ("huggingface_hub" in sys.modules or any(map(_uses_hub, user_modules.imports(modules)))):
        return {}
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of a missing secret, which public models do not need.
        token = importlib.import_module("huggingface_hub").get_token()
        if token and token != os.environ.get("HF_TOKEN"):
            return {"HF_TOKEN": token}
    return {}


def _uses_hub(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return False
    try:
        needs = importlib.metadata.requires(package) or ()
    except (importlib.metadata.PackageNotFoundError, ValueError):
        needs = ()
    return any(_HUB.match(name) and "extra" not in name for name in (package, *needs))
