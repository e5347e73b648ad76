"""The source of a function or class, with the values that it had at the launch.

A class's attributes and a function's defaults were computed once, from variables that may have
changed since. So where the source does not plainly give the value, the value takes its place.
"""

import ast
import builtins
import dataclasses
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from xla_magic.diagnostics import suppress
from xla_magic.export import secrets
from xla_magic.export.history import bound_names, functions_in
from xla_magic.export.source_text import Definition, Function, TextEdits, first_line, in_scope
from xla_magic.state.edits.kinds import ATOMS

_ABSENT = object()


@dataclass
class Outline:
    """How a definition differs from its source. A path is like `.forward` or `.Inner.lr`."""

    replacements: list[tuple[ast.expr, str, object]] = field(default_factory=list)
    """The expressions to replace, each with its path and the value that it stands for."""
    later: dict[str, object] = field(default_factory=dict)
    """The attributes that are to be set after the definition."""
    inner: dict[str, object] = field(default_factory=dict)
    """The objects that its source makes."""

    def add_function(self, node: Function | ast.Lambda, value: Any, path: str) -> None:
        functions = (
            f for f in functions_in(value) if f.__code__.co_firstlineno == first_line(node)
        )
        function = next(functions, None)
        if function is None:
            return
        args = node.args
        # Defaults belong to the last parameters, so they are paired from the end.
        positional = reversed([*args.posonlyargs, *args.args])
        values = reversed(function.__defaults__ or ())
        defaults = list(zip(positional, reversed(args.defaults), values, strict=False))
        by_name = function.__kwdefaults__ or {}
        for arg, expression in zip(args.kwonlyargs, args.kw_defaults, strict=True):
            if expression and arg.arg in by_name:
                defaults.append((arg, expression, by_name[arg.arg]))
        for arg, default, given in defaults:
            if not _gives(default, given):
                self.replacements.append((default, f"{path}({arg.arg})", given))

    def add_class(self, node: ast.ClassDef, kind: type, path: str) -> None:
        for base, actual in zip(node.bases, kind.__bases__, strict=False):
            if isinstance(base, ast.Name) and actual.__module__ == "__main__":
                self.replacements.append((base, f"{path}.__bases__", actual))
        made = self._add_inner_definitions(node, kind, path)
        if issubclass(kind, enum.Enum):
            for member in kind:
                public = {name: part for name, part in vars(member).items() if name[0] != "_"}
                self.later |= {f"{path}.{member.name}.{name}": public[name] for name in public}
            return
        bound = bound_names(node.body)
        made |= self._add_assignments(node, kind, path, bound)
        for name, part in vars(kind).items():
            is_users = name in bound or not name.startswith("_") or _is_from_outside(part)
            first = made.get(name, _ABSENT)
            is_same = first is part or (type(first) is type(part) in ATOMS and first == part)
            if is_users and not is_same and not _is_machinery(name, part):
                self.later[f"{path}.{name}"] = part

    def _add_inner_definitions(self, node: ast.ClassDef, kind: type, path: str) -> dict[str, Any]:
        """Outline the methods and inner classes, and give them by their names."""
        made = {}
        for definition in in_scope(node.body):
            if not isinstance(definition, Definition):
                continue
            part = vars(kind).get(definition.name)
            if _is_from_outside(part):
                continue
            inner_path = f"{path}.{definition.name}"
            made[definition.name] = self.inner[inner_path] = part
            if isinstance(definition, Function):
                self.add_function(definition, part, inner_path)
            elif isinstance(part, type):
                self.add_class(definition, part, inner_path)
        return made

    def _add_assignments(
        self, node: ast.ClassDef, kind: type, path: str, bound: list[str]
    ) -> dict[str, Any]:
        """Outline the plain assignments in a class's body, and give the values that they set."""
        made = {}
        for statement in node.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ) if bound.count(name) == 1:
                    made[name] = first = _first_value(kind, name, value)
                    if first is _ABSENT or _is_machinery(name, first):
                        made[name] = vars(kind).get(name)
                    elif not _gives(value, first):
                        self.replacements.append((value, f"{path}.{name}", first))
                    elif type(first) not in ATOMS:
                        self.inner[f"{path}.{name}"] = first
        return made


