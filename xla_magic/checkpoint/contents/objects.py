"""Copies the named objects to the host, and restores them in place.

A *member* is a model, optimizer, tensor, array or the like that the named objects hold, at any
depth, when the Checkpoint is made. Other variables may refer to it, so it must stay the same
object. In `nets={"G": G}`, G is a member with the label `nets.G`. A save has each member's state
under its label, and containers refer to it by that label. Whatever the loop puts into a container
later is saved by value.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from xla_magic import phrases
from xla_magic.checkpoint.contents import outlines, states, tensors
from xla_magic.checkpoint.contents.outlines import Copied, Filler, Misfit, Outliner
from xla_magic.errors import UsageError


class _Outline(NamedTuple):
    states: dict[str, Any]
    gradients: dict[str, Tensor]
    flags: dict[str, Any]
    kinds: dict[str, str]
    groups: dict[str, list[list[str]]] = {}  # noqa: RUF012
    """For each optimizer, the keys that its parameters have in the other members."""
    extra: Any = None


class Objects:
    def __init__(self, named: Mapping[str, Any]) -> None:
        self.named = named
        self._held: dict[str, Any] = {}
        # If the loop replaces such a tensor, its memory on the device must be freed.
        self._nested_data: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        for name, value in named.items():
            _check_restorable(name, value)
        for label, member in _find_members(named).items():
            is_nested_data = states.is_data(member) and label not in named
            (self._nested_data if is_nested_data else self._held)[label] = member
        for label, state in self._states().items():
            Outliner(self.members, {}).outline(state, f"`{label}`")
        optimizers = _of_kind(self._held, Optimizer)
        self._group_counts = {label: len(o.param_groups) for label, o in optimizers.items()}

    @property
    def members(self) -> dict[str, Any]:
        return {**self._held, **self._nested_data}

    def parameters(self) -> dict[str, Tensor]:
        return _parameters(self.members)

    def device(self) -> torch.device:
        candidates = [*self.members.values(), *self.parameters().values()]
        devices = [tensor.device for tensor in candidates if isinstance(tensor, Tensor)]
        return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))

    def copy_out(self, extra: object) -> Copied:
        """Copy everything. `extra` is a value with tensors, which `copy_in` gives back."""
        members = self.members
        parameters = self.parameters()
        saved = self._states()
        modules = _of_kind(members, nn.Module)
        optimizers = _of_kind(members, Optimizer)
        weight_keys = {id(weight): key for key, weight in self._weights().items()}
        outline = _Outline(
            saved,
            # These may be part of an accumulation.
            {key: weight.grad for key, weight in parameters.items() if weight.grad is not None},
            {label: states.flags(module) for label, module in modules.items()},
            {label: type(value).__name__ for label, value in {**self.named, **members}.items()},
            {label: _group_keys(value, weight_keys) for label, value in optimizers.items()},
            extra,
        )
        outliner = Outliner(members, saved)
        host_keys = outliner.add_keys({label: saved[label] for label in modules})
        essential = outliner.add_keys({label: saved[label] for label in optimizers})
        outliner.add_keys({**saved, "<grad>": outline.gradients})
        data = outliner.outline(tuple(outline), "the named objects")
        essential |= parameters.keys() | {key for key in host_keys if "_fsdp_shard" in key}
        # Modules load from the host, so that the device need not hold their weights twice.
        return Copied(data, tensors.to_host(outliner.tensors), outliner.forms(host_keys), essential)

    def drop_added_groups(self) -> None:
        """Undo the loop's calls of add_param_group, before it is run again."""
        for label, count in self._group_counts.items():
            del self._held[label].param_groups[count:]

    def check_fit(self, copied: Copied) -> None:
        """Raise Misfit unless `copy_in` can restore the objects. Nothing is changed."""
        outline = _Outline(*Filler(copied, self.members, None).load())
        saved_names = {label for label in outline.states if "." not in label}
        if extra := saved_names - self.named.keys():
            raise Misfit(f"it also has {_listed(extra)}")
        by_value = _find_members({name: outline.states[name] for name in saved_names})
        if lacking := {*self.named, *self._held} - {*outline.states, *by_value}:
            raise Misfit(f"it has no {_listed(lacking)}")
        for label, value in {**self.named, **self._held}.items():
            if label not in outline.states:
                continue
            if problem := states.misfit(value, outline.states[label], outline.kinds[label]):
                raise Misfit(f"`{label}` {problem}")
            if isinstance(value, Optimizer):
                self._added_groups(label, outline)

    def copy_in(self, copied: Copied, device: torch.device) -> Any:
        members = self.members
        outline = _Outline(*Filler(copied, members, device).load())
        restored: dict[int, Any] = {}
        for name, value in self.named.items():
            if name not in members:
                _merge(value, outline.states[name], restored, is_format_1=copied.forms is None)
        # A scheduler may set its optimizer's rate as it loads, so optimizers go last.
        for label in sorted(members, key=lambda label: isinstance(members[label], Optimizer)):
            member = members[label]
            state = outline.states.get(label)
            if state is None or (states.is_data(member) and states.change(state, member)):
                continue
            if isinstance(member, Optimizer):
                states.add_groups(member, self._added_groups(label, outline))
            states.load(member, state)
            if isinstance(member, nn.Module):
                states.set_flags(member, outline.flags[label])
        for key, parameter in self.parameters().items():
            _set_gradient(parameter, outline.gradients.get(key))
        return outline.extra

    def _states(self) -> dict[str, Any]:
        return {**self.named, **{label: states.read(m) for label, m in self.members.items()}}

    def _weights(self) -> dict[str, Tensor]:
        """Give the parameters that are known apart from any optimizer."""
        return _parameters({k: v for k, v in self.members.items() if not isinstance(v, Optimizer)})

    def _added_groups(self, label: str, outline: _Outline) -> list[list[Tensor]]:
        """Give the parameters of the groups that the loop had added to this optimizer."""
        then = [len(group["params"]) for group in outline.states[label]["param_groups"]]
        now = [len(group["params"]) for group in self._held[label].param_groups]
        weights = self._weights()
        added = outline.groups.get(label, [])[len(now) :]
        are_known = all(key in weights for group in added for key in group)
        if not are_known or now + list(map(len, added)) != then:
            raise Misfit(f"`{label}` had groups of {then} parameters, and now has {now}")
        return [[weights[key] for key in group] for group in added]


