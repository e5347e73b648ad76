"""Turns a cell into a module's source with the same line numbers, and finds earlier cells' text."""

import ast
import contextlib
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType

from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import CELL_HEADER, Source

_HEADER = f"{CELL_HEADER}: generated from a notebook cell. This line stands for the magic's.\n"
_MAGICS_FLAGS = re.compile(r"^(\s*(-[nrp]\s*\d+|-\w+)\s)+")


@dataclass(frozen=True)
class CellModule:
    source: str
    tree: ast.Module
    flags: int
    """Compiler flags, for the notebook's `from __future__` imports."""

    @property
    def last_expression(self) -> int | None:
        """Its place in the source. It has none if a semicolon hides its value."""
        last = self.tree.body[-1]
        lines = self.source.encode().split(b"\n")
        after = lines[(last.end_lineno or 1) - 1][last.end_col_offset :]
        if not isinstance(last, ast.Expr) or after.lstrip().startswith(b";"):
            return None
        before = [*lines[: last.lineno - 1], lines[last.lineno - 1][: last.col_offset]]
        return len(b"\n".join(before).decode())


def generate(body: str, flags: int = 0, *, has_magic_line: bool = True) -> CellModule:
    header = _HEADER if has_magic_line else ""
    source = header + re.sub(r"\r\n?", "\n", body).rstrip() + "\n"
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks compile it too, and warn there.
            source = header + to_python(source.removeprefix(header))
            tree = ast.parse(source)
            compile(source, "<cell>", "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        raise UsageError(_describe(error, source)) from None
    except (ValueError, RecursionError, MemoryError) as error:  # The last two: nested too deeply.
        raise UsageError(
            f"The cell is not valid Python: {str(error) or 'it is too complex'}."
        ) from None
    if not tree.body:
        raise UsageError("The cell is empty. Put the code to run below the %%xla_spawn line.")
    return CellModule(source, tree, flags)


def without_header(source: str) -> str:
    """Give the lines of a generated module that the user has written."""
    return source.partition("\n")[2] if source.startswith(CELL_HEADER) else source


def leading_environment(tree: ast.Module) -> dict[str, str]:
    """Give the environment variables that a cell sets among its imports, and so for them."""
    variables = {}
    for statement in tree.body:
        match statement:
            case ast.Assign(
                [ast.Subscript(ast.Attribute(ast.Name("os"), "environ"), ast.Constant(str(key)))],
                ast.Constant(str(value)),
            ):
                variables[key] = value
            case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
                continue
            case _:
                break
    return variables


def to_python(text: str) -> str:
    """Rewrite IPython's own syntax as calls, leaving every statement on its line."""
    with contextlib.suppress(SyntaxError):
        ast.parse(text)
        return text
    from xla_magic.state.code import ipython_syntax

    return ipython_syntax.rewrite(text)


def code_in_magic(method: str, texts: list[str]) -> list[str]:
    """Give the Python that a call such as `get_ipython().run_line_magic("time", "f()")` runs."""
    sources = []
    if method.endswith("_magic") and texts and texts[0] in ("time", "timeit", "prun", "capture"):
        for text in texts[1:]:
            with contextlib.suppress(SyntaxError, ValueError):
                sources.append(to_python(_MAGICS_FLAGS.sub("", text).strip()))
    return sources


def _describe(error: SyntaxError, source: str) -> str:
    line = error.lineno or 1
    text = "".join(source.split("\n")[line - 1 : line])
    indent = len(text) - len(text.lstrip())
    caret = " " * max((error.offset or 1) - 1 - indent, 0) + "^"
    return (
        f"{type(error).__name__} at line {line} of the cell: {error.msg}\n"
        f"    {text.strip()}\n    {caret}"
    )


def sources_defining(definitions: Iterable[object]) -> dict[str, Source]:
    """Give the cells that define these functions and classes, by file name."""
    cached = list(linecache.cache)
    files = set()
    for definition in definitions:
        if isinstance(definition, FunctionType):
            files.add(definition.__code__.co_filename)
        elif isinstance(definition, type) and definition.__module__ == "__main__":
            pattern = re.compile(rf"^\s*class {re.escape(definition.__name__)}\b", re.MULTILINE)
            cells = filter(_is_cell, reversed(cached))
            files.add(next((name for name in cells if pattern.search(_text(name))), ""))
    return {name: Source(_label(name), _text(name)) for name in sorted(files) if _is_cell(name)}


def _is_cell(name: str) -> bool:
    """A cell has lines and no file. IPython 7 gives it a time of change all the same."""
    entry: tuple[object, ...] = linecache.cache.get(name, ())
    return len(entry) == 4 and not any(map(os.path.exists, (name, str(entry[3]))))


def _text(name: str) -> str:
    return "".join(linecache.getlines(name))


def _label(name: str) -> str:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    number = None
    if shell and hasattr(shell.compile, "_filename_map"):
        number = shell.compile._filename_map.get(name)
    elif shell:  # IPython 7 has only its history, which ends with the running cell.
        cells = [cell.strip() for cell in reversed(shell.history_manager.input_hist_parsed)]
        if _text(name).strip() in cells:
            number = shell.execution_count - cells.index(_text(name).strip())
    return f"cell In[{number}]" if number else "an earlier cell"
