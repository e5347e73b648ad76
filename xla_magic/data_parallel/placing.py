"""Gives a rank's copies of the notebook's objects what they would hold if it had a GPU.

`places` has found where that is. There, "cpu" becomes "cuda", and models and tensors move to the
device. Results get the notebook's "cpu" again before they go back.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from xla_magic import origins
from xla_magic.data_parallel.places import CUDA, Meaning, Places
from xla_magic.state.edits import editing, kinds, parts
from xla_magic.state.edits.walk import Walk

_MOST_ITEMS = 1000
"""A longer container holds data, and no configuration."""


@dataclass
class _Slot:
    """Somewhere that holds a value. `places` are its names, the most exact first."""

    name: str
    value: Any
    put: Callable[[Any], object]
    places: list[str]
    is_setting: bool = True
    """It is false for the attributes of a library's objects, which are not ours to guess at."""

    def meaning(self, known: Places) -> Meaning | None:
        """A name such as `device` counts as the GPU, unless the source says otherwise."""
        for place in self.places:
            if place in known:
                return known[place]
        return "gpu" if self.is_setting and "device" in self.name.lower() else None


class Placer:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._as_sent: set[str] = set()
        """The places that said "cuda" or True in the notebook too."""
        self._restored: list[_Slot] = []

    def place(self, names: Iterable[str], known: Places, device: Any, others: object) -> list[str]:
        """Change these variables and the user's modules, and name what was changed.

        `others` is one more object that may hold the tensors which move.
        """
        if not {"gpu", "has_gpu"} & {*known.values()}:
            return []
        changed = []
        successors: dict[int, Any] = {}
        roots = self._variables(names)
        for name, module in origins.users_modules().items():
            roots.insert(0, _Slot(name.rpartition(".")[2], module, id, []))
        for slot in _within(roots):
            meaning = slot.meaning(known)
            value = slot.value
            if _says_gpu(value, meaning):
                self._as_sent.update(slot.places[:1])
                continue
            if meaning == "has_gpu" and value is False:
                slot.put(True)
            elif meaning == "gpu" and isinstance(value, str | torch.device) and str(value) == "cpu":
                slot.put(type(value)("cuda"))
            elif meaning != "gpu" or not move(value, device, successors):
                continue
            changed.append(f"`{slot.places[0].strip('.=')}`")
        editing.replace_everywhere(successors, [self._namespace, others])
        return changed

    def restore(self, results: Iterable[str], known: Places) -> None:
        """Take "cuda" out of the results. The pickler does that for a `torch.device`."""
        for slot in _within(self._variables(results)):
            if _says_gpu(slot.value, slot.meaning(known)) and self._as_sent.isdisjoint(slot.places):
                slot.put(False if slot.value is True else "cpu")
                self._restored.append(slot)

    def resume(self) -> None:
        """Undo `restore`, for the next cell on kept ranks."""
        while self._restored:
            slot = self._restored.pop()
            slot.put(slot.value)

    def _variables(self, names: Iterable[str]) -> list[_Slot]:
        space = self._namespace
        return [
            _Slot(name, space[name], functools.partial(space.__setitem__, name), [f".{name}"])
            for name in names
            if name in space
        ]


def move(value: object, device: Any, successors: dict[int, Any]) -> bool:
    """Move a model, or the tensors in a container, and say whether there were any.

    A tensor cannot move in place, so its copy is added to `successors`, under its id.
    """
    if isinstance(value, torch.nn.Module):
        was_on_host = any(weight.is_cpu for weight in value.parameters())
        value.to(device)
        return was_on_host
    if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
        copy = value.detach().to(device).requires_grad_(value.requires_grad)
        is_parameter = isinstance(value, torch.nn.Parameter)
        successors[id(value)] = (
            torch.nn.Parameter(copy, copy.requires_grad) if is_parameter else copy
        )
        return True
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        items = value.values() if isinstance(value, dict) else value
        moved = [move(item, device, successors) for item in items]
        return any(moved)
    return False


def _says_gpu(value: object, meaning: Meaning | None) -> bool:
    if meaning == "has_gpu":
        return value is True
    return meaning == "gpu" and type(value) is str and bool(CUDA.fullmatch(value))


def _within(roots: list[_Slot]) -> Iterator[_Slot]:
    yield from roots
    holders = Walk(roots, key=lambda slot: id(slot.value))
    for holder in holders:
        slots = list(_slots_of(holder))
        yield from slots
        holders.add(slot for slot in slots if type(slot.value) not in kinds.ATOMS)


def _slots_of(holder: _Slot) -> Iterator[_Slot]:
    owner = holder.value
    kind = type(owner)
    if kind is FunctionType:
        yield from _defaults(inspect.unwrap(owner))
    is_module = not holder.places
    is_data = issubclass(kind, (*kinds.CONTAINERS, tuple)) and len(owner) > _MOST_ITEMS
    if kind is FunctionType or is_data or not (is_module or kinds.can_change(owner)):
        return
    classes = owner.__mro__ if issubclass(kind, type) else kind.__mro__
    owners = [holder.name, *(cls.__name__ for cls in classes)]

    def slot(name: str, value: object, put: Callable[[Any], object], is_setting: bool) -> _Slot:
        return _Slot(name, value, put, [f"{title}.{name}" for title in owners], is_setting)

    held = parts.read(owner, is_passive=True)
    is_users = is_module or "Namespace" in kind.__name__ or origins.is_users_definition(classes[0])
    for name, value in held.attributes.items():
        put = functools.partial(parts.set_attribute, owner, name)
        yield slot(name, value, put, is_users and not name.startswith("_"))
    if isinstance(held.items, dict):
        for key, value in held.items.items():
            if type(key) is str:
                yield slot(key, value, functools.partial(parts.set_item, owner, key), True)
    elif issubclass(kind, tuple) and hasattr(kind, "_replace"):
        for name, value in owner._asdict().items():
            yield slot(name, value, functools.partial(_set_field, holder, name), True)
    else:
        yield from (slot("", value, id, False) for value in held.items or ())


def _set_field(holder: _Slot, name: str, value: object) -> None:
    holder.value = holder.value._replace(**{name: value})
    holder.put(holder.value)


def _defaults(function: Any) -> Iterator[_Slot]:
    if type(function) is not FunctionType or not origins.is_users_definition(function):
        return
    title = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = function.__defaults__ or ()
    defaults = dict(zip(positional[len(positional) - len(values) :], values, strict=False))

    def put(name: str, value: object) -> None:
        if name in defaults:
            defaults[name] = value
            function.__defaults__ = tuple(defaults.values())
        else:
            function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), name: value}

    for name, value in (defaults | (function.__kwdefaults__ or {})).items():
        places = [f"{title}.{name}=", f"{title}.{name}"]
        yield _Slot(name, value, functools.partial(put, name), places)
