"""safetensors reads a tensor's memory, so one on XLA or a TPU is first copied to the CPU."""

import types
from collections.abc import Mapping
from typing import Any

from xla_magic.integrations.integration import Integration
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original

_patch = Library("safetensors", "0.8", "0.8").patch
DEVICE_TENSORS = _patch(
    "save XLA tensors with safetensors", "safetensors.torch", "save save_file save_model load_model"
)
SAVED_FILES = _patch(
    "see that weights were saved to a file", "safetensors.torch", "save_file", monitor=True
)


def _adapt(editor: Editor) -> None:
    for name in ("save", "save_file"):
        editor.wrap(name, _with_tensors)
    for name in ("save_model", "load_model"):
        editor.wrap(name, _with_model)


def on_cpu(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Copy those that are on XLA or a TPU to the CPU. Tied weights stay tied."""
    copies = {}
    for tensor in tensors.values():
        if hasattr(tensor, "device") and id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().cpu() if _is_away(tensor) else tensor.detach()
    return {name: copies.get(id(tensor), tensor) for name, tensor in tensors.items()}


def _is_away(tensor: Any) -> bool:
    return tensor.device.type in ("xla", "tpu")


def _with_tensors(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(on_cpu(tensors) if isinstance(tensors, dict) else tensors, *args, **kwargs)


def _with_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    stand_in = types.SimpleNamespace(
        state_dict=lambda: on_cpu(model.state_dict(keep_vars=True)),
        load_state_dict=model.load_state_dict,
    )
    is_away = any(map(_is_away, model.parameters()))
    return original(stand_in if is_away else model, *args, **kwargs)


INTEGRATION = Integration(adapt=lambda patcher, _: patcher.apply(DEVICE_TENSORS, _adapt))
