"""The declaration of a patch, and the checks that it fits its library."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

DECLARED: list[Patch] = []
"""It is complete once `integrations.registry` has been imported."""
_ABSENT = object()
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Library:
    name: str
    oldest: str
    newest: str
    """The patches are known to fit these versions. They are tried on others too."""

    def patch(
        self,
        purpose: str,
        modules: str,
        targets: str = "",
        *,
        adds: str = "",
        effect: str = "",
        required: bool = False,
        monitor: bool = False,
        only_if: Callable[[Any], bool] = lambda module: True,
    ) -> Patch:
        """Declare a change to this library. Several modules or paths are separated by spaces."""
        names, paths, added = (tuple(text.split()) for text in (modules, targets, adds))
        patch = Patch(self, purpose, names, paths, added, required, only_if, effect, monitor)
        DECLARED.append(patch)
        return patch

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
    """It completes the sentence "xla_magic cannot ..."."""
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
    """Names a change that is to no attribute of a module: a handler or a hook, say."""
    is_monitors: bool = False
    """Whether it serves the profiler or a check, so that --no-monitor leaves it out."""

    def describe(self) -> str:
        """Name what it changes, in a few words."""
        if not (self.targets or self.adds):
            return self.effect
        first, *rest = (path for path in (*self.targets, *self.adds) if path != "*")
        more = len(self.modules) * (1 + len(rest)) - 1
        changed = [f"{self.modules[0]}.{first}", f"{more} more" if more else "", self.effect]
        return " and ".join(filter(None, changed))

    def covers(self, module: object, path: str) -> bool:
        is_there = "*" in self.targets and resolve(module, path) is not _ABSENT
        return is_there or path in (*self.targets, *self.adds)

    def missing(self, module: object) -> list[str]:
        """List the targets that the module lacks."""
        owners = [path.rpartition(".")[0] for path in self.adds]
        paths = [path for path in (*self.targets, *owners) if path != "*"]
        return [path for path in paths if resolve(module, path) is _ABSENT]


def resolve(module: object, path: str) -> Any:
    target = module
    for name in filter(None, path.split(".")):
        target = getattr(target, name, _ABSENT)
        if target is _ABSENT:
            break
    return target


class SignatureError(Exception):
    """A target's parameters are not those that its patch was written for."""


def check_signature(path: str, target: Any, replacement: Any, *, skipped: int = 0) -> None:
    """Raise SignatureError unless the two fit. Native functions have no signature to check.

    `skipped` counts the replacement's first parameters, which the caller does not fill.
    """
    if not (_is_python(target) and _is_python(replacement)):
        return
    theirs = list(inspect.signature(target).parameters.values())
    ours = list(inspect.signature(replacement).parameters.values())[skipped:]
    if not (_has_ours(theirs, ours) and _takes_theirs(theirs, ours)):
        names = ", ".join(parameter.name for parameter in theirs)
        raise SignatureError(f"{path} now takes ({names})")


def _is_python(function: Any) -> bool:
    is_routine = inspect.isfunction(function) or inspect.ismethod(function)
    return is_routine and not inspect.isbuiltin(inspect.unwrap(function))


def _has_ours(theirs: list[Parameter], ours: list[Parameter]) -> bool:
    """Say whether each parameter that the replacement names is in the place that it expects."""
    for index, parameter in enumerate(ours):
        if parameter.kind not in _POSITIONAL:
            break
        if index >= len(theirs):
            return parameter.default is not Parameter.empty
        other = theirs[index]
        if other.kind is Parameter.VAR_POSITIONAL:
            break
        kinds = (parameter.kind, other.kind)
        is_unnamed = other.name in ("self", "cls") or Parameter.POSITIONAL_ONLY in kinds
        if other.name != parameter.name and not is_unnamed:
            return False
    return True


def _takes_theirs(theirs: list[Parameter], ours: list[Parameter]) -> bool:
    """Say whether the replacement has room for each parameter that the target names."""
    if any(parameter.kind in _VARIADIC for parameter in ours):
        return True
    return len([parameter for parameter in theirs if parameter.kind not in _VARIADIC]) <= len(ours)
