"""Faults that a cell's text shows, and that would otherwise come out only at its end."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.options.flags import Options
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
_GIVEN_BY_RANKS = {"display", "get_ipython"}


def undefined_names(program: Program, defined: Collection[str]) -> Iterator[str]:
    """`defined` are the names that ranks have besides the notebook's and the cell's."""
    names = program.names
    if not program.cell or names.dynamic or "NameError" in {*names.reads, *names.deferred}:
        return
    known = {*program.namespace, *names.binds, *defined, *vars(builtins), *_GIVEN_BY_RANKS}
    lines: dict[str, int] = {}
    for node in _evaluated(program.cell.tree):
        if isinstance(node, ast.Name) and node.id in names.reads and node.id not in known:
            lines[node.id] = min(node.lineno, lines.get(node.id, node.lineno))
    for name in [name for name in sorted(lines, key=lines.__getitem__) if name[:2] != "__"][:3]:
        near = phrases.suggestion(name, known)
        where = f"`{name}` (line {lines[name]})"
        yield f"{where} is defined neither in the cell nor in the notebook.{near}"


def lost_results(program: Program, options: Options, world_size: int) -> Iterator[str]:
    if not program.cell or program.names.dynamic:
        return
    ranks = options.ranks or range(world_size)
    for flag, names, senders in (
        ("--out", options.out, ranks[:1]),
        ("--gather", options.gather, ranks),
    ):
        for name in names:
            is_inherited = options.keep or name in program.names.reads or name in options.in_
            tree = program.cell.tree
            without = [
                n for n in senders if not is_inherited and _is_skipped(tree, name, n, program)
            ]
            if without:
                yield (
                    f"{flag} {name} cannot come back, since the cell does not set it on "
                    f"{phrases.ranks(without)}. Set it on every rank."
                )
            elif reason := _last_word(tree, name, program.namespace):
                yield f"{flag} {name} cannot come back, since {reason}."


def _evaluated(tree: ast.AST) -> Iterator[ast.AST]:
    """All but annotations, which may never be."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        hints = getattr(node, "annotation", None), getattr(node, "returns", None)
        waiting += [child for child in ast.iter_child_nodes(node) if child not in hints]


def _sets(node: ast.AST, name: str) -> bool:
    """Whether there is anything within it that may bind the name."""
    return any(
        (isinstance(inner, ast.Name) and inner.id == name and isinstance(inner.ctx, ast.Store))
        or name in (getattr(inner, "name", None), getattr(inner, "asname", None))
        or (isinstance(inner, ast.Global) and name in inner.names)
        for inner in ast.walk(node)
    )


def _is_skipped(tree: ast.Module, name: str, rank: int, program: Program) -> bool:
    """Whether the name is set only in branches on `rank` that this rank does not take."""
    if "rank" in program.names.binds or not _sets(tree, name):
        return False
    waiting = list(tree.body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and (verdict := _on_rank(node.test, rank)) is not None:
            waiting += node.body if verdict else node.orelse
        elif _sets(node, name):
            return False
    return True


def _on_rank(test: ast.expr, rank: int) -> bool | None:
    """The value of a condition on `rank` alone."""
    nodes = list(ast.walk(test))
    allowed = (ast.Compare, ast.Constant, ast.Name, ast.Load, ast.cmpop, ast.UnaryOp, ast.Not)
    if {node.id for node in nodes if isinstance(node, ast.Name)} != {"rank"}:
        return None
    is_plain = all(
        isinstance(node, allowed) and type(getattr(node, "value", 0)) is int for node in nodes
    )
    has_in = any(isinstance(node, ast.In | ast.NotIn) for node in nodes)
    if not is_plain or has_in:
        return None
    return bool(eval(compile(ast.Expression(test), "", "eval"), {"rank": rank}))


def _last_word(tree: ast.Module, name: str, namespace: Mapping[str, Any]) -> str:
    """What is wrong with the last statement at the top of the cell that has to do with it."""
    if any(isinstance(node, ast.Global) and name in node.names for node in ast.walk(tree)):
        return ""
    for node in reversed(tree.body):
        match node:
            case ast.Delete(targets) if any(getattr(own, "id", "") == name for own in targets):
                return f"line {node.lineno} deletes it"
            case ast.Assign([ast.Name(target)], value) if target == name:
                what = _unpicklable(value, namespace)
                return what and f"line {node.lineno} makes it {what}, which cannot be pickled"
        if _sets(node, name):
            break
    return ""


def _unpicklable(value: ast.expr, namespace: Mapping[str, Any]) -> str:
    match value:
        case ast.GeneratorExp():
            return "a generator"
        case ast.Call(ast.Name("open"), [_, ast.Constant(str(mode)), *_]) if mode[:1] in ("w", "a"):
            return "" if "+" in mode else "an open file"
        case ast.Call(ast.Name(called)) if inspect.isgeneratorfunction(namespace.get(called)):
            return "a generator"
        case ast.Call(ast.Attribute(ast.Name(module), called)):
            is_standard = module in (
                "threading",
                "multiprocessing",
                "subprocess",
                "socket",
                "xla_magic",
            )
            return _UNPICKLABLE.get(called, "") if is_standard else ""
        case ast.Call(ast.Name(called)):
            home = str(getattr(namespace.get(called), "__module__", ""))
            is_known = home.startswith(
                ("threading", "_thread", "subprocess", "concurrent", "torch.utils")
            )
            return _UNPICKLABLE.get(called, "") if is_known else ""
    return ""
