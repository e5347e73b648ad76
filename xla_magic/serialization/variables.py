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
from xla_magic.serialization import find_unpicklable as culprit
from xla_magic.serialization import sources
from xla_magic.serialization.assignments import Imported, Imports
from xla_magic.serialization.names import Names, names_in_code
from xla_magic.serialization.pickle_buffers import Parcel
from xla_magic.serialization.pickling import Packer
from xla_magic.serialization.rank_dependent_objects import BuiltInKernel
from xla_magic.serialization.sync_state import Ledger
from xla_magic.serialization.unpickling import Arrival

_IPYTHONS_OWN = {"get_ipython", "exit", "quit", "open"}


@dataclass(frozen=True)
class Order:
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
class Shipment:
    parcel: Parcel = field(default_factory=lambda: Parcel(()))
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


def pack(order: Order, ledger: Ledger | None = None) -> Shipment:
    """Pack the order. With a ledger, leave out what the kept ranks have in its latest form."""
    dropped: dict[str, str] = {}
    imported: dict[str, Imported] = {}
    while True:
        try:
            return _Packing(order, ledger, Shipment(dropped=dropped, imported=imported)).run()
        except _Dropped:  # The pickler is spoiled by a failure, so begin again.
            continue


def unpack(parcel: Parcel, arrival: Arrival) -> Iterator[tuple[str, Any]]:
    """Load what `pack` made. Variables go into the namespace, and all values are yielded."""
    values = arrival.unpack(parcel)
    for name in values:
        try:
            value = next(values)
        except Exception as error:
            what = f"The notebook's `{name}`" if name.isidentifier() else f"The {name[1:-1]}"
            raise RuntimeError(f"{what} could not be loaded in the rank") from error
        if name.isidentifier():
            arrival.namespace[name] = value
        yield name, value


class _Dropped(Exception):
    pass


class _Packing:
    def __init__(self, order: Order, ledger: Ledger | None, shipment: Shipment) -> None:
        self.order = order
        self.ledger = ledger
        self.shipment = shipment
        self.packer = ledger.packer(order.forced) if ledger else Packer(order.namespace)
        self.packer.shares_files = order.shares_files
        self.attributes = set(order.names.attributes)
        # Earliest read first, so that a helper is judged by the least that the cell has set.
        self.queue: list[tuple[int, str, frozenset[str]]] = []

    def run(self) -> Shipment:
        order, shipment, ledger = self.order, self.shipment, self.ledger
        self.want([*order.forced, *(ledger.watched if ledger else ())], frozenset())
        for name, sure in order.names.reads.items():
            self.want([name], sure)
        for name, value in order.extras.items():
            self.add(name, value, frozenset())
        if ledger:
            self.add("<edited definitions>", ledger.edited, frozenset())
        seen = set()
        while self.queue:
            _, name, sure = heapq.heappop(self.queue)
            if name not in seen and self.is_sendable(name):
                seen.add(name)
                if not (ledger and ledger.is_current(name)):
                    self.add(name, shipment.imported.get(name, order.namespace[name]), sure)
        submodules = sorted(self.submodules(order.namespace[name] for name in seen))
        self.add("<submodules>", [sys.modules[name] for name in submodules], frozenset())
        if ledger:
            self.add("<changed in place>", ledger.changed_in_place(shipment.sizes), frozenset())
        shipment.definitions = self.packer.sent
        shipment.sources = sources.defining(self.packer.sent.values())
        self.add("<sources>", shipment.sources, frozenset())
        shipment.modules |= self.packer.modules | order.names.imports
        shipment.modules |= {one.home.module for one in shipment.imported.values()}
        shipment.parcel = self.packer.parcel()
        return shipment

    def want(self, names: Iterable[str], sure: frozenset[str]) -> None:
        for name in set(names) - sure:
            self.shipment.wanted.add(name)
            heapq.heappush(self.queue, (len(sure), name, sure))

    def is_sendable(self, name: str) -> bool:
        order = self.order
        if name not in order.namespace or name in self.shipment.dropped:
            return False
        if name in order.forced:
            return True
        if name in _IPYTHONS_OWN:
            value = order.namespace[name]
            home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return not home.startswith(("IPython", "ipykernel"))
        return name not in order.withheld and not (name.startswith("__") and name.endswith("__"))

    def add(self, name: str, value: object, sure: frozenset[str]) -> None:
        before, functions = self.packer.size, len(self.packer.functions)
        try:
            self.packer.dump(name)
            self.packer.dump(value)
        except Exception as error:  # A __reduce__ may raise anything.
            imports = None if isinstance(error, BuiltInKernel) else self.order.imports
            if imports and (home := imports.home(name)) and name not in self.shipment.imported:
                self.shipment.imported[name] = Imported(home)
                raise _Dropped from None
            reason = self.explain(name, value, error)
            names = self.order.names
            if name in names.binds and name not in {*names.certain, *self.order.forced}:
                self.shipment.dropped[name] = reason
                raise _Dropped from None
            raise UsageError(reason) from None
        after = self.packer.size
        self.shipment.sizes[name] = after[0] - before[0], after[1] - before[1]
        for function in self.packer.functions[functions:]:
            self.follow(function, sure)

    def follow(self, function: FunctionType, sure: frozenset[str]) -> None:
        used = names_in_code(function.__code__)
        self.shipment.helper_reads |= used.reads
        self.shipment.helper_writes |= used.writes
        self.shipment.modules |= used.imports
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
        path, part = culprit.find(name.strip("<>"), value, lambda: Packer(self.order.namespace))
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
        return f"{culprit.describe(path, part, error).rstrip('.')}.\n{way_out}."


def check_fit(shipment: Shipment, ranks: int, available: int) -> None:
    """Refuse variables that one host's memory cannot hold for this many ranks."""
    costs = {name: own * (ranks + 1) + shared for name, (own, shared) in shipment.sizes.items()}
    if sum(costs.values()) > available:
        largest = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        named = [f"`{name}` ({phrases.size(costs[name])})" for name in largest]
        raise UsageError(
            f"The cell's variables need {phrases.size(sum(costs.values()))} for "
            f"{phrases.count(ranks, 'rank')}, but {phrases.size(available)} of memory is free. "
            f"The largest: {', '.join(named)}.\n"
            "Load the data in the cell, a shard on each rank, or withhold it with --skip."
        )
