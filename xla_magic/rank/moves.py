"""Makes `model.to(device)` keep tied weights tied, and optimizers pointed at the model.

--out and a move to or from XLA make new parameters, where a move to CUDA keeps them.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from xla_magic.patching import Original, wrap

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


def hand_over(namespace: Mapping[str, Any], name: str, returned: object) -> None:
    """In the notebook: point the optimizers of the model `name` at its copy from a rank."""
    torch, sent = sys.modules.get("torch"), namespace.get(name)
    if not torch or not isinstance(sent, torch.nn.Module) or type(returned) is not type(sent):
        return
    before, after = (dict(torch.nn.Module.named_parameters(one)) for one in (sent, returned))
    if before.keys() == after.keys():
        successors = {id(before[path]): after[path] for path in before}
        for value in list(namespace.values()):
            if issubclass(type(value), torch.optim.Optimizer):
                _repoint(value, successors)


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
        # In TorchScript, the owner is no dict.
        if name in owner and owner[name] is not None and owner[name] is not old:
            owner[name] = successors.setdefault(id(old), owner[name])
    for optimizer in list(optimizers) if successors else ():
        _repoint(optimizer, successors)
    return moved


def _repoint(optimizer: Any, successors: dict[int, Any]) -> None:
    import torch

    for group in vars(optimizer).get("param_groups", ()):
        for position, old in enumerate(group["params"]):
            if (new := successors.get(id(old))) is None:
                continue
            group["params"][position] = new
            if old in optimizer.state:
                optimizer.state[new] = {
                    key: value.to(new.device)
                    if torch.is_tensor(value) and (key != "step" or group.get("capturable"))
                    else value
                    for key, value in optimizer.state.pop(old).items()
                }
