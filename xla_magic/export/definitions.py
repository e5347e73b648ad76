"""How a function or class differs from its source, and what running that source needs.

A class's attributes and a function's defaults were computed once, from variables that may have
changed since. So the values that they had at the launch take the place of their expressions.
"""

import ast
import enum
from collections.abc import Container, Iterator
from dataclasses import MISSING
from types import FunctionType
from typing import Any

from xla_magic.export import secrets
from xla_magic.export.history import functions_in
from xla_magic.export.source_text import Function, bound_names
from xla_magic.state.edits.kinds import ATOMS


class Outline:
    """What a definition holds. A path leads there from the definition, as `.Inner.lr` does."""

    def __init__(self, node: ast.AST, value: object) -> None:
        self.replacements: dict[ast.expr, tuple[str, object]] = {}
        """The expressions to replace, each with its path and the value that it stands for."""
        self.later: dict[str, object] = {}
        """The attributes that are to be set after the definition."""
        self.inner: dict[str, object] = {}
        """The objects that it has once its source has run."""
        self._add(node, value, "")
        if isinstance(value, FunctionType) and not getattr(node, "decorator_list", ()):
            self.later |= {f".{name}": part for name, part in vars(value).items()}

    def _add(self, node: Any, value: Any, path: str) -> None:
        self.inner[path] = value
        if not isinstance(node, ast.ClassDef):
            name = getattr(node, "name", "<lambda>")
            for function in [f for f in functions_in(value) if f.__code__.co_name == name][:1]:
                self._add_defaults(node.args, function, path, is_at_path=function is value)
        elif isinstance(value, type):
            self._add_class(node, value, path)

    def _add_defaults(
        self, args: ast.arguments, function: FunctionType, path: str, *, is_at_path: bool
    ) -> None:
        # Defaults belong to the last parameters, so they are paired from the end.
        positional = list(enumerate(function.__defaults__ or ()))
        for node, (index, value) in zip(args.defaults[::-1], positional[::-1], strict=False):
            self._replace(node, f"{path}.__defaults__[{index}]", value, is_at_path=is_at_path)
        by_name = function.__kwdefaults__ or {}
        for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
            if default and arg.arg in by_name:
                place = f"{path}.__kwdefaults__[{arg.arg!r}]"
                self._replace(default, place, by_name[arg.arg], is_at_path=is_at_path)

    def _add_class(self, node: ast.ClassDef, kind: type, path: str) -> None:
        for index, (base, actual) in enumerate(zip(node.bases, kind.__bases__, strict=False)):
            if isinstance(base, ast.Name) and actual.__module__ == "__main__":
                self._replace(base, f"{path}.__bases__[{index}]", actual, is_at_path=False)
        if issubclass(kind, enum.Enum):
            for member in kind:
                public = {name: part for name, part in vars(member).items() if name[0] != "_"}
                self.later |= {f"{path}.{member.name}.{name}": public[name] for name in public}
        bound = bound_names(node.body)
        for statement in node.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ) if bound.count(name) == 1 and not issubclass(kind, enum.Enum):
                    self._add_attribute(kind, name, value, f"{path}.{name}")
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    part = vars(kind).get(name)
                    if bound.count(name) == 1 and not _is_from_outside(name, part):
                        self._add(statement, part, f"{path}.{name}")
        for name, part in vars(kind).items():
            is_users = name in bound or not name.startswith("_") or _is_from_outside(name, part)
            is_made = self.inner.get(f"{path}.{name}", MISSING) is part
            if is_users and not is_made and not _is_machinery(kind, name, part):
                self.later[f"{path}.{name}"] = part

    def _add_attribute(self, kind: type, name: str, node: ast.expr, path: str) -> None:
        """A dataclass's instances get its field's default, whatever the class has since got."""
        now = vars(kind).get(name, MISSING)
        declared = vars(kind).get("__dataclass_fields__", {}).get(name)
        first = declared.default if declared else now
        if type(first) is type(now) in ATOMS and first == now:
            first = now
        if declared and isinstance(node, ast.Call) and ast.unparse(node.func).endswith("field"):
            return
        if first is not MISSING and not _is_machinery(kind, name, first):
            self._replace(node, path, first, is_at_path=first is now)

    def _replace(self, node: ast.expr, path: str, value: object, *, is_at_path: bool) -> None:
        if not (isinstance(node, ast.Lambda) or secrets.environment_reads(node)):
            self.replacements[node] = path, value
        if is_at_path:
            self.inner[path] = value


def reads(
    node: ast.AST, left_out: Container[ast.AST], use: str = "value"
) -> Iterator[tuple[str, str]]:
    """Give each name that is read when a definition or an expression runs, and how it is used.

    The use is "value", "annotation", or "call" for all that is within a call or a decorator.
    """
    if node in left_out:
        return
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id, use
    for child in ast.iter_child_nodes(node):
        if isinstance(node, Function) and child in node.body:
            continue
        if child in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            yield from reads(child, left_out, "annotation")
        elif isinstance(node, ast.Call) or child in getattr(node, "decorator_list", ()):
            yield from reads(child, left_out, "call")
        elif not isinstance(node, ast.Lambda) or child is node.args:
            yield from reads(child, left_out, use)


def called(value: Any) -> list[FunctionType]:
    """List the notebook's functions that may run when this value, or a method of it, is called."""
    bases = type.mro(value if isinstance(value, type) else type(value))
    members = [value, *(part for base in bases for part in vars(base).values())]
    return [function for member in members for function in functions_in(member)]


def class_state(kind: type) -> Iterator[tuple[type, str, object]]:
    """Give the attributes of the notebook's classes that a hook or a decorator may write to."""
    for base in type.mro(kind):
        for name, part in vars(base).items():
            is_users = base.__module__ == "__main__" and not name.startswith("__")
            if is_users and type(part) in (list, dict, set, int):
                yield base, name, part


def _is_from_outside(name: str, value: object) -> bool:
    """Say whether a class's attribute is a function that the user has put there from outside."""
    if not isinstance(value, FunctionType) or "." in value.__qualname__:
        return False
    return value.__module__ == "__main__" or not name.startswith("_")


def _is_machinery(kind: type, name: str, value: object) -> bool:
    """Say whether the class statement makes it again by itself, as it does a method."""
    is_descriptor = hasattr(type(value), "__get__") and not _is_from_outside(name, value)
    is_member = isinstance(value, enum.Enum) and type(value) is kind
    return is_descriptor or is_member or name == "__slots__"