def _check_restorable(name: str, value: Any) -> None:
    if isinstance(value, DataLoader):
        raise UsageError(
            f"Checkpoint cannot save `{name}`, a DataLoader. Leave it out, and write "
            f"`for batch in checkpoint.loop({name})`, which saves its position."
        )
    for part in value if isinstance(value, tuple) else [value]:
        if not (states.has_state(part) or states.is_data(part) or states.is_container(part)):
            raise UsageError(
                f"Checkpoint cannot restore `{name}` in place: a {type(part).__name__} has no "
                f'load_state_dict(). Put it in a dict, as in state={{"{name}": {name}}}, and use '
                f'state["{name}"] in the loop.'
            )


def _find_members(named: Mapping[str, Any]) -> dict[str, Any]:
    members = {name: value for name, value in named.items() if not states.is_container(value)}
    for path, value in outlines.walk(
        dict(sorted(named.items())), "", set(map(id, members.values()))
    ):
        if states.has_state(value) or states.is_data(value):
            members[outlines.unused(path, members)] = value
    return members


def _parameters(members: Mapping[str, Any]) -> dict[str, Tensor]:
    """Give each parameter once, under the first of its keys."""
    by_key: dict[str, Tensor] = {}
    seen = set()
    for kind in (nn.Module, Optimizer, Tensor):
        for label, member in sorted(_of_kind(members, kind).items()):
            for name, parameter in states.parameters(member).items():
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    by_key[outlines.unused(f"{label}.{name}", by_key)] = parameter
    return by_key


def _of_kind(members: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {label: member for label, member in members.items() if isinstance(member, kind)}


def _group_keys(optimizer: Optimizer, keys: Mapping[int, str]) -> list[list[str]]:
    return [[keys.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups]


def _listed(names: set[str]) -> str:
    return phrases.listed(f"`{name}`" for name in sorted(names))


def _set_gradient(parameter: Tensor, saved: Tensor | None) -> None:
    if saved is None:
        parameter.grad = None
    elif parameter.grad is not None:  # It may be a view of a buffer, as under DDP.
        tensors.overwrite(parameter.grad, saved)
    elif saved.shape == tensors.local(parameter).shape:
        gradient = tensors.like(tensors.shard_like(saved, parameter), parameter)
        parameter.grad = gradient.to(parameter.device)


def _merge(live: Any, saved: Any, restored: dict[int, Any], *, is_format_1: bool) -> Any:
    """Give what belongs in the place of `live`. If it can, that is `live` with new contents.

    `restored` has the results so far by the ids of both, so that what was shared stays shared.
    """
    if id(saved) in restored:
        return restored[id(saved)][0]
    if is_format_1 and isinstance(live, Tensor) and isinstance(saved, Tensor):
        if states.change(saved, live) or not live.is_leaf:
            return saved.to(live.device)
    elif type(live) is not type(saved) or id(live) in restored:
        return saved
    if is_format_1 and (states.has_state(live) or states.is_data(live)):  # It has them by value.
        states.load(live, states.read(saved))
        return live
    if isinstance(live, int | float | str) or not states.is_container(live):
        return saved
    restored[id(live)] = restored[id(saved)] = (live, saved)
    before = states.entries(live)
    after = {
        key: _merge(before.get(key), part, restored, is_format_1=is_format_1)
        for key, part in states.entries(saved).items()
    }
    if not isinstance(live, tuple):
        states.refill(live, after)
    elif list(map(id, after.values())) != list(map(id, live)):
        restored[id(saved)] = (saved, live)
    return restored[id(saved)][0]
