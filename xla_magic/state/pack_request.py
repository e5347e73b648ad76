"""What is to be packed for a launch, and what came of it."""

from dataclasses import dataclass, field
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.protocol.ranks import Source
from xla_magic.state.code.names import Names
from xla_magic.state.edits.graph import Graph
from xla_magic.state.kept import Draft
from xla_magic.state.modules.selection import SendContext
from xla_magic.state.modules.sending import Imports
from xla_magic.state.payload import Payload
from xla_magic.state.pickle.buffers import PickleBuffers

_IPYTHONS_OWN = {"get_ipython", "exit", "quit", "open"}


@dataclass(frozen=True)
class PackRequest:
    namespace: dict[str, Any]
    names: Names
    payload: Payload = field(default_factory=Payload)
    forced: tuple[str, ...] = ()
    """These variables go whether or not the cell reads them."""
    withheld: frozenset[str] = frozenset()
    shares_files: bool = False
    imports: Imports | None = None
    """Without them, the other side imports the user's modules as they are on disk."""
    context: SendContext = field(default_factory=SendContext)
    outs: tuple[str, ...] = ()
    """The variables whose objects are to be changed in place by what comes back."""
    draft: Draft | None = None
    """For kept ranks. What they have in its latest form is left out."""
    results: tuple[str, ...] = ()
    """All the variables that are to come back."""

    def may_send(self, name: str) -> bool:
        """Say whether the notebook has this variable, and it is meant to go if it is needed."""
        if name not in self.namespace:
            return False
        if name in self.forced:
            return True
        if name in _IPYTHONS_OWN:
            value = self.namespace[name]
            home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
            return not home.startswith(("IPython", "ipykernel"))
        return name not in self.withheld and not (name.startswith("__") and name.endswith("__"))

    def is_current(self, name: str) -> bool:
        """Say whether kept ranks have this variable already."""
        return self.draft is not None and self.draft.is_current(name)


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
    costs = {name: copied * (ranks + 1) + shared for name, (copied, shared) in sizes.items()}
    if sum(costs.values()) > available:
        largest = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        named = [f"`{name.lstrip(':')}` ({phrases.size(costs[name])})" for name in largest]
        raise UsageError(
            f"The cell's variables need {phrases.size(sum(costs.values()))} for "
            f"{phrases.count(ranks, 'rank')}, but {phrases.size(available)} of memory is free. "
            f"The largest: {', '.join(named)}.\n"
            "Load the data in the cell, a shard on each rank, or withhold it with --skip."
        )
