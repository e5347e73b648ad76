"""Finds the random generators and the DataLoaders that some variables lead to.

A save knows each by its *path*, such as `loader.dataset.rng`. There may be several ways to one
generator, and a resumed run must pick the same, also under a later release. So the search first
goes through *plain holders*: lists, tuples, dicts, the user's objects and those of data pipelines.
Only then does it go through the rest, such as the user's functions, classes and modules.

A long container is mostly data, so only two of its objects are visited, as *probes*. If the second
has a generator that the first does not share, then all the others are visited too.

Of other libraries' objects, only models and containers are entered. A figure or a widget would lead
to all that is in the process.
"""

import collections
import itertools
import random
import re
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from xla_magic import origins
from xla_magic.state import process_state
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.walk import Walk

MOST_OBJECTS = 50_000
_LONG = 100
"""A container of more items is long. Its probes are taken from that many."""
_CONTAINERS = (list, tuple, dict)
_PIPELINES = ("torch.utils.data", "torch_xla.distributed", "torchvision", "albumentations", "tqdm")
_STRUCTURES = ("builtins", "types", "collections", "functools", "argparse")
_RUNNING_PASSES = ("_iterator", "_parallel_loader")
_NOT_THE_USERS = re.compile(r"_\d*|__.*")
"""Python and IPython set the variables of these names."""


class _Part(NamedTuple):
    variable: str
    path: str
    value: Any

    def within(self, key: object, value: object) -> "_Part":
        return _Part(self.variable, f"{self.path}.{key}", value)


class Search:
    """Making one does the search."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.sources: dict[str, Any] = {}
        """The generators and DataLoaders, by their paths."""
        self._walk = Walk[_Part]((), key=lambda part: id(part.value), limit=MOST_OBJECTS)
        self._unvisited: dict[str, Iterator[_Part]] = {}
        """The items of each long container, by the path of its last probe."""
        self._variable = ""
        names = itertools.filterfalse(_NOT_THE_USERS.fullmatch, sorted(variables))
        roots = [_Part(name, name, variables[name]) for name in names if _may_hold(variables[name])]
        self._walk.add(root for root in roots if not root.path.startswith("_"))
        postponed = [root for root in roots if root.path.startswith("_")]
        for part in self._walk:
            if _is_plain_holder(type(part.value)):
                self._walk.add(self._visit(part))
            else:
                postponed += self._visit(part)
        self._walk.add(postponed)
        for part in self._walk:
            self._walk.add(self._visit(part))

    @property
    def stopped_within(self) -> str:
        """Name the variable that the search had come to, if it was cut short."""
        return self._variable if self._walk.is_cut_short else ""

    def _visit(self, part: _Part) -> list[_Part]:
        """Note the part if it is a generator or a DataLoader, and give the parts within it."""
        self._variable = part.variable
        if is_generator(part.value) or issubclass(type(part.value), DataLoader):
            self.sources[part.path] = part.value
            for probe in list(self._unvisited):
                if f"{part.path}.".startswith(f"{probe}."):
                    self._walk.add(self._unvisited.pop(probe))
        held = _read(part.value)
        attributes = held.attributes.items()
        inner = [part.within(name, value) for name, value in attributes if _may_hold(value)]
        items = list(_items(part, held.items or [], _LONG))
        if items and len(held.items or ()) > _LONG:
            del items[2:]
            self._unvisited[items[-1].path] = _items(part, held.items, None)
        return inner + items


def is_generator(value: object) -> bool:
    return _is_generators_class(type(value))


def _is_generators_class(kind: type) -> bool:
    classes: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        classes += (numpy.Generator, numpy.RandomState)
    return issubclass(kind, classes) and not issubclass(kind, random.SystemRandom)


def _may_hold(value: Any) -> bool:
    kind = type(value)
    if not _is_entered(kind):
        return False
    if kind in _CONTAINERS or kind is collections.OrderedDict:
        return bool(value)  # Each layer of a model has a dozen empty ones.
    if issubclass(kind, ModuleType):
        return origins.is_users_module(value)
    if kinds.is_code(value):
        return origins.is_users_definition(value)
    return not (is_generator(value) and process_state.is_singleton(value))


@kinds.per_class
def _is_entered(kind: type) -> bool:
    if issubclass(kind, type | FunctionType | ModuleType | dict | list | torch.nn.Module):
        return True
    has_parts = kinds.of_class(kind) in (ObjectKind.PLAIN, ObjectKind.HOLDER)
    is_structure = has_parts and kind.__module__ in _STRUCTURES
    return is_structure or _is_plain_holder(kind) or _is_generators_class(kind)


@kinds.per_class
def _is_plain_holder(kind: type) -> bool:
    if issubclass(kind, type | ModuleType | str | int | float):
        return False
    is_pipeline = str(kind.__module__).startswith(_PIPELINES)
    return kind in _CONTAINERS or is_pipeline or origins.is_users_definition(kind)


def _read(value: Any) -> parts.Parts:
    """Give what an object holds. A function also holds the globals that it reads."""
    if type(value) in _CONTAINERS:
        return parts.Parts({}, value)  # It may be too long to copy.
    if kinds.is_code(value) or kinds.of_class(type(value)) is ObjectKind.HOLDER:
        held = parts.read(value)
    else:
        held = parts.read_plainly(value)
    if type(value) is FunctionType:
        for name in sorted(facts.of_code(value.__code__).reads):
            held.attributes[name] = value.__globals__.get(name)
    for name in _RUNNING_PASSES:
        held.attributes.pop(name, None)
    return held


def _items(container: _Part, items: Any, count: int | None) -> Iterator[_Part]:
    """Give those of the first `count` items that may hold a generator.

    A key that can change is named by its position, since printing a tensor reads its device.
    """
    pairs = items.items() if isinstance(items, dict) else enumerate(items)
    for position, (key, value) in enumerate(list(itertools.islice(pairs, count))):
        if _may_hold(value):
            yield container.within(position if kinds.can_change(key) else key, value)
