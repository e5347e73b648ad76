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
            _repoint(optimizer, successors)
        return moved


def _repoint(optimizer: Any, successors: dict[int, Any]) -> None:
    """Also moves its state to where the parameters now are."""
    import torch

    groups, state = (vars(optimizer).get(name, {}) for name in ("param_groups", "state"))
    for group in groups:
        group["params"][:] = [successors.get(id(old), old) for old in group["params"]]
    is_capturable = any(group.get("capturable") for group in groups)
    for old in [parameter for parameter in state if id(parameter) in successors]:
        new = successors[id(old)]
        state[new] = {
            key: value.to(new.device)
            if torch.is_tensor(value) and (key != "step" or is_capturable)
            else value
            for key, value in state.pop(old).items()
        }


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
