"""Finds in the notebook's cells where a function, a class or a variable came from."""

import __future__

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.export import source_text
from xla_magic.export.source_text import Definition, Function, in_scope
from xla_magic.state.code import facts
from xla_magic.state.code.cell_module import to_python
from xla_magic.state.edits.kinds import ATOMS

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
            functions = (f for part in vars(value).values() for f in _top_level_functions(part))
            prefix = f"{value.__qualname__}."
            codes = {f.__code__ for f in functions if f.__qualname__.startswith(prefix)}
            for node, text in self._definitions(value.__qualname__, codes):
                methods = {part.name for part in node.body if isinstance(part, Function)}
                if isinstance(node, ast.ClassDef) and (codes or methods <= vars(value).keys()):
                    return text
        for function in _top_level_functions(value):
            for node, text in self._definitions(function.__code__.co_name, {function.__code__}):
                is_decorated = getattr(node, "decorator_list", ())
                if value is (value_of(node.name) if is_decorated else function):
                    return text
        return None

    def assignment(self, name: str) -> ast.expr | None:
        """Give the expression, if the last statement to set the variable was a plain assignment."""
        for tree in self.cells.values():
            for node in reversed(tree.body):
                if name in source_text.bound_names([node]):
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
                    names = [name for name in vars(module) if name[0] != "_"]
                for name in names:
                    value = getattr(module, name, None)
                    if type(value) not in ATOMS and not isinstance(value, ModuleType):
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
                    made = _compiled([node], flags) | _compiled(tree.body, flags)
                    if all(code in made and code.co_firstlineno in numbers for code in codes):
                        margin = text.split("\n")[node.lineno - 1][: node.col_offset]
                        lines = source_text.shifted(text, margin=margin)
                        yield node, "\n".join(lines[first - 1 : node.end_lineno])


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


def _top_level_functions(value: object) -> list[FunctionType]:
    """Leave out those that another function has made, such as a wrapper or a dataclass's own."""
    return [f for f in functions_in(value) if not f.__code__.co_flags & inspect.CO_NESTED]


def _compiled(statements: list[ast.stmt], flags: int) -> set[CodeType]:
    with suppress(SyntaxError):
        return set(facts.all_code(facts.compiled(ast.Module(statements, []), flags)))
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
