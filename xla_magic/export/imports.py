"""A script's import statements, and the names that they give."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from xla_magic.export.literals import listed


class ScriptImports:
    """`name_for` gives a name that the script can use for an object: the wish, if that is free."""

    def __init__(self, name_for: Callable[[str, object], str]) -> None:
        self._name_for = name_for
        self.modules: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        """What is taken from each module, and under which name. An empty text is the module."""
        self.importable: dict[int, tuple[object, str, str]] = {}
        """Objects by their ids, each with its module and the way to it from there."""

    def module(self, name: str) -> str:
        """Give the script's name for a module, which is imported if it was not."""
        for attribute, alias in self.modules[name]:
            if not attribute:
                return alias
        package = name.partition(".")[0]
        alias = name
        if self._name_for(package, sys.modules.get(package)) != package:
            alias = self._name_for(name.replace(".", "_"), sys.modules.get(name))
        self.modules[name].append(("", alias))
        return alias

    def bind(self, name: str, value: object) -> bool:
        """Import a value under this name, and say whether an import statement can give it."""
        module, way = self.home_of(value)
        is_importable = bool(module) and (not way or way.isidentifier())
        if is_importable:
            self.modules[module].append((way, name))
        return is_importable

    def home_of(self, value: object) -> tuple[str, str]:
        """Give the module in which an import finds a value, if any, and the way from there."""
        if id(value) in self.importable:
            return self.importable[id(value)][1:]
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return value.__name__, ""
        if callable(value):
            home = str(getattr(value, "__module__", None))
            name = str(getattr(value, "__name__", None))
            # The outermost package that has it is its public home, as `torch.nn` is of `ReLU`.
            for module in itertools.accumulate(home.split("."), "{}.{}".format):
                if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
                    return module, name
        return "", ""

    def lines(self, modules: Iterable[str]) -> list[str]:
        lines = []
        for module in modules:
            entries = sorted(set(self.modules[module]))
            lines += [f"import {_as(module, alias)}" for name, alias in entries if not name]
            if taken := [_as(name, alias) for name, alias in entries if name]:
                names = listed("(", taken, ")")
                if "\n" not in names:
                    names = names.strip("()")
                lines.append(f"from {module} import {names}")
        return lines


def _as(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"
