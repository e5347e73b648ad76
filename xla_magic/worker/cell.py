"""Runs a generated module as a notebook would run its cell."""

import builtins
import functools
import inspect
import subprocess
from types import CodeType
from typing import Any

from xla_magic.protocol.ranks import Source
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook

_LAST_VALUE = "_xla_magic_last_value"


def execute(rank: RankContext, path: str, source: Source) -> object:
    """Run the cell, and give the value of its last expression."""
    rank.cells.add(path, source)
    try:
        rank.hooks.find(RankShell).run(_compile(path, source))
        return rank.namespace.get(_LAST_VALUE)
    finally:
        rank.namespace.pop(_LAST_VALUE, None)


def _compile(path: str, source: Source) -> CodeType:
    """Edit the text and not the tree, since Python compiles deeper nesting from text."""
    text = source.text
    start = source.last_expression
    if start is not None:
        text = f"{text[:start]}{_LAST_VALUE} = {text[start:]}"
    code: CodeType = compile(text, path, "exec", source.flags, dont_inherit=True)
    return code


def get_ipython() -> Any:
    return context.current().hooks.find(RankShell).ipython


class RankShell(Hook):
    """What a notebook has around its cells. Each part is made only when a cell needs it."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank

    def run(self, code: CodeType) -> None:
        result = eval(code, self._rank.namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            self._loop.run_until_complete(result)

    @functools.cached_property
    def ipython(self) -> Any:
        """The shell that runs `%time` and `!ls`."""
        return _make_shell(self._rank)

    @functools.cached_property
    def _loop(self) -> Any:
        """The event loop that runs a cell's `await`."""
        import asyncio

        return asyncio.new_event_loop()


def _make_shell(rank: RankContext) -> Any:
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

    namespace = rank.namespace
    before = dict(namespace)
    config = Config({"HistoryManager": {"enabled": False}})
    shell = RankShell(config=config, user_module=rank.module)
    namespace.update(before)
    return shell
