"""What kept ranks already have, so that the latest change to a variable wins.

A variable is sent again only if the notebook rebound it or changed it in place since it was last
sent, returned, or set by the ranks. A change in place shows as a new digest of its pickle.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from xla_magic import diagnostics
from xla_magic.diagnostics import suppress
from xla_magic.serialization import process_state, unpickling
from xla_magic.serialization.assignments import Target
from xla_magic.serialization.definitions import Reduced
from xla_magic.serialization.pickling import Pickler
from xla_magic.serialization.unpickling import Definitions


class Snapshot(NamedTuple):
    value: object
    digest: bytes
    weights: bytes
    """The digest of a model's weights alone."""


class SyncState:
    def __init__(self, namespace: dict[str, Any], definitions: Definitions) -> None:
        self.namespace = namespace
        self.definitions = definitions
        self.watched: set[str] = set()
        """Globals read by functions that live in the ranks. Any cell may call those."""
        self.in_ranks: set[str] = set()
        self.sent: set[str] = set()
        self.trainers: set[str] = set()
        """The variables that hold a parameter or an optimizer, however deep."""
        self.edited: list[Any] = []
        self._variables: dict[str, Snapshot] = {}
        self._forced: set[str] = set()
        self._definitions: dict[int, bytes] = {}
        self._process_state: dict[str, object] = {}
        self._assigned: dict[Target, bytes] = {}
        self._offered: dict[Target, bytes] = {}
        self._verdicts: dict[str, bool] = {}

    def pickler(self, forced: Iterable[str]) -> Pickler:
        """Begin a cell: a pickler that refers to what the ranks have instead of copying it."""
        self._verdicts = dict.fromkeys(forced, False)
        self._forced = set(self._verdicts)
        resent = {id(self.namespace[name]) for name in self._verdicts}
        self.edited = [
            definition
            for definition in self.definitions.by_token.values()
            if id(definition) in self._definitions
            and (
                id(definition) in resent
                or self._definitions[id(definition)] != self._digest(definition)
            )
        ]
        return Pickler(
            self.namespace,
            self.definitions,
            changed={id(definition) for definition in self.edited},
            stand_ins=_Residents(self),
        )

    def is_current(self, name: str) -> bool:
        if name not in self._verdicts:
            self._verdicts[name] = self.is_unchanged(name)
        return self._verdicts[name]

    def is_unchanged(self, name: str) -> bool:
        value = self.namespace.get(name)
        known, digest, _ = self._variables.get(name, (self, b"", b""))
        return known is value and digest == self._variable_digest(name)

    def changed_in_place(self, resent: Iterable[str]) -> dict[str, bool]:
        """Each with whether it is a model whose weights the notebook has left alone."""
        return {
            name: name not in self._forced
            and self._variables[name].weights == self._weights_digest(self.namespace[name]) != b""
            for name in resent
            if name in self._variables and self._variables[name].value is self.namespace[name]
        }

    def snapshot(self, names: Iterable[str]) -> dict[str, Snapshot]:
        """Those of these variables that the notebook has, as they are now."""
        values = {name: self.namespace[name] for name in names if name in self.namespace}
        return {
            name: Snapshot(value, self._variable_digest(name), self._weights_digest(value))
            for name, value in values.items()
        }

    def settle(self, snapshots: Mapping[str, Snapshot]) -> None:
        """Note that the ranks' values of these variables are at least as new as the snapshots."""
        self.in_ranks.update(snapshots)
        self._variables.update(snapshots)

    def settle_definitions(self, definitions: Mapping[str, Any]) -> None:
        for token, definition in definitions.items():
            self.definitions.add(token, definition)
            self._definitions[id(definition)] = self._digest(definition)

    def unsettle(self, names: Iterable[str], tokens: Iterable[str]) -> None:
        """These were packed, but may not have arrived."""
        self.rebound(names)
        self._process_state.clear()
        self._assigned, self._offered = {}, {}
        for token in tokens:
            self.definitions.discard(token)

    def rebound(self, names: Iterable[str]) -> None:
        """The notebook assigned these. `epoch = 0` gives the same object, but is a change."""
        for name in names:
            self._variables.pop(name, None)

    def changed_process_state(self, state: dict[str, Any]) -> dict[str, Any]:
        return {
            k: v
            for k, v in state.items()
            if self._process_state.get(k) != process_state.comparable(v)
        }

    def changed_assignments(self, assigned: dict[Target, Any]) -> dict[Target, Any]:
        self._offered = {target: self._digest([value]) for target, value in assigned.items()}
        return {k: v for k, v in assigned.items() if self._assigned.get(k) != self._offered[k]}

    def settle_process_state(self, state: dict[str, Any]) -> None:
        self._assigned |= self._offered
        self._process_state |= {
            name: process_state.comparable(value) for name, value in state.items()
        }

    def _variable_digest(self, name: str) -> bytes:
        value = self.namespace.get(name)
        return self._digest([value, _writes(value)], lambda: self.trainers.add(name))

    def _weights_digest(self, value: Any) -> bytes:
        weights = [weight.data for weight in _weights(value)]
        return self._digest([weights, _writes(value)]) if weights else b""

    def _digest(self, value: object, on_trainable: Callable[[], None] = lambda: None) -> bytes:
        pickler = _DigestPickler(self.namespace, value, on_trainable)
        try:
            pickler.dump(value)
        except Exception as error:  # A __reduce__ may raise anything. Then only rebinding counts.
            diagnostics.note_error(error)
            return b"unpicklable"
        digest = hashlib.sha1(usedforsecurity=False)
        for segment in pickler.buffers().segments:
            digest.update(segment)
        return digest.digest()


