"""What a cell's text imports, and which things it changes through their attributes and items."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import warnings
from typing import Any, NamedTuple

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
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return of_tree(ast.parse(text))
    return Statements([], [], [], [])


def of_tree(tree: ast.AST) -> Statements:
    imports: list[tuple[str, str]] = []
    assigned, changed, set_by_name = [], [], []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                for one in names:
                    root = one.name.partition(".")[0]
                    imports.append((one.asname, one.name) if one.asname else (root, root))
            case ast.ImportFrom(str(module), names, 0):
                imports.extend((one.asname or one.name, f"{module}.{one.name}") for one in names)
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
    return Statements(imports, *([*filter(None, one)] for one in (assigned, changed, set_by_name)))


def _path(node: ast.expr) -> Path:
    """Empty for an expression that is no path."""
    match node:
        case ast.Name(name):
            return (Step(name),)
        case ast.Attribute(owner, name) if way := _path(owner):
            return *way, Step(name)
        case ast.Subscript(owner, ast.Constant(key)) if way := _path(owner):
            return *way, Step(key, is_item=True)
    return ()


def _start(node: ast.expr) -> Path:
    """As much of the expression as is a path: `config.TABLE` of `config.TABLE[key].sizes`."""
    while not _path(node) and isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return _path(node)
