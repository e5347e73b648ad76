"""Applies declared patches. One that does not fit changes nothing, and is reported."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from xla_magic import diagnostics, phrases
from xla_magic.patches.import_hook import Surrounding, around_import, when_imported
from xla_magic.patches.patch import Patch, resolve
from xla_magic.protocol.ranks import PatchFailed

Original = Callable[..., Any]
Replacement = Callable[..., Any]
"""Takes the original function, and then the call's arguments."""


class Editor:
    """Changes one module, within what its patch has declared."""

    def __init__(self, patch: Patch, module: Any, undo: contextlib.ExitStack) -> None:
        self.module = module
        self._patch, self._undo = patch, undo

    def wrap(self, path: str, replacement: Replacement) -> None:
        """Route calls of the target to `replacement(original, ...)`."""
        original = resolve(self.module, path)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        within, _, name = path.rpartition(".")
        stored = inspect.getattr_static(resolve(self.module, within), name, None)
        self.replace(path, staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper)

    def replace(self, path: str, value: object) -> None:
        if not self._patch.covers(self.module, path):
            raise LookupError(f"The patch does not declare {path}.")
        within, _, name = path.rpartition(".")
        owner = resolve(self.module, within)
        try:
            undo = functools.partial(setattr, owner, name, inspect.getattr_static(owner, name))
        except AttributeError:
            undo = functools.partial(delattr, owner, name)
        setattr(owner, name, value)
        self._undo.callback(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        """For a change that is not one of an attribute."""
        self._undo.callback(undo)


class Patcher:
    def __init__(self) -> None:
        self.failures: list[PatchFailed] = []
        self.on_failure: Callable[[PatchFailed], object] = lambda failure: None
        self._undo = contextlib.ExitStack()

    def apply(self, patch: Patch, edit: Callable[[Editor], object]) -> None:
        """Call `edit` for each of the patch's modules, once that is imported and found to fit."""
        for name in patch.modules:
            self._undo.callback(when_imported(name, functools.partial(self._edit, patch, edit)))

    def wrap(self, patch: Patch, replacement: Replacement) -> None:
        def wrap_each(editor: Editor) -> None:
            for path in patch.targets:
                editor.wrap(path, replacement)

        self.apply(patch, wrap_each)

    def replace(self, patch: Patch, value: object) -> None:
        def replace_each(editor: Editor) -> None:
            for path in (*patch.targets, *patch.adds):
                editor.replace(path, value)

        self.apply(patch, replace_each)

    def around_import(self, name: str, context: Surrounding) -> None:
        self._undo.callback(around_import(name, context))

    def close(self) -> None:
        """Put everything back."""
        self._undo.close()

    def _edit(self, patch: Patch, edit: Callable[[Editor], object], module: Any) -> None:
        try:
            if not patch.only_if(module):
                return
            if missing := patch.missing(module):
                self._fail(patch, f"{module.__name__} has no {phrases.listed(missing[:3], 'or')}")
                return
            with contextlib.ExitStack() as undo:
                edit(Editor(patch, module, undo))
                self._undo.enter_context(undo.pop_all())
        except Exception as error:  # This runs inside the user's `import`.
            diagnostics.note_error(error)
            self._fail(patch, f"changing {module.__name__} raised {type(error).__name__}")

    def _fail(self, patch: Patch, reason: str) -> None:
        library = patch.library
        package = sys.modules.get(patch.modules[0].partition(".")[0])
        has = f"{library.name} {getattr(package, '__version__', '')}".strip()
        failure = PatchFailed(
            f"With this {has}, xla_magic cannot {patch.purpose}: {reason}. That works with "
            f"{library.name} {library.versions()}. Install such a version, or upgrade xla_magic.",
            patch.is_required,
        )
        self.failures.append(failure)
        self.on_failure(failure)
