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
    if not torch or type(old) is not type(new) or old is new:
        return {}
    if isinstance(old, torch.optim.Optimizer):
        return {id(old): new}
    if not isinstance(old, torch.nn.Module):
        return {}
    module = torch.nn.Module
    before, after = (
        dict([*module.named_modules(one), *module.named_parameters(one)]) for one in (old, new)
    )
    is_alike = before.keys() == after.keys()
    return {id(before[path]): after[path] for path in before if path} if is_alike else {}


def dependents(namespace: Mapping[str, Any], known: Successors) -> list[str]:
    """The variables that `hand_over` would change."""
    return [
        name
        for name, value in (list(namespace.items()) if known else ())
        if name[:1] != "_" and any(id(one) in known for one in _held_by(value))
    ]


def hand_over(namespace: dict[str, Any], known: Successors) -> None:
    for name in dependents(namespace, known):
        torch, value = sys.modules["torch"], namespace[name]
        if isinstance(value, torch.optim.Optimizer):
            for one in (value, *vars(value).values()):  # SAM and Lookahead wrap another.
                if isinstance(one, torch.optim.Optimizer):
                    repoint(one, known)
        elif isinstance(value, list):
            value[:] = [known.get(id(one), one) for one in value]
        elif isinstance(value, torch.nn.Module | torch.Tensor):
            namespace[name] = known[id(value)]
        else:
            value.optimizer = known[id(value.optimizer)]


def take_over(namespace: dict[str, Any], name: str, old: Any, has_same_weights: bool) -> None:
    """In a kept rank: the notebook changed this variable in place, and has sent it again.

    If it changed a model but not its weights, as `eval()` does, the rank's are the latest.
    """
    new = namespace[name]
    if has_same_weights and type(old) is type(new) and _shapes(old) == _shapes(new) != {}:
        weights = old.state_dict()
        new.to(next(iter(weights.values())).device).load_state_dict(weights)
    hand_over(namespace, successors(old, new))


def _shapes(model: Any) -> dict[str, object]:
    return {key: getattr(one, "shape", None) for key, one in model.state_dict().items()}


def repoint(optimizer: Any, known: Successors) -> None:
    import torch

    groups, state = (vars(optimizer).get(name, {}) for name in ("param_groups", "state"))
    for group in groups:
        group["params"][:] = [known.get(id(one), one) for one in group["params"]]
    is_capturable = any(group.get("capturable") for group in groups)
    for old in [one for one in state if id(one) in known]:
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
        yield from (one for group in vars(value).get("param_groups", ()) for one in group["params"])
    elif kind is list and len(value) <= _LONGEST_LIST:
        yield from (one for one in value if issubclass(type(one), torch.Tensor))
    elif issubclass(kind, torch.nn.Module | torch.Tensor):
        yield value
    elif "scheduler" in str(kind.__module__).lower() or issubclass(
        kind, torch.optim.lr_scheduler.LRScheduler
    ):
        yield getattr(value, "__dict__", {}).get("optimizer")
