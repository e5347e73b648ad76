"""Copies the named objects' state to the host, and puts it back."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from xla_magic import phrases
from xla_magic.checkpoint import generators
from xla_magic.errors import UsageError


@dataclass
class Copied:
    outline: bytes
    """A pickle of the states, with keys in place of tensors."""
    tensors: dict[str, Tensor]
    essential: set[str]
    """The keys of parameters and optimizer state. If these differ by rank, each rank is needed."""


class _Outliner(pickle.Pickler):
    """Pickles a key in place of each tensor. That is its path, where `paths` has its id."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self._paths = paths
        self._keys: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor) and id(value) not in self._keys:
            key = self._paths.get(id(value), f"<other>.{len(self._keys)}")
            while key in self.tensors:  # The keys 1 and "1" give the same path.
                key += "'"
            self._keys[id(value)] = key
            self.tensors[key] = value
        return self._keys.get(id(value))


def check(objects: Mapping[str, Any]) -> None:
    for name, value in objects.items():
        if isinstance(value, DataLoader):
            raise UsageError(
                f"Checkpoint cannot save `{name}`, a DataLoader. Leave it out, and write "
                f"`for batch in checkpoint.loop({name})`, which saves its position."
            )
        is_data = isinstance(value, dict | list | Tensor) or _is_array(value)
        if not (is_data or _has_state(value) or generators.is_generator(value)):
            raise UsageError(
                f"Checkpoint cannot restore `{name}` in place: a {type(value).__name__} has no "
                f'load_state_dict(). Put it in a dict, as in state={{"{name}": {name}}}, and use '
                f'state["{name}"] in the loop.'
            )
        try:
            _Outliner({}).dump(_state(value))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"Checkpoint cannot save `{name}`: {error}. Take that part out. A function or "
                "class must be defined by name at the top level: defaultdict(int) needs no lambda."
            ) from None


def device_type(objects: Mapping[str, Any]) -> str:
    tensors = (part for value in objects.values() for part in (value, *_parameters(value).values()))
    kinds = (part.device.type for part in tensors if isinstance(part, Tensor))
    return next((kind for kind in kinds if kind not in ("cpu", "meta")), "cpu")


def copy_out(objects: Mapping[str, Any]) -> Copied:
    """The device's pending work must have been flushed."""
    states = {name: _state(value) for name, value in objects.items()}
    gradients = {
        f"{name}.{key}": parameter.grad
        for name, key, parameter in _all_parameters(objects)
        if parameter.grad is not None
    }
    flags = {name: _flags(value) for name, value in objects.items()}
    kinds = {name: type(value).__name__ for name, value in objects.items()}
    paths = [*_tensors(states), *_tensors({"<grad>": gradients})]
    outliner = _Outliner({id(tensor): path for path, tensor in reversed(paths)})
    outliner.dump((states, gradients, flags, kinds))
    tensors = {key: _local(tensor) for key, tensor in outliner.tensors.items()}
    essential = {f"{name}.{key}" for name, key, _ in _all_parameters(objects)}
    optimizers = {name: states[name] for name in objects if isinstance(objects[name], Optimizer)}
    essential |= {key for key, _ in _tensors(optimizers)}
    essential |= {key for key in tensors if "_fsdp_shard" in key and not key.startswith("<")}
    return Copied(outliner.stream.getvalue(), _on_host(tensors), essential & tensors.keys())


def mismatch(objects: Mapping[str, Any], saved: Copied) -> str:
    """Say why the saved state does not fit these objects. The text is empty if it fits."""
    states, _, _, kinds = _unpickled(saved, copies=False)
    for names, text in (
        (objects.keys() - states.keys(), "it has no {}"),
        (states.keys() - objects.keys(), "it also has {}"),
    ):
        if names:
            return text.format(phrases.listed(f"`{name}`" for name in sorted(names)))
    for name, value in objects.items():
        if problem := _misfit(value, states[name], kinds[name]):
            return f"`{name}` {problem}"
    return ""


def copy_in(objects: Mapping[str, Any], saved: Copied) -> None:
    states, gradients, flags, _ = _unpickled(saved, copies=True)
    # A scheduler may set its optimizer's rate as it loads, so the optimizer goes last.
    for name in sorted(objects, key=lambda name: isinstance(objects[name], Optimizer)):
        _load(objects[name], states[name])
        _set_flags(objects[name], flags[name])
    for name, key, parameter in _all_parameters(objects):
        if (gradient := gradients.get(f"{name}.{key}")) is None:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.copy_(_like(gradient, parameter))
        elif (placed := _like(gradient, parameter)).shape == parameter.shape:
            parameter.grad = _shard_like(placed.to(parameter.device), parameter)


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _state(value: Any) -> Any:
    if _has_state(value):
        return value.state_dict()
    return generators.read(value) if generators.is_generator(value) else value


def _load(value: Any, state: Any) -> None:
    if isinstance(value, Optimizer):
        _load_optimizer(value, state)
    elif _has_state(value):
        now = value.state_dict() if isinstance(value, nn.Module) else {}
        if now:
            state.update({key: _like(state[key], live) for key, live in now.items()})
        value.load_state_dict(state)
    elif generators.is_generator(value):
        generators.write(value, state)
    elif isinstance(value, Tensor):
        with torch.no_grad():
            value.copy_(_like(state, value))
    elif isinstance(value, dict):
        merged = {key: _merged(value.get(key), saved) for key, saved in state.items()}
        value.clear()
        if type(value) is dict:
            dict.update(value, merged)
        else:
            value.update(merged)
    else:
        value[... if _is_array(value) else slice(None)] = state


