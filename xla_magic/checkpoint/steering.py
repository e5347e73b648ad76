"""Finds the counters that steer a loop: those that it computes with, and does not only report.

    def set_rate():
        optimizer.param_groups[0]["lr"] = 0.1 / step

    for batch in checkpoint.loop(loader):
        step += 1
        seen += len(batch)
        set_rate()
        print(seen)

Here `step` steers, and `seen` does not. A *helper* is a function of the user's that the loop may
call, as `set_rate` is. Bytecode, which `frames` reads, has no statements. So what a read is for
comes from the source, and no counter is found in code that has none.
"""

import ast
import linecache
import re
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any

from xla_magic import origins
from xla_magic.checkpoint import frames
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.walk import Walk

_REPORTING = re.compile("print|master_print|log|info|write|add_scalar|set_postfix|append|save")
"""The names of functions through which a counter cannot change the training."""
_MOST_PARTS = 100
_MOST_OBJECTS = 20_000


def of_loop(frame: FrameType) -> tuple[set[str], set[str]]:
    """Read the `for` statement that this frame begins, with the loops around it and their helpers.

    Give the variables that they use, and those of them that steer. Only what this loop itself
    changes counts as steering, since the code around it runs again when it resumes.
    """
    used = frames.used_by_loop(frame)  # It lacks what only a comprehension or a lambda reads.
    changed = frames.set_by_loop(frame)
    steering = set()
    if loops := [node for node in _nodes(frame.f_code) if _is_loop_around(frame.f_lineno, node)]:
        used |= _names(loops[0].body) - _names(loops[0].body, ast.Store)
        steering = _steering(loops[0])
        for code, shared in _helpers(_names(loops[-1].body), frame).items():
            changed |= frames.updated_by(code) & shared
    for code, shared in _helpers(used, frame).items():
        used |= shared
        if shared & changed:  # Parsing is slow.
            for node in _nodes(code):
                if _is_source_of(code, node):
                    steering |= _steering(node) & shared
    return used, steering & changed


def _nodes(code: CodeType) -> Iterable[Any]:
    """Give the nodes of the cell or the file that has this code, outer ones first."""
    try:
        return ast.walk(facts.parsed("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:  # The file has been edited since.
        return ()


def _is_loop_around(line: int, node: Any) -> bool:
    return type(node) in (ast.For, ast.While) and node.lineno <= line <= node.end_lineno


def _is_source_of(code: CodeType, node: Any) -> bool:
    first = [*getattr(node, "decorator_list", ()), node][0]
    return type(node) in (ast.FunctionDef, ast.Lambda) and first.lineno == code.co_firstlineno


def _helpers(names: set[str], frame: FrameType) -> dict[CodeType, set[str]]:
    """Find the helpers that these names lead to, each with the frame's variables that it uses."""
    caller = frame.f_code
    helpers = {}
    roots = map(frames.variables(frame).get, names)
    for value in Walk(roots, _parts, enters=_may_lead_to_helper, limit=_MOST_OBJECTS):
        if type(value) is FunctionType and value.__globals__ is frame.f_globals:
            code = value.__code__
            in_globals = facts.of_code(code).reads - {*caller.co_varnames, *caller.co_cellvars}
            in_closure = {*code.co_freevars} & {*caller.co_cellvars, *caller.co_freevars}
            helpers[code] = in_globals | in_closure
    return helpers


def _may_lead_to_helper(value: Any) -> bool:
    if type(value) is FunctionType:  # Even a library's may be a decorator that holds the user's.
        return value.__name__ != "__init__"  # It ran before the loop, for objects that exist.
    return kinds.can_change(value)


def _parts(value: Any) -> list[object]:
    held = parts.read(value, is_passive=True).flat()[:_MOST_PARTS]
    if type(value) is FunctionType and origins.is_users_definition(value):
        held += map(value.__globals__.get, facts.of_code(value.__code__).reads)
    return held


def _names(statements: list[ast.stmt], use: type = ast.Load) -> set[str]:
    nodes = ast.walk(ast.Module(statements, []))
    return {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is use}


def _steering(tree: ast.AST) -> set[str]:
    """Name what these statements read, apart from a variable that they only update or report."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign(value=value) | ast.AugAssign(value=value) | ast.Expr(value):
                names |= _computed_with(value) - _names([node], ast.Store)
            case ast.While(value) | ast.Lambda(body=value) | ast.Return(ast.expr() as value):
                names |= _computed_with(value)
            case ast.If(test) if any(_changes_course(part, tree) for part in ast.walk(node)):
                names |= _computed_with(test)
    return names


def _changes_course(node: ast.AST, within: ast.AST) -> bool:
    if isinstance(node, ast.Return) and not node.value and isinstance(within, ast.FunctionDef):
        return any(map(_is_step, ast.walk(within)))  # Else it may only skip a report.
    return _is_step(node) or isinstance(node, ast.Break | ast.Continue | ast.Return)


def _is_step(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr.endswith("step")


def _computed_with(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    if _REPORTING.fullmatch(called.rpartition(".")[2]) or isinstance(node, ast.JoinedStr):
        return set()
    return set().union(*map(_computed_with, ast.iter_child_nodes(node)))