def _weights(value: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    is_model = torch and issubclass(type(value), torch.nn.Module)
    return [*value.parameters(), *value.buffers()] if is_model else []


def _writes(value: object) -> list[int]:
    """Loading the first weights into a model again is a change, although no number differs."""
    with suppress(RuntimeError, ValueError):  # Lazy and inference tensors do not count.
        return [weight._version for weight in _weights(value)]
    return []


class _DigestPickler(Pickler):
    """Counts definitions by identity, so that editing a class does not reset its instances."""

    def __init__(
        self, namespace: dict[str, Any], root: object, on_trainable: Callable[[], None]
    ) -> None:
        super().__init__(namespace)
        self._root = root
        self._on_trainable = on_trainable
        self.shares_files = True

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and issubclass(type(value), (torch.nn.Parameter, torch.optim.Optimizer)):
            self._on_trainable()
        return super().reducer_override(value)

    def reduce_definition(self, value: Any) -> Any:
        if value is not self._root and value.__module__ == "__main__":
            return int, (id(value),)
        return super().reduce_definition(value)


class _Residents(dict[int, Reduced]):
    """Stand-ins for the unchanged models that the ranks hold, and for their parameters.

    With them, an optimizer that is made in the notebook later trains the ranks' model.
    """

    def __init__(self, sync_state: SyncState) -> None:
        super().__init__()
        self._sync_state = sync_state
        self._owners: dict[int, tuple[str, str]] = {}
        torch = sys.modules.get("torch")
        for name in sync_state.in_ranks & sync_state.namespace.keys() if torch else ():
            model = sync_state.namespace[name]
            if torch and isinstance(model, torch.nn.Module):
                for path, part in (*model.named_modules(), *model.named_parameters()):
                    self._owners[id(part)] = name, path

    def __contains__(self, key: object) -> bool:
        return key in self._owners and self._sync_state.is_current(self._owners[key][0])

    def __missing__(self, key: int) -> Reduced:
        return _resident, self._owners[key]


def _resident(name: str, path: str) -> Any:
    part = unpickling.current().namespace[name]
    for step in filter(None, path.split(".")):
        part = getattr(part, step)
    return part
