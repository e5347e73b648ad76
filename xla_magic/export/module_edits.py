"""A script imports the user's modules, and then replays what the notebook had done to them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from xla_magic.export.snapshots import Snapshot
from xla_magic.state.edits import changes, kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.graph import Graph, Routes
from xla_magic.state.edits.parts import Parts, Route
from xla_magic.state.modules.import_log import ImportRecord


def importable(
    snapshot: Snapshot, records: Iterable[ImportRecord]
) -> Iterator[tuple[object, str, str]]:
    """Give each object that a module's import makes, with the module and the way from there."""
    follower = RouteFollower({})
    for record in records:
        graph = record.graph()
        routes = Routes(graph)
        for key, node in graph.nodes.items():
            for route in routes.to(key)[:1]:
                if (way := _way(route)) and follower.follow(route) is node.value:
                    yield node.value, record.name, way
                    yield _at_launch(snapshot, route, node.value), record.name, way
        # The graph has nothing that cannot change, but such an object may be compared by identity.
        first = graph.nodes[id(record.module)].parts.attributes
        for name, copy in snapshot.globals.get(record.name, {}).items():
            live = vars(record.module).get(name)
            is_untracked = type(copy) not in kinds.ATOMS and id(live) not in graph.nodes
            if is_untracked and first.get(name) is live and not callable(copy):
                yield copy, record.name, name


def find(snapshot: Snapshot, records: Iterable[ImportRecord]) -> Iterator[Edit]:
    """Give the edits that lead from each module's import to its state at the launch.

    Most modules went to the ranks whole. A script gets only what differs from the import, so that
    the user can still edit the module's file.
    """
    for record in records:
        baseline = record.graph()
        by_now = {id(node.value): change for node, change in baseline.changes()}
        edits = snapshot.payload.module_edits.get(record.name)
        if edits is None:  # It went by value.
            edits = list(_whole_module(snapshot, record, baseline))
        for edit in edits:
            if edit.key in baseline.nodes:
                first = baseline.nodes[edit.key].parts
                change = _trimmed(edit.change, first, by_now.get(edit.key, Change()))
                if change:
                    yield Edit(edit.routes, change, copy=edit.copy if change.has_content else None)


def _whole_module(snapshot: Snapshot, record: ImportRecord, baseline: Graph) -> Iterator[Edit]:
    routes = Routes(baseline)
    for key, node in baseline.nodes.items():
        for route in routes.to(key)[:1]:
            copy = _at_launch(snapshot, route, node.value)
            if node.value is record.module:
                yield Edit([route], changes.whole(Parts(snapshot.globals[record.name])), key)
            elif copy is not node.value and node.kind is not kinds.Kind.HOLDER:
                whole = changes.whole(parts.read(copy), has_content=True)
                yield Edit([route], whole, key, copy=copy)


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
    if first.items is None or by_now.items is not None or by_now.order:
        return rest
    if isinstance(change.items, dict):
        rest.items = None
        rest.entries = _newer(change.items, dict(first.items), by_now.entries)
        rest.removed = [k for k in first.items if kinds.is_plain_key(k) and k not in change.items]
    elif change.items is not None and len(change.items) == len(first.items):
        old = dict(enumerate(first.items))
        if not _newer(dict(enumerate(change.items)), old, by_now.entries):
            rest.items = None
    return rest


def _newer(new: dict[Any, Any], old: dict[Any, Any], changed: Collection[Any]) -> dict[Any, Any]:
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


def _at_launch(snapshot: Snapshot, route: Route, live: object) -> Any:
    """Give the snapshot's copy of a module's object, or else the live one."""
    module_globals = snapshot.globals.get(route[0].key, {})
    if len(route) > 1 and route[1].key in module_globals:
        copy = RouteFollower({}).follow(route[2:], module_globals[route[1].key])
    else:
        edits = snapshot.payload.module_edits.get(route[0].key, [])
        copy = next((edit.copy for edit in edits if route in edit.routes), None)
    return copy if type(copy).__name__ == type(live).__name__ else live


def _way(route: Route) -> str:
    """Write the steps after the module as Python, if they are plain enough for that."""
    text = ""
    for how, key in route[1:]:
        if how not in ("attribute", "item") or type(key) not in (str, int):
            return ""
        text += f".{key}" if how == "attribute" else f"[{key!r}]"
    return text.removeprefix(".")
