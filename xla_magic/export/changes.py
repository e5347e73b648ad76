"""Writes what the notebook did to objects that a script gets elsewhere, as assignments."""

from __future__ import annotations

import copy
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from xla_magic.export.body import Body
from xla_magic.export.snapshots import Snapshot
from xla_magic.export.source_text import INDENT
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.edits.tracking import Walker
from xla_magic.state.modules.import_log import ImportRecord
from xla_magic.state.modules.library_changes import Place
from xla_magic.state.modules.vocabulary import cell_texts


def note_modules(body: Body, snapshot: Snapshot, records: Iterable[ImportRecord]) -> None:
    """An object that one of the user's modules made stays that module's."""
    for record in records:
        graph = record.graph()
        routes = graph.routes()
        for key, node in graph.nodes.items():
            for route in routes.to(key)[:1]:
                is_named = all(step.how in ("attribute", "item") for step in route[1:])
                is_named = is_named and all(type(step.key) in (str, int) for step in route)
                if is_named and len(route) > 1 and Walker({}).follow(route) is node.value:
                    way = "".join(_text(step) for step in route[1:]).removeprefix(".")
                    for loaded in (node.value, _at_launch(snapshot, route, node.value)):
                        body.importable.setdefault(id(loaded), (loaded, record.name, way))
        for name, loaded in snapshot.globals.get(record.name, {}).items():
            first = graph.nodes[id(record.module)].parts.attributes.get(name)
            is_shared = type(loaded) not in kinds.ATOMS and id(first) not in graph.nodes
            if is_shared and first is vars(record.module).get(name) and not callable(loaded):
                body.importable.setdefault(id(loaded), (loaded, record.name, name))


def of_modules(body: Body, snapshot: Snapshot, records: Iterable[ImportRecord]) -> None:
    """The live modules show where there are changes, and the snapshot has their values."""
    for record in records:
        graph = record.graph()
        routes = graph.routes()
        for node, change in graph.changes():
            for route in routes.to(id(node.value))[:1]:
                value = _at_launch(snapshot, route, node.value)
                own = snapshot.globals.get(record.name) if len(route) == 1 else None
                then = parts.Parts(own) if own else parts.read(value)
                items: Any = then.items
                change.attributes = {n: then.attributes[n] for n in _both(change.attributes, then)}
                if isinstance(items, dict) and change.items is None:
                    change.entries = {key: items[key] for key in change.entries if key in items}
                elif change.items is not None or change.entries or change.appended:
                    change.items, change.entries, change.appended = items, {}, []
                body.statements.extend(list(_lines(body, body.follow(route), change, value)))


def of_libraries(
    body: Body, changes: dict[Place, Any], namespace: Mapping[str, Any]
) -> dict[Place, Any]:
    """Write the assignments that the notebook made. Give the rest, for the side file.

    The rest are entries of registries, and plain values that may be the library's own.
    """
    rest = {}
    for place, value in changes.items():
        is_plain = type(value) in kinds.ATOMS
        if place.how == "attribute" and (not is_plain or _is_assigned(place, namespace)):
            target = f"{body.follow(place.route)}.{place.key}"
            body.statements.append(body.assignment(target, value))
        else:
            rest[place] = value
    return rest


def _is_assigned(place: Place, namespace: Mapping[str, Any]) -> bool:
    """Say whether a cell has `owner.attribute = ...`, with the owner under any of its names."""
    owner = Walker({}).follow(place.route)
    owners_name = str(place.route[-1].key).rpartition(".")[2]
    assignment = re.compile(rf"(\w+)\.{re.escape(place.key)}\s*=[^=]")
    names = {name for text in cell_texts(namespace) for name in assignment.findall(text)}
    return any(name == owners_name or namespace.get(name, place) is owner for name in names)


def between_kept_cells(body: Body, snapshot: Snapshot, set_in_ranks: Collection[str]) -> list[str]:
    """Gives the places of the changes that a script cannot repeat."""
    payload, lines, lost = snapshot.payload, list[str](), []
    for key in payload.objects.keys() & snapshot.earlier.keys() - payload.changes.keys():
        body.note_same(payload.objects[key], snapshot.earlier[key])
    for key, change in payload.changes.items():
        routes, earlier = snapshot.routes(key), snapshot.earlier.get(key)
        known = [own for own in routes if own[0].how == "module" or body.has(own[0].key)]
        lost += [
            parts.describe(own) for own in routes if own not in known and own[0].key in set_in_ranks
        ]
        if known or earlier is not None:
            target = body.follow(known[0]) if known else body.expression(earlier, "changed")
            lines += _lines(body, target, change, payload.objects.get(key, earlier))
    if lines:  # In a function, so that they can be watched as the notebook's statements were.
        name, text = body.new_name("changes"), textwrap.indent("\n".join(lines), INDENT)
        body.statements += [f"def {name}():\n{text}", f"{body.saved}.pass_on({name})"]
    return lost


def _lines(body: Body, target: str, change: Change, value: Any) -> Iterator[str]:
    """`value` is the object, or with `has_content` a copy of it that has the new content."""
    is_set = isinstance(value, set)
    if change.has_content and kinds.of(value) is not kinds.Kind.DATA:
        new = body.expression(copy.copy(value), target)
        yield f"{body.saved}.replace({target}, {new})"
        body.note_place(value, new)
        return
    if change.has_content and kinds.is_a(type(value), "torch", "Tensor"):
        yield f"{target}.data = {body.expression(value.data, target)}"
    elif change.has_content:
        yield f"{target}[...] = {body.expression(value.copy(), target)}"
    if change.has_content:
        body.note_place(value, target)
    for name, own in change.attributes.items():
        if name not in parts.READ_ONLY and not (change.is_whole and name == "__class__"):
            yield body.assignment(f"{target}.{name}", own)
    yield from (f"del {target}.{name}" for name in change.deleted)
    if change.items is not None:
        yield f"{target}.clear()"
    for key in (body.expression(own, target) for own in change.removed):
        yield f"{target}.discard({key})" if is_set else f"{target}.pop({key}, None)"
    entries = change.items if isinstance(change.items, dict) else change.entries
    for key, own in entries.items():
        if is_set:
            yield f"{target}.add({body.expression(key, target)})"
        else:
            yield body.assignment(body.follow([Step("item", key)], target), own)
    if appended := change.items if isinstance(change.items, list) else change.appended:
        yield f"{target}.extend({body.expression(list(appended), target)})"


def _both(names: Iterable[str], then: parts.Parts) -> list[str]:
    return [name for name in names if name in then.attributes]


def _at_launch(snapshot: Snapshot, route: Route, live: object) -> Any:
    """The snapshot's copy of a module's object, or else the live one."""
    if len(route) > 1 and route[1].key in (own := snapshot.globals.get(route[0].key, {})):
        found = Walker({}).follow(route[2:], own[route[1].key])
    else:
        layers = (layer for overlay in snapshot.payload.overlays for layer in overlay.layers)
        found = next((layer.copy for layer in layers if route in layer.routes), None)
    return found if type(found).__name__ == type(live).__name__ else live


def _text(step: Step) -> str:
    return f".{step.key}" if step.how == "attribute" else f"[{step.key!r}]"
