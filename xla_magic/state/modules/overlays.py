"""For a module that a rank imports afresh: what the notebook did to it, to be laid over it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches.import_hook import around_import, when_imported
from xla_magic.state import process_state
from xla_magic.state.edits import changes, merging
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.kinds import Kind
from xla_magic.state.edits.merging import Match
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.edits.tracking import Graph, Node, Walker
from xla_magic.state.modules.import_log import ImportRecord

_SMALL_BYTES = 1 << 20


@dataclass
class Layer:
    """For one object that the module made when it was imported."""

    routes: list[Route]
    copy: Any = None
    change: Change | None = None
    is_held: bool = False
    """Whether `copy` is an object that kept ranks had before, which the module is to take."""


@dataclass
class Overlay:
    module: str
    is_needed: bool
    layers: list[Layer] = field(default_factory=list)


def changed(
    record: ImportRecord, graph: Graph, stored: Collection[str], *, is_whole: bool, is_needed: bool
) -> dict[int, Change]:
    """By id. `stored` are the attributes that the user's code assigns anywhere."""
    writes = {}
    if not record.conditions:  # The notebook may have changed it before it was noted.
        for key, node in graph.nodes.items():
            if names := node.parts.attributes.keys() & stored:
                writes[key] = [Step("attribute", name) for name in names]
    found = graph.changes(writes, lambda node: not is_needed and _is_costly(node))
    if is_whole:
        data = graph.reachable([record.module], lambda node: not _is_definition(node.value))
        keys = [key for key, node in data.items() if node.kind is not Kind.HOLDER]
        fresh = Graph(nodes=graph.nodes).reread(keys)  # As they are pickled, and so not passively.
        found += [(node, _refill(node, graph.nodes[id(node.value)])) for node in fresh]
    for node, change in found:
        if isinstance(node.parts.items, list) and (change.appended or change.entries):
            change.items, change.appended, change.entries = node.parts.items, [], {}
    return {id(node.value): change for node, change in found if change}


def find(route: Route) -> Any:
    """The object that a freshly imported module has there."""
    importlib.import_module(route[0].key)
    return Walker({}).follow(route)


def guard_imports(conditions: Mapping[str, Mapping[str, Any]]) -> list[Callable[[], None]]:
    """Have these modules imported as they were in the notebook, and leave no trace outside.

    Gives the functions that cancel this.
    """
    return [
        around_import(name, functools.partial(_as_before, name, own))
        for name, own in conditions.items()
    ]


def lay(overlay: Overlay, loaded: list[object], replace: Callable[[dict[int, Any]], None]) -> Any:
    """Now, or when the module is imported. Gives a function that cancels the latter."""
    if overlay.is_needed:
        with suppress(Exception):  # If the cell uses it, its own import shows the error.
            importlib.import_module(overlay.module)
    roots = loaded if overlay.module in sys.modules else []
    return when_imported(overlay.module, lambda _: replace(_lay(overlay.layers, roots)))


def _lay(layers: list[Layer], loaded: list[object]) -> dict[int, Any]:
    walker, matches, taken = Walker({}), [], {}
    for layer in layers:
        target = next((own for own in map(walker.follow, layer.routes) if own is not None), None)
        is_alike = layer.copy is None or type(layer.copy).__name__ == type(target).__name__
        if target is None or not is_alike:
            continue  # An edit has taken the place away.
        if layer.is_held:
            taken[id(target)] = layer.copy
        elif not layer.change or changes.fits(layer.change, target):
            matches.append(Match(target, layer.copy, layer.change))
    return merging.merge(matches, loaded) | taken


def _refill(now: Node, then: Node) -> Change:
    change = changes.whole(now.parts, has_content=now.fingerprint is not None)
    if isinstance(now.value, ModuleType):  # Its definitions are its own, and so is what it adds.
        change.is_whole, first = False, then.parts.attributes
        change.deleted = list(first.keys() - now.parts.attributes.keys())
        for name, value in now.parts.attributes.items():
            if first.get(name) is value and (
                _is_definition(value) or isinstance(value, ModuleType)
            ):
                del change.attributes[name]
    return change


def _is_definition(value: object) -> bool:
    return issubclass(type(value), type | FunctionType) or hasattr(type(value), "cache_info")


def _is_costly(node: Node) -> bool:
    if node.kind is Kind.DATA:
        with suppress(RuntimeError, ValueError):
            return bool(node.value.nbytes > _SMALL_BYTES)
    return node.fingerprint is not None


@contextlib.contextmanager
def _as_before(name: str, conditions: Mapping[str, Any]) -> Iterator[None]:
    """The notebook's state is later than anything that the module's code sets."""
    if not getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
        yield  # A reload is meant to have its effects.
        return
    state = process_state.capture() | {"directory": os.getcwd(), "arguments": list(sys.argv)}
    environment, path, others = (
        dict(os.environ),
        list(sys.path),
        Graph(reads_data=False, is_passive=True),
    )
    others.add_roots(
        {
            Step("module", own): module
            for own, module in origins.users_modules().items()
            if not getattr(module.__spec__, "_initializing", False)
        },
        merging.MOST_SEARCHED,
    )
    with suppress(OSError):  # The directory may be gone, or on another host.
        process_state.restore(conditions)
    try:
        yield
    finally:
        process_state.restore(state | {"environment": environment})
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
        for node, _ in others.changes(skip=lambda node: node.kind is not Kind.PLAIN):
            _undo(node, others.nodes[id(node.value)])


def _undo(now: Node, then: Node) -> None:
    """What was added under a new name stays, since an edit may have added it."""
    change = changes.between(now.parts, then.parts)
    change.deleted, change.removed, change.order = [], [], []
    changes.apply(change, now.value)
