"""A script's import statements, and the names that they give."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from xla_magic import origins
from xla_magic.export.literals import listed


class ScriptImports:
    """`name_for` gives a name that the script can use for an object: the wish, if that is free."""

    def __init__(self, name_for: Callable[[str, object], str]) -> None:
        self._name_for = name_for
        self._plain: dict[str, set[str]] = collections.defaultdict(set)
        self._from: dict[str, set[str]] = collections.defaultdict(set)
        self._names: dict[str, str] = {}
        self.verbatim: set[str] = set()

    @property
    def modules(self) -> set[str]:
        return {*self._plain, *self._from}

    @property
    def users(self) -> list[str]:
        """In the order in which the notebook's imports of them ended."""
        modules = self.modules
        return [name for name in origins.users_modules() if name in modules]

    def module(self, name: str) -> str:
        if name not in self._names:
            package = name.partition(".")[0]
            is_free = self._name_for(package, sys.modules.get(package)) == package
            own = name if is_free else self._name_for(name.replace(".", "_"), sys.modules.get(name))
            self.add(name, own)
        return self._names[name]

    def need(self, name: str) -> None:
        """Have it imported, under whatever name."""
        if name not in self.modules and not any(self._gives(own, name) for own in self._from):
            self.module(name)

    def add(self, module: str, name: str) -> None:
        self._plain[module].add(_as(module, name))
        self._names.setdefault(module, name)

    def add_from(self, module: str, attribute: str, name: str) -> None:
        self._from[module].add(_as(attribute, name))

    def folders(self) -> list[Path]:
        """Those from which the user's modules were imported."""
        found = []
        for module in map(sys.modules.__getitem__, self.users):
            depth = module.__name__.count(".") + hasattr(module, "__path__")
            found.append(Path(os.path.abspath(str(module.__file__))).parents[depth])
        return list(dict.fromkeys(found))

    def of_libraries(self) -> list[list[str]]:
        """Python's own, ours, and the others."""
        groups: list[list[str]] = [[], [], []]
        for lines in (self._plain_lines, self._from_lines):
            for name in sorted(self.modules - {*self.users}):
                is_standard = name.partition(".")[0] in sys.stdlib_module_names
                groups[0 if is_standard else 1 if name == "xla_magic" else 2] += lines(name)
        return groups

    def of_users_modules(self) -> list[str]:
        own = [
            line for name in self.users for line in self._plain_lines(name) + self._from_lines(name)
        ]
        return own + sorted(self.verbatim)

    def _gives(self, module: str, name: str) -> bool:
        return any(f"{module}.{own.split()[0]}" == name for own in self._from[module])

    def _plain_lines(self, module: str) -> list[str]:
        return [f"import {own}" for own in sorted(self._plain.get(module, ()))]

    def _from_lines(self, module: str) -> list[str]:
        names = listed("(", sorted(self._from.get(module, ())), ")")
        names = names if "\n" in names else names[1:-1]
        return [f"from {module} import {names}"] if names else []


def home_of(value: object) -> tuple[str, str] | None:
    """For a module, class or function: where an import finds it, and its name there."""
    if isinstance(value, ModuleType):
        return (value.__name__, "") if sys.modules.get(value.__name__) is value else None
    if not callable(value):
        return None
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == "__main__":
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None


def _as(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"
