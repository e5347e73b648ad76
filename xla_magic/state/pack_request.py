"""What is to be packed for a launch, and what came of it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import Source
from xla_magic.state.code.names import Names
from xla_magic.state.edits import parts
from xla_magic.state.edits.merging import MOST_SEARCHED
from xla_magic.state.edits.parts import Step
from xla_magic.state.edits.tracking import Graph
from xla_magic.state.kept import Draft
from xla_magic.state.modules.selection import Circumstances
from xla_magic.state.modules.sending import Imports, ModuleSender
from xla_magic.state.payload import Adoption, Payload
from xla_magic.state.pickle.buffers import PickleBuffers


@dataclass(frozen=True)
class PackRequest:
    """What to pack."""

    namespace: dict[str, Any]
    names: Names
    payload: Payload = field(default_factory=Payload)
    forced: tuple[str, ...] = ()
    withheld: frozenset[str] = frozenset()
    shares_files: bool = False
    imports: Imports | None = None
    """Without them, the other side imports the user's modules as they are on disk."""
    circumstances: Circumstances = field(default_factory=Circumstances)
    outs: tuple[str, ...] = ()
    """The variables whose objects are to be changed in place by what comes back."""
    draft: Draft | None = None
    """For kept ranks. What they have in its latest form is left out."""
    results: tuple[str, ...] = ()
    """All the variables that are to come back."""


@dataclass
class PackedVariables:
    buffers: PickleBuffers = field(default_factory=lambda: PickleBuffers(()))
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each variable, the bytes that every rank copies and the bytes that they share."""
    payload_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The same for each field of the payload, and each variable of a module."""
    wanted: set[str] = field(default_factory=set)
    """Every name that the cell or its helpers may read, sent or not."""
    helper_reads: set[str] = field(default_factory=set)
    helper_writes: set[str] = field(default_factory=set)
    dropped: dict[str, str] = field(default_factory=dict)
    """Why each of these was left behind. The cell may not miss them."""
    warnings: list[str] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    definitions: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    originals: Graph = field(default_factory=Graph)
    """The objects that results may change in place."""
    files: list[Any] = field(default_factory=list)
    """The notebook's open files that the ranks write to as well."""
    draft: Draft | None = None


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


def note_identities(
    request: PackRequest,
    packed: PackedVariables,
    sender: ModuleSender,
    pickled: Callable[[], Collection[int]],
) -> Payload:
    """Set `packed.originals`, and give what ranks need to name the counterparts of those."""
    modules = sender.modules()
    outs = [request.namespace[name] for name in request.outs if name in request.namespace]
    shared = [
        (module, name, part)
        for module in (modules if request.outs else ())
        for name, part in parts.read(module).attributes.items()
        if not issubclass(type(part), type | FunctionType | ModuleType)
    ]
    outs = [value for value in outs if not issubclass(type(value), ModuleType)]
    outs += [part for *_, part in shared]
    if request.draft:
        sent = {name: request.namespace[name] for name in packed.sizes}
        others = [*packed.definitions.values(), *request.payload.args]
        payload = request.draft.finish(sent, modules, sender.fates(), others, pickled())
        packed.originals = Graph(nodes=request.draft.graph.reachable(outs))
        return payload
    packed.originals = graph = Graph(reads_data=False)
    if not outs:
        return Payload()
    graph.add((value for value in outs if id(value) in pickled()), MOST_SEARCHED)
    objects = {key: node.value for key, node in graph.nodes.items() if key in pickled()}
    adoptions = []
    for module, name, imported in shared:  # What a rank has from its own import of the module.
        if id(imported) not in objects and graph.add([imported], 1):
            adoptions += [
                Adoption(id(module), None, Step("module", module.__name__), "module"),
                Adoption(
                    id(imported), id(module), Step("attribute", name), type(imported).__name__
                ),
            ]
    return Payload(objects=objects, adoptions=adoptions)
