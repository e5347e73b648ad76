"""The difference between two states of one object, and how another object takes it on."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.parts import Parts, Step

EVERYTHING = Step("item", ...)
"""This step stands for all of a container's items, or all of a tensor's data."""
_ABSENT = object()


@dataclass
class Change:
    """Side files store these, so a field keeps its name and a new one needs a plain default."""

    attributes: dict[str, Any] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    is_whole: bool = False
    """Whether to delete the attributes that are not listed."""
    entries: dict[Any, Any] = field(default_factory=dict)
    """The new items, by their keys or indices."""
    removed: list[Any] = field(default_factory=list)
    order: list[Any] = field(default_factory=list)
    appended: list[Any] = field(default_factory=list)
    members: list[Any] = field(default_factory=list)
    """A list or a set gets each of these, unless it has it already."""
    items: dict[Any, Any] | list[Any] | None = None
    """These replace all of the items."""
    has_content: bool = False
    """Whether the data or the hidden state differ, so that a copy of the object is needed."""
    is_recast: bool = False
    """Whether a tensor gets new memory, as it must if its shape or dtype may have changed."""

    def __bool__(self) -> bool:
        return self.items is not None or any(vars(self).values())

    def steps(self) -> list[Step]:
        """List the parts that the change writes to. Appending to a list overwrites none."""
        steps = [Step("attribute", name) for name in (*self.attributes, *self.deleted)]
        steps += [Step("item", key) for key in (*self.entries, *self.removed)]
        steps += [Step("member", member) for member in self.members]
        if self.items is not None or self.has_content:
            steps.append(EVERYTHING)
        return steps

    def without(self, is_unfit: Callable[[object], bool]) -> tuple[Change, list[Step]]:
        """Give the change without the new parts that are unfit, and the steps to those."""
        attributes = {name: part for name, part in self.attributes.items() if not is_unfit(part)}
        entries = {key: part for key, part in self.entries.items() if not is_unfit((key, part))}
        left_out = [Step("attribute", name) for name in self.attributes if name not in attributes]
        left_out += [Step("item", key) for key in self.entries if key not in entries]
        rest = replace(self, attributes=attributes, entries=entries)
        if left_out:
            rest.is_whole = False
        if is_unfit([self.items, self.appended, self.members, self.order, self.removed]):
            rest = replace(rest, items=None, appended=[], members=[], order=[], removed=[])
            left_out.append(EVERYTHING)
        return rest, left_out


def whole(now: Parts, *, has_content: bool = False) -> Change:
    """Give the change that leads to this state from any other."""
    attributes = {n: part for n, part in now.attributes.items() if n not in parts.READ_ONLY}
    items = None if now.items is None else now.items.copy()
    return Change(attributes, is_whole=True, items=items, has_content=has_content, is_recast=True)


def between(old: Parts, new: Parts, written: Collection[Step] = ()) -> Change:
    """Give the change from one state to another. A written part counts even if it is the same."""
    names = {key for how, key in written if how == "attribute"}
    keys = {key for how, key in written if how == "item"}
    change = Change(_newer(old.attributes, new.attributes, names))
    change.deleted = list({*old.attributes, *names} - new.attributes.keys())
    if new.items is None:
        return change
    if EVERYTHING in written or old.items is None:
        change.items = new.items.copy()
    elif isinstance(old.items, dict) and isinstance(new.items, dict):
        change.entries = _newer(old.items, new.items, keys)
        change.removed = [key for key in (*old.items, *keys) if key not in new.items]
        if [key for key in old.items | new.items if key in new.items] != list(new.items):
            change.order = list(new.items)
    elif isinstance(old.items, list) and isinstance(new.items, list):
        size = len(old.items)
        if len(new.items) == size:
            indices = {key % size for key in keys if isinstance(key, int) and size}
            change.entries = _newer(dict(enumerate(old.items)), dict(enumerate(new.items)), indices)
        elif len(new.items) > size and not keys and all(map(operator.is_, old.items, new.items)):
            change.appended = new.items[size:]
        else:
            change.items = new.items.copy()
    return change


def _newer(old: dict[Any, Any], new: dict[Any, Any], written: Collection[object]) -> dict[Any, Any]:
    return {key: new[key] for key in new if key in written or old.get(key, _ABSENT) is not new[key]}


def fits(change: Change, target: Any) -> bool:
    """Say whether the target is the sort of container that the change is for."""
    if isinstance(change.items, list) or change.appended:
        return isinstance(target, list | collections.deque)
    if change.items is not None or change.order:
        return isinstance(target, dict | set)
    if change.entries or change.removed or change.members:
        return isinstance(target, kinds.CONTAINERS)
    return True


def apply(change: Change, target: Any) -> None:
    """Make the change, all but its content. That is left to `fill`."""
    _apply_to_attributes(change, target)
    base = parts.base_of(type(target))  # A subclass's own methods do not run.
    if change.items is not None:
        parts.set_items(target, change.items)
    for key in change.removed:
        if base.__contains__(target, key):
            remove = base.__delitem__ if issubclass(base, dict) else base.remove
            remove(target, key)
    for key, value in change.entries.items():
        parts.set_item(target, key, value)
    for member in change.members:
        if member not in target:
            parts.set_item(target, member if base is set else len(target), member)
    if change.appended:
        base.extend(target, change.appended)
    if change.order and isinstance(items := parts.read(target).items, dict):
        parts.set_items(target, {key: items[key] for key in change.order if key in items} | items)


def _apply_to_attributes(change: Change, target: Any) -> None:
    is_tensor = kinds.is_tensor(target)
    deleted = set(change.deleted)
    if change.is_whole:
        deleted |= parts.read(target).attributes.keys() - change.attributes.keys()
    if is_tensor:
        deleted.discard("grad")
    for name in deleted.difference(parts.READ_ONLY):
        parts.delete_attribute(target, name)
    for name, value in change.attributes.items():
        if not is_tensor:
            parts.set_attribute(target, name, value)
            continue
        with suppress(RuntimeError, TypeError):  # A tensor that is no leaf refuses some of them.
            is_gradient = name == "grad" and value is not None
            parts.set_attribute(target, name, value.to(target) if is_gradient else value)


def fill(target: Any, copy: Any, *, is_recast: bool) -> bool:
    """Give a tensor or an array the data of its copy, and say whether that could be done."""
    if kinds.of(target) is not kinds.ObjectKind.DATA or kinds.of(copy) is not kinds.ObjectKind.DATA:
        return False
    with suppress(RuntimeError, ValueError, TypeError):
        if not kinds.is_tensor(target):
            if (target.shape, target.dtype) != (copy.shape, copy.dtype):
                return False
            target[...] = copy
            return True
        import torch

        if torch.nn.parameter.is_lazy(copy) or target.grad_fn is not None:
            return False
        if is_recast or torch.nn.parameter.is_lazy(target) or target.shape != copy.shape:
            target.data = copy.detach().to("cpu" if target.is_meta else target.device)
        else:
            with torch.no_grad():
                target.copy_(copy)
        return True
    return False
