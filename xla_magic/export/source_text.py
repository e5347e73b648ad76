"""Edits pieces of the notebook's code, and leaves their comments and layout as they are."""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xla_magic.state.code import cell_module
from xla_magic.state.code.names import analyse

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
TextEdits = dict[ast.expr | ast.stmt, str]
"""The text that takes each node's place."""
INDENT = "    "


@dataclass
class CellFunction:
    text: str
    hoisted: list[str] = field(default_factory=list)
    """Imports that Python allows only at the top level."""
    is_async: bool = False


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Give these and all within them, apart from the insides of functions and classes."""
    waiting = list(nodes)[::-1]
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, Definition | ast.Lambda):
            waiting += list(ast.iter_child_nodes(node))[::-1]


def first_line(node: ast.stmt | ast.expr) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def definition(text: str, node: Definition | ast.Lambda, edits: TextEdits, name: str) -> str:
    """Give a definition at the left margin, and under this name."""
    if isinstance(node, ast.Lambda):
        return f"{name} = {expression(text, node, edits)}"
    lines = _edited(text, edits)
    lines[node.lineno] = re.sub(r"(def|class)\s+\w+", rf"\1 {name}", lines[node.lineno], count=1)
    margin = lines[node.lineno][: node.col_offset]
    in_strings = _within_strings(node)
    return "\n".join(
        line if number in in_strings else line.removeprefix(margin)
        for number, line in lines.items()
        if first_line(node) <= number <= _end(node)[0]
    )


def expression(text: str, node: ast.expr, edits: TextEdits) -> str:
    last, end = _end(node)
    lines = [line for number, line in _edited(text, edits).items() if node.lineno <= number <= last]
    after = text.encode().split(b"\n")[last - 1][end:]
    source = "\n".join(lines).encode()[node.col_offset :].removesuffix(after).decode()
    return f"({source})" if "\n" in source else source


def cell_as_function(
    name: str, source: str, tree: ast.Module, edits: TextEdits, *, has_rank: bool
) -> CellFunction:
    """Make a function of a cell. What the cell sets is global, as it is in the ranks."""
    function = CellFunction("")
    edits = dict(edits)
    for node in in_scope(tree.body):
        match node:
            case ast.ImportFrom(module, [first, *_]) if module == "__future__" or first.name == "*":
                function.hoisted.append(ast.unparse(node))
                edits[node] = "pass"
            case ast.AnnAssign(ast.Name() as target, simple=1):
                edits[target] = f"({target.id})"  # A global may be annotated only in this form.
            case ast.Call(ast.Name("locals" | "vars" | "dir" as called), []):
                edits[node] = "sorted(globals())" if called == "dir" else "globals()"
            case ast.Await() | ast.AsyncFor() | ast.AsyncWith() | ast.comprehension(is_async=1):
                function.is_async = True
    binds = sorted(analyse(source).binds)
    keyword = "async def" if function.is_async else "def"
    parameter = "_rank" if has_rank or "rank" in binds else "rank"
    lines = [f"{keyword} {name}({parameter}):"]
    for row in textwrap.wrap(", ".join(binds), 72, break_long_words=False):
        lines.append(f"{INDENT}global {row.rstrip(',')}")
    if binds:
        lines.append("")
    in_strings = _within_strings(tree)
    header_lines = 0 if cell_module.without_header(source) == source else 1
    for number, line in list(_edited(source, edits).items())[header_lines:]:
        lines.append(line if number in in_strings else textwrap.indent(line, INDENT))
    function.text = "\n".join(lines).rstrip()
    return function


def _edited(text: str, edits: TextEdits) -> dict[int, str]:
    """Give the lines by their old numbers. An edit's own line breaks stay within one of them."""
    lines = dict(enumerate(text.encode().split(b"\n"), 1))  # A column counts bytes.
    for node in sorted(edits, key=_start, reverse=True):
        if any(other is not node and _contains(other, node) for other in edits):
            continue
        last, end = _end(node)
        line = lines[node.lineno]
        margin = line[: len(line) - len(line.lstrip())]
        new = edits[node].encode().replace(b"\n", b"\n" + margin)
        lines[node.lineno] = line[: node.col_offset] + new + lines[last][end:]
        for number in range(node.lineno + 1, last + 1):
            del lines[number]
    return {number: line.decode() for number, line in lines.items()}


def _start(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _contains(outer: ast.stmt | ast.expr, inner: ast.stmt | ast.expr) -> bool:
    return _start(outer) <= _start(inner) and _end(inner) <= _end(outer)


def _within_strings(tree: ast.AST) -> set[int]:
    """Give the lines that begin inside a string, where indenting would change its value."""
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant | ast.JoinedStr))
    return {line + 1 for node in strings for line in range(node.lineno, _end(node)[0])}
