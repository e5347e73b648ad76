"""Copies the named objects to the host, and restores them in place.

A *member* is a model, optimizer, tensor, array or the like that the named objects hold, at any
depth, when the Checkpoint is made. Other variables may refer to it, so it must stay the same
object. In `nets={"G": G}`, G is a member with the label `nets.G`.

A save has an *outline*: a pickle of each member's state and of the containers. It refers to members
by their labels, and to tensors by keys. What the loop puts into a container is saved by value.
"""

import io
import pickle
import weakref
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from xla_magic import phrases
from xla_magic.checkpoint import notices
from xla_magic.checkpoint.contents import states, tensors
from xla_magic.errors import UsageError
from xla_magic.worker import context


@dataclass
class Save:
    """One rank's share of a save."""

    outline: bytes
    pieces: dict[tensors.Piece, Tensor]
    rest: dict[str, Any]
    """Generators, settings and curves."""
    manifest: dict[str, Any]
    essential: Container[str] = ()
    """The keys of parameters and optimizer state. If these differ by rank, each rank is needed."""
    name: str = ""
    is_own: bool = True
    """Whether this very rank saved it, in a world of this size."""

    def refuse(self, why: str) -> NoReturn:
        raise UsageError(f"The checkpoint {self.name} does not fit: {why}. {notices.AFRESH}")


class _Outline(NamedTuple):
    states: dict[str, Any]
    gradients: dict[str, Tensor]
    """These may be part of an accumulation."""
    flags: dict[str, Any]
    kinds: dict[str, str]
    groups: dict[str, list[list[str]]] = {}  # noqa: RUF012
    """For each optimizer, the keys of its groups' parameters."""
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
        trial = _Outliner(self.members, {})
        for label, state in self._states().items():
            trial.outline(state, f"`{label}`")
        optimizers = _of_kind(self._held, Optimizer)
        self._group_counts = {label: len(o.param_groups) for label, o in optimizers.items()}

    @property
    def members(self) -> dict[str, Any]:
        """Optimizers come last, since a scheduler may set its optimizer's rate as it loads."""
        members = [*self._held.items(), *self._nested_data.items()]
        return dict(sorted(members, key=lambda pair: isinstance(pair[1], Optimizer)))

    def parameters(self) -> dict[str, Tensor]:
        """Give the members' parameters. One has a key for each member that has it."""
        by_key: dict[str, Tensor] = {}
        for label, member in self.members.items():
            for name, parameter in states.parameters(member).items():
                by_key[_unused(f"{label}.{name}", by_key)] = parameter
        return by_key

    def device(self) -> torch.device:
        if rank := context.find():
            return torch.device(rank.rank_device.device)
        candidates = [*self.members.values(), *self.parameters().values()]
        devices = [tensor.device for tensor in candidates if isinstance(tensor, Tensor)]
        return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))

    def copy_out(self, extra: object, rest: dict[str, Any], manifest: dict[str, Any]) -> Save:
        """Copy everything. `extra` is a value with tensors, which `copy_in` gives back."""
        members = self.members
        parameters = self.parameters()
        saved = self._states()
        modules = _of_kind(members, nn.Module)
        optimizers = _of_kind(members, Optimizer)
        first_keys = {id(weight): key for key, weight in reversed(parameters.items())}
        outline = _Outline(
            saved,
            {key: weight.grad for key, weight in parameters.items() if weight.grad is not None},
            {label: states.flags(module) for label, module in modules.items()},
            {label: type(value).__name__ for label, value in {**self.named, **members}.items()},
            {label: _group_keys(value, first_keys) for label, value in optimizers.items()},
            extra,
        )
        outliner = _Outliner(members, saved)
        # Modules load from the host, so that the device need not hold their weights twice.
        weights = outliner.add_keys({label: saved[label] for label in modules}, for_host=True)
        essential = outliner.add_keys({label: saved[label] for label in optimizers})
        essential |= parameters.keys() | {key for key in weights if "_fsdp_shard" in key}
        outliner.add_keys({**saved, "<grad>": outline.gradients})
        data = outliner.outline(tuple(outline), "the named objects")
        return Save(data, tensors.to_host(outliner.tensors), rest, manifest, essential)

    def drop_added_groups(self) -> None:
        """Undo the loop's calls of add_param_group, before it is run again."""
        for label, count in self._group_counts.items():
            del self._held[label].param_groups[count:]

    def misfit(self, save: Save) -> str:
        """Say why `copy_in` cannot restore the objects. It is empty if it can."""
        outline = _Outline(*_Filler(save, self.members, torch.device("meta")).load())
        saved = outline.states
        needed = {**self.named, **self._held}
        nested_data = {label for label in saved if "." in label and states.is_data(saved[label])}
        if extra := saved.keys() - needed.keys() - nested_data:
            return f"it also has {_listed(extra)}"
        by_value = _find_members({name: saved[name] for name in self.named if name in saved})
        if lacking := needed.keys() - saved.keys() - by_value.keys():
            return f"it has no {_listed(lacking)}"
        for label in sorted(needed.keys() & saved.keys()):
            added = self._added_groups(label, outline)
            if problem := states.misfit(needed[label], saved[label], outline.kinds[label], added):
                return f"`{label}` {problem}"
        return ""

    def copy_in(self, save: Save) -> Any:
        members = self.members
        outline = _Outline(*_Filler(save, members, self.device()).load())
        restored: dict[int, Any] = {}
        is_format_1 = save.manifest["format"] == 1
        for name, value in self.named.items():
            if name not in members:
                _merge(value, outline.states[name], restored, is_format_1=is_format_1)
        for label, member in members.items():
            state = outline.states.get(label)
            if state is None or (states.is_data(member) and states.change(state, member)):
                continue
            for group in self._added_groups(label, outline):
                states.add_group(member, group)
            states.load(member, state)
            if isinstance(member, nn.Module):
                states.set_flags(member, outline.flags[label])
        gradients: dict[Tensor, Tensor | None] = {}
        for key, parameter in self.parameters().items():
            gradients[parameter] = outline.gradients.get(key, gradients.get(parameter))
        for parameter, gradient in gradients.items():
            tensors.set_gradient(parameter, gradient)
        return outline.extra

    def _states(self) -> dict[str, Any]:
        return {**self.named, **{label: states.read(m) for label, m in self.members.items()}}

    def _added_groups(self, label: str, outline: _Outline) -> list[list[Tensor]]:
        """Give the known parameters of the groups that the loop had added to an optimizer."""
        if label not in outline.groups.keys() & self._group_counts.keys():
            return []
        parameters = self.parameters()
        added = outline.groups[label][len(self._held[label].param_groups) :]
        return [[parameters[key] for key in group if key in parameters] for group in added]


