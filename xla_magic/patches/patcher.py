"""Applies declared patches. One that does not fit changes nothing, and is reported."""

import contextlib
import functools
import importlib.metadata
import inspect
import itertools
import sys
from collections.abc import Callable
from inspect import Parameter
from operator import methodcaller
from typing import Any

from xla_magic import diagnostics, phrases
from xla_magic.patches.import_hook import Surrounding, around_import, when_imported
from xla_magic.patches.patch import DECLARED, Library, Patch, resolve
from xla_magic.protocol.ranks import PatchFailed
from xla_magic.watching import harmlessly

Original = Callable[..., Any]
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _MisfitError(Exception):
    """A target is missing, or its parameters are not those that its patch was written for."""


class Editor:
    """Changes one module, within what its patch has declared."""

    def __init__(self, patcher: "Patcher", patch: Patch, module: Any) -> None:
        self.patch = patch
        self.module = module
        self.undo = contextlib.ExitStack()
        self._patcher = patcher

    def wrap(self, path: str, replacement: Callable[..., Any]) -> None:
        """Route calls of the target to `replacement(original, ...)`."""
        original = resolve(self.module, path)
        _check_signature(path, original, replacement, skipped=1)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        self.replace(path, wrapper)

    def observe(self, path: str, observer: Callable[..., None]) -> None:
        """After each call of the target in a rank's cell, call `observer(rank, ...)` harmlessly."""
        _check_signature(path, resolve(self.module, path), observer, skipped=1)

        def call_and_tell(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with harmlessly:
                if rank := self._patcher.observed_rank():
                    observer(rank, *args, **kwargs)
            return result

        self.wrap(path, call_and_tell)

    def replace(self, path: str, value: object) -> None:
        """Set the target. A static method stays one."""
        if not self.patch.covers(self.module, path):
            raise LookupError(f"The patch does not declare {path}.")
        _check_signature(path, resolve(self.module, path), value)
        within, _, name = path.rpartition(".")
        owner = resolve(self.module, within)
        try:
            stored = inspect.getattr_static(owner, name)
        except AttributeError:
            setattr(owner, name, value)
            self.undo.callback(delattr, owner, name)
            return
        if isinstance(stored, staticmethod) and inspect.isfunction(value):
            value = staticmethod(value)
        setattr(owner, name, value)
        self.undo.callback(setattr, owner, name, stored)

    def on_undo(self, undo: Callable[[], object]) -> None:
        """Register how to undo a change that was not made with `wrap` or `replace`."""
        self.undo.callback(undo)


class Patcher:
    def __init__(self) -> None:
        self.failures: list[PatchFailed] = []
        self.untested: list[PatchFailed] = []
        """A notice for each library whose version is outside its range."""
        self.on_failure: Callable[[PatchFailed], object] = lambda failure: None
        self.observed_rank: Callable[[], object] = lambda: None
        """Gives the rank whose cell is making a call, if any."""
        self.applied: set[Patch] = set()
        """The patches that are in place, or wait for their library to be imported."""
        self._checked_libraries: set[Library] = set()
        self._undo = contextlib.ExitStack()

    def install(self, when: str) -> None:
        """Apply the patches that have their code with them, and that are declared for this case."""
        for patch in DECLARED:
            if patch.edits and when in patch.when.split():
                self.apply(patch, *patch.edits)

    def apply(self, patch: Patch, *edits: Callable[[Editor], object]) -> None:
        """Make these edits in each of the patch's modules, once it is imported and found to fit."""
        self.applied.add(patch)
        for name in patch.modules:
            self._undo.callback(when_imported(name, functools.partial(self._edit, patch, edits)))

    def wrap(self, patch: Patch, replacement: Callable[..., Any]) -> None:
        self.apply(patch, *(methodcaller("wrap", path, replacement) for path in patch.targets))

    def replace(self, patch: Patch, value: object) -> None:
        paths = patch.targets + patch.adds
        self.apply(patch, *(methodcaller("replace", path, value) for path in paths))

    def around_import(self, name: str, context: Surrounding) -> None:
        self._undo.callback(around_import(name, context))

    def close(self) -> None:
        """Put everything back."""
        self._undo.close()

    def _edit(self, patch: Patch, edits: tuple[Callable[..., object], ...], module: Any) -> None:
        editor = Editor(self, patch, module)
        try:
            if not patch.only_if(module):
                return
            if missing := patch.missing(module):
                raise _MisfitError(f"{module.__name__} has no {phrases.listed(missing[:3], 'or')}")
            with editor.undo:
                for edit in edits:
                    edit(editor)
                self._undo.enter_context(editor.undo.pop_all())
            self._check_version(patch.library, module.__name__.partition(".")[0])
        except _MisfitError as error:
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
        text = (
            f"With this {installed}, xla_magic cannot {patch.purpose}: {reason}. That works with "
            f"{library.name} {library.versions()}. Install such a version, or upgrade xla_magic."
        )
        self.failures.append(PatchFailed(text, patch.is_required))
        self.on_failure(self.failures[-1])


def _version(package: str) -> str:
    """Find a package's version. While it is being imported, it may have no __version__ yet."""
    if version := vars(sys.modules[package]).get("__version__"):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _check_signature(path: str, target: Any, replacement: Any, *, skipped: int = 0) -> None:
    """`skipped` counts the replacement's first parameters, which the caller does not fill."""
    for function in (target, replacement):
        is_routine = inspect.isfunction(function) or inspect.ismethod(function)
        if not is_routine or inspect.isbuiltin(inspect.unwrap(function)):
            return  # Native functions have no signature to check.
    theirs = list(inspect.signature(target).parameters.values())
    if not _fits(list(inspect.signature(replacement).parameters.values())[skipped:], theirs):
        names = ", ".join(parameter.name for parameter in theirs)
        raise _MisfitError(f"{path} now takes ({names})")


def _fits(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    """Say whether we have room for their parameters, and each of ours is where we expect it."""
    named = [parameter for parameter in theirs if parameter.kind not in _VARIADIC]
    if len(named) > len(ours) and not any(parameter.kind in _VARIADIC for parameter in ours):
        return False
    positional = [parameter for parameter in ours if parameter.kind in _POSITIONAL]
    for parameter, other in itertools.zip_longest(positional, theirs[: len(positional)]):
        if other is None:
            return parameter.default is not Parameter.empty
        if other.kind is Parameter.VAR_POSITIONAL:
            break
        is_unnamed = Parameter.POSITIONAL_ONLY in (parameter.kind, other.kind)
        if not is_unnamed and other.name not in (parameter.name, "self", "cls"):
            return False
    return True
