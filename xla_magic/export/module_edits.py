"""A script imports the user's modules, and then replays what the notebook had done to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from xla_magic.export.snapshots import Snapshot
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.graph import Routes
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
    """The live modules show which parts have changed, and the snapshot has their values."""
    for record in records:
        graph = record.graph()
        routes = Routes(graph)
        for node, change in graph.changes():
            for route in routes.to(id(node.value))[:1]:
                value = _at_launch(snapshot, route, node.value)
                then = parts.read(value)
                if value is record.module and record.name in snapshot.globals:
                    then = Parts(snapshot.globals[record.name])
                change.attributes = _only(then.attributes, change.attributes)
                if isinstance(then.items, dict) and change.items is None:
                    change.entries = _only(then.items, change.entries)
                elif change.items is not None or change.entries or change.appended:
                    change.items = then.items
                    change.entries = {}
                    change.appended = []
                yield Edit([route], change, copy=value if change.has_content else None)


def _only(values: dict[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    return {key: values[key] for key in keys if key in values}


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
