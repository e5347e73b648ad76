"""Applies declared patches. One that does not fit changes nothing, and is reported."""

import contextlib
import functools
import importlib.metadata
import inspect
import sys
from collections.abc import Callable
from typing import Any

from xla_magic import diagnostics, phrases
from xla_magic.patches.import_hook import Surrounding, around_import, when_imported
from xla_magic.patches.patch import Library, Patch, SignatureError, check_signature, resolve
from xla_magic.protocol.ranks import PatchFailed

Original = Callable[..., Any]
Replacement = Callable[..., Any]
"""A replacement takes the original function, and then the call's arguments."""


class Editor:
    """Changes one module, within what its patch has declared."""

    def __init__(self, patch: Patch, module: Any, undo: contextlib.ExitStack) -> None:
        self.module = module
        self._patch = patch
        self._undo = undo

    def wrap(self, path: str, replacement: Replacement) -> None:
        """Route calls of the target to `replacement(original, ...)`."""
        original = resolve(self.module, path)
        check_signature(path, original, replacement, skipped=1)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        within, _, name = path.rpartition(".")
        stored = inspect.getattr_static(resolve(self.module, within), name, None)
        self._set(path, staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper)

    def wrap_all(self, replacement: Replacement) -> None:
        for path in self._patch.targets:
            self.wrap(path, replacement)

    def replace(self, path: str, value: object) -> None:
        function = value.__func__ if isinstance(value, staticmethod) else value
        check_signature(path, resolve(self.module, path), function)
        self._set(path, value)

    def on_undo(self, undo: Callable[[], object]) -> None:
        """Register how to undo a change that was not made with `wrap` or `replace`."""
        self._undo.callback(undo)

    def _set(self, path: str, value: object) -> None:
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


class Patcher:
    def __init__(self) -> None:
        self.failures: list[PatchFailed] = []
        self.untested: list[PatchFailed] = []
        """A notice for each library whose version is outside its range."""
        self.on_failure: Callable[[PatchFailed], object] = lambda failure: None
        self.applied: set[Patch] = set()
        """The patches that are in place, or wait for their library to be imported."""
        self._checked_libraries: set[Library] = set()
        self._undo = contextlib.ExitStack()

    def apply(self, patch: Patch, edit: Callable[[Editor], object]) -> None:
        """Call `edit` for each of the patch's modules, once that is imported and found to fit."""
        self.applied.add(patch)
        for name in patch.modules:
            self._undo.callback(when_imported(name, functools.partial(self._edit, patch, edit)))

    def wrap(self, patch: Patch, replacement: Replacement) -> None:
        self.apply(patch, lambda editor: editor.wrap_all(replacement))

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
            self._check_version(patch.library, module.__name__.partition(".")[0])
        except SignatureError as error:
            self._fail(patch, str(error))
        except Exception as error:  # This runs inside the user's `import`.
            diagnostics.note_error(error)
            self._fail(patch, f"changing {module.__name__} raised {type(error).__name__}")

    def _check_version(self, library: Library, package: str) -> None:
        if library in self._checked_libraries or not package.lower().endswith(library.name):
            return
        self._checked_libraries.add(library)
        version = _version(package)
        if version and not library.was_tested(version):
            text = (
                f"This is {library.name} {version}, and xla_magic was tested with "
                f"{library.versions()}. If a run misbehaves, install such a version."
            )
            self.untested.append(PatchFailed(text, is_required=False, is_untested=True))
            self.on_failure(self.untested[-1])

    def _fail(self, patch: Patch, reason: str) -> None:
        library = patch.library
        package = sys.modules.get(patch.modules[0].partition(".")[0])
        installed = f"{library.name} {getattr(package, '__version__', '')}".strip()
        failure = PatchFailed(
            f"With this {installed}, xla_magic cannot {patch.purpose}: {reason}. That works with "
            f"{library.name} {library.versions()}. Install such a version, or upgrade xla_magic.",
            patch.is_required,
        )
        self.failures.append(failure)
        self.on_failure(failure)


def _version(package: str) -> str:
    """Find a package's version. While it is being imported, it may have no __version__ yet."""
    if version := vars(sys.modules[package]).get("__version__"):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""
