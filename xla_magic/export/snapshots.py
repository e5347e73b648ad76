"""The notebook's values as they were at a launch, loaded apart from the notebook's own."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from xla_magic.state.payload import Field, Global, Payload
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.pickler import token_for
from xla_magic.state.pickle.unpickling import UnpickleContext


@dataclass
class Snapshot:
    variables: dict[str, Any] = field(default_factory=dict)
    payload: Payload = field(default_factory=Payload)
    globals: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The globals of each of the user's modules that went by value."""
    modules: list[str] = field(default_factory=list)
    """The user's modules that the ranks got, in the order of their imports."""
    classes: list[type] = field(default_factory=list)
    """The classes that must exist because the cell asks for subclasses."""


class SnapshotLoader:
    """Loads the cells of one set of ranks, in their order. Unlike a rank, it makes no edits."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": "__main__"}
        self._context = UnpickleContext(self.namespace, shares_memory=True, keeps_devices=True)

    def load(self, buffers: PickleBuffers) -> Snapshot:
        snapshot = Snapshot()
        stream = self._context.unpack(buffers)
        for key, value in zip(stream, stream, strict=True):
            if isinstance(key, Global):
                snapshot.globals.setdefault(key.module, {})[key.name] = value
            elif key == Field("loaded_only"):
                snapshot.modules += [part.__name__ for part in value if type(part) is ModuleType]
                snapshot.classes += [part for part in value if isinstance(part, type)]
            elif isinstance(key, Field):
                setattr(snapshot.payload, key.name, value)
            else:
                snapshot.variables[key] = self.namespace[key] = value
        snapshot.modules += snapshot.payload.needed_modules
        self._context.objects |= snapshot.payload.objects
        return snapshot

    def copy_of(self, value: Any) -> Any:
        """Give the loaded copy of a live function or class. Give any other value as it is."""
        copy: Any = self._context.definitions.by_token.get(token_for(value))
        is_same = copy is not None and type(copy).__name__ == type(value).__name__
        return copy if is_same and copy.__qualname__ == value.__qualname__ else value
