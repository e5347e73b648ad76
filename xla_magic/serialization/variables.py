"""Packs the notebook's variables that a cell needs, and those that they need in turn."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import Source
from xla_magic.serialization import find_unpicklable, sources
from xla_magic.serialization.assignments import Imported, Imports
from xla_magic.serialization.code_names import names_in_code
from xla_magic.serialization.names import Names, NameSet
from xla_magic.serialization.payload import Field, Payload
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
    payload: Payload = field(default_factory=Payload)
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
    payload_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The same for each field of the payload."""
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
    sources: dict[str, Source] = field(default_factory=dict)


def pack(request: PackRequest, sync_state: SyncState | None = None) -> PackedVariables:
    """With `sync_state`, leave out what the kept ranks have in its latest form."""
    dropped: dict[str, str] = {}
    imported: dict[str, Imported] = {}
    while True:
        try:
            return _Packing(
                request, sync_state, PackedVariables(dropped=dropped, imported=imported)
            ).run()
        except _Dropped:  # The pickler is spoiled by a failure, so begin again.
            continue


def unpack(buffers: PickleBuffers, context: UnpickleContext) -> tuple[dict[str, Any], Payload]:
    """Load what `pack` made. The variables also go into the context's namespace."""
    variables, payload = dict[str, Any](), Payload()
    values = context.unpack(buffers)
    for key in values:
        try:
            value = next(values)
        except Exception as error:
            is_field = isinstance(key, Field)
            what = f"The {key.name.replace('_', ' ')}" if is_field else f"The notebook's `{key}`"
            raise RuntimeError(f"{what} could not be loaded in the rank") from error
        if isinstance(key, Field):
            setattr(payload, key.name, value)
        else:
            variables[key] = context.namespace[key] = value
    return variables, payload


class _Dropped(Exception):
    pass


class _Packing:
    def __init__(
        self, request: PackRequest, sync_state: SyncState | None, packed: PackedVariables
    ) -> None:
        self.request = request
        self.sync_state = sync_state
        self.packed = packed
        self.pickler = (
            sync_state.pickler(request.forced) if sync_state else Pickler(request.namespace)
        )
        self.pickler.shares_files = request.shares_files
        self.attributes = set(request.names.attributes)
        # Earliest read first, so that a helper is judged by the least that the cell has set.
        self.queue: list[tuple[int, str, int, NameSet]] = []

    def run(self) -> PackedVariables:
        request, packed, sync_state = self.request, self.packed, self.sync_state
        self.want([*request.forced, *(sync_state.watched if sync_state else ())], NameSet())
        for name, sure in request.names.reads.items():
            self.want([name], sure)
        self.add_payload(request.payload)
        if sync_state:
            self.add_payload(Payload(edited_definitions=sync_state.edited))
        seen = set()
        while self.queue:
            _, name, _, sure = heapq.heappop(self.queue)
            if name not in seen and self.is_sendable(name):
                seen.add(name)
                if not (sync_state and sync_state.is_current(name)):
                    self.add(name, packed.imported.get(name, request.namespace[name]), sure)
        submodules = sorted(self.submodules(request.namespace[name] for name in seen))
        packed.definitions = self.pickler.sent
        packed.sources = sources.defining(self.pickler.sent.values())
        self.add_payload(
            Payload(
                submodules=[sys.modules[name] for name in submodules],
                changed_in_place=sync_state.changed_in_place(packed.sizes) if sync_state else {},
                sources=packed.sources,
            )
        )
        packed.modules |= self.pickler.modules | request.names.imports
        packed.modules |= {imported.home.module for imported in packed.imported.values()}
        packed.buffers = self.pickler.buffers()
        return packed

    def want(self, names: Iterable[str], sure: NameSet) -> None:
        for name in (name for name in names if name not in sure):
            self.packed.wanted.add(name)
            heapq.heappush(self.queue, (len(sure), name, id(sure), sure))

    def is_sendable(self, name: str) -> bool:
        request = self.request
        if name not in request.namespace or name in self.packed.dropped:
            return False
        if name in request.forced:
            return True
        if name in _IPYTHONS_OWN:
            value = request.namespace[name]
            home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return not home.startswith(("IPython", "ipykernel"))
        return name not in request.withheld and not (name.startswith("__") and name.endswith("__"))

    def add_payload(self, payload: Payload) -> None:
        for name, value in vars(payload).items():
            if callable(value) or value:
                try:
                    self.packed.payload_sizes[name] = self.dump(Field(name), value, NameSet())
                except Exception as error:  # A __reduce__ may raise anything.
                    raise UsageError(self.explain(Field(name), value, error)) from None

    def add(self, name: str, value: object, sure: NameSet) -> None:
        try:
            self.packed.sizes[name] = self.dump(name, value, sure)
        except Exception as error:
            imports = None if isinstance(error, BuiltInKernel) else self.request.imports
            if imports and (home := imports.home(name)) and name not in self.packed.imported:
                self.packed.imported[name] = Imported(home)
                raise _Dropped from None
            reason = self.explain(name, value, error)
            names = self.request.names
            if name in names.binds and name not in {*names.certain, *self.request.forced}:
                self.packed.dropped[name] = reason
                raise _Dropped from None
            raise UsageError(reason) from None

    def dump(self, key: str | Field, value: object, sure: NameSet) -> tuple[int, int]:
        """Gives the bytes that it added."""
        before, functions = self.pickler.size, len(self.pickler.functions)
        self.pickler.dump(key)
        self.pickler.dump(value)
        for function in self.pickler.functions[functions:]:
            self.follow(function, sure)
        return self.pickler.size[0] - before[0], self.pickler.size[1] - before[1]

    def follow(self, function: FunctionType, sure: NameSet) -> None:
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

    def explain(self, key: str | Field, value: object, error: Exception) -> str:
        name = key.name if isinstance(key, Field) else key
        path, part = find_unpicklable.find(name, value, lambda: Pickler(self.request.namespace))
        if isinstance(error, BuiltInKernel):
            return (
                f"The {error} `{path}` was built in the notebook, where there is only one rank. "
                "It would act as that rank everywhere: create it in the cell."
            )
        way_out = "Create it in the cell"
        if isinstance(key, str):
            way_out += f", or leave it behind with --skip {name}"
        if type(part).__module__.startswith(("kaggle_secrets", "google.colab")):
            way_out = "Read secrets in the notebook, and use the plain string in the cell"
        return f"{find_unpicklable.describe(path, part, error).rstrip('.')}.\n{way_out}."


def check_fit(packed: PackedVariables, ranks: int, available: int) -> None:
    """Refuse variables that one host's memory cannot hold for this many ranks."""
    sizes = packed.payload_sizes | packed.sizes
    costs = {name: own * (ranks + 1) + shared for name, (own, shared) in sizes.items()}
    if sum(costs.values()) > available:
        largest = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        named = [f"`{name}` ({phrases.size(costs[name])})" for name in largest]
        raise UsageError(
            f"The cell's variables need {phrases.size(sum(costs.values()))} for "
            f"{phrases.count(ranks, 'rank')}, but {phrases.size(available)} of memory is free. "
            f"The largest: {', '.join(named)}.\n"
            "Load the data in the cell, a shard on each rank, or withhold it with --skip."
        )
