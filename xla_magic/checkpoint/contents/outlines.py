"""Pickles states into an *outline*, which has keys for tensors and labels for members."""

import io
import pickle
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xla_magic.checkpoint.contents import states, tensors
from xla_magic.errors import UsageError


@dataclass
class Copied:
    outline: bytes
    pieces: dict[tensors.Piece, Tensor]
    forms: dict[str, dict[str, Any]] | None
    """How to make each tensor again, by key. Format 1 has None."""
    essential: set[str]
    """The keys of parameters and optimizer state. If these differ by rank, each rank is needed."""


class Misfit(UsageError):
    """Says why a save does not fit the objects."""


class Outliner(pickle.Pickler):
    def __init__(self, members: Mapping[str, Any], member_states: Mapping[str, Any]) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._members = {id(member): label for label, member in members.items()}
        self._member_states = member_states
        self._keys: dict[int, str] = {}
        self._originals: dict[str, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}

    def add_keys(self, values: Mapping[str, Any]) -> set[str]:
        """Have the tensors within `values` go by their paths, and give those keys."""
        leaves = walk(values, "", set(self._members))
        return {self._key(leaf, path) for path, leaf in leaves if isinstance(leaf, Tensor)}

    def outline(self, value: object, subject: str) -> bytes:
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"Checkpoint cannot save {subject}: {error}. Take that part out. A function or "
                "class must be defined by name at the top level: defaultdict(int) needs no lambda."
            ) from None
        return self._stream.getvalue()

    def forms(self, host_keys: Container[str]) -> dict[str, dict[str, Any]]:
        return {
            key: {
                "shape": list(self.tensors[key].shape),
                "sharding": tensors.sharding_of(tensor),
                "is_on_device": not tensor.is_cpu and key not in host_keys,
                "is_parameter": isinstance(tensor, nn.Parameter),
                "requires_grad": tensor.requires_grad and tensor.is_leaf,
            }
            for key, tensor in self._originals.items()
        }

    def persistent_id(self, value: Any) -> object:
        if label := self._members.get(id(value)):
            # A later run may lack this tensor or array, and then takes it by value.
            return label, self._member_states.get(label) if states.is_data(value) else None
        return self._key(value, f"<other>.{len(self._keys)}") if isinstance(value, Tensor) else None

    def _key(self, tensor: Tensor, path: str) -> str:
        if id(tensor) not in self._keys:
            key = self._keys[id(tensor)] = unused(path, self.tensors)
            self._originals[key] = tensor
            self.tensors[key] = tensors.local(tensor)
        return self._keys[id(tensor)]


class Filler(pickle.Unpickler):
    """Unpickles an outline. With no device, its tensors have only their shapes and types."""

    def __init__(
        self, copied: Copied, members: Mapping[str, Any], device: torch.device | None
    ) -> None:
        super().__init__(io.BytesIO(copied.outline))
        self._forms = copied.forms or {}
        self._members = members
        self._device = device
        self._made: dict[str, Tensor] = {}
        self._shards: dict[str, dict[tensors.Start, Tensor]] = {}
        for (key, start), piece in copied.pieces.items():
            self._shards.setdefault(key, {})[start] = piece

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, str):
            if reference not in self._made:
                self._made[reference] = self._make(reference)
            return self._made[reference]
        label, data = reference
        member = self._members.get(label)
        if data is not None:
            is_alike = states.is_data(member) and not states.change(data, member)
            return member if is_alike else data
        if member is None:
            raise Misfit(f"it also has `{label}`")
        return member

    def _make(self, key: str) -> Tensor:
        shards = self._shards[key]
        first = next(iter(shards.values()))
        form = self._forms.get(key, {"shape": first.shape})
        if self._device is None:
            return first.new_empty(form["shape"], device="meta")
        if form.get("sharding"):
            tensor = tensors.resharded(shards, form["shape"], form["sharding"])
        else:
            tensor = first.clone()
        if form.get("is_on_device"):
            tensor = tensor.to(self._device)
        if form.get("is_parameter"):
            return nn.Parameter(tensor, form["requires_grad"])
        return tensor.requires_grad_(form.get("requires_grad", False))


def walk(values: Mapping[Any, Any], prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Give the path and value of all that is no container, at any depth."""
    for key, value in values.items():
        if isinstance(value, int | float | str) or id(value) in seen:
            continue
        seen.add(id(value))
        if states.is_container(value):
            yield from walk(states.entries(value), f"{prefix}{key}.", seen)
        else:
            yield f"{prefix}{key}", value


def unused(path: str, taken: Container[str]) -> str:
    """Tell apart the paths of the keys 1 and "1", or of "a.b" and ["a"]["b"]."""
    while path in taken:
        path += "'"
    return path
