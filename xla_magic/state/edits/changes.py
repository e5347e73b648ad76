"""The difference between two states of one object, and how another object takes it on."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.parts import Parts, Step

EVERYTHING = Step("item", ...)
"""Among the places that were written to: all of the items, or all of the data."""
_ABSENT = object()


@dataclass
class Change:
    attributes: dict[str, Any] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    is_whole: bool = False
    """Whether attributes that are not listed go."""
    entries: dict[Any, Any] = field(default_factory=dict)
    removed: list[Any] = field(default_factory=list)
    order: list[Any] = field(default_factory=list)
    appended: list[Any] = field(default_factory=list)
    items: dict[Any, Any] | list[Any] | None = None
    """All of them, in place of those that are there."""
    has_content: bool = False
    """Whether the data or the hidden state differ, so that a copy of the object is needed."""
    is_recast: bool = False
    """Whether that has another shape or type of element."""

    def __bool__(self) -> bool:
        return self.items is not None or any(vars(self).values())

    def without(self, is_unfit: Callable[[object], bool]) -> tuple[Change, list[Step]]:
        """Leaves out some of the new parts, and says where they were."""
        steps = [Step("attribute", n) for n, part in self.attributes.items() if is_unfit(part)]
        steps += [Step("item", entry[0]) for entry in self.entries.items() if is_unfit(entry)]
        rest = Change(**vars(self))
        rest.attributes = {
            n: p for n, p in self.attributes.items() if ("attribute", n) not in steps
        }
        keys = {id(key) for how, key in steps if how == "item"}
        rest.entries = {key: part for key, part in self.entries.items() if id(key) not in keys}
        rest.is_whole &= not steps
        if is_unfit([self.items, self.appended, self.order, self.removed]):
            rest.items, rest.appended, rest.order, rest.removed = None, [], [], []
            steps.append(Step("nth value", 0))
        return rest, steps


def whole(now: Parts, *, has_content: bool = False) -> Change:
    attributes = {n: part for n, part in now.attributes.items() if n not in parts.READ_ONLY}
    items = None if now.items is None else now.items.copy()
    return Change(attributes, is_whole=True, items=items, has_content=has_content, is_recast=True)


def between(old: Parts, new: Parts, written: Collection[Step] = ()) -> Change:
    """A place in `written` counts as changed even if it holds what it held."""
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
        expected = [key for key in old.items | new.items if key in new.items]
        change.order = list(new.items) if expected != list(new.items) else []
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
    """Whether the target is the sort of container that the change is for."""
    if isinstance(change.items, list) or change.appended:
        return isinstance(target, list | collections.deque)
    is_keyed = change.items is not None or change.removed or change.order
    return isinstance(target, dict | set if is_keyed else kinds.CONTAINERS) or not (
        is_keyed or change.entries
    )


def apply(change: Change, target: Any) -> None:
    """All but the content, which `fill` gives."""
    is_tensor = kinds.is_a(type(target), "torch", "Tensor")
    gone = (
        parts.read(target).attributes.keys() - change.attributes.keys() if change.is_whole else ()
    )
    for name in {*change.deleted, *gone} - {*parts.READ_ONLY, "grad" if is_tensor else ""}:
        parts.delete_attribute(target, name)
    for name, value in change.attributes.items():
        if not is_tensor:
            parts.set_attribute(target, name, value)
            continue
        with suppress(RuntimeError, TypeError):  # A tensor that is no leaf refuses some of them.
            is_gradient = name == "grad" and value is not None
            parts.set_attribute(target, name, value.to(target) if is_gradient else value)
    if change.items is not None:
        parts.set_items(target, change.items)
    for key in change.removed:
        parts.delete_item(target, key)
    for key, value in change.entries.items():
        parts.set_item(target, key, value)
    if change.appended:
        parts.extend(target, change.appended)
    if change.order and isinstance(items := parts.read(target).items, dict):
        parts.set_items(target, {key: items[key] for key in change.order if key in items} | items)


def fill(target: Any, copy: Any, *, is_recast: bool) -> bool:
    """Give a tensor or an array the data of another. Says no where that cannot be done."""
    if kinds.of(target) is not kinds.Kind.DATA or kinds.of(copy) is not kinds.Kind.DATA:
        return False
    with suppress(RuntimeError, ValueError, TypeError):
        if not kinds.is_a(type(target), "torch", "Tensor"):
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
