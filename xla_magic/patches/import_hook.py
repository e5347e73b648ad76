"""Calls back when a module has been imported."""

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

    What the callback raises comes out of the user's `import`. Gives a function that cancels it.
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
    watcher = next((finder for finder in sys.meta_path if isinstance(finder, _Watcher)), None)
    if watcher is None:
        sys.meta_path.insert(0, watcher := _Watcher())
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
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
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
        return spec
