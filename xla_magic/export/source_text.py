"""Edits pieces of the notebook's code, and leaves their comments and layout as they are."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xla_magic.state.code.names import analyse

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Edits = dict[ast.expr | ast.stmt, str]
"""The text that takes each node's place."""
INDENT = "    "


@dataclass
class CellFunction:
    text: str
    hoisted: list[str] = field(default_factory=list)
    """Imports that Python allows only at the top level."""
    is_async: bool = False


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and all within them, apart from the insides of functions and classes."""
    waiting = list(nodes)[::-1]
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, Definition | ast.Lambda):
            waiting += list(ast.iter_child_nodes(node))[::-1]


def first_line(node: ast.stmt | ast.expr) -> int:
    return min(own.lineno for own in (node, *getattr(node, "decorator_list", ())))


def edited(text: str, edits: Edits) -> list[str]:
    """The lines, each where it was: an edit's own line breaks stay within one of them."""
    lines: list[bytes | None] = [*text.encode().split(b"\n")]
    for node in sorted(edits, key=lambda own: (own.lineno, own.col_offset), reverse=True):
        if any(own is not node and _contains(own, node) for own in edits):
            continue
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        start, end = lines[first] or b"", lines[last] or b""
        margin = start[: len(start) - len(start.lstrip())]
        new = edits[node].encode().replace(b"\n", b"\n" + margin)
        lines[first : last + 1] = [None] * (last + 1 - first)
        lines[first] = start[: node.col_offset] + new + end[node.end_col_offset :]
    return ["\0" if line is None else line.decode() for line in lines]


def definition(text: str, node: Definition, edits: Edits, name: str) -> str:
    """At the left margin, and under this name."""
    lines, strings = edited(text, edits), _within_strings(node)
    lines[node.lineno - 1] = re.sub(
        r"(def|class)\s+\w+", rf"\1 {name}", lines[node.lineno - 1], count=1
    )
    numbers = range(first_line(node), (node.end_lineno or 0) + 1)
    margin = lines[node.lineno - 1][: node.col_offset]
    return "\n".join(
        lines[number - 1] if number in strings else lines[number - 1].removeprefix(margin)
        for number in numbers
        if lines[number - 1] != "\0"
    )


def expression(text: str, node: ast.expr, edits: Edits) -> str:
    lines = edited(text, edits)
    end = text.encode().split(b"\n")[(node.end_lineno or 0) - 1][node.end_col_offset :]
    whole = "\n".join(own for own in lines[node.lineno - 1 : node.end_lineno] if own != "\0")
    own = whole.encode()[node.col_offset :].removesuffix(end).decode()
    return f"({own})" if "\n" in own else own


def cell_as_function(name: str, source: str, tree: ast.Module, edits: Edits) -> CellFunction:
    """What the cell sets is global, as it is in the ranks."""
    function, edits = CellFunction(""), dict(edits)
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
    binds, strings = sorted(analyse(source).binds), _within_strings(tree)
    lines = [
        line if number in strings or not line else INDENT + line.replace("\n", f"\n{INDENT}")
        for number, line in enumerate(edited(source, edits), 1)
        if number > 1 and line != "\0"
    ]
    head = f"{'async ' * function.is_async}def {name}({'_' * ('rank' in binds)}rank):"
    declarations = [f"{INDENT}global {', '.join(row)}" for row in _rows(binds)]
    function.text = "\n".join([head, *declarations, *[""] * bool(binds), *lines]).rstrip()
    return function


def _rows(names: list[str]) -> list[list[str]]:
    ends = itertools.accumulate(len(name) + 2 for name in names)
    rows = itertools.groupby(zip(names, ends, strict=True), lambda pair: pair[1] // 72)
    return [[name for name, _ in row] for _, row in rows]


def _contains(outer: ast.stmt | ast.expr, inner: ast.stmt | ast.expr) -> bool:
    starts = [(own.lineno, own.col_offset) for own in (outer, inner)]
    ends = [(own.end_lineno or 0, own.end_col_offset or 0) for own in (outer, inner)]
    return starts[0] <= starts[1] and ends[1] <= ends[0]


def _within_strings(tree: ast.AST) -> set[int]:
    """The lines that begin inside a string, where indenting would change its value."""
    strings = (own for own in ast.walk(tree) if isinstance(own, ast.Constant | ast.JoinedStr))
    return {line + 1 for own in strings for line in range(own.lineno, own.end_lineno or 0)}
