"""Decides for each of the user's packages whether it goes by value or is imported afresh."""

import enum
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.state.edits import kinds
from xla_magic.state.edits.walk import Walk
from xla_magic.state.modules.import_log import ImportRecord
from xla_magic.state.pickle import definitions


class ImportMode(enum.Enum):
    BY_VALUE = enum.auto()
    """Its globals are pickled, and its code does not run."""
    REFILLED = enum.auto()
    """It is imported, and its objects then get the contents that they have in the notebook."""
    OVERLAID = enum.auto()
    """It is imported, and then gets only what has changed since the notebook's import."""


class Unfit(Exception):
    """A package cannot go by value."""


@dataclass
class SendContext:
    """What about the ranks decides how a package can go to them."""

    per_rank: Collection[str] = ()
    """Words whose value in a rank is not the notebook's, such as the names given to --env."""
    shares_modules: bool = False
    """Whether two ranks are in one process."""
    is_data_parallel: bool = False
    in_ranks: Mapping[str, ImportMode] = field(default_factory=dict)
    """The packages that kept ranks have."""
    modules_in_ranks: Mapping[str, ModuleType] = field(default_factory=dict)


def modes(
    packages: Mapping[str, list[ImportRecord]], unfit: Collection[str], context: SendContext
) -> dict[str, ImportMode]:
    """Choose how each module goes, by its name. A package goes by value whole, or not at all."""
    differing = _differing([record for records in packages.values() for record in records], context)
    by_module = {}
    for package, records in packages.items():
        must_run = context.shares_modules or any(
            r.name in differing or r.top_level.defines_operators or r.top_level.configures
            for r in records
        )
        mode = ImportMode.REFILLED if must_run or package in unfit else ImportMode.BY_VALUE
        if package not in unfit:
            mode = context.in_ranks.get(package, mode)
        for record in records:
            is_newer = mode is ImportMode.REFILLED and record.name in differing
            by_module[record.name] = ImportMode.OVERLAID if is_newer else mode
    return by_module


def _differing(records: list[ImportRecord], context: SendContext) -> set[str]:
    """Name the modules whose code would compute other values in a rank, and their importers."""
    names = {
        record.name
        for record in records
        if record.is_edited
        or record.top_level.asks_for_rank
        or not record.top_level.words.isdisjoint(context.per_rank)
    }
    while importers := {r.name for r in records if r.top_level.imports & names} - names:
        names |= importers
    return names


def needed(packages: Mapping[str, list[ImportRecord]], modules: Iterable[str]) -> set[str]:
    """Name the packages of these modules, those that set up torch or these, and their imports."""
    named = {name.partition(".")[0] for name in modules}
    roots = named & packages.keys()
    for package, records in packages.items():
        if any(r.top_level.defines_operators or r.top_level.configures & named for r in records):
            roots.add(package)

    def imported_by(package: str) -> set[str]:
        imports = (name for record in packages[package] for name in record.facts.imports)
        return {name.partition(".")[0] for name in imports} & packages.keys()

    return set(Walk(roots, imported_by, key=str))


def check(value: Any, is_by_value: Callable[[object], bool]) -> None:
    """Raise Unfit for what a module could make for itself, but a pickle would not bring back."""
    kind = type(value)
    if issubclass(kind, type):
        is_fit = not is_by_value(value) or definitions.is_rebuilt_exactly(value)
    elif kind.__name__ == "NewType" or (is_by_value(kind) and _is_named(value)):
        is_fit = not is_by_value(value)
    else:
        is_fit = _loads(kind)
    if not is_fit:
        raise Unfit


def _is_named(value: Any) -> bool:
    """Say whether its pickle is just its name in its module."""
    has_reduce = isinstance(getattr(type(value), "__reduce__", None), FunctionType)
    return has_reduce and isinstance(value.__reduce_ex__(5), str)


@kinds.per_class
def _loads(kind: type) -> bool:
    """Say whether an instance of this class comes out of a pickle as it went in."""
    if isinstance(getattr(kind, "__del__", None), FunctionType):
        return False  # Each rank's copy would close what the notebook's has open.
    users_methods = {
        name: part
        for base in reversed(kind.__mro__)
        if origins.is_users_definition(base)
        for name, part in vars(base).items()
    }
    if (
        issubclass(kind, type)
        or {"__reduce__", "__reduce_ex__", "__getnewargs__"} & users_methods.keys()
    ):
        return True
    if issubclass(kind, dict | list) and {"__setitem__", "append", "extend"} & users_methods.keys():
        return False  # They would be called before the attributes are there.
    if issubclass(kind, BaseException):
        return "__init__" not in users_methods
    if "__new__" not in users_methods or hasattr(kind, "_member_map_") or issubclass(kind, tuple):
        return True
    parameters = list(inspect.signature(kind.__new__).parameters.values())[1:]
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
    )
