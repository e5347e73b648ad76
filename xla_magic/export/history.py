"""Finds in the notebook's cells where a function, a class or a variable came from."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from xla_magic.diagnostics import suppress
from xla_magic.export.source_text import Definition, Function, first_line, in_scope
from xla_magic.state.code import facts
from xla_magic.state.code.cell_module import to_python

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class Origin(NamedTuple):
    """The text of a cell, and the part of it that made something."""

    text: str
    node: Any


@dataclass(frozen=True)
class Cell:
    text: str
    tree: ast.Module

    def compiles_to(self, node: ast.AST, code: CodeType) -> bool:
        """IPython compiles a statement at a time and %%time the whole, which may differ."""
        alone = [statement for statement in self.tree.body if node in ast.walk(statement)]
        for body in (alone, self.tree.body):
            with suppress(SyntaxError):
                whole = facts.compiled(ast.Module(body, []), code.co_flags & LAZY_ANNOTATIONS)
                if code in facts.all_code(whole):
                    return True
        return False


class History:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        texts = dict.fromkeys(reversed(facts.cell_texts(namespace)))
        self.cells = [cell for text in texts for cell in _parsed(text)]
        """The newest comes first."""
        self.has_lazy_annotations = False
        """Whether one of the functions that were found needs the `__future__` import."""

    def definition(self, value: Any, value_of: Callable[[str], object]) -> Origin | None:
        """Find the `def`, `class` or `lambda` that gives this value when it runs again.

        A decorated function must still be the value of its name, since a decorator may give any.
        """
        if isinstance(value, type):
            return self._class(value) if value.__module__ == "__main__" else None
        for function in functions_in(value):
            is_notebooks = function.__globals__.get("__name__") == "__main__"
            origin = is_notebooks and not function.__closure__ and self._function(function.__code__)
            if not origin:
                continue
            self.has_lazy_annotations |= bool(function.__code__.co_flags & LAZY_ANNOTATIONS)
            is_decorated = getattr(origin.node, "decorator_list", ())
            if value is (value_of(origin.node.name) if is_decorated else function):
                return origin
        return None

    def assignment(self, name: str) -> Origin | None:
        """Give the expression, if the last statement to set the variable was a plain assignment."""
        for cell in self.cells:
            for node in reversed(cell.tree.body):
                if name in bound_names([node]):
                    match node:
                        case ast.Assign([ast.Name()], value) | ast.AnnAssign(_, _, value) if value:
                            return Origin(cell.text, value)
                    return None
        return None

    def imported(self) -> Iterator[tuple[object, str, str]]:
        """Give the value, the module and the name of each `from ... import`, oldest first."""
        for node in in_scope(node for cell in self.cells[::-1] for node in cell.tree.body):
            if isinstance(node, ast.ImportFrom) and node.module in sys.modules:
                module = sys.modules[node.module]
                names = [alias.name for alias in node.names]
                if names == ["*"]:
                    names = [name for name in vars(module) if name[0] != "_"]
                for name in names:
                    yield getattr(module, name, None), node.module, name

    def _function(self, code: CodeType) -> Origin | None:
        for cell in self._cells_for(code):
            nodes = [node for node in in_scope(cell.tree.body) if _is_at(node, code)]
            if len(nodes) == 1 and cell.compiles_to(nodes[0], code):
                return Origin(cell.text, nodes[0])
        return None

    def _class(self, kind: type) -> Origin | None:
        """One with no methods leaves no trace of its cell, so the newest of its name is taken."""
        functions = (function for part in vars(kind).values() for function in functions_in(part))
        codes = [
            function.__code__
            for function in functions
            if function.__qualname__.startswith(f"{kind.__qualname__}.")
            and function.__globals__.get("__name__") == "__main__"
            and function.__code__.co_filename != "<string>"  # As a dataclass's __init__ is.
        ]
        for cell in self._cells_for(*codes):
            for node in list(in_scope(cell.tree.body))[::-1]:
                if not (isinstance(node, ast.ClassDef) and node.name == kind.__qualname__):
                    continue
                methods = [part for part in in_scope(node.body) if isinstance(part, Function)]
                written_here = [code for code in codes if any(_is_at(m, code) for m in methods)]
                if written_here and all(cell.compiles_to(node, code) for code in written_here):
                    return Origin(cell.text, node)
                if not codes and all(method.name in vars(kind) for method in methods):
                    return Origin(cell.text, node)
        return None

    def _cells_for(self, *codes: CodeType) -> Iterator[Cell]:
        for path in {code.co_filename for code in codes}:
            yield from _parsed("".join(linecache.getlines(path)))
        yield from self.cells


def functions_in(value: Any, depth: int = 3) -> Iterator[FunctionType]:
    """Give the function itself, or those that a decorator or a descriptor has wrapped."""
    within = []
    if isinstance(value, FunctionType):
        yield value
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                within.append(cell.cell_contents)
    if callable(value) or hasattr(type(value), "__get__"):
        within += [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
    if depth and not isinstance(value, type):
        for part in within:
            yield from functions_in(part, depth - 1)


def bound_names(nodes: list[ast.stmt]) -> list[str]:
    """List the names that these statements set, once for each place that does."""
    names = []
    for node in in_scope(nodes):
        if isinstance(node, Definition):
            names.append(node.name)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
    return names


def _is_at(node: ast.AST, code: CodeType) -> bool:
    is_named = getattr(node, "name", "<lambda>") == code.co_name
    is_function = isinstance(node, Function | ast.Lambda)
    return is_function and is_named and first_line(node) == code.co_firstlineno  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> list[Cell]:
    """Parse a cell, or the body of a cell magic such as %%time. If it cannot be, give none."""
    with suppress(SyntaxError, ValueError, RecursionError):
        cell = Cell(text, facts.parsed(text))
        match cell.tree.body:
            case [ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic"), [name, _, body]))]:
                is_ours = ast.literal_eval(name) in ("xla_spawn", "writefile")
                return [] if is_ours else _parsed(to_python(ast.literal_eval(body)))
        return [cell]
    return []
