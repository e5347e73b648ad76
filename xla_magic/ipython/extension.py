"""What %load_ext and %unload_ext do."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import settings
from xla_magic.client import api, kept
from xla_magic.controller import event_loop, placement, prewarm
from xla_magic.controller.hosts import connections
from xla_magic.errors import UsageError
from xla_magic.ipython.kernel_guard import KernelGuard
from xla_magic.ipython.magics import FLAGS, XlaMagics
from xla_magic.options import CHOICES
from xla_magic.serialization.names import analyse

_undo = contextlib.ExitStack()


def load(shell: Any) -> None:
    takes_over = settings.TAKEOVER.get()
    with contextlib.suppress(
        UsageError
    ):  # Before the next cell's imports keep the event loop waiting.
        event_loop.wait(placement.warm_up(_libraries(shell.user_ns)))
    magics = XlaMagics(shell)
    shell.register_magics(magics)
    for kind, names in magics.magics.items():
        for name in names:
            _undo.callback(shell.magics_manager.magics[kind].pop, name, None)
    for magic in FLAGS:
        shell.set_hook("complete_command", _complete, str_key=magic)
        _undo.callback(shell.strdispatchers["complete_command"].strs.pop, magic, None)
    guard = _undo.enter_context(contextlib.closing(KernelGuard())) if takes_over else None
    after_cell = functools.partial(_after_cell, shell, guard)
    shell.events.register("post_run_cell", after_cell)
    _undo.callback(shell.events.unregister, "post_run_cell", after_cell)


def unload(shell: Any) -> None:
    api.stop()
    _undo.close()
    event_loop.call(prewarm.drop)
    event_loop.call(connections.close)


def _after_cell(shell: Any, guard: KernelGuard | None, result: Any) -> None:
    source = getattr(getattr(result, "info", None), "raw_cell", None) or ""
    is_ours = source.lstrip().startswith(("%%xla_spawn", "%xla_"))
    if guard:
        guard.after_cell(is_ours=is_ours)
    if is_ours:
        return
    if kept.current and result and result.success:
        with contextlib.suppress(SyntaxError, ValueError):
            kept.current.sync_state.rebound(analyse(ast.parse(shell.transform_cell(source))).sure)
    event_loop.submit(placement.warm_up(_libraries(shell.user_ns)))


def _libraries(namespace: dict[str, Any]) -> set[str]:
    """The modules that the notebook has imported, or imported something from."""

    def names() -> Iterator[object]:
        for name, value in list(namespace.items()):
            if name in ("get_ipython", "open") or name.startswith("_"):
                continue
            if issubclass(type(value), ModuleType):
                yield object.__getattribute__(value, "__dict__").get("__name__")
            elif issubclass(type(value), type | FunctionType):
                yield getattr(value, "__module__", None)

    return {name for name in names() if isinstance(name, str)}


def _complete(shell: Any, event: Any) -> list[str]:
    before = event.text_until_cursor.removesuffix(event.symbol).split()
    flag = before[-1].removeprefix("--").rstrip("=") if before else ""
    if flag in (*CHOICES, "hosts") and not event.symbol.startswith("-"):
        return list(CHOICES.get(flag, ("auto", "local", "ray", "gcloud:")))
    if flag in ("out", "gather", "in", "skip") and not event.symbol.startswith("-"):
        return [name for name in shell.user_ns if name not in shell.user_ns_hidden]
    return [f"--{name}" for name in FLAGS.get(event.command, ())]