class _Outliner(pickle.Pickler):
    """In the pickle, a tensor becomes its form, and a member becomes a pair with its label."""

    def __init__(self, members: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.tensors: dict[str, Tensor] = {}
        self._references: dict[int, object] = {}
        for label, member in members.items():
            # A later run may lack a tensor or an array, and then takes it by value.
            data = saved.get(label) if states.is_data(member) else None
            self._references[id(member)] = label, data

    def add_keys(self, values: Mapping[str, Any], *, for_host: bool = False) -> set[str]:
        """Have the tensors within `values` go by their paths, and give those keys."""
        leaves = _leaves(values, "", set(self._references))
        return {
            self._add(path, leaf, for_host) for path, leaf in leaves if isinstance(leaf, Tensor)
        }

    def outline(self, value: object, subject: str) -> bytes:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"Checkpoint cannot save {subject}: {error}. Take that part out. A function or "
                "class must be defined by name at the top level: defaultdict(int) needs no lambda."
            ) from None
        return self._stream.getvalue()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, Tensor) and id(value) not in self._references:
            self._add(f"<other>.{len(self.tensors)}", value, for_host=False)
        return self._references.get(id(value))

    def _add(self, path: str, tensor: Tensor, for_host: bool) -> str:
        key = _unused(path, self.tensors)
        self.tensors[key] = tensor
        self._references[id(tensor)] = tensors.form_of(key, tensor, for_host=for_host)
        return key


class _Filler(pickle.Unpickler):
    """Unpickles an outline. For the meta device, its tensors have only their shapes and types."""

    def __init__(self, save: Save, members: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(io.BytesIO(save.outline))
        self._members = members
        self._device = device
        self._made: dict[str, Tensor] = {}
        self._shards: dict[str, dict[tensors.Start, Tensor]] = {}
        for (key, start), piece in save.pieces.items():
            self._shards.setdefault(key, {})[start] = piece

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, tuple):
            label, data = reference
            member = self._members.get(label)
            is_alike = data is None or (states.is_data(member) and not states.change(data, member))
            return member if is_alike else data
        form = {"key": reference} if isinstance(reference, str) else reference  # As in format 1.
        key = form["key"]
        if key not in self._made:
            self._made[key] = tensors.rebuilt(form, self._shards[key], self._device)
        return self._made[key]


def _check_restorable(name: str, value: Any) -> None:
    if isinstance(value, DataLoader):
        raise UsageError(
            f"Checkpoint cannot save `{name}`, a DataLoader. Leave it out, and write "
            f"`for batch in checkpoint.loop({name})`, which saves its position."
        )
    parts = value if isinstance(value, tuple) else [value]
    for part in parts:
        if not (states.is_member(part) or states.is_container(part)):
            raise UsageError(
                f"Checkpoint cannot restore `{name}` in place: a {type(part).__name__} has no "
                f'load_state_dict(). Put it in a dict, as in state={{"{name}": {name}}}, and use '
                f'state["{name}"] in the loop.'
            )


def _find_members(named: Mapping[str, Any]) -> dict[str, Any]:
    members = {name: value for name, value in named.items() if not states.is_container(value)}
    for path, value in _leaves(dict(sorted(named.items())), "", set(map(id, members.values()))):
        if states.is_member(value):
            members[_unused(path, members)] = value
    return members


def _leaves(values: Mapping[Any, Any], prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Give the path and value of all that is no container, at any depth."""
    for key, value in values.items():
        if isinstance(value, int | float | str) or id(value) in seen:
            continue
        seen.add(id(value))
        if states.is_container(value):
            yield from _leaves(states.entries(value), f"{prefix}{key}.", seen)
        else:
            yield f"{prefix}{key}", value


def _unused(path: str, taken: Container[str]) -> str:
    """Tell apart the paths of the keys 1 and "1", or of "a.b" and ["a"]["b"]."""
    while path in taken:
        path += "'"
    return path


def _of_kind(members: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {label: member for label, member in members.items() if isinstance(member, kind)}


def _group_keys(optimizer: Optimizer, keys: Mapping[int, str]) -> list[list[str]]:
    return [[keys[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def _listed(names: set[str]) -> str:
    return phrases.listed(f"`{name}`" for name in sorted(names))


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
    if is_format_1 and states.is_member(live):  # It has them by value.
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
