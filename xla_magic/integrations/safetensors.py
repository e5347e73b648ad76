"""safetensors reads a tensor's memory, so one on XLA or a TPU is first copied to the CPU."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher


def install(patcher: Patcher) -> None:
    def adapt(editor: Editor) -> None:
        for name in ("save", "save_file"):
            editor.wrap(name, _with_tensors)
        for name in ("save_model", "load_model"):
            editor.wrap(name, _with_model)

    patcher.apply(catalog.SAFETENSORS, adapt)


def on_cpu(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Tied weights stay tied."""
    distinct = {id(own): own for own in tensors.values() if hasattr(own, "device")}
    copies = {
        key: own.detach().cpu() if own.device.type in ("xla", "tpu") else own.detach()
        for key, own in distinct.items()
    }
    return {name: copies.get(id(own), own) for name, own in tensors.items()}


def _with_tensors(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(on_cpu(tensors) if isinstance(tensors, dict) else tensors, *args, **kwargs)


def _with_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    stand_in = types.SimpleNamespace(
        state_dict=lambda: on_cpu(model.state_dict(keep_vars=True)),
        load_state_dict=model.load_state_dict,
    )
    is_away = any(own.device.type in ("xla", "tpu") for own in model.parameters())
    return original(stand_in if is_away else model, *args, **kwargs)
