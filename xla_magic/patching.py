"""Adapting other libraries: wrap one of their functions, once the user has imported them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Undo = Callable[[], None]
Original = Callable[..., Any]


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], Undo]:
    """Decorator: route `owner.name(...)` to `replacement(original, ...)`. Gives back an undo."""

    def install(replacement: Callable[..., Any]) -> Undo:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        return lambda: setattr(owner, name, original)

    return install


def replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def when_imported(name: str, callback: Callable[[Any], object]) -> Undo:
    """Call `callback(module)` right after the module is imported, or now if it already is."""
    if name in sys.modules:
        callback(sys.modules[name])
        return lambda: None
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.callbacks.setdefault(name, []).append(callback)

    def cancel() -> None:
        with contextlib.suppress(KeyError, ValueError):
            _watcher.callbacks[name].remove(callback)

    return cancel


class _ImportWatcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.callbacks.get(name):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec

        @wrap(spec.loader, "exec_module")
        def unwrap(execute: Original, module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A zip file's loader serves many modules.
                unwrap()
                for callback in self.callbacks.pop(name, []):
                    callback(module)

        return spec


_watcher = _ImportWatcher()
