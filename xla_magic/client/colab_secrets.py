"""Colab's secrets can be read only in its kernel, so the Hub's token is fetched for the ranks."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import re
import sys
import warnings
from collections.abc import Iterable

from xla_magic.client import user_modules
from xla_magic.diagnostics import suppress

_HUB = re.compile(r"huggingface[-_]hub\b", re.IGNORECASE)


def environment(modules: Iterable[str]) -> dict[str, str]:
    """Colab may ask the user for access, so this is done only where the Hub is in use."""
    if "google.colab" not in sys.modules:
        return {}
    if "huggingface_hub" not in sys.modules and not any(
        map(_uses_hub, user_modules.imports(modules))
    ):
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
