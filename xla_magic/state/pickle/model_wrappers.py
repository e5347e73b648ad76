"""Takes off a result what only its rank can use: FSDPv2, recomputation, Accelerate's autocast."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import operator
from collections.abc import Iterator
from typing import Any

from xla_magic.state.edits import kinds
from xla_magic.state.pickle import library_objects
from xla_magic.state.pickle.definitions import Reduced

_RECOMPUTED = ("_xla_checkpointed_forward_original", "_xla_checkpointed_forward_no_kwargs")
_MIXED_PRECISION = "_original_forward"


def reduce(value: Any) -> Reduced | None:
    if not kinds.is_a(type(value), "torch.nn", "Module"):
        return None
    if _is_wrapper(value):
        return operator.getitem, ((value._orig_module,), 0)
    state, hooks = dict(vars(value)), vars(value).get("_backward_hooks", {})
    kept = {key: hook for key, hook in hooks.items() if not _is_torch_xlas(hook)}
    if len(kept) == len(hooks) and state.keys().isdisjoint((_RECOMPUTED[0], _MIXED_PRECISION)):
        return None
    state["_backward_hooks"] = collections.OrderedDict(kept)
    state["_is_full_backward_hook"] = state["_is_full_backward_hook"] if kept else None
    # Recomputation may be put on a model that Accelerate has wrapped, or the other way round.
    forwards = [state[name] for name in (_RECOMPUTED[0], _MIXED_PRECISION) if name in state]
    if forwards:
        for name in (*_RECOMPUTED, _MIXED_PRECISION, "forward"):
            state.pop(name, None)
        if all(
            getattr(forward, "__func__", None) is not type(value).forward for forward in forwards
        ):
            state["forward"] = forwards[0]
    _, _, _, *rest = library_objects.reduce(value) or (None,) * 3
    return copyreg.__newobj__, (type(value),), state, *rest  # type: ignore[attr-defined]


@contextlib.contextmanager
def removed(model: Any) -> Iterator[None]:
    """For a while, each wrapped layer within the model takes its wrapper's place."""
    places = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if _is_wrapper(child)
    ]
    for owner, name, wrapper in places:
        owner[name] = wrapper._orig_module
    try:
        yield
    finally:
        for owner, name, wrapper in places:
            owner[name] = wrapper


def _is_wrapper(module: object) -> bool:
    return type(module).__name__ == "SpmdFullyShardedDataParallel"


def _is_torch_xlas(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch_xla.")
