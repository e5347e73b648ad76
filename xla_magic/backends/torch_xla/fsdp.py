"""Lets a model under FSDPv2 return anything, and keep the state dict that it has without."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher

_INNER = "_orig_module."


def install(patcher: Patcher) -> None:
    patcher.wrap(catalog.XLA_FSDP_KEYS, _wrap)


def _wrap(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    wrapper._register_state_dict_hook(_drop_prefix)
    wrapper._register_load_state_dict_pre_hook(_add_prefix)
    # Their functions refuse all but a few types of output. The user's own function stays.
    package = getattr(wrapper._shard_output, "__module__", "").partition(".")[0]
    if package in ("torch_xla", "transformers"):
        wrapper._shard_output = functools.partial(_shard_output, kwargs.get("extra_data_axis"))


def _shard_output(extra_axis: str | None, output: Any, mesh: Any) -> None:
    """Split the output's first batch over the devices. That guides the compiler, and no more."""
    from torch_xla.distributed import spmd

    axes = (extra_axis, "fsdp") if extra_axis else "fsdp"
    for leaf in tree_leaves(output):
        if torch.is_tensor(leaf) and leaf.device.type == "xla" and leaf.dim():
            spmd.mark_sharding(leaf, mesh, (axes,) + (None,) * (leaf.dim() - 1))
            return


def _drop_prefix(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in list(state):
        if key.startswith(prefix + _INNER):
            state[prefix + key.removeprefix(prefix + _INNER)] = state.pop(key)


def _add_prefix(state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in list(state):
        if key.startswith(prefix) and not key.startswith(prefix + _INNER):
            state[prefix + _INNER + key.removeprefix(prefix)] = state.pop(key)