class Read(NamedTuple):
    name: str
    is_required: bool
    may_be_called: bool


def outline(node: Definition | ast.Lambda, value: Any) -> Outline:
    result = Outline()
    if isinstance(node, ast.ClassDef):
        result.add_class(node, value, "")
    else:
        result.add_function(node, value, "")
        if not getattr(node, "decorator_list", ()):
            result.later |= {f".{name}": part for name, part in vars(value).items()}
    return result


def reads(definition: ast.AST, edits: TextEdits) -> Iterator[Read]:
    """Give the globals that are read when a definition or an expression runs."""
    nodes = list(_evaluated(definition, edits))
    known = {*vars(builtins), *(name for node in nodes for name in _bound_within(node))}
    annotations = {part for node in nodes for part in _annotation_nodes(node)}
    bases = [base for node in nodes for base in getattr(node, "bases", ())]
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            is_required = node.id not in known and node not in annotations
            yield Read(node.id, is_required, node not in annotations and node not in bases)
    yield from (Read(edits[base], False, False) for base in bases if base in edits)


def called(value: Any, may_be_called: bool) -> list[FunctionType]:
    """List the notebook's functions that may run when a definition uses this value."""
    functions = list(functions_in(value))
    for base in type.mro(value if isinstance(value, type) else type(value)):
        for name, part in vars(base).items():
            if may_be_called or name == "__init_subclass__":
                functions += functions_in(part)
    return [
        function for function in functions if function.__globals__.get("__name__") == "__main__"
    ]


def class_state(value: Any) -> Iterator[tuple[type, str, object]]:
    """Give the attributes of the notebook's classes that a hook or a decorator may write to."""
    if not isinstance(value, type):
        return
    for base in (base for base in type.mro(value) if base.__module__ == "__main__"):
        for name, part in vars(base).items():
            if type(part) in (list, dict, set, int) and not name.startswith("__"):
                yield base, name, part


def _evaluated(definition: ast.AST, left_out: TextEdits) -> Iterator[ast.AST]:
    """Give the nodes that run with the definition itself, which a function's body does not."""
    waiting = [definition]
    while waiting:
        node = waiting.pop()
        if node in left_out:
            continue
        yield node
        if isinstance(node, Function):
            waiting += (child for child in ast.iter_child_nodes(node) if child not in node.body)
        elif isinstance(node, ast.Lambda):
            waiting.append(node.args)
        else:
            waiting += ast.iter_child_nodes(node)


def _bound_within(node: ast.AST) -> list[str]:
    if isinstance(node, ast.comprehension):
        return [part.id for part in ast.walk(node.target) if isinstance(part, ast.Name)]
    return bound_names(node.body) if isinstance(node, ast.ClassDef) else []


def _annotation_nodes(node: ast.AST) -> Iterator[ast.AST]:
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    return ast.walk(annotation) if annotation else iter(())


def _gives(node: ast.expr, value: object) -> bool:
    """Say whether an expression can stay: it is that literal, or it reads the environment."""
    if isinstance(node, ast.Lambda) or secrets.environment_reads(node):
        return True
    with suppress(ValueError, TypeError, SyntaxError):
        literal = ast.literal_eval(node)
        return type(literal) is type(value) and repr(literal) == repr(value)
    return False


def _first_value(kind: type, name: str, node: ast.expr) -> object:
    """A dataclass's instances get its field's default, whatever the class has since been given."""
    declared = vars(kind).get("__dataclass_fields__", {}).get(name)
    if declared is None:
        return vars(kind).get(name, _ABSENT)
    calls_field = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("field")
    return _ABSENT if calls_field or declared.default is dataclasses.MISSING else declared.default


def _is_from_outside(value: object) -> bool:
    """Say whether it is a function of the notebook that was defined outside any class."""
    is_notebooks = isinstance(value, FunctionType) and value.__module__ == "__main__"
    return is_notebooks and "." not in getattr(value, "__qualname__", "")


def _is_machinery(name: str, value: object) -> bool:
    """Say whether the class statement makes it again by itself, as it does a method."""
    is_descriptor = hasattr(type(value), "__get__") and not _is_from_outside(value)
    return is_descriptor or name == "__slots__"
