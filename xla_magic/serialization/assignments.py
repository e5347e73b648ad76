"""What the notebook did to things that it imported, such as `config.LR = 6`.

Ranks import modules afresh, which would undo that. The cells' text says where to look, and the
value that is there now is sent.

An object of the user's own module that is changed in some other way, as by `cfg.update(...)`, is
sent whole. So is one that the spawned cell changes, since the cell and the module must agree on it.
"""

from __future__ import annotations

import ast
import functools
import importlib
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Literal, NamedTuple

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches.import_hook import when_imported
from xla_magic.serialization import statements, update_in_place
from xla_magic.serialization.statements import Path, Step

_EACH_PROCESS_OWN = {"os", "sys", "__main__", "xla_magic", "IPython", "ipykernel", "ipywidgets"}


class Target(NamedTuple):
    module: str
    path: Path
    how: Literal["assign", "refill", "share"] = "assign"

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
        self._imports = list(dict.fromkeys(pair for cell in self._cells for pair in cell.imports))

    def home(self, name: str) -> Target | None:
        """Where the variable was imported from, if it is still that object."""
        for bound, dotted in self._imports if name in self._namespace else ():
            first, *rest = dotted.replace("*", name).split(".")
            if bound in (name, "*") and first not in _EACH_PROCESS_OWN:
                # The statement may never have run, and a library's attribute may raise anything.
                with suppress(Exception):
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
        cells, found = self._cells, dict[Target, Any]()
        by_name = [path for cell in cells for path in cell.set_by_name]
        for read, paths in (
            (_whole_object, [*(path for cell in cells for path in cell.changed), *by_name]),
            (_plain_attributes, by_name),
            (_one_value, [path for cell in cells for path in cell.assigned]),
        ):
            for root, *path in dict.fromkeys(paths):
                with suppress(Exception):  # As above.
                    if home := self.home(root.key):
                        found.update(read(_from_nearest_module(home.module, (*home.path, *path))))
        own = statements.of_tree(spawned or ast.Pass())
        for name in {path[0].key for path in (*own.assigned, *own.changed, *own.set_by_name)}:
            found.update(self._shared_with_cell(name))
        return found

    def _shared_with_cell(self, name: str) -> Iterator[tuple[Target, Any]]:
        home, value = self.home(name), self._namespace.get(name)
        if home and update_in_place.is_state(value) and not update_in_place.has_weights(value):
            for module, loaded in origins.users_modules().items():
                for key in [key for key, held in vars(loaded).items() if held is value]:
                    yield Target(module, (Step(key),), "share"), value


def cell_texts(namespace: Mapping[str, Any]) -> list[str]:
    """The cells that have run, or else the script."""
    return namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]


def by_name(assigned: Mapping[Target, Any], variables: Mapping[str, Any]) -> dict[Target, Any]:
    """Refer by its name to each object that the module must share with one of these variables."""
    names = {id(value): name for name, value in variables.items() if name[:1] != "_"}
    return {
        target: Variable(names[id(value)])
        if id(value) in names and target.how != "refill" and update_in_place.is_state(value)
        else value
        for target, value in assigned.items()
    }


def restore(assigned: Mapping[Target, Any], namespace: Mapping[str, Any]) -> None:
    """Repeat each when its module is imported, which the cell may never need."""
    for target, value in assigned.items():
        own = namespace[value.name] if isinstance(value, Variable) else value
        when_imported(target.module, functools.partial(_assign, target, own))


def _one_value(target: Target) -> Iterator[tuple[Target, Any]]:
    *way, last = target.path
    owner = _follow(sys.modules[target.module], way)
    yield target, vars(owner)[last.key] if isinstance(owner, type) else last.take(owner)


def _whole_object(target: Target) -> Iterator[tuple[Target, Any]]:
    """The outermost changeable object on the path."""
    value = sys.modules[target.module]
    for count, step in enumerate(target.path if origins.is_users_module(value) else (), 1):
        if update_in_place.is_state(value := step.take(value)):
            yield Target(target.module, target.path[:count], "refill"), value
            return


def _plain_attributes(target: Target) -> Iterator[tuple[Target, Any]]:
    module = sys.modules[target.module]
    owner = _follow(module, target.path)
    if origins.is_users_module(module) and isinstance(owner, type | ModuleType):
        for key, value in vars(owner).items():
            if key[:1] != "_" and isinstance(value, str | int | float | tuple | list | dict | None):
                yield Target(target.module, (*target.path, Step(key))), value


def _assign(target: Target, value: Any, module: object) -> None:
    *way, last = target.path
    # The user may have edited the module since, and taken the place away.
    with suppress(AttributeError, LookupError):
        owner = _follow(module, way)
        if target.how == "share" and isinstance(value, update_in_place.CONTAINERS):
            # Two containers cannot share their contents. An empty one has nothing to tell.
            own = last.take(owner)
            update_in_place.refill(*((own, value) if value else (value, own)))
        elif target.how != "assign" and update_in_place.refill(last.take(owner), value):
            return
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
        self.home = _from_nearest_module(home.module, home.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, (self.home,)


def _import(home: Target) -> Any:
    return _follow(importlib.import_module(home.module), home.path)
