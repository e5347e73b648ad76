"""What a rank does about a module of the user's whose file is edited while the rank needs it."""

from __future__ import annotations

import importlib.util
import linecache
import os
import sys
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.ranks import Job
from xla_magic.serialization import pinned_modules
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook


def install(patcher: Patcher) -> None:
    def get_code(original: Original, loader: Any, name: str) -> Any:
        pinned = context.hook(PinnedModules)
        return (pinned and pinned.code_if_edited(loader, name)) or original(loader, name)

    patcher.wrap(catalog.PINNED_MODULES, get_code)


class PinnedModules(Hook):
    """Every item and retry of a run imports the modules as they were at its launch."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._sources: dict[str, memoryview] = {}

    def job_started(self, job: Job) -> None:
        self._sources = pinned_modules.read(job.pinned_modules) if job.pinned_modules else {}

    def code_if_edited(self, loader: Any, name: str) -> Any:
        path, module = loader.path, sys.modules.get(name)
        is_import = getattr(getattr(module, "__spec__", None), "_initializing", False)
        if not (self._sources and is_import and origins.is_users(path)):  # A reload reads the disk.
            return None
        source = self._sources.get(os.path.realpath(path))
        with suppress(OSError):
            if source is None or source == loader.get_data(path):
                return None
        assert source is not None
        text = importlib.util.decode_source(source.tobytes())
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        self._rank.warn(
            f"{name} was edited after the launch, and this run uses it as it was then. If the "
            f"cell itself writes it, call importlib.reload({name}) after the import."
        )
        return loader.source_to_code(source.tobytes(), path)


class EditedModules(Hook):
    """Warns kept ranks, which will not import a module again."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._files: dict[str, tuple[str, float]] = {}
        self._module_count = 0

    def job_started(self, job: Job) -> None:
        now = {name: (path, _modified(path)) for name, (path, _) in self._files.items()}
        edited = [name for name in now if now[name] != self._files[name]]
        self._files = now
        if edited:
            self._rank.warn(
                f"{edited[0]} was edited after the kept ranks imported it. To use the new code, "
                f"call importlib.reload({edited[0]}) in the cell, or start afresh with %xla_stop."
            )

    def cell_ended(self) -> None:
        if self._rank.job.keep and self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for name, module in origins.users_modules().items():
                path = str(module.__file__)
                self._files.setdefault(name, (path, _modified(path)))


def _modified(path: str) -> float:
    return os.path.getmtime(path) if os.path.isfile(path) else 0
