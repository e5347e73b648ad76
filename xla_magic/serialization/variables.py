"""Packs the notebook's variables that a cell needs, and those that they need in turn."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.serialization import find_unpicklable, sources
from xla_magic.serialization.assignments import Imported, Imports
from xla_magic.serialization.names import Names, names_in_code
from xla_magic.serialization.pickle_buffers import PickleBuffers
from xla_magic.serialization.pickling import Pickler
from xla_magic.serialization.rank_dependent_objects import BuiltInKernel
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.unpickling import UnpickleContext

_IPYTHONS_OWN = {"get_ipython", "exit", "quit", "open"}


@dataclass(frozen=True)
class PackRequest:
    """What to pack."""

    namespace: dict[str, Any]
    names: Names
    extras: Mapping[str, object] = field(default_factory=dict)
    """Values that are in no variable, such as a function to call. Never named like one."""
    forced: tuple[str, ...] = ()
    withheld: frozenset[str] = frozenset()
    imports: Imports | None = None
    """A variable that was imported and cannot be pickled is imported by the rank."""
    shares_files: bool = False


@dataclass
class PackedVariables:
    buffers: PickleBuffers = field(default_factory=lambda: PickleBuffers(()))
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each variable, the bytes that every rank copies and the bytes that they share."""
    wanted: set[str] = field(default_factory=set)
    """Every name that the cell or its helpers may read, sent or not."""
    helper_reads: set[str] = field(default_factory=set)
    helper_writes: set[str] = field(default_factory=set)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each of these was left behind. The cell sets them too, so it may not miss them."""
    imported: dict[str, Imported] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    definitions: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, sources.Source] = field(default_factory=dict)


def pack(order: PackRequest, sync_state: SyncState | None = None) -> PackedVariables:
    """Pack the order. With a sync_state, leave out what the kept ranks have in its latest form."""
    dropped: dict[str, str] = {}
    imported: dict[str, Imported] = {}
    while True:
        try:
            return _Packing(
                order, sync_state, PackedVariables(dropped=dropped, imported=imported)
            ).run()
        except _Dropped:  # The pickler is spoiled by a failure, so begin again.
            continue


def unpack(buffers: PickleBuffers, unpickle_context: UnpickleContext) -> Iterator[tuple[str, Any]]:
    """Load what `pack` made. Variables go into the namespace, and all values are yielded."""
    values = unpickle_context.unpack(buffers)
    for name in values:
        try:
            value = next(values)
        except Exception as error:
            what = f"The notebook's `{name}`" if name.isidentifier() else f"The {name[1:-1]}"
            raise RuntimeError(f"{what} could not be loaded in the rank") from error
        if name.isidentifier():
            unpickle_context.namespace[name] = value
        yield name, value


class _Dropped(Exception):
    pass


class _Packing:
    def __init__(
        self, order: PackRequest, sync_state: SyncState | None, packed: PackedVariables
    ) -> None:
        self.order = order
        self.sync_state = sync_state
        self.packed = packed
        self.pickler = sync_state.pickler(order.forced) if sync_state else Pickler(order.namespace)
        self.pickler.shares_files = order.shares_files
        self.attributes = set(order.names.attributes)
        # Earliest read first, so that a helper is judged by the least that the cell has set.
        self.queue: list[tuple[int, str, frozenset[str]]] = []

    def run(self) -> PackedVariables:
        order, packed, sync_state = self.order, self.packed, self.sync_state
        self.want([*order.forced, *(sync_state.watched if sync_state else ())], frozenset())
        for name, sure in order.names.reads.items():
            self.want([name], sure)
        for name, value in order.extras.items():
            self.add(name, value, frozenset())
        if sync_state:
            self.add("<edited definitions>", sync_state.edited, frozenset())
        seen = set()
        while self.queue:
            _, name, sure = heapq.heappop(self.queue)
            if name not in seen and self.is_sendable(name):
                seen.add(name)
                if not (sync_state and sync_state.is_current(name)):
                    self.add(name, packed.imported.get(name, order.namespace[name]), sure)
        submodules = sorted(self.submodules(order.namespace[name] for name in seen))
        self.add("<submodules>", [sys.modules[name] for name in submodules], frozenset())
        if sync_state:
            self.add("<changed in place>", sync_state.changed_in_place(packed.sizes), frozenset())
        packed.definitions = self.pickler.sent
        packed.sources = sources.defining(self.pickler.sent.values())
        self.add("<sources>", packed.sources, frozenset())
        packed.modules |= self.pickler.modules | order.names.imports
        packed.modules |= {one.home.module for one in packed.imported.values()}
        packed.buffers = self.pickler.buffers()
        return packed

    def want(self, names: Iterable[str], sure: frozenset[str]) -> None:
        for name in set(names) - sure:
            self.packed.wanted.add(name)
            heapq.heappush(self.queue, (len(sure), name, sure))

    def is_sendable(self, name: str) -> bool:
        order = self.order
        if name not in order.namespace or name in self.packed.dropped:
            return False
        if name in order.forced:
            return True
        if name in _IPYTHONS_OWN:
            value = order.namespace[name]
            home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return not home.startswith(("IPython", "ipykernel"))
        return name not in order.withheld and not (name.startswith("__") and name.endswith("__"))

    def add(self, name: str, value: object, sure: frozenset[str]) -> None:
        before, functions = self.pickler.size, len(self.pickler.functions)
        try:
            self.pickler.dump(name)
            self.pickler.dump(value)
        except Exception as error:  # A __reduce__ may raise anything.
            imports = None if isinstance(error, BuiltInKernel) else self.order.imports
            if imports and (home := imports.home(name)) and name not in self.packed.imported:
                self.packed.imported[name] = Imported(home)
                raise _Dropped from None
            reason = self.explain(name, value, error)
            names = self.order.names
            if name in names.binds and name not in {*names.certain, *self.order.forced}:
                self.packed.dropped[name] = reason
                raise _Dropped from None
            raise UsageError(reason) from None
        after = self.pickler.size
        self.packed.sizes[name] = after[0] - before[0], after[1] - before[1]
        for function in self.pickler.functions[functions:]:
            self.follow(function, sure)

    def follow(self, function: FunctionType, sure: frozenset[str]) -> None:
        used = names_in_code(function.__code__)
        self.packed.helper_reads |= used.reads
        self.packed.helper_writes |= used.writes
        self.packed.modules |= used.imports
        self.attributes |= used.attributes
        self.want(used.reads, sure)

    def submodules(self, values: Iterable[object]) -> set[str]:
        """`import a.b` binds only `a`, so look for the loaded parts that the code mentions."""
        found: set[str] = set()
        packages = [value.__name__ for value in values if isinstance(value, ModuleType)]
        while packages:
            package = packages.pop()
            for name in {f"{package}.{attribute}" for attribute in self.attributes} - found:
                if getattr(sys.modules.get(name), "__name__", None) == name:
                    found.add(name)
                    packages.append(name)
        return found

    def explain(self, name: str, value: object, error: Exception) -> str:
        path, part = find_unpicklable.find(
            name.strip("<>"), value, lambda: Pickler(self.order.namespace)
        )
        if isinstance(error, BuiltInKernel):
            return (
                f"The {error} `{path}` was built in the notebook, where there is only one rank. "
                "It would act as that rank everywhere: create it in the cell."
            )
        way_out = "Create it in the cell"
        if name.isidentifier():
            way_out += f", or leave it behind with --skip {name}"
        if type(part).__module__.startswith(("kaggle_secrets", "google.colab")):
            way_out = "Read secrets in the notebook, and use the plain string in the cell"
        return f"{find_unpicklable.describe(path, part, error).rstrip('.')}.\n{way_out}."


def check_fit(packed: PackedVariables, ranks: int, available: int) -> None:
    """Refuse variables that one host's memory cannot hold for this many ranks."""
    costs = {name: own * (ranks + 1) + shared for name, (own, shared) in packed.sizes.items()}
    if sum(costs.values()) > available:
        largest = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        named = [f"`{name}` ({phrases.size(costs[name])})" for name in largest]
        raise UsageError(
            f"The cell's variables need {phrases.size(sum(costs.values()))} for "
            f"{phrases.count(ranks, 'rank')}, but {phrases.size(available)} of memory is free. "
            f"The largest: {', '.join(named)}.\n"
            "Load the data in the cell, a shard on each rank, or withhold it with --skip."
        )
