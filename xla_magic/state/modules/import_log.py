"""Notes each of the user's modules as it is right after its import."""

import collections
import contextlib
import importlib.util
import os
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from xla_magic import diagnostics, origins
from xla_magic.diagnostics import suppress
from xla_magic.state import process_state
from xla_magic.state.code import facts
from xla_magic.state.edits.graph import Graph
from xla_magic.state.modules.baseline import Baseline
from xla_magic.state.modules.top_level import TopLevel

MOST_MODULES = 100
"""A package with more imported modules than this is a library, wherever its files are."""


@dataclass(eq=False)
class ImportRecord:
    module: ModuleType
    source: bytes
    conditions: dict[str, Any] = field(default_factory=dict)
    """The generators and the directory before the import. It is empty if that was not seen."""
    was_edited: bool = False

    def __post_init__(self) -> None:
        self.name = self.module.__name__
        self.package = self.name.partition(".")[0]
        self.top_level = TopLevel(self.source, self.module)
        self.facts = facts.of_text(self.source)
        self.baseline = Baseline(self.module)
        self._path = str(self.module.__file__)

    def graph(self) -> Graph:
        """Give the module's objects as they were after its import. This keeps them alive."""
        return self.baseline.graph(self.module)

    @property
    def is_edited(self) -> bool:
        """A file that is gone cannot be imported again, so it does not count as edited."""
        source = _read(self._path)
        return source is not None and (self.was_edited or source != self.source)


class ImportLog:
    """It is a finder on `sys.meta_path`, which finds what Python's own would."""

    def __init__(self) -> None:
        self._records: dict[str, ImportRecord] = {}
        self._seen: dict[str, ModuleType] = {}
        self._latest_conditions: tuple[object, dict[str, Any]] = None, {}
        self.unrecorded: set[str] = set()
        """The modules that could not be read. A launch that needs one warns of it."""

    def start(self) -> None:
        if self not in sys.meta_path and PathFinder in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def packages(self) -> dict[str, list[ImportRecord]]:
        """Give the records by their top-level package, in the order in which the imports ended."""
        if self._seen != sys.modules:
            self._catch_up()
        packages = collections.defaultdict(list)
        for record in self._records.values():
            packages[record.package].append(record)
        return dict(packages)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        loader: Any = spec and spec.loader
        if type(loader) is not SourceFileLoader or not origins.is_users(loader.path):
            return spec

        def execute(module: ModuleType) -> None:
            __tracebackhide__ = True
            del loader.exec_module
            source = _read(loader.path)
            conditions = self._conditions()
            loader.exec_module(module)
            self._seen = {}
            if sys.modules.get(name) is module and not self._is_library(name):
                self.unrecorded.discard(name)
                self._record(name, module, source, conditions)

        vars(loader)["exec_module"] = execute
        return spec

    def _conditions(self) -> dict[str, Any]:
        """Most imports begin alike. Those share one record, so that a launch pickles it once."""
        conditions = process_state.generators()
        with suppress(OSError):
            conditions["directory"] = os.getcwd()
        key = tuple(map(process_state.comparable, conditions.values()))
        if key != self._latest_conditions[0]:
            self._latest_conditions = key, conditions
        return self._latest_conditions[1]

    def _is_library(self, name: str) -> bool:
        package = name.partition(".")[0]
        return sum(record.package == package for record in self._records.values()) >= MOST_MODULES

    def _catch_up(self) -> None:
        """Record the modules that were imported out of sight, and drop those that are gone."""
        self._seen = dict(sys.modules)
        modules = {
            name: module
            for name, module in origins.users_modules().items()
            if type(module) is ModuleType
            and module.__name__ == name
            and str(module.__file__).endswith(".py")
        }
        sizes = collections.Counter(name.partition(".")[0] for name in modules)
        known = self._records
        self._records = {}
        for name, module in modules.items():
            if sizes[name.partition(".")[0]] > MOST_MODULES:
                continue
            if name in known and known[name].module is module:
                self._records[name] = known[name]
            else:
                path = str(module.__file__)
                self._record(name, module, _read(path), {}, _is_newer(path))

    def _record(self, name: str, module: ModuleType, source: bytes | None, *rest: Any) -> None:
        try:
            self._records[name] = ImportRecord(module, source or b"", *rest)
        except Exception as error:  # The user's import goes on, whatever its objects raise.
            diagnostics.note_error(error)
            self.unrecorded.add(name)


def _read(path: str) -> bytes | None:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def _is_newer(path: str) -> bool:
    """Say whether the file differs from the one that Python last compiled."""
    with (
        suppress(OSError, struct.error),
        open(importlib.util.cache_from_source(path), "rb") as file,
    ):
        _, flags, *stamp = struct.unpack("<4sIII", file.read(16))
        now = os.stat(path)
        return not flags and stamp != [int(now.st_mtime) & 0xFFFFFFFF, now.st_size]
    return False
