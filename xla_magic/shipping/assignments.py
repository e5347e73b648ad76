"""What the notebook did to things that it imported, such as `config.LR = 6`.

Ranks import modules afresh, which would undo that. The cells' text says where to look, and the
value that is there now is sent.

An object of the user's own module that is changed in some other way, as by `cfg.update(...)`, is
sent whole and takes the place of the fresh one. So is one that the spawned cell changes, since the
cell and the module must then have the same object.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.patching import when_imported
from xla_magic.shipping import statements
from xla_magic.shipping.statements import Path, Step

_EACH_PROCESS_OWN = {"os", "sys", "__main__", "xla_magic", "IPython", "ipykernel", "ipywidgets"}


class Target(NamedTuple):
    module: str
    path: Path

    def __str__(self) -> str:
        steps = (f"[{key!r}]" if is_item else f".{key}" for key, is_item in self.path)
        return "".join([self.module, *steps])


class Variable(NamedTuple):
    """Stands for the rank's variable of this name, which kept ranks may have already."""

    name: str


class Imports:
    """The notebook's names for what it has imported."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._cells = [statements.of_text(text) for text in cell_texts(namespace)]
        self._imports = list(dict.fromkeys(one for cell in self._cells for one in cell.imports))

    def home(self, name: str) -> Target | None:
        """Where the variable was imported from, if it is still that object."""
        for bound, dotted in self._imports if name in self._namespace else ():
            first, *rest = dotted.replace("*", name).split(".")
            if bound in (name, "*") and first not in _EACH_PROCESS_OWN:
                # The statement may never have run, and a library's attribute may raise anything.
                with contextlib.suppress(Exception):
                    home = Target(first, tuple(map(Step, rest)))
                    if _follow(sys.modules[first], home.path) is self._namespace[name]:
                        return home
        return None

    def may_differ(self, name: str, home: Target) -> bool:
        """Whether importing this variable afresh may lose something that the notebook did."""
        paths = (path for cell in self._cells for path in (*cell.changed, *cell.set_by_name))
        is_users = origins.is_users_module(sys.modules[home.module])
        return is_users or any(path[0].key == name for path in paths)

    def capture(self, spawned: ast.AST | None) -> dict[Target, Any]:
        cells = self._cells
        whole = [path for cell in cells for path in (*cell.changed, *cell.set_by_name)]
        if spawned:  # Only a variable is a copy. What it reaches through a module is the rank's.
            own = statements.of_tree(spawned)
            whole += [path[:1] for path in (*own.assigned, *own.changed, *own.set_by_name)]
        found: dict[Target, Any] = {}
        for read, paths in (
            (_whole_object, whole),
            (_plain_attributes, [path for cell in cells for path in cell.set_by_name]),
            (_one_value, [path for cell in cells for path in cell.assigned]),
        ):
            for root, *path in dict.fromkeys(paths):
                with contextlib.suppress(Exception):  # As above.
                    if home := self.home(root.key):
                        found.update(read(_from_nearest_module(home.module, (*home.path, *path))))
        return found


def cell_texts(namespace: Mapping[str, Any]) -> list[str]:
    """The cells that have run, or else the script."""
    return namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]


def by_name(assigned: Mapping[Target, Any], variables: Mapping[str, Any]) -> dict[Target, Any]:
    """Refer to each changeable object that is also one of these variables by its name."""
    names = {id(value): name for name, value in variables.items() if name[:1] != "_"}
    return {
        target: Variable(names[id(value)]) if id(value) in names and _is_state(value) else value
        for target, value in assigned.items()
    }


def restore(assigned: Mapping[Target, Any], namespace: Mapping[str, Any]) -> None:
    """Repeat each when its module is imported, which the cell may never need."""
    for target, value in assigned.items():
        own = namespace[value.name] if isinstance(value, Variable) else value
        when_imported(target.module, functools.partial(_assign, target.path, own))


def _one_value(target: Target) -> Iterator[tuple[Target, Any]]:
    *way, last = target.path
    owner = _follow(sys.modules[target.module], way)
    yield target, vars(owner)[last.key] if isinstance(owner, type) else last.take(owner)


def _whole_object(target: Target) -> Iterator[tuple[Target, Any]]:
    """The outermost changeable object on the path, wherever the user's modules have it."""
    value = sys.modules[target.module]
    for count, step in enumerate(target.path if origins.is_users_module(value) else (), 1):
        if _is_state(value := step.take(value)):
            yield Target(target.module, target.path[:count]), value
            for name, module in origins.users_modules().items():
                for key in [key for key, one in vars(module).items() if one is value]:
                    yield Target(name, (Step(key),)), value
            return


def _plain_attributes(target: Target) -> Iterator[tuple[Target, Any]]:
    module = sys.modules[target.module]
    owner = _follow(module, target.path)
    if origins.is_users_module(module) and isinstance(owner, type | ModuleType):
        for key, value in vars(owner).items():
            if key[:1] != "_" and isinstance(value, str | int | float | tuple | list | dict | None):
                yield Target(target.module, (*target.path, Step(key))), value


def _is_state(value: object) -> bool:
    kind = type(value)
    is_changeable = issubclass(kind, dict | list | set) or bool(kind.__dictoffset__)
    return is_changeable and not issubclass(kind, type | FunctionType | ModuleType)


def _assign(path: Path, value: object, module: object) -> None:
    *way, last = path
    # The user may have edited the module since, and taken the place away.
    with contextlib.suppress(AttributeError, LookupError):
        owner = _follow(module, way)
        if last.is_item:
            owner[last.key] = value
        else:
            setattr(owner, last.key, value)


def _from_nearest_module(module: str, path: Path) -> Target:
    while path and (inner := f"{module}.{path[0].key}") in sys.modules:
        if path[0].take(sys.modules[module]) is not sys.modules[inner]:
            break
        module, path = inner, path[1:]
    return Target(module, path)


def _follow(found: Any, path: Iterable[Step]) -> Any:
    for step in path:
        found = step.take(found)
    return found


class Imported:
    """Pickles as the object that a rank finds at this place."""

    def __init__(self, home: Target) -> None:
        self.home = _from_nearest_module(*home)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, (self.home,)


def _import(home: Target) -> Any:
    return _follow(importlib.import_module(home.module), home.path)
