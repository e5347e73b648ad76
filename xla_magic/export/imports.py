"""A script's import statements, and the names that they give."""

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
        self.importable: dict[int, tuple[object, str, str]] = {}
        """Objects by their ids, each with its module and the way to it from there."""

    @property
    def modules(self) -> set[str]:
        return {*self._plain, *self._from}

    @property
    def users(self) -> list[str]:
        """The user's modules, in the order in which the notebook's imports of them ended."""
        modules = self.modules
        return [name for name in origins.users_modules() if name in modules]

    def module(self, name: str) -> str:
        """Give the script's name for a module, which is imported if it was not."""
        if name not in self._names:
            package = name.partition(".")[0]
            alias = name
            if self._name_for(package, sys.modules.get(package)) != package:
                alias = self._name_for(name.replace(".", "_"), sys.modules.get(name))
            self._add(name, alias)
        return self._names[name]

    def need(self, name: str) -> None:
        """Have a module imported, under whatever name."""
        package, _, last = name.rpartition(".")
        taken_from_package = (entry.split()[0] for entry in self._from.get(package, ()))
        if name not in self.modules and last not in taken_from_package:
            self.module(name)

    def bind(self, name: str, value: object) -> bool:
        """Import a value under this name, and say whether an import statement can give it."""
        module, attribute = self._home_of(value) or ("", "")
        if module and not attribute:
            self._add(module, name)
        elif attribute.isidentifier():
            self._from[module].add(_as(attribute, name))
        else:
            return False
        return True

    def expression(self, value: object) -> str | None:
        """Give the way to a value from its module, if an import makes it."""
        home = self._home_of(value)
        return home and f"{self.module(home[0])}.{home[1]}".rstrip(".")

    def folders(self) -> list[Path]:
        """List the folders from which the user's modules were imported."""
        folders = []
        for module in map(sys.modules.__getitem__, self.users):
            depth = module.__name__.count(".") + hasattr(module, "__path__")
            folders.append(Path(os.path.abspath(str(module.__file__))).parents[depth])
        return list(dict.fromkeys(folders))

    def of_libraries(self) -> tuple[list[str], list[str], list[str]]:
        """Give the lines for Python's own modules, for xla_magic, and for other libraries."""
        standard: list[str] = []
        ours: list[str] = []
        others: list[str] = []
        for lines_for in (self._plain_lines, self._from_lines):
            for name in sorted(self.modules - {*self.users}):
                if name.partition(".")[0] in sys.stdlib_module_names:
                    standard += lines_for(name)
                elif name == "xla_magic":
                    ours += lines_for(name)
                else:
                    others += lines_for(name)
        return standard, ours, others

    def of_users_modules(self) -> list[str]:
        lines = []
        for name in self.users:
            lines += self._plain_lines(name) + self._from_lines(name)
        return lines + sorted(self.verbatim)

    def _home_of(self, value: object) -> tuple[str, str] | None:
        if id(value) in self.importable:
            return self.importable[id(value)][1:]
        return home_of(value)

    def _add(self, module: str, name: str) -> None:
        self._plain[module].add(_as(module, name))
        self._names.setdefault(module, name)

    def _plain_lines(self, module: str) -> list[str]:
        return [f"import {entry}" for entry in sorted(self._plain.get(module, ()))]

    def _from_lines(self, module: str) -> list[str]:
        names = listed("(", sorted(self._from.get(module, ())), ")")
        names = names if "\n" in names else names[1:-1]
        return [f"from {module} import {names}"] if names else []


def home_of(value: object) -> tuple[str, str] | None:
    """Give the module in which an import finds a class or a function, and its name there.

    For a module, the second is empty.
    """
    if isinstance(value, ModuleType):
        return (value.__name__, "") if sys.modules.get(value.__name__) is value else None
    if not callable(value):
        return None
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == "__main__":
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None


def _as(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"
