"""Makes `model.to(device)` keep its parameters, as a move to CUDA does.

On XLA and TorchTPU, torch makes new ones, which unties weights and leaves optimizers and lists
with the old.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.serialization import rebind_references


def install(patcher: Patcher) -> None:
    patcher.apply(catalog.KEEP_PARAMETERS, _ParameterKeeper().adapt)


class _ParameterKeeper:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._moving = threading.local()

    def adapt(self, editor: Editor) -> None:
        editor.wrap("optim.Optimizer.__init__", self._note_optimizer)
        editor.wrap("optim.Optimizer.__setstate__", self._note_optimizer)
        editor.wrap("nn.Module._apply", self._move)

    def _note_optimizer(
        self, original: Original, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _move(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._moving, "now", False):
            return original(model, *args, **kwargs)
        before = [
            (module._parameters, name, parameter)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]
        self._moving.now = True
        try:
            moved = original(model, *args, **kwargs)
        finally:
            self._moving.now = False
        successors: dict[int, Any] = {}
        for owner, name, old in before:
            if name in owner and (new := owner[name]) is not None and new is not old:
                if id(old) not in successors:
                    # In TorchScript the owner is no dict, and holds the tensor from native code.
                    successors[id(old)] = _become(old, new) if isinstance(owner, dict) else new
                owner[name] = successors[id(old)]
        for optimizer in list(self._optimizers) if successors else ():
            rebind_references.repoint(optimizer, successors)
        return moved


def _become(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`, or else `new`, where torch cannot swap them."""
    import torch

    if (
        type(old) is type(new)
        and {old.device.type, new.device.type} & {"xla", "tpu"}
        and not old.is_meta
    ):
        with suppress(RuntimeError):
            torch.utils.swap_tensors(old, new)
            vars(old).update(vars(new))
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if getattr(old, hooks) is not None:  # Setting them ties them to the new contents.
                    setattr(old, hooks, getattr(old, hooks))
            return old
    return new
