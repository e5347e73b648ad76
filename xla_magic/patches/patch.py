"""The declaration of a patch."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass(frozen=True)
class Library:
    name: str
    oldest: str
    newest: str
    """The patches are known to fit these versions. They are tried on others too."""

    def versions(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"

    def was_tested(self, version: str) -> bool:
        return _minor(self.oldest) <= _minor(version) <= _minor(self.newest)


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@dataclass(frozen=True)
class Patch:
    library: Library
    purpose: str
    """Completes "xla_magic cannot ..."."""
    modules: tuple[str, ...]
    """Each is patched once it has been imported."""
    targets: tuple[str, ...]
    """Dotted paths within a module. If one is missing, none is changed. `*` is all it has."""
    adds: tuple[str, ...] = ()
    """Paths that the patch creates."""
    is_required: bool = False
    """Whether ranks could compute something wrong without it."""
    only_if: Callable[[Any], bool] = lambda module: True
    """Says no where the module has nothing that needs the patch."""
    effect: str = ""
    """Names what it changes, where that is no attribute of a module: a handler or a hook, say."""
    is_monitors: bool = False
    """Whether it serves the profiler or a check, so that --no-monitor leaves it out."""

    def describe(self) -> str:
        """Name what it changes, in a few words."""
        if self.effect:
            return self.effect
        first, *rest = (path for path in (*self.targets, *self.adds) if path != "*")
        more = len(self.modules) * (1 + len(rest)) - 1
        return f"{self.modules[0]}.{first}" + f" and {more} more" * bool(more)

    def covers(self, module: object, path: str) -> bool:
        is_there = "*" in self.targets and resolve(module, path) is not _ABSENT
        return is_there or path in (*self.targets, *self.adds)

    def missing(self, module: object) -> list[str]:
        """The targets that the module lacks."""
        owners = [path.rpartition(".")[0] for path in self.adds]
        paths = [path for path in (*self.targets, *owners) if path != "*"]
        return [path for path in paths if resolve(module, path) is _ABSENT]


def resolve(module: object, path: str) -> Any:
    found = module
    for name in filter(None, path.split(".")):
        found = getattr(found, name, _ABSENT)
        if found is _ABSENT:
            break
    return found