def _merged(now: Any, saved: Any) -> Any:
    """Within a dict, what other variables may also refer to stays the same object."""
    if isinstance(now, Tensor) and isinstance(saved, Tensor):
        if (now.shape, now.dtype) != (saved.shape, saved.dtype) or not now.is_leaf:
            return saved.to(now.device)
    elif not (type(now) is type(saved) and isinstance(now, dict | list)):
        return saved
    _load(now, saved)
    return now


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    parameters = list(_parameters(optimizer).values())
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters, strict=True):
        moments = state["state"].get(number, {})
        moments.update(
            {key: _like(value, parameter) for key, value in moments.items() if key != "step"}
        )
    optimizer.load_state_dict(state)
    for parameter in parameters:
        for value in optimizer.state.get(parameter, {}).values():
            _shard_like(value, parameter)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _like(saved: Any, now: Any) -> Any:
    """A DTensor is saved as this rank's part of it."""
    if not (isinstance(saved, Tensor) and hasattr(now, "to_local")):
        return saved
    local = saved.to(now.device)
    return type(now).from_local(
        local, now.device_mesh, now.placements, shape=now.shape, stride=now.stride()
    )


def _shard_like(value: Any, parameter: Tensor) -> Any:
    """Under SPMD, a tensor that comes from the host would else be whole on every device."""
    if isinstance(value, Tensor) and value.device.type == "xla" and value.shape == parameter.shape:
        native = sys.modules["torch_xla"]._XLAC
        if "devices" in native._get_xla_sharding_spec(parameter):
            native._xla_mark_sharding(value, native._get_xla_op_sharding(parameter))
    return value


def _misfit(value: Any, state: Any, kind: str) -> str:
    if isinstance(value, nn.Module) and isinstance(state, Mapping):
        now = value.state_dict()
        if lacking := sorted(now.keys() - state.keys()):
            return f"has {lacking[0]} now, and had not then"
        if extra := sorted(state.keys() - now.keys()):
            return f"had {extra[0]} then, and has not now"
        changes = ((key, _change(state[key], live)) for key, live in now.items())
        return next((f"has {key}, which {text}" for key, text in changes if text), "")
    if kind != type(value).__name__ and not (isinstance(value, Tensor) and torch.is_tensor(state)):
        return f"was a {kind}, and is now a {type(value).__name__}"
    if isinstance(value, Optimizer):
        both = state["param_groups"], value.param_groups
        old, new = ([len(group["params"]) for group in groups] for groups in both)
        return f"had groups of {old} parameters, and now has {new}" if old != new else ""
    return _change(state, value) if isinstance(value, Tensor) or _is_array(value) else ""


def _change(saved: Any, now: Any) -> str:
    if nn.parameter.is_lazy(now) or not hasattr(now, "shape"):
        return ""
    now = _local(now)
    if saved.shape != now.shape:
        return f"was {list(saved.shape)} and is now {list(now.shape)}"
    return f"was {saved.dtype} and is now {now.dtype}" if saved.dtype != now.dtype else ""


def _parameters(value: Any) -> dict[str, Tensor]:
    if isinstance(value, Optimizer):
        members = (weight for group in value.param_groups for weight in group["params"])
        return {str(number): weight for number, weight in enumerate(members)}
    return dict(value.named_parameters()) if isinstance(value, nn.Module) else {}


def _all_parameters(objects: Mapping[str, Any]) -> Iterator[tuple[str, str, Tensor]]:
    """Give each parameter once. Their gradients may be part of an accumulation."""
    seen = set()
    for name in sorted(objects, key=lambda name: (isinstance(objects[name], Optimizer), name)):
        for key, parameter in _parameters(objects[name]).items():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield name, key, parameter


def _flags(value: Any) -> tuple[list[bool], list[bool]]:
    """A loop may have unfrozen layers at an epoch that a resumed run skips."""
    if not isinstance(value, nn.Module):
        return [], []
    modes = [layer.training for layer in value.modules()]
    return modes, [parameter.requires_grad for parameter in value.parameters()]


def _set_flags(value: Any, flags: tuple[list[bool], list[bool]]) -> None:
    if list(map(len, flags)) == list(map(len, _flags(value))) and any(flags):
        for module, is_training in zip(value.modules(), flags[0], strict=True):
            module.training = is_training
        for parameter, learns in zip(value.parameters(), flags[1], strict=True):
            parameter.requires_grad_(learns)


def _tensors(value: Any, path: str = "", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(part, float | int | str):
                yield from _tensors(part, f"{path}.{key}".removeprefix("."), depth - 1)


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    on_xla = {
        key: tensor.detach() for key, tensor in tensors.items() if tensor.device.type == "xla"
    }
    fetched = {}
    if on_xla:
        copies = sys.modules["torch_xla"]._XLAC._xla_get_cpu_tensors(list(on_xla.values()))
        fetched = dict(zip(on_xla, copies, strict=True))
    return {
        key: fetched[key] if key in fetched else _dense(tensor.detach()).to("cpu", copy=True)
        for key, tensor in tensors.items()
    }


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def _unpickled(saved: Copied, *, copies: bool) -> Any:
    class Filler(pickle.Unpickler):
        def persistent_load(self, key: str) -> Tensor:
            return saved.tensors[key].clone() if copies else saved.tensors[key]

    return Filler(io.BytesIO(saved.outline)).load()
