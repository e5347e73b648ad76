"""Faults that a cell's text shows, and that would otherwise come out only at its end."""

import ast
import builtins
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.checks import mistakes
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Notice
from xla_magic.state.code.program import Program

_UNPICKLABLE = {
    "Lock": "a lock",
    "RLock": "a lock",
    "Thread": "a thread",
    "Pool": "a pool of processes",
    "ThreadPoolExecutor": "a pool of threads",
    "Popen": "a process",
    "socket": "a socket",
    "SummaryWriter": "a writer with a thread",
    "Checkpoint": "a Checkpoint",
}
_MODULES = ("threading", "multiprocessing", "subprocess", "socket", "xla_magic")
"""In these, a call such as `threading.Lock()` means one of the above."""
_HOMES = ("threading", "_thread", "subprocess", "concurrent", "torch.utils")
"""So does a plain `Lock()` that was imported from one of these."""
_GIVEN_BY_RANKS = {"display", "get_ipython"}


def undefined_names(program: Program, defined: Collection[str]) -> Iterator[Notice]:
    """Warn of the first three names that nothing defines. The ranks have `defined` already."""
    names = program.names
    if not program.cell or names.dynamic or "NameError" in {*names.reads, *names.deferred}:
        return
    known = {*program.namespace, *names.binds, *defined, *vars(builtins), *_GIVEN_BY_RANKS}
    lines: dict[str, int] = {}
    for node in _evaluated(program.cell.tree):
        if isinstance(node, ast.Name) and node.id in names.reads and node.id not in known:
            lines[node.id] = min(node.lineno, lines.get(node.id, node.lineno))
    missing = [name for name in lines if not name.startswith("__")]
    for name in sorted(missing, key=lines.__getitem__)[:3]:
        suggestion = phrases.suggestion(name, known)
        yield mistakes.UNDEFINED_NAME.warning(name=name, line=lines[name], suggestion=suggestion)


def lost_results(program: Program, options: Options, world_size: int) -> Iterator[Notice]:
    if not program.cell or program.names.dynamic:
        return
    tree = program.cell.tree
    ranks = options.ranks or range(world_size)
    asked = [("--out", name, ranks[:1]) for name in options.out]
    asked += [("--gather", name, ranks) for name in options.gather]
    for flag, name, senders in asked:
        is_inherited = options.keep or name in program.names.reads or name in options.in_
        without = []
        if not is_inherited and "rank" not in program.names.binds and _sets(tree, name):
            without = [rank for rank in senders if _is_skipped(tree, name, rank)]
        if without:
            unset = phrases.ranks(without)
            yield mistakes.RESULT_NOT_SET.warning(flag=flag, name=name, ranks=unset)
        elif warning := _check_last_statement(tree, flag, name, program.namespace):
            yield warning


def _evaluated(tree: ast.AST) -> Iterator[ast.AST]:
    """Give all nodes but annotations, which may never be evaluated."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        hints = getattr(node, "annotation", None), getattr(node, "returns", None)
        waiting += [child for child in ast.iter_child_nodes(node) if child not in hints]


def _sets(node: ast.AST, name: str) -> bool:
    """Say whether anything within the node may bind the name."""
    return any(
        (isinstance(inner, ast.Name) and inner.id == name and isinstance(inner.ctx, ast.Store))
        or name in (getattr(inner, "name", None), getattr(inner, "asname", None))
        or (isinstance(inner, ast.Global) and name in inner.names)
        for inner in ast.walk(node)
    )


def _is_skipped(tree: ast.Module, name: str, rank: int) -> bool:
    """Say whether the name is set only in branches on `rank` that this rank does not take."""
    waiting = list(tree.body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and _is_on_rank_alone(node.test):
            is_taken = eval(compile(ast.Expression(node.test), "", "eval"), {"rank": rank})
            waiting += node.body if is_taken else node.orelse
        elif _sets(node, name):
            return False
    return True


def _is_on_rank_alone(test: ast.expr) -> bool:
    """Say whether a condition only compares `rank` with whole numbers, so it is safe to run."""
    for node in ast.walk(test):
        match node:
            case ast.In() | ast.NotIn():
                return False
            case ast.Name("rank") | ast.Constant(int()) | ast.Load():
                pass
            case ast.Compare() | ast.cmpop() | ast.UnaryOp() | ast.Not():
                pass
            case _:
                return False
    return any(isinstance(node, ast.Name) for node in ast.walk(test))


def _check_last_statement(
    tree: ast.Module, flag: str, name: str, namespace: Mapping[str, Any]
) -> Notice | None:
    """Warn if the cell's last word on a result deletes it, or makes it impossible to pickle."""
    if any(isinstance(node, ast.Global) and name in node.names for node in ast.walk(tree)):
        return None
    for node in reversed(tree.body):
        values = {"flag": flag, "name": name, "line": node.lineno}
        match node:
            case ast.Delete(targets) if name in [getattr(target, "id", "") for target in targets]:
                return mistakes.RESULT_DELETED.warning(**values)
            case ast.Assign([ast.Name(target)], value) if target == name:
                what = _unpicklable(value, namespace)
                return mistakes.RESULT_UNPICKLABLE.warning(what=what, **values) if what else None
        if _sets(node, name):
            break
    return None


def _unpicklable(value: ast.expr, namespace: Mapping[str, Any]) -> str:
    """Say what the expression makes, such as "a lock", if that is known not to pickle."""
    match value:
        case ast.GeneratorExp():
            return "a generator"
        case ast.Call(ast.Name("open"), [_, ast.Constant(str(mode)), *_]) if mode[:1] in ("w", "a"):
            return "" if "+" in mode else "an open file"
        case ast.Call(ast.Name(called)) if inspect.isgeneratorfunction(namespace.get(called)):
            return "a generator"
        case ast.Call(ast.Attribute(ast.Name(module), called)) if module in _MODULES:
            return _UNPICKLABLE.get(called, "")
        case ast.Call(ast.Name(called)):
            if str(getattr(namespace.get(called), "__module__", "")).startswith(_HOMES):
                return _UNPICKLABLE.get(called, "")
    return ""
