"""The notebook's values as they were at a launch, loaded apart from the notebook's own."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from xla_magic.state.edits import tracking
from xla_magic.state.edits.merging import MOST_SEARCHED
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.payload import Adoption, Field, Global, Payload
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.pickler import token_for
from xla_magic.state.pickle.unpickling import UnpickleContext


class Returned(NamedTuple):
    """Stands for an object that an earlier kept cell brought into the notebook."""

    owner: object
    step: Step


@dataclass
class Snapshot:
    variables: dict[str, Any] = field(default_factory=dict)
    payload: Payload = field(default_factory=Payload)
    globals: dict[str, dict[str, Any]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    """Of the user's modules that went by value."""
    modules: list[str] = field(default_factory=list)
    """The user's modules that the ranks had, in the order of their imports."""
    classes: list[type] = field(default_factory=list)
    """Those that must exist, since the cell asks for subclasses."""
    earlier: dict[int, Any] = field(default_factory=dict)
    """For kept ranks: the objects of the cells before, by their ids in the notebook."""

    def objects(self) -> Iterator[object]:
        """All that it leads to."""
        changes = [vars(own) for own in self.payload.changes.values()]
        changed = [self.earlier.get(key) for key in self.payload.changes]
        return tracking.walk([self.variables, changes, changed], MOST_SEARCHED)

    def routes(self, key: int) -> list[Route]:
        """To one of the payload's changed objects."""
        return self.payload.lookups.routes.get(key, []) if self.payload.lookups else []


class SnapshotLoader:
    """For the cells of one set of ranks, in their order."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": "__main__"}
        self._context = UnpickleContext(self.namespace, shares_memory=True, keeps_devices=True)

    def load(self, buffers: PickleBuffers) -> Snapshot:
        snapshot, values = Snapshot(), self._context.unpack(buffers)
        for key, value in zip(values, values, strict=True):
            if isinstance(key, Global):
                snapshot.globals[key.module][key.name] = value
            elif isinstance(key, Field):
                self._take(snapshot, key.name, value)
            else:
                snapshot.variables[key] = self.namespace[key] = value
        payload = snapshot.payload
        snapshot.modules += (overlay.module for overlay in payload.overlays if overlay.is_needed)
        snapshot.earlier, changes = self._context.objects, payload.changes
        rebuilt = (key for key in changes.keys() & payload.objects if changes[key].has_content)
        self._context.objects = {**payload.objects, **snapshot.earlier}
        self._context.objects |= {key: payload.objects[key] for key in rebuilt}
        self._adopt(payload.adoptions)
        return snapshot

    def copy_of(self, value: Any) -> Any:
        """For a function or class of the live notebook, the loaded one. Else the value itself."""
        copy: Any = self._context.definitions.by_token.get(token_for(value))
        is_same = copy is not None and type(copy).__name__ == type(value).__name__
        return copy if is_same and copy.__qualname__ == value.__qualname__ else value

    def _take(self, snapshot: Snapshot, name: str, value: Any) -> None:
        setattr(snapshot.payload, name, value)
        if name == "lookups":
            for key in value.stale:
                self._context.objects.pop(key, None)
            self._adopt(value.adoptions)
        elif name == "loaded_only":
            snapshot.modules += (own.__name__ for own in value if isinstance(own, ModuleType))
            snapshot.classes += (own for own in value if isinstance(own, type))

    def _adopt(self, adoptions: Iterable[Adoption]) -> None:
        objects = self._context.objects
        for key, parent, step, _ in adoptions:
            objects.setdefault(key, Returned(objects.get(parent or 0), step))
