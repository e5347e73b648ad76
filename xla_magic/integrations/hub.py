"""Hugging Face's small libraries: the Hub's token, the switches of datasets, and safetensors."""

import importlib.metadata
import os
import re
import sys
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.integrations.integration import LibrarySetting
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Original

PRELOADS = ["datasets"]
SAFETENSORS = Library("safetensors", "0.8", "0.8")
_DEVICE_TENSORS = SAFETENSORS.patch("save XLA tensors with safetensors", "safetensors.torch")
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


SETTINGS = {
    "hub's bars": LibrarySetting("huggingface_hub.utils.tqdm", _are_bars_off, _switch_bars),
    "datasets' bars": LibrarySetting("datasets.utils.tqdm", _are_bars_off, _switch_bars),
    "datasets' cache": LibrarySetting(
        "datasets.fingerprint",
        lambda module: module.is_caching_enabled(),
        lambda module, is_on: module.enable_caching() if is_on else module.disable_caching(),
    ),
}


def on_cpu(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Copy those on XLA or a TPU to the CPU, where safetensors can read them. Ties are kept."""
    copies = {}
    for tensor in tensors.values():
        if hasattr(tensor, "device") and id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().cpu() if _is_away(tensor) else tensor.detach()
    return {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _is_away(tensor: Any) -> bool:
    return tensor.device.type in ("xla", "tpu")


@_DEVICE_TENSORS.wraps("save save_file")
def _with_tensors(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(on_cpu(tensors) if isinstance(tensors, dict) else tensors, *args, **kwargs)


@_DEVICE_TENSORS.wraps("save_model load_model")
def _with_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    stand_in = types.SimpleNamespace(
        state_dict=lambda: on_cpu(model.state_dict(keep_vars=True)),
        load_state_dict=model.load_state_dict,
    )
    is_away = any(map(_is_away, model.parameters()))
    return original(stand_in if is_away else model, *args, **kwargs)
