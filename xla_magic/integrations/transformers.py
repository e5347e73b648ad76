"""Defaults of transformers that do not work on XLA."""

from __future__ import annotations

from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.services import CurrentRank


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    patcher.wrap(catalog.TRANSFORMERS_OPTIMIZER, _unfuse_optimizer)
    patcher.wrap(catalog.TRANSFORMERS_KERNELS, _skip_hub_kernels)


def _unfuse_optimizer(original: Original, arguments: Any) -> None:
    """The default is fused AdamW, which has no XLA kernel. XLA fuses the plain one by itself."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = "adamw_torch"
    original(arguments)


def _skip_hub_kernels(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A pretrained model looks for them in `train()` and `eval()`, and raises on XLA."""
    return None if model.device.type == "xla" else original(model, *args, **kwargs)
