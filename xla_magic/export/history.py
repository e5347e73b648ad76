"""Finds in the notebook's cells the source of a function or a class, and what has run since."""

import __future__

import ast
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.export import source_text
from xla_magic.export.source_text import Definition, bound_names, in_scope
from xla_magic.state.code import facts
from xla_magic.state.code.cell_module import to_python
from xla_magic.state.edits.kinds import ATOMS

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_SETTING_BY_TEXT = {"globals", "exec", "spawn", "run_line_magic", "run_cell_magic"}
"""These can set a variable that is named only in a string, such as "--out lr"."""


class History:
    """`copy_of` gives the launch's copy of one of the notebook's values."""

    def __init__(self, namespace: Mapping[str, Any], copy_of: Callable[[Any], Any]) -> None:
        self._namespace = namespace
        self._copy_of = copy_of
        parsed = {text: _parsed(text) for text in reversed(facts.cell_texts(namespace))}
        self._trees = {text: tree for text, (_, tree) in parsed.items()}
        """The tree of each cell by its text. The newest comes first."""
        self.cells = dict(parsed.values())
        """The same, but a cell such as %%time goes by the text below its magic."""
        self.has_lazy_annotations = False
        """Whether some of the code that was found needs the `__future__` import."""

    def source(self, value: Any, value_of: Callable[[str], object]) -> str | None:
        """Find the `def`, `class` or `lambda` that gives this value when it runs again.

        A decorated function must still be the value of its name, since a decorator may give any.
        """
        if isinstance(value, type) and value.__module__ == "__main__":
            return self._class_source(value)
        for function in itertools.filterfalse(scope_of, functions_in(value)):
            for node, text in self._definitions(function.__code__.co_name, {function.__code__}):
                is_decorated = getattr(node, "decorator_list", ())
                if value is (value_of(node.name) if is_decorated else function):
                    return text
        return None

    def _class_source(self, kind: type) -> str | None:
        """A class with no methods leaves no trace of its cell, so several sources may fit.

        If it has only attributes, any of them will do, since their values are replaced.
        """
        functions = (f for part in vars(kind).values() for f in functions_in(part))
        codes = {f.__code__ for f in functions if scope_of(f) == kind.__qualname__}
        members = {*vars(kind), *inspect.get_annotations(kind), *vars(kind).get("_member_map_", ())}
        is_latest = self._is_latest(kind.__name__, kind)
        fitting: dict[str, str] = {}
        for node, text in self._definitions(kind.__qualname__, codes):
            if isinstance(node, ast.ClassDef) and _declared(node) <= members:
                is_plain = not (node.bases or node.keywords or node.decorator_list)
                if codes or is_plain or (is_latest and not fitting and not node.col_offset):
                    return text
                fitting[ast.dump(node)] = text
        return fitting.popitem()[1] if len(fitting) == 1 else None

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

    def set_since(self, name: str, value: object) -> set[str]:
        """Name the variables that may have been set since this variable got this value."""
        is_latest = self._is_latest(name, value)
        # Any function may have been called since.
        names = {written for text in self._trees for written in facts.of_text(text).writes}
        if not is_latest:
            names.add(name)
        for text, tree in self._trees.items():
            used = facts.of_text(text)
            if used.names & _SETTING_BY_TEXT:
                lines = (string for string in used.strings if "\n" not in string)
                names.update(re.findall(r"\w+", " ".join(lines)))
            for statement in reversed(tree.body):
                # To run the cell of imports again changes nothing.
                imports = [node for node in in_scope([statement]) if isinstance(node, ast.alias)]
                bound = set(bound_names([statement]))
                names |= bound - {name, *bound_names(imports)}
                if name in bound and is_latest:
                    return names
        return names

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

    def _is_latest(self, name: str, value: object) -> bool:
        now = self._copy_of(self._namespace.get(name))
        return now is value or (type(now) is type(value) and not callable(now) and now == value)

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
                    compiled = (_compiled(body, flags) for body in ([node], tree.body))
                    is_same = any(made and codes <= made for made in compiled)
                    if is_same and all(code.co_firstlineno in numbers for code in codes):
                        margin = text.split("\n")[node.lineno - 1][: node.col_offset]
                        lines = source_text.shifted(text, margin=margin)
                        yield node, "\n".join(lines[first - 1 : node.end_lineno])


def functions_in(value: Any, depth: int = 3) -> Iterator[FunctionType]:
    """Give the notebook's function itself, or those that a decorator or a descriptor wraps."""
    within: list[Any] = []
    if isinstance(value, FunctionType):
        if value.__globals__.get("__name__") == "__main__":
            yield value
        within += closure_of(value)
    if callable(value) or hasattr(type(value), "__get__"):
        within += [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
    if depth and not isinstance(value, type):
        for part in within:
            yield from functions_in(part, depth - 1)


def closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def scope_of(function: FunctionType) -> str:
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


def _declared(node: ast.ClassDef) -> set[str]:
    """Name the members that a class statement is sure to give, apart from Python's own."""
    names = []
    for line in node.body:
        if isinstance(line, Definition):
            names.append(line.name)
        elif isinstance(line, ast.Assign):
            names += bound_names(line.targets)
    return {name for name in names if not name.startswith("__")}
