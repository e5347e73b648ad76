"""What %load_ext and %unload_ext do, and what happens after each cell."""

import ast
import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xla_magic import api, settings
from xla_magic.backends import registry
from xla_magic.backends.backend import Kernel
from xla_magic.client import session
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.ipython.auto import AutoMagics
from xla_magic.ipython.magics import FLAGS, XlaMagics, complete
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.ranks import PatchFailed


class Extension:
    def __init__(self, shell: Any) -> None:
        takes_over = settings.TAKEOVER.get(os.environ)
        self._shell = shell
        self._undo = contextlib.ExitStack()
        with suppress(UsageError):  # Before the next cell's imports keep the event loop waiting.
            session.current().warm_up(_libraries(shell.user_ns), wait=True)
        self.auto = AutoMagics(shell)
        self.auto.install(self._undo)
        for magics in (XlaMagics(shell), self.auto):
            shell.register_magics(magics)
            for kind, names in magics.magics.items():
                for name in names:
                    self._undo.callback(shell.magics_manager.magics[kind].pop, name, None)
        for magic in FLAGS:
            shell.set_hook("complete_command", complete, str_key=magic)
            self._undo.callback(shell.strdispatchers["complete_command"].strs.pop, magic, None)
        patcher = self._undo.enter_context(contextlib.closing(Patcher()))
        patcher.on_failure = _tell_of_failure
        self._kernel = Kernel(patcher, api.spawn, _warn)
        if takes_over:
            for backend in registry.BACKENDS:
                backend.guard_kernel(self._kernel)
        self._follow_notebook(patcher)
        for package in ("torch", *(backend.package for backend in registry.BACKENDS)):
            patcher.around_import(package, _without_collections)
        shell.events.register("post_run_cell", self._after_cell)
        self._undo.callback(shell.events.unregister, "post_run_cell", self._after_cell)

    def close(self) -> None:
        session.current().close()
        self._undo.close()

    def _follow_notebook(self, patcher: Patcher) -> None:
        """Note the user's modules as they are imported, and read statements for kept ranks."""
        current = session.current()
        current.imports.log.start()
        current.imports.log.packages()
        self._undo.callback(current.imports.log.close)
        patcher.apply(catalog.NOTEBOOK_WRITES, self._follow_statements)
        current.watched = self._shell.user_ns
        self._undo.callback(setattr, current, "watched", None)

    def _follow_statements(self, editor: Editor) -> None:
        """IPython has no event for each statement. It runs a cell's nodes in order, one by one."""
        cells: list[Iterator[ast.stmt]] = []

        async def run_cell(
            original: Original, shell: Any, nodelist: Any, *args: Any, **kwargs: Any
        ) -> Any:
            nodes = iter(list(nodelist))
            cells.append(nodes)
            try:
                return await original(shell, nodelist, *args, **kwargs)
            finally:
                cells.remove(nodes)

        async def run_statement(
            original: Original, shell: Any, code_obj: CodeType, *args: Any, **kwargs: Any
        ) -> Any:
            node = next(cells[-1], None) if cells and shell is self._shell else None
            if node is None:
                return await original(shell, code_obj, *args, **kwargs)
            with session.current().statements.running(node, code_obj) as statement:
                statement.has_failed = await original(shell, code_obj, *args, **kwargs)
                return statement.has_failed

        editor.wrap("InteractiveShell.run_ast_nodes", run_cell)
        editor.wrap("InteractiveShell.run_code", run_statement)

    def _after_cell(self, result: Any) -> None:
        source = getattr(getattr(result, "info", None), "raw_cell", None) or ""
        is_ours = source.lstrip().startswith(("%%xla_spawn", "%xla_")) or self.auto.has_launched
        for callback in self._kernel.after_cell:
            callback(is_ours)
        if is_ours:
            return
        with suppress(UsageError):  # The next run meets the same fault, and reports it.
            session.current().warm_up(_libraries(self._shell.user_ns))
        session.current().imports.catch_up(self._shell.user_ns)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Collecting garbage takes a fifth of the time of importing torch, and finds next to none.

    The fork server imports torch at the same time, and this makes up for the slowdown by that.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.collect(1)  # The new objects would else be searched once for each young generation.


def _tell_of_failure(failure: PatchFailed) -> None:
    told = session.current().resources.failed_patches
    if failure not in told:
        told.append(failure)
        _warn(failure.text)


def _warn(text: str) -> None:
    print(f"xla_magic: {text}", file=sys.stderr)


def _libraries(namespace: dict[str, Any]) -> set[str]:
    """Name the modules that the notebook has imported, or imported something from."""
    modules = []
    for name, value in list(namespace.items()):
        if name in ("get_ipython", "open") or name.startswith("_"):
            continue
        if issubclass(type(value), ModuleType):
            modules.append(object.__getattribute__(value, "__dict__").get("__name__"))
        elif issubclass(type(value), type | FunctionType):
            modules.append(getattr(value, "__module__", None))
    return {module for module in modules if isinstance(module, str)}
