"""The Hugging Face Hub, and its library `datasets`: their switches, and the user's token."""

import importlib.metadata
import os
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.integrations.integration import Integration, LibrarySetting

_HUB = re.compile(r"huggingface[-_]hub\b", re.IGNORECASE)


def token_variables(packages: Iterable[str]) -> dict[str, str]:
    """Give the Hub's token as an environment variable, if one of these packages uses the Hub.

    On Colab, asking for the token may ask the user for access, so it is not done for every cell.
    """
    if "huggingface_hub" not in sys.modules and not any(map(_uses_hub, packages)):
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


def _are_bars_off(module: Any) -> bool:
    return bool(module.are_progress_bars_disabled())


def _switch_bars(module: Any, turn_off: bool) -> None:
    if turn_off and not _are_bars_off(module):
        module.disable_progress_bars()
    elif _are_bars_off(module) and not turn_off:
        module.enable_progress_bars()


INTEGRATION = Integration(
    preloads=("datasets",),
    settings={
        "hub's bars": LibrarySetting("huggingface_hub.utils.tqdm", _are_bars_off, _switch_bars),
        "datasets' bars": LibrarySetting("datasets.utils.tqdm", _are_bars_off, _switch_bars),
        "datasets' cache": LibrarySetting(
            "datasets.fingerprint",
            lambda module: module.is_caching_enabled(),
            lambda module, is_on: module.enable_caching() if is_on else module.disable_caching(),
        ),
    },
)
