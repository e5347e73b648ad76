"""The notebook's values as they were at a launch, loaded apart from the notebook's own."""

from dataclasses import dataclass, field
from typing import Any

from xla_magic.client.launches import Launch
from xla_magic.state.payload import Payload
from xla_magic.state.pickle.pickler import token_for
from xla_magic.state.pickle.unpickling import UnpickleContext


@dataclass
class Snapshot:
    launch: Launch
    variables: dict[str, Any] = field(default_factory=dict)
    payload: Payload = field(default_factory=Payload)
    globals: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The globals of each of the user's modules that went by value."""


class SnapshotLoader:
    """Loads the cells of one set of ranks, in their order. Unlike a rank, it makes no edits."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": "__main__"}
        self._context = UnpickleContext(self.namespace, shares_memory=True, keeps_devices=True)

    def load(self, launch: Launch) -> Snapshot:
        assert launch.inputs
        snapshot = Snapshot(launch)
        stream = self._context.unpack(launch.inputs.buffers())
        for key, value in zip(stream, stream, strict=True):
            module, colon, name = key.partition(":")
            if not colon:
                snapshot.variables[key] = self.namespace[key] = value
            elif module:
                snapshot.globals.setdefault(module, {})[name] = value
            else:
                setattr(snapshot.payload, name, value)
        self._context.objects |= snapshot.payload.objects
        return snapshot

    def copy_of(self, value: Any) -> Any:
        """Give the loaded copy of a live function or class. Give any other value as it is."""
        copy: Any = self._context.definitions.by_token.get(token_for(value))
        is_same = copy is not None and type(copy).__name__ == type(value).__name__
        return copy if is_same and copy.__qualname__ == value.__qualname__ else value
