"""Makes `model.to(device)` keep its parameters, as a move to CUDA does.

On XLA, torch makes new ones, which unties weights and leaves optimizers and lists with the old.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

from xla_magic.patching import Original, wrap
from xla_magic.serialization import rebind_references

optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_moving = threading.local()


def install() -> None:
    import torch

    def note(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        optimizers.add(optimizer)

    wrap(torch.optim.Optimizer, "__init__")(note)
    wrap(torch.optim.Optimizer, "__setstate__")(note)
    wrap(torch.nn.Module, "_apply")(_move)


def _move(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(_moving, "now", False):
        return original(model, *args, **kwargs)
    before = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    _moving.now = True
    try:
        moved = original(model, *args, **kwargs)
    finally:
        _moving.now = False
    successors: dict[int, Any] = {}
    for owner, name, old in before:
        if name in owner and (new := owner[name]) is not None and new is not old:
            if id(old) not in successors:
                # In TorchScript the owner is no dict, and holds the tensor from native code.
                successors[id(old)] = _become(old, new) if isinstance(owner, dict) else new
            owner[name] = successors[id(old)]
    for optimizer in list(optimizers) if successors else ():
        rebind_references.repoint(optimizer, successors)
    return moved


def _become(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`, or else `new`, where torch cannot swap them."""
    import torch

    if type(old) is type(new) and (old.is_xla or new.is_xla) and not old.is_meta:
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(old, new)
            vars(old).update(vars(new))
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if getattr(old, hooks) is not None:  # Setting them ties them to the new contents.
                    setattr(old, hooks, getattr(old, hooks))
            return old
    return new
