"""Runs a generated module as a notebook would run its cell."""

from __future__ import annotations

import ast
import inspect
import subprocess
from types import CodeType
from typing import Any

from xla_magic.worker import context
from xla_magic.worker.context import Rank


def execute(rank: Rank, source: str) -> object:
    """Run the cell, and give the value of its last expression."""
    path, flags = rank.job.path, rank.job.flags
    rank.cells.add(path, rank.job.label, source)
    tree = ast.parse(source, path)
    last = tree.body[-1]
    if not isinstance(last, ast.Expr):
        return _run(rank, compile(tree, path, "exec", flags, dont_inherit=True))
    tree.body.pop()
    _run(rank, compile(tree, path, "exec", flags, dont_inherit=True))
    value = _run(rank, compile(ast.Expression(last.value), path, "eval", flags, dont_inherit=True))
    after = source.split("\n")[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :]
    return None if after.lstrip().startswith(b";") else value


def _run(rank: Rank, code: CodeType) -> object:
    result = eval(code, rank.unpickle_context.namespace)
    if not code.co_flags & inspect.CO_COROUTINE:
        return result
    import asyncio

    if "loop" not in rank.extras:
        rank.extras["loop"] = asyncio.new_event_loop()
    return rank.extras["loop"].run_until_complete(result)


def get_ipython() -> Any:
    """A shell on the rank's namespace, for `%time` and `!ls`. Made only when a cell needs it."""
    rank = context.current()
    if "shell" not in rank.extras:
        rank.extras["shell"] = _make_shell(rank)
    return rank.extras["shell"]


def _make_shell(rank: Rank) -> Any:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    base: Any = InteractiveShell

    class RankShell(base):  # type: ignore[misc]
        def init_sys_modules(self) -> None:
            """__main__ is in place already."""

        def init_builtins(self) -> None:
            import builtins

            before = vars(builtins).copy()
            super().init_builtins()
            vars(builtins).update(before)

        def init_virtualenv(self) -> None:
            """The notebook's import path is in place already."""

        def showtraceback(self, *_: Any, **__: Any) -> None:
            raise  # Some magics show an error and carry on, which would pass for success.

        def enable_matplotlib(self, gui: Any = None) -> Any:
            return "inline", "inline"

        def system(self, cmd: str) -> None:
            command = self.var_expand(cmd, depth=1)
            status = subprocess.call(command, shell=True, stdout=rank.output, stderr=rank.output)
            self.user_ns["_exit_code"] = status

    namespace = rank.unpickle_context.namespace
    before = dict(namespace)
    config = Config({"HistoryManager": {"enabled": False}})
    shell = RankShell(config=config, user_module=rank.module)
    namespace.update(before)
    return shell
