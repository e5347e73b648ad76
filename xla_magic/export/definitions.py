"""Finds how each of the notebook's functions and classes differs from what its source gives.

A class's attributes and a function's defaults were computed once, from variables that may have
changed since. So the values that they had at the launch take the place of their expressions.
"""

import abc
import ast
import enum
from collections.abc import Container, Iterator
from dataclasses import MISSING
from types import FunctionType
from typing import Any

from xla_magic.export import secrets
from xla_magic.export.history import functions_in, scope_of
from xla_magic.export.source_text import Function, bound_names, in_scope
from xla_magic.state.edits.kinds import ATOMS, can_change

_WRAPPED_BY_PYTHON = ("__new__", "__init_subclass__", "__class_getitem__", "_generate_next_value_")


class Outline:
    """What a definition holds. A path leads there from the definition, as `.Inner.lr` does."""

    def __init__(self, node: ast.AST, value: object) -> None:
        self.replacements: dict[ast.expr, tuple[str, object]] = {}
        """The expressions to replace, each with its path and the value that it stands for."""
        self.later: dict[str, object] = {}
        """The attributes that are to be set after the definition."""
        self.inner: dict[str, object] = {}
        """The objects that it has once its source has run."""
        self.made: list[tuple[Any, Any]] = []
        """The node and the value of the definition, and of each class and method within it."""
        self._add(node, value, "")
        if isinstance(value, FunctionType) and not is_wrapper(node, value):
            self.later |= {f".{name}": part for name, part in vars(value).items()}

    def _add(self, node: Any, value: Any, path: str) -> None:
        self.inner[path] = value
        self.made.append((node, value))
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
                case ast.ClassDef(name) if bound.count(name) == 1:
                    self._add(statement, vars(kind).get(name), f"{path}.{name}")
        for method in in_scope(node.body):
            if isinstance(method, Function) and method.name in vars(kind):
                self._add_method(kind, method, path, is_alone=bound.count(method.name) == 1)
        # A library that takes part in making a class keeps notes of its own there.
        has_notes = type(kind) not in (type, abc.ABCMeta) or issubclass(kind, tuple)
        for name, part in vars(kind).items():
            is_note = name.startswith("_" if has_notes else ("__", "_abc_"))
            is_users = name in bound or not is_note or _is_from_outside(kind, name, part)
            is_made = self.inner.get(f"{path}.{name}", MISSING) is part
            if is_users and not is_made and not _is_machinery(kind, name, part):
                self.later[f"{path}.{name}"] = part

    def _add_method(self, kind: type, node: Function, path: str, *, is_alone: bool) -> None:
        """`is_alone` says that nothing else in the class's body has the method's name."""
        now = vars(kind)[node.name]
        path = f"{path}.{node.name}"
        is_bare = isinstance(now, FunctionType) and now.__code__.co_name == node.name
        was_wrapped_later = not (is_bare or node.decorator_list or node.name in _WRAPPED_BY_PYTHON)
        if was_wrapped_later or _is_from_outside(kind, node.name, now):
            self.later[path] = now
        elif is_alone or (is_bare and not node.decorator_list):
            self._add(node, now, path)

    def _add_attribute(self, kind: type, name: str, node: ast.expr, path: str) -> None:
        """A dataclass or a named tuple gives its field's default, whatever the class has now."""
        now = vars(kind).get(name, MISSING)
        declared = vars(kind).get("__dataclass_fields__", {}).get(name)
        first = vars(kind).get("_field_defaults", {}).get(name, now)
        if declared:
            first = declared.default
        if type(first) is type(now) in ATOMS and first == now:
            first = now
        is_repeated = can_change(first) and id(first) in map(id, self.inner.values())
        if first is MISSING or is_repeated or _is_machinery(kind, name, first):
            return
        if isinstance(node, ast.Lambda):  # A lambda that is still there counts as machinery.
            return
        calls_field = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("field")
        if not (declared and calls_field):
            self._replace(node, path, first, is_at_path=first is now)
        elif first is now:
            self.inner[path] = now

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


def is_wrapper(node: ast.AST, value: Any) -> bool:
    """Say whether a decorator has put something else in a function's place."""
    if not (isinstance(node, Function) and node.decorator_list):
        return False
    return type(value) is not FunctionType or value.__code__.co_name != node.name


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


def _is_from_outside(kind: type, name: str, value: object) -> bool:
    """Say whether a class's attribute is, or wraps, a function that the user has put there."""
    # A dataclass's methods are compiled from strings.
    typed = [f for f in functions_in(value) if f.__code__.co_filename != "<string>"]
    if typed:
        return kind.__qualname__ not in map(scope_of, typed)
    return isinstance(value, FunctionType | staticmethod | classmethod) and name[0] != "_"


def _is_machinery(kind: type, name: str, value: object) -> bool:
    """Say whether the class statement makes it again by itself, as it does a method."""
    is_descriptor = hasattr(type(value), "__get__") and not _is_from_outside(kind, name, value)
    is_member = isinstance(value, enum.Enum) and type(value) is kind
    return is_descriptor or is_member or name == "__slots__"
