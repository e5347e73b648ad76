"""What a rank does about a module of the user's whose file is edited while the rank needs it."""

import importlib.util
import linecache
import os
import sys
from typing import Any

from xla_magic import origins
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.ranks import Job
from xla_magic.state.payload import read_sources
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook


class PinnedModules(Hook):
    """Every item and retry of a run imports the modules as they were at its launch."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._sources: dict[str, memoryview] = {}

    @staticmethod
    def install(patcher: Patcher) -> None:
        def get_code(original: Original, loader: Any, fullname: str) -> Any:
            pinned = context.hook(PinnedModules)
            if not (pinned and origins.is_users(loader.path)):
                return original(loader, fullname)
            # A .pyc file is trusted by size and whole seconds, which would hide a quick edit.
            return loader.source_to_code(pinned.source(loader, fullname), loader.path)

        patcher.wrap(catalog.PINNED_MODULES, get_code)

    def job_started(self, job: Job) -> None:
        self._sources = read_sources(job.pinned_modules) if job.pinned_modules else {}

    def source(self, loader: Any, name: str) -> bytes:
        path = loader.path
        spec = getattr(sys.modules.get(name), "__spec__", None)
        is_import = getattr(spec, "_initializing", False)
        on_disk: bytes = loader.get_data(path)
        source = self._sources.get(os.path.realpath(path), on_disk)
        if source == on_disk or not is_import:  # A reload reads the disk.
            return on_disk
        text = importlib.util.decode_source(bytes(source))
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        self._rank.warn(
            f"{name} was edited after the launch, and this run uses it as it was then. If the "
            f"cell itself writes it, call importlib.reload({name}) after the import."
        )
        return bytes(source)


class EditedModules(Hook):
    """Warns of a module that was edited after kept ranks imported it, since they keep the old."""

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
                f"call importlib.reload({edited[0]}) in the cell, or start afresh with "
                f"%xla_stop {self._rank.job.run}."
            )

    def cell_ended(self) -> None:
        if self._rank.job.keep and self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for name, module in origins.users_modules().items():
                path = str(module.__file__)
                self._files.setdefault(name, (path, _modified(path)))


def _modified(path: str) -> float:
    return os.path.getmtime(path) if os.path.isfile(path) else 0
