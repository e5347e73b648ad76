"""Points variables at the copy of a model or an optimizer that takes the original's place.

A result in the notebook is such a copy, and so is a variable that is sent to kept ranks again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

Successors = Mapping[int, Any]
"""By the id of the object that each follows."""
_LONGEST_LIST = 10_000


def successors(old: Any, new: Any) -> Successors:
    """An optimizer's, or those of a model's layers and parameters. Empty if the two are unlike."""
    torch = sys.modules.get("torch")
    if not torch or not _is_copy(new, old):
        return {}
    if isinstance(old, torch.optim.Optimizer):
        return {id(old): new}
    if not isinstance(old, torch.nn.Module):
        return {}
    module = torch.nn.Module
    before, after = (
        dict([*module.named_modules(model), *module.named_parameters(model)])
        for model in (old, new)
    )
    is_alike = before.keys() == after.keys()
    return {id(before[path]): after[path] for path in before if path} if is_alike else {}


def hand_over(namespace: dict[str, Any], known: Successors) -> None:
    """Call it once the copies are in the namespace."""
    if not known:
        return
    torch = sys.modules["torch"]
    variables = {name: value for name, value in namespace.items() if name[:1] != "_"}
    in_other_models = {
        id(part)
        for value in variables.values()
        if issubclass(type(value), torch.nn.Module) and id(value) not in known
        for part in (*value.modules(), *value.parameters())
    }
    free = {key: new for key, new in known.items() if key not in in_other_models}
    for name, value in variables.items():
        if not any(id(held) in known for held in _held_by(value)):
            continue
        if isinstance(value, torch.optim.Optimizer):
            for inner in (value, *vars(value).values()):  # SAM and Lookahead wrap another.
                if isinstance(inner, torch.optim.Optimizer):
                    repoint(inner, known)
        elif isinstance(value, list):
            value[:] = [free.get(id(item), item) for item in value]
        elif isinstance(value, torch.nn.Module | torch.Tensor):
            namespace[name] = free.get(id(value), value)
        else:
            value.optimizer = known[id(value.optimizer)]


def take_over(namespace: dict[str, Any], name: str, old: Any, has_same_weights: bool) -> None:
    """In a kept rank: the notebook changed this variable in place, and has sent it again.

    If it changed a model but not its weights, as `eval()` does, the rank's are the latest.
    """
    new = namespace[name]
    is_model = has_same_weights and isinstance(old, sys.modules["torch"].nn.Module)
    if is_model and _fits(weights := old.state_dict(), new):
        new.load_state_dict(weights)
        new.to(next(iter(weights.values())).device)
    hand_over(namespace, successors(old, new))


def _is_copy(new: object, old: object) -> bool:
    # Each parametrized module has a class of its own.
    return new is not old and type(new).__qualname__ == type(old).__qualname__


def _fits(weights: dict[str, Any], model: Any) -> bool:
    import torch

    is_lazy, own = torch.nn.parameter.is_lazy, model.state_dict()
    return (
        bool(weights)
        and own.keys() == weights.keys()
        and all(torch.is_tensor(weight) and not is_lazy(weight) for weight in weights.values())
        and all(is_lazy(own[key]) or own[key].shape == weights[key].shape for key in own)
    )


def repoint(optimizer: Any, known: Successors) -> None:
    import torch

    groups, state = (vars(optimizer).get(name, {}) for name in ("param_groups", "state"))
    for group in groups:
        group["params"][:] = [known.get(id(parameter), parameter) for parameter in group["params"]]
    is_capturable = any(group.get("capturable") for group in groups)
    for old in [parameter for parameter in state if id(parameter) in known]:
        new = known[id(old)]
        state[new] = {
            key: value.to(new.device)
            if torch.is_tensor(value) and (key != "step" or is_capturable)
            else value
            for key, value in state.pop(old).items()
        }


def _held_by(value: Any) -> Iterator[object]:
    torch = sys.modules["torch"]
    kind = type(value)  # A proxy may do anything when it is asked for its class.
    if issubclass(kind, torch.optim.Optimizer):
        yield from (
            parameter
            for group in vars(value).get("param_groups", ())
            for parameter in group["params"]
        )
    elif kind is list and len(value) <= _LONGEST_LIST:
        yield from (item for item in value if issubclass(type(item), torch.Tensor))
    elif issubclass(kind, torch.nn.Module | torch.Tensor):
        yield value
    elif "scheduler" in str(kind.__module__).lower() or issubclass(
        kind, torch.optim.lr_scheduler.LRScheduler
    ):
        yield getattr(value, "__dict__", {}).get("optimizer")
