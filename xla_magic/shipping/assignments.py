"""What the notebook assigned into things that it imported, such as `config.LR = 6`.

Ranks import modules afresh, which would undo that. The cells' text says where to look, and the
value that is there now is sent.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from xla_magic.patching import when_imported

_EACH_PROCESS_OWN = {"os", "sys", "__main__", "xla_magic", "IPython", "ipykernel", "ipywidgets"}


class Step(NamedTuple):
    key: Any
    is_item: bool = False

    def take(self, owner: Any) -> Any:
        return owner[self.key] if self.is_item else getattr(owner, self.key)


class Target(NamedTuple):
    module: str
    path: tuple[Step, ...]

    def __str__(self) -> str:
        steps = (f"[{key!r}]" if is_item else f".{key}" for key, is_item in self.path)
        return "".join([self.module, *steps])


class _Cell(NamedTuple):
    imports: list[tuple[str, str]]
    """Each name with the dotted path that it came from. A star import has the name `*`."""
    targets: list[tuple[Step, ...]]


def capture(namespace: Mapping[str, Any]) -> dict[Target, Any]:
    texts = namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]
    cells = [_read(text) for text in texts]
    imports = list(dict.fromkeys(one for cell in cells for one in cell.imports))
    found = {}
    for root, *path in dict.fromkeys(one for cell in cells for one in cell.targets):
        for origin in _origins(root.key, imports) if root.key in namespace else ():
            # The statement may never have run, and a library's attribute may raise anything.
            with contextlib.suppress(Exception):
                if _follow(sys.modules[origin.module], origin.path) is namespace[root.key]:
                    target = _from_nearest_module(origin.module, (*origin.path, *path))
                    found[target] = _value_at(target)
    return found


def restore(assigned: Mapping[Target, Any]) -> None:
    """Repeat each when its module is imported, which the cell may never need."""
    for target, value in assigned.items():
        when_imported(target.module, functools.partial(_assign, target.path, value))


def _assign(path: tuple[Step, ...], value: object, module: object) -> None:
    *way, last = path
    # The user may have edited the module since, and taken the place away.
    with contextlib.suppress(AttributeError, LookupError):
        owner = _follow(module, way)
        if last.is_item:
            owner[last.key] = value
        else:
            setattr(owner, last.key, value)


def _origins(name: str, imports: list[tuple[str, str]]) -> Iterator[Target]:
    for bound, dotted in imports:
        first, *rest = dotted.replace("*", name).split(".")
        if bound in (name, "*") and first not in _EACH_PROCESS_OWN:
            yield Target(first, tuple(map(Step, rest)))


def _from_nearest_module(module: str, path: tuple[Step, ...]) -> Target:
    while len(path) > 1 and (inner := f"{module}.{path[0].key}") in sys.modules:
        if path[0].take(sys.modules[module]) is not sys.modules[inner]:
            break
        module, path = inner, path[1:]
    return Target(module, path)


def _follow(found: Any, path: Iterable[Step]) -> Any:
    for step in path:
        found = step.take(found)
    return found


def _value_at(target: Target) -> Any:
    *way, last = target.path
    owner = _follow(sys.modules[target.module], way)
    return vars(owner)[last.key] if isinstance(owner, type) else last.take(owner)


@functools.cache
def _read(text: str) -> _Cell:
    cell = _Cell([], [])
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Import(names):
                    for one in names:
                        root = one.name.partition(".")[0]
                        cell.imports.append((one.asname, one.name) if one.asname else (root, root))
                case ast.ImportFrom(str(module), names, 0):
                    cell.imports.extend((n.asname or n.name, f"{module}.{n.name}") for n in names)
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    cell.targets.extend(filter(None, [_path(node)]))
    return cell


def _path(node: ast.expr) -> tuple[Step, ...]:
    """From a name through attributes and constant keys. Empty for any other expression."""
    match node:
        case ast.Name(name):
            return (Step(name),)
        case ast.Attribute(owner, name) if way := _path(owner):
            return *way, Step(name)
        case ast.Subscript(owner, ast.Constant(key)) if way := _path(owner):
            return *way, Step(key, is_item=True)
    return ()
