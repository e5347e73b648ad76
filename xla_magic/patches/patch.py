"""The declaration of a patch: what it changes, why, and with which code.

A patch whose code needs no state is declared beside that code, which names its own targets:

    @TORCH.patch("load a file onto the device", "torch", when="torch_xla").wraps("load")
    def _load(original, f, map_location=None, *args, **kwargs): ...

`Patcher.install("torch_xla")` then applies it. The others are declared in `catalog`, and whoever
holds their state gives the code to `Patcher.wrap` or `Patcher.apply`.
"""

from __future__ import annotations

import importlib
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
DECLARED: list[Patch] = []
_ABSENT = object()


def every_patch() -> list[Patch]:
    """Import the modules that declare patches, and list those. It imports no patched library."""
    for name in ("integrations.registry", "checks.rank_checks", "verify.patches"):
        importlib.import_module(f"xla_magic.{name}")
    return DECLARED


@dataclass(frozen=True)
class Library:
    name: str
    oldest: str
    newest: str
    """The patches are known to fit these versions. They are tried on others too."""

    def patch(
        self, purpose: str, modules: str = "", targets: str = "", adds: str = "", **options: Any
    ) -> Patch:
        """Declare a change to this library. Several modules or paths are separated by spaces."""
        patch = Patch(self, purpose, modules.split(), targets.split(), adds.split(), **options)
        DECLARED.append(patch)
        return patch

    def required(self, *declaration: str, **options: Any) -> Patch:
        return self.patch(*declaration, is_required=True, **options)

    def monitor(self, *declaration: str, **options: Any) -> Patch:
        return self.patch(*declaration, when="monitor", **options)

    def versions(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"

    def was_tested(self, version: str) -> bool:
        return _minor(self.oldest) <= _minor(version) <= _minor(self.newest)


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@dataclass(eq=False)
class Patch:
    library: Library
    purpose: str
    """It completes the sentence "xla_magic cannot ..."."""
    modules: list[str]
    """Each is patched once it has been imported."""
    targets: list[str]
    """Dotted paths within a module. If one is missing, none is changed. `*` is all it has."""
    adds: list[str] = field(default_factory=list)
    """Paths that the patch creates."""
    effect: str = ""
    """Names a change that is to no attribute of a module: a handler or a hook, say."""
    is_required: bool = False
    """Whether ranks could compute something wrong without it."""
    only_if: Callable[[Any], bool] = lambda module: True
    """Says no where the module has nothing that needs the patch."""
    when: str = "always"
    """Which ranks need it: all, those of the backends named, or those that have the "monitor"."""
    edits: list[Callable[[Any], object]] = field(default_factory=list)
    """What the decorators below have added. Each takes an `Editor`."""

    @property
    def is_monitors(self) -> bool:
        return self.when == "monitor"

    def wraps(self, paths: str = "", *, method: str = "wrap") -> Callable[[F], F]:
        """Decorate a function for `Editor.wrap`. With no paths, it serves all targets so far."""

        def add(function: F) -> F:
            self.targets += paths.split()
            for path in paths.split() or self.targets:
                self.edits.append(operator.methodcaller(method, path, function))
            return function

        return add

    def observes(self, paths: str = "") -> Callable[[F], F]:
        """Decorate a function for `Editor.observe`."""
        return self.wraps(paths, method="observe")

    def edit(self, function: F) -> F:
        """Decorate a function that makes the declared changes itself, with an `Editor`."""
        self.edits.append(function)
        return function

    def describe(self) -> str:
        """Name what it changes, in a few words."""
        if not (self.targets or self.adds):
            return self.effect
        first, *rest = (path for path in self.targets + self.adds if path != "*")
        more = len(self.modules) * (1 + len(rest)) - 1
        changed = [f"{self.modules[0]}.{first}", f"{more} more" if more else "", self.effect]
        return " and ".join(filter(None, changed))

    def covers(self, module: object, path: str) -> bool:
        is_there = "*" in self.targets and resolve(module, path) is not _ABSENT
        return is_there or path in self.targets + self.adds

    def missing(self, module: object) -> list[str]:
        """List the targets that the module lacks."""
        owners = [path.rpartition(".")[0] for path in self.adds]
        paths = [path for path in self.targets + owners if path != "*"]
        return [path for path in paths if resolve(module, path) is _ABSENT]


def resolve(module: object, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module) if path else module
    except AttributeError:
        return _ABSENT
