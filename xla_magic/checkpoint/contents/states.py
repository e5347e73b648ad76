"""Reads and loads the state of one object, and says whether a saved state fits it."""

import collections
import dataclasses
import enum
import sys
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from xla_magic import origins
from xla_magic.checkpoint.contents import tensors
from xla_magic.state import generators
from xla_magic.state.generator_search import is_generator


def is_member(value: Any) -> bool:
    """Say whether it has a state that `read` and `load` know."""
    if isinstance(value, dict | type):  # A dict that gives its entries as attributes has any.
        return False
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods or is_data(value) or is_generator(value)


def is_data(value: Any) -> bool:
    return isinstance(value, (Tensor, getattr(sys.modules.get("numpy"), "ndarray", Tensor)))


def is_container(value: Any) -> bool:
    """Say whether it only holds things. A plain object of the user's counts."""
    if is_member(value):
        return False
    if isinstance(value, dict | list | tuple | set | collections.deque | types.SimpleNamespace):
        return True
    is_plain = dataclasses.is_dataclass(type(value)) or origins.is_users_definition(type(value))
    return is_plain and hasattr(value, "__dict__") and not isinstance(value, enum.Enum)


def entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, list | tuple | set | collections.deque):
        return dict(enumerate(container))
    return dict(vars(container))


def refill(container: Any, contents: dict[Any, Any]) -> None:
    if not isinstance(container, dict | list | set | collections.deque):
        container = vars(container)
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    elif isinstance(container, set):
        container.update(contents.values())
    else:
        container.extend(contents.values())


def read(value: Any) -> Any:
    """Give the state as another object than `value`. It may share tensors with it."""
    if isinstance(value, Tensor):
        return tensors.local(value).detach()
    if is_data(value):
        return value.copy()
    return generators.read(value) if is_generator(value) else value.state_dict()


def load(value: Any, state: Any) -> None:
    if isinstance(value, Tensor):
        tensors.overwrite(value, state)
    elif is_data(value):
        value[...] = state
    elif is_generator(value):
        generators.write(value, state)
    elif isinstance(value, nn.Module):
        _load_module(value, state)
    elif isinstance(value, Optimizer):
        _load_optimizer(value, state)
    else:
        value.load_state_dict(state)


def _load_module(module: nn.Module, state: dict[str, Any]) -> None:
    state.update({key: tensors.like(state[key], now) for key, now in module.state_dict().items()})
    members = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    options = {}
    for key, live in members:
        if key in state and (tensors.sharding_of(live) or tensors.sharding_of(state[key])):
            tensors.overwrite(live, state.pop(key))
            options["strict"] = False
    module.load_state_dict(state, **options)


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters(optimizer).values(), strict=True):
        moments = state["state"].get(number, {})
        for key in moments.keys() - {"step"}:
            moments[key] = tensors.like(tensors.shard_like(moments[key], parameter), parameter)
    optimizer.load_state_dict(state)
    vars(optimizer)["_opt_called"] = True  # Else a scheduler that steps first would warn.


def add_group(optimizer: Any, group: list[Tensor]) -> None:
    """Add a group that the loop had added. The code that added it may then run again."""

    def add_unless_there(param_group: dict[str, Any]) -> None:
        members = param_group["params"]
        members = [members] if isinstance(members, Tensor) else list(members)
        present = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if list(map(id, members)) not in present:
            type(optimizer).add_param_group(optimizer, param_group | {"params": members})

    optimizer.add_param_group = add_unless_there
    optimizer.add_param_group({"params": group})


def parameters(value: Any) -> dict[str, Tensor]:
    if isinstance(value, Optimizer):
        members = [parameter for group in value.param_groups for parameter in group["params"]]
        return {str(number): parameter for number, parameter in enumerate(members)}
    if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
        return {"": value}
    return dict(value.named_parameters()) if isinstance(value, nn.Module) else {}


def flags(module: nn.Module) -> tuple[list[bool], list[bool]]:
    """Give the modes and `requires_grad`, which a skipped epoch may have changed."""
    modes = [layer.training for layer in module.modules()]
    return modes, [parameter.requires_grad for parameter in module.parameters()]


def set_flags(module: nn.Module, saved: tuple[list[bool], list[bool]]) -> None:
    if list(map(len, saved)) == list(map(len, flags(module))):
        for layer, is_training in zip(module.modules(), saved[0], strict=True):
            layer.training = is_training
        for parameter, learns in zip(module.parameters(), saved[1], strict=True):
            parameter.requires_grad_(learns)


def misfit(value: Any, state: Any, saved_kind: str, added_groups: list[list[Tensor]]) -> str:
    """Say how the state does not fit, in words that follow the object's name. Empty if it fits."""
    if isinstance(value, nn.Module) and isinstance(state, Mapping):
        now = value.state_dict()
        if lacking := sorted(now.keys() - state.keys()):
            return f"has {lacking[0]} now, and had not then"
        if extra := sorted(state.keys() - now.keys()):
            return f"had {extra[0]} then, and has not now"
        changes = ((key, change(state[key], live)) for key, live in now.items())
        return next((f"has {key}, which {text}" for key, text in changes if text), "")
    are_tensors = isinstance(value, Tensor) and isinstance(state, Tensor)
    if saved_kind != type(value).__name__ and not are_tensors:
        return f"was a {saved_kind}, and is now a {type(value).__name__}"
    if isinstance(value, Optimizer):
        sizes_then = [len(group["params"]) for group in state["param_groups"]]
        sizes = [len(group["params"]) for group in value.param_groups]
        if sizes + list(map(len, added_groups)) != sizes_then:
            return f"had groups of {sizes_then} parameters, and now has {sizes}"
    return change(state, value) if is_data(value) else ""


def change(saved: Any, live: Any) -> str:
    """Say how a tensor or an array has changed in shape or type. Empty if it has not."""
    if nn.parameter.is_lazy(live) or not hasattr(live, "shape"):
        return ""
    live = tensors.local(live)
    if saved.shape != live.shape:
        return f"was {list(saved.shape)} and is now {list(live.shape)}"
    return f"was {saved.dtype} and is now {live.dtype}" if saved.dtype != live.dtype else ""
