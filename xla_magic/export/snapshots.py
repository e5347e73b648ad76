"""The notebook's values as they were at a launch, loaded apart from the notebook's own.

Most of the user's modules went to the ranks whole. A script imports them instead, and then gets
only what differs from the import, so that the user can still edit their files. To find that, three
states of each object are compared: its *baseline* after the import, its *copy* from the launch, and
the *live* object, which the notebook may have changed since.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xla_magic.client.launches import Launch
from xla_magic.state.edits import changes, kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.graph import Graph, Node, Routes
from xla_magic.state.edits.parts import Parts, Route
from xla_magic.state.modules.import_log import ImportRecord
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

    def importable(self, record: ImportRecord) -> Iterator[tuple[object, str]]:
        """Give each object that a module's import makes, with the way to it from the module."""
        baseline = record.graph()
        follower = RouteFollower({})
        for node, route, copy in self._objects(baseline):
            if (way := _way(route)) and follower.follow(route) is node.value:
                yield node.value, way
                yield copy, way
        # The graph has nothing that cannot change, but such an object may be compared by identity.
        first = baseline.nodes[id(record.module)].parts.attributes
        for name, copy in self.globals.get(record.name, {}).items():
            live = vars(record.module).get(name)
            is_untracked = type(copy) not in kinds.ATOMS and id(live) not in baseline.nodes
            if is_untracked and first.get(name) is live and not callable(copy):
                yield copy, name

    def module_edits(self, record: ImportRecord) -> Iterator[Edit]:
        """Give the edits that lead from a module's import to its state at the launch."""
        baseline = record.graph()
        by_now = {id(node.value): change for node, change in baseline.changes()}
        edits = self.payload.module_edits.get(record.name)
        if edits is None:
            edits = list(self._as_whole(record, baseline))
        for edit in edits:
            if node := baseline.nodes.get(edit.key):
                change = _trimmed(edit.change, node.parts, by_now.get(edit.key, Change()))
                if change:
                    yield Edit(edit.routes, change, copy=edit.copy if change.has_content else None)

    def _as_whole(self, record: ImportRecord, baseline: Graph) -> Iterator[Edit]:
        """Give a module that went by value as edits, which set all parts of its objects."""
        for node, route, copy in self._objects(baseline):
            if node.value is record.module:
                yield Edit([route], changes.whole(Parts(self.globals[record.name])), id(node.value))
            elif copy is not node.value and node.kind is not kinds.ObjectKind.HOLDER:
                whole = changes.whole(parts.read(copy), has_content=True)
                yield Edit([route], whole, id(node.value), copy=copy)

    def _objects(self, baseline: Graph) -> Iterator[tuple[Node, Route, Any]]:
        """Give each object with its route and its copy. With no copy, the live one stands in."""
        routes = Routes(baseline)
        follower = RouteFollower({})
        edits = (edit for edits in self.payload.module_edits.values() for edit in edits)
        copies = {edit.key: edit.copy for edit in edits}
        for key, node in baseline.nodes.items():
            for route in routes.to(key)[:1]:
                copy = copies.get(key)
                if len(route) > 1 and route[1].key in self.globals.get(route[0].key, ()):
                    copy = follower.follow(route[2:], self.globals[route[0].key][route[1].key])
                is_copy = type(copy).__name__ == type(node.value).__name__
                yield node, route, copy if is_copy else node.value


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


def _trimmed(change: Change, first: Parts, by_now: Change) -> Change:
    """Leave out of a change what the object had at `first`.

    Numbers and texts can be compared. Any other part is a copy here, so it counts as changed if
    the live object has changed it `by_now`.
    """
    rest = replace(change, is_whole=False, has_content=change.has_content and by_now.has_content)
    rest.is_recast &= rest.has_content
    rest.attributes = _newer(change.attributes, first.attributes, by_now.attributes)
    if change.is_whole:
        rest.deleted = [name for name in by_now.deleted if name not in change.attributes]
    if change.items is None or first.items is None or by_now.items is not None or by_now.order:
        return rest
    if isinstance(change.items, dict):
        rest.items = None
        rest.entries = _newer(change.items, dict(first.items), by_now.entries)
        rest.removed = [k for k in first.items if kinds.is_plain_key(k) and k not in change.items]
    elif len(change.items) == len(first.items):
        newer = _newer(dict(enumerate(change.items)), dict(enumerate(first.items)), by_now.entries)
        rest.items = change.items if newer else None
    return rest


def _newer(new: dict[Any, Any], old: Mapping[Any, Any], changed: Collection[Any]) -> dict[Any, Any]:
    newer = {}
    has_new_object_key = not all(map(kinds.is_plain_key, changed))
    for key, part in new.items():
        if not kinds.is_plain_key(key):
            is_newer = has_new_object_key
        elif type(part) not in kinds.ATOMS:
            is_newer = key in changed or key not in old
        else:
            is_newer = key not in old or type(old[key]) is not type(part) or old[key] != part
        if is_newer:
            newer[key] = part
    return newer


def _way(route: Route) -> str:
    """Write the steps after the module as Python, if they are plain enough for that."""
    text = ""
    for how, key in route[1:]:
        if how not in ("attribute", "item") or type(key) not in (str, int):
            return ""
        text += f".{key}" if how == "attribute" else f"[{key!r}]"
    return text.removeprefix(".")
