"""Gives a model under FSDPv2 the state dict that it has without, so that saved weights load."""

from __future__ import annotations

from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher

_INNER = "_orig_module."


def install(patcher: Patcher) -> None:
    patcher.wrap(catalog.XLA_FSDP_KEYS, _wrap)


def _wrap(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    wrapper._register_state_dict_hook(_drop_prefix)
    wrapper._register_load_state_dict_pre_hook(_add_prefix)


def _drop_prefix(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in list(state):
        if key.startswith(prefix + _INNER):
            state[prefix + key.removeprefix(prefix + _INNER)] = state.pop(key)


def _add_prefix(state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in list(state):
        if key.startswith(prefix) and not key.startswith(prefix + _INNER):
            state[prefix + _INNER + key.removeprefix(prefix)] = state.pop(key)
