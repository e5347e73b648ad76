"""Runs a generated module as a notebook would run its cell."""

import builtins
import functools
import inspect
import subprocess
from typing import Any

from xla_magic.protocol.ranks import Source
from xla_magic.worker import context
from xla_magic.worker.context import RankContext

_LAST_VALUE = "_xla_magic_last_value"


def execute(rank: RankContext, path: str, source: Source) -> object:
    """Run the cell, and give the value of its last expression."""
    rank.cells.add(path, source)
    text = source.text
    start = source.last_expression
    if start is not None:  # Edit the text and not the tree: Python compiles deeper nesting so.
        text = f"{text[:start]}{_LAST_VALUE} = {text[start:]}"
    code = compile(text, path, "exec", source.flags, dont_inherit=True)
    try:
        result = eval(code, rank.namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            _event_loop(rank).run_until_complete(result)
        return rank.namespace.get(_LAST_VALUE)
    finally:
        rank.namespace.pop(_LAST_VALUE, None)


def get_ipython() -> Any:
    return _shell(context.current())


@functools.cache
def _event_loop(rank: RankContext) -> Any:
    """Make the rank's own loop, when a cell first has `await`."""
    import asyncio

    return asyncio.new_event_loop()


@functools.cache
def _shell(rank: RankContext) -> Any:
    """Make the rank's own shell, when a cell first has `%time` or `!ls`."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    base: Any = InteractiveShell

    class RankShell(base):  # type: ignore[misc]
        def init_sys_modules(self) -> None:
            """__main__ is in place already."""

        def init_builtins(self) -> None:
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

    before = dict(rank.namespace)
    config = Config({"HistoryManager": {"enabled": False}})
    shell = RankShell(config=config, user_module=rank.module)
    rank.namespace.update(before)
    return shell
