"""Warns of a reset that may or may not have run, if the kept ranks have moved on from its value.

The notebook sends an *outline* of each value in doubt: enough of it to tell it from another. A
rank compares that with the outline of its own.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from xla_magic.serialization import process_state
from xla_magic.serialization.graph import fingerprints, kinds, parts
from xla_magic.serialization.graph.changes import EVERYTHING, Change
from xla_magic.serialization.graph.parts import Route, Step
from xla_magic.serialization.graph.tracking import Graph, Walker
from xla_magic.serialization.resets.writes import ANY_VALUE, EMPTY, Write, Writes

_OUTLINED_ITEMS = 1000


class Doubt(NamedTuple):
    where: Route | str
    """The way to a value, or the name of a setting, or `$` and that of an environment variable."""
    outline: str


def find(
    writes: Writes, graph: Graph, changes: Mapping[int, Change], current: Mapping[str, Any]
) -> list[Doubt]:
    """In the notebook. `current` are the variables that the ranks will not be sent again."""
    found: dict[Route | str, str] = {}
    routes = graph.routes() if writes.doubts else None
    for write in writes.doubts:
        if write.target == "variable":
            if write.key in current and _may_have_run(write, current[write.key]):
                found[(Step("variable", write.key),)] = _outline(current[write.key])
        elif write.target == "setting" and write.key not in writes.settings:
            found[write.key] = _outline_of_setting(write.key)
        elif write.target == "environment" and write.key not in writes.environment:
            found[f"${write.key}"] = _outline_of_setting(f"${write.key}")
        elif write.owner and routes:
            for key, value in _candidates(write, graph):
                is_sent = key in changes and _covers(changes[key], write.key)
                last = () if write.key == EVERYTHING else (write.key,)
                if not is_sent and _may_have_run(write, value):
                    found |= {(*route, *last): _outline(value) for route in routes.to(key)[:1]}
    return [Doubt(*pair) for pair in found.items()]


def warnings(doubts: Iterable[Doubt], namespace: Mapping[str, Any]) -> Iterator[str]:
    """In a rank, once the notebook's changes have arrived. It names each variable once."""
    walker, named = Walker(namespace), set()
    for where, outline in sorted(doubts, key=str):
        if isinstance(where, str):
            if _outline_of_setting(where) != outline:
                what = where[1:] if where[0] == "$" else process_state.setter_name(where)
                yield _warning(what, "If it did, repeat that in this cell.")
            continue
        how, root = where[0]
        if root in named or (how == "variable" and root not in namespace):
            continue
        if _outline(walker.follow(where)) != outline:
            named.add(root)
            fix = f"If it did, add --in {root}, which sends them the notebook's `{root}`."
            if how == "module":
                fix = "If it did, repeat that in this cell."
            yield _warning(parts.describe(where), fix)


def _warning(what: str, fix: str) -> str:
    return (
        f"Code in the notebook may have reset `{what}`, but xla_magic cannot tell whether it ran. "
        f"The kept ranks have moved on from the notebook's value, and keep their own. {fix}"
    )


def _candidates(write: Write, graph: Graph) -> Iterator[tuple[int, Any]]:
    """Give the id of each object that may be meant, and the notebook's value of the part."""
    if write.owner not in graph.nodes:
        return
    owner = graph.nodes[write.owner]
    nodes = graph.reachable([owner.value]) if write.target == "some part" else {write.owner: owner}
    for key, node in nodes.items():
        is_data = node.kind is kinds.Kind.DATA
        if write.key == EVERYTHING:
            if node is owner or is_data or node.parts.items is not None:
                yield key, node.value
            continue
        try:
            yield key, node.parts.take(write.key)
        except (LookupError, TypeError):
            if write.target == "part":  # It may have been deleted again.
                yield key, None


def _may_have_run(write: Write, value: Any) -> bool:
    """If the notebook's value is not the one that the code writes, the code has not run."""
    if write.value is EMPTY:
        return not parts.read(value).items
    return write.value is ANY_VALUE or _outline(write.value) == _outline(value)


def _covers(change: Change, step: Step) -> bool:
    if change.has_content or change.is_whole:
        return True
    if step.how == "attribute":
        return step.key in change.attributes or step.key in change.deleted
    return change.items is not None or step.key in change.entries or step.key in change.removed


def _outline_of_setting(name: str) -> str:
    if name[0] == "$":
        return _outline(os.environ.get(name[1:]))
    state = process_state.capture() | {"directory": os.getcwd()}
    return _digest(repr(process_state.comparable(state.get(name))).encode())


def _outline(value: Any, depth: int = 3) -> str:
    kind = kinds.of(value)
    if type(value) in kinds.ATOMS:
        return _digest(repr(value).encode())
    if kind is kinds.Kind.DATA:
        is_tensor = kinds.is_a(type(value), "torch", "Tensor")
        return _digest(fingerprints.memory(value.detach().cpu() if is_tensor else value))
    if kind is kinds.Kind.OPAQUE:
        return _digest(fingerprints.pickled(value))
    held = parts.read(value)
    items: Any = held.items or ()
    members = [*held.attributes.values(), *(items.values() if isinstance(items, dict) else items)]
    if not depth or callable(value):
        return f"{type(value).__name__} {len(items)}"
    inner = [_outline(member, depth - 1) for member in itertools.islice(members, _OUTLINED_ITEMS)]
    return _digest(f"{type(value).__name__} {len(items)} {inner}".encode())


def _digest(data: bytes | memoryview) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
