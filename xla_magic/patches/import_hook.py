"""Runs our code right after a module is imported, or around its import.

A finder at the front of sys.meta_path lets the other finders find the module, and wraps its
loader's `exec_module`. It is there only while something waits for an import.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surrounding = Callable[[], contextlib.AbstractContextManager[object]]


def when_imported(name: str, callback: Callable[[Any], object]) -> Callable[[], None]:
    """Call `callback(module)` right after the module is imported, or now if it already is.

    Return a function that cancels this. What the callback raises comes out of the user's `import`.
    """
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
        return lambda: None
    return _add(_watcher().callbacks.setdefault(name, []), callback)


def around_import(name: str, context: Surrounding) -> Callable[[], None]:
    """Run the module's own code inside `context()`, if it has yet to be imported."""
    return _add(_watcher().contexts.setdefault(name, []), context)


def _add(waiting: list[Any], entry: object) -> Callable[[], None]:
    waiting.append(entry)
    watcher = _watcher()

    def cancel() -> None:
        if entry in waiting:
            waiting.remove(entry)
        is_idle = not any([*watcher.callbacks.values(), *watcher.contexts.values()])
        if is_idle and watcher in sys.meta_path:
            sys.meta_path.remove(watcher)

    return cancel


def _watcher() -> _Watcher:
    for finder in sys.meta_path:
        if isinstance(finder, _Watcher):
            return finder
    watcher = _Watcher()
    sys.meta_path.insert(0, watcher)
    return watcher


class _Watcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}
        self.contexts: dict[str, list[Surrounding]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (self.callbacks.get(name) or self.contexts.get(name)):
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec:
                if spec.loader:
                    self._wrap_loader(spec.loader, name)
                return spec
        return None

    def _wrap_loader(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            with contextlib.ExitStack() as stack:
                for context in self.contexts.get(module.__name__, ()):
                    stack.enter_context(context())
                execute(module)
            if module.__name__ == name:  # A zip file's loader serves many modules.
                loader.exec_module = execute
                for callback in self.callbacks.pop(name, []):
                    callback(module)

        loader.exec_module = execute_and_call_back
