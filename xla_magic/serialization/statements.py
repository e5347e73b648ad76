"""What a cell's text imports, and which things it changes through their attributes and items."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import warnings
from typing import Any, NamedTuple

from xla_magic.diagnostics import suppress

_CHANGING_METHOD = re.compile(
    r"add|append|clear|discard|extend|insert|pop|remove|reverse|set|setdefault|sort|update"
    r"|load_state_dict|(merge_from|set|update)_(?!index|axis)\w+"
)


class Step(NamedTuple):
    key: Any
    is_item: bool = False

    def take(self, owner: Any) -> Any:
        return owner[self.key] if self.is_item else getattr(owner, self.key)


Path = tuple[Step, ...]
"""From a name through attributes and constant keys."""


class Statements(NamedTuple):
    imports: list[tuple[str, str]]
    """Each name with the dotted path that it came from. A star import has the name `*`."""
    assigned: list[Path]
    changed: list[Path]
    """Changed at a place that the text does not tell, as by `update` or `table[key] = value`."""
    set_by_name: list[Path]
    """Given to `setattr` with a computed name."""


@functools.cache
def of_text(text: str) -> Statements:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return of_tree(ast.parse(text))
    return Statements([], [], [], [])


def of_tree(tree: ast.AST) -> Statements:
    imports: list[tuple[str, str]] = []
    assigned, changed, set_by_name = [], [], []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for alias in names:
                    root = alias.name.partition(".")[0]
                    imports.append((alias.asname, alias.name) if alias.asname else (root, root))
            case ast.ImportFrom(str(module), names, 0):
                imports.extend(
                    (alias.asname or alias.name, f"{module}.{alias.name}") for alias in names
                )
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) if _path(node):
                assigned.append(_path(node))
            case ast.Attribute(owner, ctx=ast.Store() | ast.Del()):
                changed.append(_start(owner))
            case ast.Subscript(owner, ctx=ast.Store() | ast.Del()):
                changed.append(_start(owner))
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
                assigned.append(_path(ast.Attribute(owner, name)))
            case ast.Call(ast.Name("setattr"), [owner, _, _]):
                set_by_name.append(_path(owner))
            case ast.Call(ast.Attribute(owner, method)) if _CHANGING_METHOD.fullmatch(method):
                changed.append(_start(owner))
    return Statements(
        imports, *([*filter(None, paths)] for paths in (assigned, changed, set_by_name))
    )


def _path(node: ast.expr) -> Path:
    """Empty for an expression that is no path."""
    steps = _steps(node)
    return () if None in steps else tuple(filter(None, steps))


def _start(node: ast.expr) -> Path:
    """As much of the expression as is a path: `config.TABLE` of `config.TABLE[key].sizes`."""
    return tuple(filter(None, itertools.takewhile(bool, _steps(node))))


def _steps(node: ast.expr) -> list[Step | None]:
    """From the name on. None stands for a computed key, or for a start that is no name."""
    steps: list[Step | None] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        match node:
            case ast.Attribute(_, name):
                steps.append(Step(name))
            case ast.Subscript(_, key):
                steps.append(Step(key.value, True) if isinstance(key, ast.Constant) else None)
        node = node.value
    return [Step(node.id) if isinstance(node, ast.Name) else None, *reversed(steps)]
