"""Finds in the notebook's cells where a function, a class or a variable came from."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.export.source_text import Definition, Function, first_line, in_scope
from xla_magic.state.code.cell_module import to_python
from xla_magic.state.code.facts import inner_code
from xla_magic.state.modules import vocabulary

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


@dataclass(frozen=True)
class Cell:
    text: str
    tree: ast.Module

    def compiles_to(self, node: ast.AST, code: CodeType) -> bool:
        """IPython compiles a statement at a time and %%time the whole, which may differ."""
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | code.co_flags & LAZY_ANNOTATIONS
        alone = [own for own in self.tree.body if any(part is node for part in ast.walk(own))]
        for body in (alone, self.tree.body):
            with suppress(SyntaxError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                waiting = [compile(ast.Module(body, []), "", "exec", flags, dont_inherit=True)]
                while waiting and code not in waiting:
                    waiting = [own for outer in waiting for own in inner_code(outer)]
                if waiting:
                    return True
        return False


class History:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        texts = dict.fromkeys(reversed(vocabulary.cell_texts(namespace)))
        self.cells = [cell for text in texts for cell in _parsed(text)]
        """The newest first."""

    def function(self, code: CodeType) -> tuple[Cell, Function | ast.Lambda] | None:
        for cell in self._cells_for(code):
            for node in in_scope(cell.tree.body):
                if isinstance(node, Function | ast.Lambda) and _is_at(node, code):
                    is_alone = sum(_is_at(own, code) for own in in_scope(cell.tree.body)) == 1
                    if is_alone and cell.compiles_to(node, code):
                        return cell, node
        return None

    def class_(self, kind: type) -> tuple[Cell, ast.ClassDef] | None:
        """One with no methods leaves no trace of its cell, so the newest of its name is taken."""
        functions = (own for part in vars(kind).values() for own in functions_in(part))
        prefix = f"{kind.__qualname__}."
        codes = [
            own.__code__
            for own in functions
            if own.__qualname__.startswith(prefix)
            and own.__globals__.get("__name__") == "__main__"
            and own.__code__.co_filename != "<string>"  # As a dataclass's __init__ is.
        ]
        for cell in self._cells_for(*codes):
            for node in list(in_scope(cell.tree.body))[::-1]:
                if isinstance(node, ast.ClassDef) and node.name == kind.__qualname__:
                    methods = [own for own in in_scope(node.body) if isinstance(own, Function)]
                    own = [code for code in codes if any(_is_at(part, code) for part in methods)]
                    is_bare = not codes and all(part.name in vars(kind) for part in methods)
                    if all(cell.compiles_to(node, code) for code in own) if own else is_bare:
                        return cell, node
        return None

    def assignment(self, name: str) -> tuple[Cell, ast.expr] | None:
        """The expression, if the last statement to set the variable was a plain assignment."""
        for cell in self.cells:
            for node in reversed(cell.tree.body):
                if name in bound_names([node]):
                    match node:
                        case ast.Assign([ast.Name()], value) | ast.AnnAssign(_, _, value) if value:
                            return cell, value
                    return None
        return None

    def imported(self) -> Iterator[tuple[str, str, object]]:
        """The module, the name and the value for each `from module import name`, oldest first."""
        for node in (own for cell in self.cells[::-1] for own in in_scope(cell.tree.body)):
            if isinstance(node, ast.ImportFrom) and node.module in sys.modules:
                module, names = sys.modules[node.module], [alias.name for alias in node.names]
                if names == ["*"]:
                    names = [name for name in vars(module) if name[0] != "_"]
                for name in names:
                    yield node.module, name, getattr(module, name, None)

    def _cells_for(self, *codes: CodeType) -> Iterator[Cell]:
        for path in {code.co_filename for code in codes}:
            yield from _parsed("".join(linecache.getlines(path)))
        yield from self.cells


def functions_in(value: Any, depth: int = 3) -> Iterator[FunctionType]:
    """The function itself, or those that a decorator or a descriptor has wrapped."""
    within = []
    if isinstance(value, FunctionType):
        yield value
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                within.append(cell.cell_contents)
    if callable(value) or hasattr(type(value), "__get__"):
        within += [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
    for part in within if depth and not isinstance(value, type) else ():
        yield from functions_in(part, depth - 1)


def bound_names(nodes: list[ast.stmt]) -> list[str]:
    """Once for each place that sets one."""
    found = []
    for node in in_scope(nodes):
        if isinstance(node, Definition):
            found.append(node.name)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.append(node.id)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
    return found


def _is_at(node: ast.AST, code: CodeType) -> bool:
    is_named = getattr(node, "name", "<lambda>") == code.co_name
    is_function = isinstance(node, Function | ast.Lambda)
    return is_function and is_named and first_line(node) == code.co_firstlineno  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> list[Cell]:
    """With the body of a cell magic such as %%time."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cell = Cell(text, ast.parse(text))
        match cell.tree.body:
            case [ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic"), [name, _, body]))]:
                is_ours = ast.literal_eval(name) in ("xla_spawn", "writefile")
                return [] if is_ours else _parsed(to_python(ast.literal_eval(body)))
        return [cell]
    return []
