"""In a rank or an exported script: edits modules once they have been imported."""

import contextlib
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches.import_hook import around_import, when_imported
from xla_magic.state import process_state
from xla_magic.state.edits import changes, editing, parts, walk
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.graph import Graph
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Route, Step

_ABSENT = object()


def find_in_users_module(route: Route) -> Any:
    """Give the object that a freshly imported module of the user's has there."""
    importlib.import_module(route[0].key)
    return RouteFollower({}).follow(route)


def find_in_library(route: Route) -> Any:
    """Give a library's object. It asks in the usual way, since a library may make it only then."""
    value: Any = importlib.import_module(route[0].key)
    for how, key in route[1:]:
        value = getattr(value, key) if how == "attribute" else value[key]
    return value


def edit_that_sets(route: Route, value: object = _ABSENT) -> Edit:
    """Make the edit that sets the part at the end of a route. With no value, it deletes it."""
    how, key = route[-1]
    if value is _ABSENT:
        change = Change(deleted=[key]) if how == "attribute" else Change(removed=[key])
    elif how == "attribute":
        change = Change(attributes={key: value})
    elif how == "item":
        change = Change(entries={key: value})
    else:
        change = Change(members=[key])
    return Edit([route[:-1]], change)


def findings_of(edits: Iterable[Edit]) -> dict[Route, Any]:
    """Do the opposite of `edit_that_sets`: give the route and the value of each part."""
    findings: dict[Route, Any] = {}
    for edit in edits:
        change = edit.change
        values = [*change.attributes.values(), *change.entries.values(), *change.members]
        routes = [(*edit.routes[0], step) for step in change.steps()]
        findings.update(zip(routes, values, strict=True))
    return findings


def edit_libraries(
    edits: Iterable[Edit], undone: Iterable[Route], originals: dict[Route, Any]
) -> None:
    """Make each edit when its module is imported, which the cell may never need.

    `originals` collects what the libraries had before. The parts in `undone` get that back.
    """
    for route in undone:
        when_imported(route[0].key, functools.partial(_undo, route, originals))
    for edit in edits:
        when_imported(edit.routes[0][0].key, functools.partial(_edit_library, edit, originals))


def _undo(route: Route, originals: dict[Route, Any], module: object) -> None:
    _edit_library(edit_that_sets(route, originals.get(route, _ABSENT)), originals, module)


def _edit_library(edit: Edit, originals: dict[Route, Any], _module: object) -> None:
    try:
        owner = find_in_library(edit.routes[0])
        for step in edit.change.steps():
            table = parts.dictionary_of(owner) if step.how == "attribute" else owner
            original = table.get(step.key, _ABSENT) if isinstance(table, Mapping) else _ABSENT
            originals.setdefault((*edit.routes[0], step), original)
        editing.apply([edit], lambda _: owner)
    except Exception as error:  # This runs inside the user's `import`.
        place = edit.places()[0]
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"The notebook's `{place}` did not reach the rank. {reason}", stacklevel=1)


def guard_imports(conditions: Mapping[str, Mapping[str, Any]]) -> list[Callable[[], None]]:
    """Have these modules imported as they were in the notebook, and leave no trace outside.

    `conditions` has the generators and the directory before each import. The result is the
    functions that cancel this.
    """
    return [
        around_import(name, functools.partial(_as_in_notebook, name, conditions[name]))
        for name in conditions
    ]


@contextlib.contextmanager
def _as_in_notebook(name: str, conditions: Mapping[str, Any]) -> Iterator[None]:
    """Undo what the module's code sets elsewhere, since the notebook's state is later than that."""
    if not _is_being_imported(sys.modules.get(name)):
        yield  # A reload is meant to have its effects.
        return
    state = process_state.capture()
    state |= {"directory": os.getcwd(), "arguments": [*sys.argv], "environment": {**os.environ}}
    path = list(sys.path)
    others = Graph(reads_data=False, is_passive=True)
    for other, module in origins.users_modules().items():
        if not _is_being_imported(module):
            others.add_roots({Step("module", other): module}, walk.LIMIT)
    with suppress(OSError):  # The directory may be gone, or on another host.
        process_state.restore(conditions)
    try:
        yield
    finally:
        process_state.restore(state)
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
        for node, _ in others.changes(skip=lambda node: node.kind is not ObjectKind.PLAIN):
            back = changes.between(node.parts, others.nodes[id(node.value)].parts)
            # What is under a new name stays, since an edit of the file may have added it.
            back.deleted.clear()
            back.removed.clear()
            back.order.clear()
            changes.apply(back, node.value)


def _is_being_imported(module: object) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)
