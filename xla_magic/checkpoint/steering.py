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
comes from the source, and code without source steers by nothing.
"""

import ast
import gc
import linecache
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.checkpoint import frames
from xla_magic.state.code import facts
from xla_magic.state.edits.walk import Walk

_REPORTING = ("print", "log", "info", "write", "add_scalar", "set_postfix", "append", "save")
"""The names of functions through which a counter cannot change the training."""
_HOLDERS = ("builtins", "collections", "functools", "torch")
"""The packages whose objects may call a helper, as a model or a LambdaLR does."""
_MOST_PARTS = 100
_MOST_OBJECTS = 20_000


class Uses(NamedTuple):
    names: set[str]
    """All variables that the loop, the loops around it and their helpers use."""
    counters: set[str]
    """Those that steer, and that the loop itself changes. The code around it runs again."""


def of_loop(frame: FrameType) -> Uses:
    """Read the `for` statement that this frame is beginning."""
    variables = frames.variables(frame)
    names = frames.used_by_loop(frame)
    changed = frames.set_by_loop(frame)
    steering = set()
    if loops := [node for node in _nodes(frame.f_code) if _is_loop_around(frame.f_lineno, node)]:
        names |= _names_in_body(loops[0])
        steering = _steering(loops[0])
        for helper in _helpers(_names_in_body(loops[-1]), variables):
            changed |= frames.counted_on(helper.__code__) & _shared(helper, frame)
    for helper in _helpers(names, variables):
        shared = _shared(helper, frame)
        names |= shared
        if shared & changed:
            for node in _nodes(helper.__code__):
                if _is_source_of(helper.__code__, node):
                    steering |= _steering(node) & shared
    return Uses(names, steering & changed)


def _nodes(code: CodeType) -> Iterable[ast.AST]:
    """Give the nodes of the cell or the file that has this code, outer ones first."""
    try:
        return ast.walk(facts.parsed("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:  # The file has been edited since.
        return ()


def _is_loop_around(line: int, node: ast.AST) -> bool:
    if not isinstance(node, (ast.For, ast.While)):
        return False
    return node.lineno <= line <= (node.end_lineno or 0)


def _is_source_of(code: CodeType, node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef):
        return code.co_firstlineno == [*node.decorator_list, node][0].lineno
    return isinstance(node, ast.Lambda) and code.co_firstlineno == node.lineno


def _helpers(names: set[str], variables: dict[str, Any]) -> list[FunctionType]:
    """Find the user's functions that these variables lead to. This runs none of their code."""
    roots = map(variables.get, names)
    walk = Walk(roots, _parts, enters=_may_call, limit=_MOST_OBJECTS)
    functions = [value for value in walk if type(value) is FunctionType]
    return list(filter(origins.is_users_definition, functions))


def _may_call(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return origins.is_users_definition(value)  # type: ignore[arg-type]
    if kind in (ModuleType, FrameType) or not gc.is_tracked(value):
        return False
    return str(kind.__module__).partition(".")[0] in _HOLDERS or origins.is_users_definition(kind)


def _parts(value: object) -> list[object]:
    if type(value) is not FunctionType:
        return gc.get_referents(value)[:_MOST_PARTS]
    parts: list[object] = [value.__closure__]  # A decorator has its function there.
    if origins.is_users_definition(value):
        parts += map(value.__globals__.get, facts.of_code(value.__code__).reads)
    return parts


def _shared(helper: FunctionType, frame: FrameType) -> set[str]:
    """Name the variables of this frame that the helper uses."""
    own = frame.f_code
    shared = set(helper.__code__.co_freevars) & {*own.co_cellvars, *own.co_freevars}
    if helper.__globals__ is frame.f_globals:
        shared |= facts.of_code(helper.__code__).reads - {*own.co_varnames, *own.co_cellvars}
    return shared


def _names_in_body(loop: Any) -> set[str]:
    nodes = ast.walk(ast.Module(loop.body, []))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _steering(tree: ast.AST) -> set[str]:
    """Name what these statements read, apart from what they only count on, or only report."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value):
                updated = {target.id for target in targets if isinstance(target, ast.Name)}
                names |= _computed_with(value) - updated
            case ast.AugAssign(value=value) | ast.Expr(value) | ast.Return(ast.expr() as value):
                names |= _computed_with(value)
            case ast.While(value) | ast.Lambda(body=value):
                names |= _computed_with(value)
            case ast.If(test) if any(map(_changes_course, ast.walk(node))):
                names |= _computed_with(test)
    return names


def _changes_course(node: ast.AST) -> bool:
    is_step = isinstance(node, ast.Attribute) and node.attr.endswith("step")
    return is_step or isinstance(node, ast.Break | ast.Continue | ast.Return)


def _computed_with(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    if called.rpartition(".")[2] in _REPORTING or isinstance(node, ast.JoinedStr):
        return set()
    return set().union(*map(_computed_with, ast.iter_child_nodes(node)))
