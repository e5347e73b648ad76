"""Reads and edits pieces of the notebook's code, and leaves comments and layout as they are."""

import ast
import re
from collections.abc import Iterable, Iterator

from xla_magic.state.code import facts

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
TextEdits = dict[ast.expr | ast.stmt, str]
"""The text that takes each node's place. None of the nodes is within another."""
INDENT = "    "


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Give these and all within them, apart from the insides of functions and classes."""
    waiting = list(nodes)[::-1]
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, Definition | ast.Lambda):
            waiting += list(ast.iter_child_nodes(node))[::-1]


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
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


def edited(text: str, edits: TextEdits) -> str:
    lines = text.encode().split(b"\n")  # A column counts bytes.
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first = lines[node.lineno - 1]
        last = lines[(node.end_lineno or 0) - 1]
        margin = first.removesuffix(first.lstrip())
        new = edits[node].encode().replace(b"\n", b"\n" + margin)
        line = first[: node.col_offset] + new + last[node.end_col_offset :]
        lines[node.lineno - 1 : node.end_lineno] = [line]
    return b"\n".join(lines).decode()


def shifted(text: str, *, margin: str = "", indent: str = "") -> list[str]:
    """Give the lines with `indent` in place of `margin`. Those that begin within a string stay."""
    in_strings: set[int] = set()
    for node in ast.walk(facts.parsed(text)):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            in_strings.update(range(node.lineno, node.end_lineno or 0))
    lines = text.split("\n")
    for index in {*range(len(lines))} - in_strings:
        if lines[index].strip():
            lines[index] = indent + lines[index].removeprefix(margin)
    return lines


def named(definition: str, name: str) -> str:
    """Give a `def`, `class` or `lambda` this name."""
    if definition.startswith("lambda"):
        return f"{name} = {definition}"
    return re.sub(r"(?m)^((?:async +)?def|class)\s+\w+", rf"\1 {name}", definition, count=1)


def spells(text: str, node: ast.expr | ast.stmt) -> bool:
    """Say whether a text is this expression, however each is laid out."""
    return ast.dump(ast.parse(text, mode="eval").body) == ast.dump(node)


def as_function_body(cell: str) -> str:
    """Indent a cell, and rewrite what Python allows or understands only at the top level."""
    edits: TextEdits = {}
    for node in in_scope([facts.parsed(cell)]):
        match node:
            case ast.ImportFrom("__future__"):
                edits[node] = "pass"
            case ast.ImportFrom(module, [ast.alias("*")]):
                # The plain import is what tells spawn() that the ranks need this module.
                edits[node] = f'import {module} as _star; exec("{ast.unparse(node)}", globals())'
            case ast.AnnAssign(ast.Name() as target, simple=1):
                edits[target] = f"({target.id})"  # A global may be annotated only in this form.
            case ast.Call(ast.Name("locals" | "vars" | "dir" as called), []):
                edits[node] = "sorted(globals())" if called == "dir" else "globals()"
    return "\n".join(shifted(edited(cell, edits), indent=INDENT)).rstrip()
