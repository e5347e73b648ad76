"""Finds the source of the notebook's functions and classes, and how each differs from its source.

A class's attributes and a function's defaults were computed once, from variables that may have
changed since. So the values that they had at the launch take the place of their expressions.
"""

import __future__

import ast
import enum
import inspect
import itertools
import linecache
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import MISSING
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.export import secrets, source_text
from xla_magic.export.source_text import Definition, Function, bound_names, in_scope
from xla_magic.state.code import facts
from xla_magic.state.code.cell_module import to_python
from xla_magic.state.edits.kinds import ATOMS, can_change

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class History:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.cells = dict(map(_parsed, reversed(facts.cell_texts(namespace))))
        """The tree of each cell by its text. The newest comes first."""
        self.has_lazy_annotations = False
        """Whether some of the code that was found needs the `__future__` import."""

    def source(self, value: Any, value_of: Callable[[str], object]) -> str | None:
        """Find the `def`, `class` or `lambda` that gives this value when it runs again.

        A decorated function must still be the value of its name, since a decorator may give any.
        A class with no methods leaves no trace of its cell, so the newest of its name is taken.
        """
        if isinstance(value, type) and value.__module__ == "__main__":
            functions = (f for part in vars(value).values() for f in functions_in(part))
            codes = {f.__code__ for f in functions if _scope_of(f) == value.__qualname__}
            for node, text in self._definitions(value.__qualname__, codes):
                methods = {part.name for part in node.body if isinstance(part, Function)}
                if isinstance(node, ast.ClassDef) and (codes or methods <= vars(value).keys()):
                    return text
        for function in itertools.filterfalse(_scope_of, functions_in(value)):
            for node, text in self._definitions(function.__code__.co_name, {function.__code__}):
                is_decorated = getattr(node, "decorator_list", ())
                if value is (value_of(node.name) if is_decorated else function):
                    return text
        return None

    def assignment(self, name: str) -> ast.expr | None:
        """Give the expression, if the last statement to set the variable was a plain assignment."""
        for tree in self.cells.values():
            for node in reversed(tree.body):
                if name in bound_names([node]):
                    match node:
                        case ast.Assign([ast.Name()], value) | ast.AnnAssign(_, _, value):
                            return value
                    return None
        return None

    def imported(self) -> Iterator[tuple[object, str, str]]:
        """Give the value, the module and the name of each `from ... import`, oldest first."""
        for node in in_scope(reversed(self.cells.values())):
            if isinstance(node, ast.ImportFrom) and node.module in sys.modules:
                module = sys.modules[node.module]
                names = [alias.name for alias in node.names]
                if names == ["*"]:
                    public = {name: part for name, part in vars(module).items() if name[0] != "_"}
                    names = [name for name in public if not isinstance(public[name], ModuleType)]
                for name in names:
                    value = getattr(module, name, None)
                    if type(value) not in ATOMS:
                        yield value, node.module, name

    def _definitions(self, name: str, codes: set[CodeType]) -> Iterator[tuple[Any, str]]:
        """Give the node and the text of each definition of this name that compiles to this code."""
        paths = {code.co_filename for code in codes}
        own_cells = dict(_parsed("".join(linecache.getlines(path))) for path in paths)
        flags = max((code.co_flags & LAZY_ANNOTATIONS for code in codes), default=0)
        self.has_lazy_annotations |= bool(flags)
        for text, tree in (own_cells | self.cells).items():
            for node in reversed(list(in_scope([tree]))):
                if isinstance(node, ast.Lambda) and name == "<lambda>":
                    if codes <= _compiled([ast.copy_location(ast.Expr(node), node)], flags):
                        yield node, ast.unparse(node)
                elif isinstance(node, Definition) and node.name == name:
                    first = min(part.lineno for part in (node, *node.decorator_list))
                    numbers = range(first, (node.end_lineno or 0) + 1)
                    # IPython compiles a statement at a time and %%time the whole, which may differ.
                    is_same = any(codes <= _compiled(body, flags) for body in ([node], tree.body))
                    if is_same and all(code.co_firstlineno in numbers for code in codes):
                        margin = text.split("\n")[node.lineno - 1][: node.col_offset]
                        lines = source_text.shifted(text, margin=margin)
                        yield node, "\n".join(lines[first - 1 : node.end_lineno])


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
                case ast.ClassDef(name) if bound.count(name) == 1:
                    self._add(statement, vars(kind).get(name), f"{path}.{name}")
        for method in in_scope(node.body):
            if isinstance(method, Function) and method.name in vars(kind):
                self._add_method(kind, method, path, is_alone=bound.count(method.name) == 1)
        for name, part in vars(kind).items():
            is_users = (
                name in bound or not name.startswith("_") or _is_from_outside(kind, name, part)
            )
            is_made = self.inner.get(f"{path}.{name}", MISSING) is part
            if is_users and not is_made and not _is_machinery(kind, name, part):
                self.later[f"{path}.{name}"] = part

    def _add_method(self, kind: type, node: Function, path: str, *, is_alone: bool) -> None:
        """`is_alone` says that nothing else in the class's body has the method's name."""
        now = vars(kind)[node.name]
        path = f"{path}.{node.name}"
        is_bare = isinstance(now, FunctionType) and now.__code__.co_name == node.name
        was_wrapped_later = not (is_bare or node.decorator_list or node.name.startswith("_"))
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


