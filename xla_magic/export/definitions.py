"""The source of a function or class, with the values that it had at the launch.

A class's attributes and a function's defaults were computed once, from variables that may have
changed since. So where the source does not plainly give the value, the value takes its place.
"""

from __future__ import annotations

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
from xla_magic.export.source_text import Definition, Edits, Function, first_line, in_scope
from xla_magic.state.edits.kinds import ATOMS

_ABSENT = object()


@dataclass
class Outline:
    """Paths begin at the definition, as in `.forward` or `.Inner.lr`."""

    replacements: list[tuple[ast.expr, str, object]] = field(default_factory=list)
    """Each expression with the path and the value that it stands for."""
    later: dict[str, object] = field(default_factory=dict)
    """Attributes to be set after the definition."""
    inner: dict[str, object] = field(default_factory=dict)
    """The objects that its source makes."""


class Read(NamedTuple):
    name: str
    is_required: bool
    may_be_called: bool


def outline(node: Definition | ast.Lambda, value: Any) -> Outline:
    found = Outline()
    if isinstance(node, ast.ClassDef):
        _outline_class(found, node, value, "")
    else:
        _outline_defaults(found, node, value, "")
        if not getattr(node, "decorator_list", ()):
            found.later |= {f".{name}": own for name, own in vars(value).items()}
    return found


def reads(node: ast.AST, edits: Edits) -> Iterator[Read]:
    """The globals that are read when a definition or an expression runs."""
    nodes = list(_evaluated(node, edits))
    known = {*vars(builtins), *(own for part in nodes for own in _bound_within(part))}
    annotations = {own for part in nodes for own in _annotation_nodes(part)}
    bases = [own for part in nodes for own in getattr(part, "bases", ())]
    for own in nodes:
        if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Load):
            is_named_only = own in annotations or own in bases
            yield Read(own.id, own.id not in known and own not in annotations, not is_named_only)
    yield from (Read(edits[own], False, False) for own in bases if own in edits)


def called(value: Any, may_be_called: bool) -> Iterator[FunctionType]:
    """The functions that may run when a definition uses this value."""
    kind = value if isinstance(value, type) else type(value)
    yield from functions_in(value)
    for name, part in (own for base in type.mro(kind) for own in vars(base).items()):
        if may_be_called or name == "__init_subclass__":
            yield from functions_in(part)


def class_state(value: Any) -> Iterator[tuple[type, str, object]]:
    """The attributes of the notebook's classes that a hook or a decorator may write to."""
    for base in type.mro(value) if isinstance(value, type) else ():
        for name, own in vars(base).items() if base.__module__ == "__main__" else ():
            if type(own) in (list, dict, set, int) and not name.startswith("__"):
                yield base, name, own


def _evaluated(node: ast.AST, left_out: Edits) -> Iterator[ast.AST]:
    waiting = [node]
    while waiting:
        if (own := waiting.pop()) not in left_out:
            yield own
            is_function = isinstance(own, Function | ast.Lambda)
            for name, part in ast.iter_fields(own):
                parts = [] if is_function and name == "body" else part
                parts = parts if isinstance(parts, list) else [parts]
                waiting += (each for each in parts if isinstance(each, ast.AST))


def _bound_within(node: ast.AST) -> list[str]:
    if isinstance(node, ast.comprehension):
        return [own.id for own in ast.walk(node.target) if isinstance(own, ast.Name)]
    return bound_names(node.body) if isinstance(node, ast.ClassDef) else []


def _annotation_nodes(node: ast.AST) -> Iterator[ast.AST]:
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    return ast.walk(annotation) if annotation else iter(())


def _is_plainly(node: ast.expr, value: object) -> bool:
    """Whether it is that literal, or is to be read from the environment each time."""
    if isinstance(node, ast.Lambda) or secrets.environment_reads(node):
        return True
    with suppress(ValueError, TypeError, SyntaxError):
        literal = ast.literal_eval(node)
        return type(literal) is type(value) and repr(literal) == repr(value)
    return False


def _outline_defaults(found: Outline, node: Function | ast.Lambda, value: Any, path: str) -> None:
    own = (own for own in functions_in(value) if own.__code__.co_firstlineno == first_line(node))
    if (function := next(own, None)) is None:
        return
    args, by_name = node.args, function.__kwdefaults__ or {}
    ordered = [*args.posonlyargs, *args.args][::-1], args.defaults[::-1]
    values = (function.__defaults__ or ())[::-1]
    defaults = [*zip(*ordered, values, strict=False)] + [
        (arg, default, by_name[arg.arg])
        for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)
        if default and arg.arg in by_name
    ]
    for arg, default, given in defaults:
        if not _is_plainly(default, given):
            found.replacements.append((default, f"{path}({arg.arg})", given))


def _outline_class(found: Outline, node: ast.ClassDef, kind: type, path: str) -> None:
    for base, actual in zip(node.bases, kind.__bases__, strict=False):
        if isinstance(base, ast.Name) and actual.__module__ == "__main__":
            found.replacements.append((base, f"{path}.__bases__", actual))
    bound, attributes, settled = bound_names(node.body), vars(kind), dict[str, object]()
    for part in in_scope(node.body):
        if isinstance(part, Definition) and not _is_foreign(own := attributes.get(part.name), kind):
            settled[part.name] = found.inner[f"{path}.{part.name}"] = own
            if isinstance(part, Function):
                _outline_defaults(found, part, own, f"{path}.{part.name}")
            elif isinstance(own, type):
                _outline_class(found, part, own, f"{path}.{part.name}")
    if issubclass(kind, enum.Enum):
        for member in kind:
            public = (pair for pair in vars(member).items() if pair[0][0] != "_")
            found.later |= {f"{path}.{member.name}.{name}": own for name, own in public}
        return
    for part in node.body:
        match part:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if (
                value and bound.count(name) == 1
            ):
                settled[name] = first = _first_value(kind, name, value)
                if first is _ABSENT or _is_machinery(name, first, kind):
                    settled[name] = attributes.get(name)
                elif not _is_plainly(value, first):
                    found.replacements.append((value, f"{path}.{name}", first))
                elif type(first) not in ATOMS:
                    found.inner[f"{path}.{name}"] = first
    for name, own in attributes.items():
        is_users = name in bound or not name.startswith("_") or _is_foreign(own, kind)
        before = settled.get(name, _ABSENT)
        is_same = before is own or (type(before) is type(own) in ATOMS and before == own)
        if is_users and not is_same and not _is_machinery(name, own, kind):
            found.later[f"{path}.{name}"] = own


def _first_value(kind: type, name: str, node: ast.expr) -> object:
    """A dataclass's instances get its field's default, whatever the class has since been given."""
    if (own := vars(kind).get("__dataclass_fields__", {}).get(name)) is None:
        return vars(kind).get(name, _ABSENT)
    is_declared = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("field")
    return _ABSENT if is_declared or own.default is dataclasses.MISSING else own.default


def _is_foreign(value: object, kind: type) -> bool:
    """Whether it is a function of the notebook that was defined outside the class."""
    is_notebooks = isinstance(value, FunctionType) and value.__module__ == "__main__"
    return is_notebooks and "." not in getattr(value, "__qualname__", "")


def _is_machinery(name: str, value: object, kind: type) -> bool:
    """Methods and descriptors, which the class statement makes again by itself."""
    is_descriptor = hasattr(type(value), "__get__") and not _is_foreign(value, kind)
    return is_descriptor or name == "__slots__"
