"""Decides for each of the user's packages whether it goes by value or is imported afresh."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.state.edits import kinds
from xla_magic.state.modules.import_log import ImportRecord
from xla_magic.state.pickle import classes
from xla_magic.state.pickle.definitions import Reduced


class Fate(enum.Enum):
    BY_VALUE = enum.auto()
    REFILLED = enum.auto()
    """It is imported, and its objects then get the contents that they have in the notebook."""
    OVERLAID = enum.auto()
    """It is imported, and then gets only what has changed since the notebook's import."""


class Unfit(Exception):
    """A package cannot go by value."""


@dataclass
class Circumstances:
    per_rank: Collection[str] = ()
    """Words whose value in a rank is not the notebook's, such as the names given to --env."""
    shares_modules: bool = False
    """Whether two ranks are in one process."""
    in_ranks: Mapping[str, Fate] = field(default_factory=dict)
    """The packages that kept ranks have."""
    modules_in_ranks: Mapping[str, ModuleType] = field(default_factory=dict)


def fates(
    packages: Mapping[str, list[ImportRecord]], unfit: Collection[str], given: Circumstances
) -> dict[str, Fate]:
    """By the name of each module."""
    records = [record for own in packages.values() for record in own]
    differing = {
        record.name
        for record in records
        if record.is_edited
        or record.top_level.asks_for_rank
        or not record.top_level.words.isdisjoint(given.per_rank)
    }
    while importers := {r.name for r in records if r.top_level.imports & differing} - differing:
        differing |= importers
    found = {}
    for package, own in packages.items():
        fate = given.in_ranks.get(package)
        if fate is None:
            must_run = package in unfit or given.shares_modules or any(map(_must_run, own))
            is_afresh = must_run or any(record.name in differing for record in own)
            fate = Fate.REFILLED if is_afresh else Fate.BY_VALUE
        for record in own:
            is_newer = fate is Fate.REFILLED and record.name in differing
            found[record.name] = Fate.OVERLAID if is_newer else fate
    return found


def needed(packages: Mapping[str, list[ImportRecord]], modules: Iterable[str]) -> set[str]:
    """The packages of these modules, those that change torch or these, and all that they import."""
    named = {name.partition(".")[0] for name in modules}
    waiting, found = named & packages.keys(), set[str]()
    for package, own in packages.items():
        if any(r.top_level.defines_operators or _configured(r) & named for r in own):
            waiting.add(package)
    while waiting := waiting - found:
        found.add(package := waiting.pop())
        imports = (name for record in packages[package] for name in record.words.imports)
        waiting |= {name.partition(".")[0] for name in imports} & packages.keys()
    return found


class Checked(NamedTuple):
    """A value that is to be pickled with `checked`."""

    value: object


def checked(value: Any, is_by_value: Callable[[object], bool]) -> Reduced | None:
    """Refuse what a module could make for itself, but a pickle would not bring back as it is.

    It serves as a pickler's `stand_in`, and never has one.
    """
    kind = type(value)
    if issubclass(kind, type):
        is_fit = not is_by_value(value) or classes.is_rebuilt_exactly(value)
    elif kind.__name__ == "NewType" or (is_by_value(kind) and _is_named(value)):
        is_fit = not is_by_value(value)
    else:
        is_fit = _loads(kind)
    if not is_fit:
        raise Unfit
    return None


def _is_named(value: Any) -> bool:
    """Whether its pickle is just its name in its module."""
    has_reduce = isinstance(getattr(type(value), "__reduce__", None), FunctionType)
    return has_reduce and isinstance(value.__reduce_ex__(5), str)


@kinds.per_class
def _loads(kind: type) -> bool:
    if isinstance(getattr(kind, "__del__", None), FunctionType):
        return False  # Each rank's copy would close what the notebook's has open.
    own = {
        name: part
        for base in reversed(kind.__mro__)
        if origins.is_users_definition(base)
        for name, part in vars(base).items()
    }
    if issubclass(kind, type) or {"__reduce__", "__reduce_ex__", "__getnewargs__"} & own.keys():
        return True
    if issubclass(kind, dict | list) and {"__setitem__", "append", "extend"} & own.keys():
        return False  # They would be called before the attributes are there.
    if issubclass(kind, BaseException):
        return "__init__" not in own
    if "__new__" not in own or hasattr(kind, "_member_map_") or issubclass(kind, tuple):
        return True
    parameters = list(inspect.signature(kind.__new__).parameters.values())[1:]
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
    )


def _configured(record: ImportRecord) -> set[str]:
    return record.top_level.configured_libraries(vars(record.module))


def _must_run(record: ImportRecord) -> bool:
    return record.top_level.defines_operators or bool(_configured(record))