def functions_in(value: Any, depth: int = 3) -> Iterator[FunctionType]:
    """Give the notebook's function itself, or those that a decorator or a descriptor wraps."""
    within = []
    if isinstance(value, FunctionType):
        if value.__globals__.get("__name__") == "__main__":
            yield value
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                within.append(cell.cell_contents)
    if callable(value) or hasattr(type(value), "__get__"):
        within += [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
    if depth and not isinstance(value, type):
        for part in within:
            yield from functions_in(part, depth - 1)


def _scope_of(function: FunctionType) -> str:
    """Name the class or function within which it was written. At the top level, it is empty."""
    code = function.__code__
    # A wrapper copies `__qualname__`, so the code is asked. Before 3.11 it only knows it is nested.
    before_3_11 = "<locals>.f" if code.co_flags & inspect.CO_NESTED else function.__qualname__
    return getattr(code, "co_qualname", before_3_11).rpartition(".")[0]


def _compiled(statements: Sequence[ast.stmt], flags: int) -> set[CodeType]:
    with suppress(SyntaxError):
        return set(facts.all_code(facts.compiled(ast.Module([*statements], []), flags)))
    return set()


def _parsed(text: str) -> tuple[str, ast.Module]:
    """Parse a cell, or the body of a cell magic such as %%time. What is not Python is empty."""
    with suppress(SyntaxError, ValueError, RecursionError):
        tree = facts.parsed(text)
        match tree.body:
            case [ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic"), [name, _, body]))]:
                is_elsewhere = ast.literal_eval(name) in ("xla_spawn", "writefile")
                return _parsed("" if is_elsewhere else to_python(ast.literal_eval(body)))
        return text, tree
    return _parsed("")


def _is_from_outside(kind: type, name: str, value: object) -> bool:
    """Say whether a class's attribute is, or wraps, a function that the user has put there."""
    if isinstance(value, FunctionType) and "." not in value.__qualname__:
        return value.__module__ == "__main__" or not name.startswith("_")
    scopes = set(map(_scope_of, functions_in(value)))
    return bool(scopes) and kind.__qualname__ not in scopes and not name.startswith("_")


def _is_machinery(kind: type, name: str, value: object) -> bool:
    """Say whether the class statement makes it again by itself, as it does a method."""
    is_descriptor = hasattr(type(value), "__get__") and not _is_from_outside(kind, name, value)
    is_member = isinstance(value, enum.Enum) and type(value) is kind
    return is_descriptor or is_member or name == "__slots__"
