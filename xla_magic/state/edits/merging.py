"""Joins copies that have just been loaded with the objects that they are copies of."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from xla_magic.state.edits import changes, kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.kinds import ATOMS, Kind
from xla_magic.state.edits.parts import Parts

MOST_SEARCHED = 200_000
"""A search through all that a process holds ends after this many objects."""


@dataclass
class Match:
    target: Any
    """The object that is here."""
    copy: Any = None
    change: Change | None = None


def merge(matches: Collection[Match], loaded: Iterable[object]) -> dict[int, Any]:
    """Change the targets, and make what was loaded hold them in place of their copies.

    Gives the copies that must replace their targets, by the target's id. Use `substitute` on these.
    """
    successors, replacements = dict[int, Any](), dict[int, Any]()
    for match in matches:
        target, copy, change = match.target, match.copy, match.change
        if copy is None or copy is target:
            continue
        if (
            change
            and change.has_content
            and not changes.fill(target, copy, is_recast=change.is_recast)
        ):
            replacements[id(target)] = copy
        else:
            successors[id(copy)] = target
    pending = [match for match in matches if match.change and id(match.target) not in replacements]
    if successors:
        own = [*loaded, *replacements.values(), *(vars(match.change) for match in pending)]
        substitute(own, successors, avoid={id(match.target) for match in matches})
    for match in pending:
        if match.change:
            changes.apply(match.change, match.target)
    return replacements


def substitute(
    roots: Iterable[object],
    successors: Mapping[int, Any],
    avoid: Collection[int] = (),
    limit: float = math.inf,
) -> None:
    """Wherever the roots lead to an object that has a successor, put that in its place."""
    if successors:
        _Substitution(successors, avoid).run(roots, limit)


class _Substitution:
    def __init__(self, successors: Mapping[int, Any], avoid: Collection[int]) -> None:
        self._successors, self._avoid = successors, avoid
        self._seen: dict[int, tuple[object, object]] = {}
        self._waiting = collections.deque[Any]()

    def run(self, roots: Iterable[object], limit: float) -> None:
        for root in roots:
            if issubclass(type(root), ModuleType):
                self._waiting.append(root)
            else:
                self._replace(root)
        while self._waiting and len(self._seen) < limit:
            owner = self._waiting.popleft()
            old = parts.read(owner)
            if not (new := self._replace_in(old)).is_same(old):
                change = changes.between(Parts(old.attributes), Parts(new.attributes))
                change.items = None if parts.are_same(old.items, new.items) else new.items
                changes.apply(change, owner)

    def _replace(self, value: Any) -> Any:
        key = id(value)
        if key in self._successors:
            return self._successors[key]
        if key in self._seen:
            return self._seen[key][1]
        if key in self._avoid or (kind := kinds.of(value)) is Kind.VALUE:
            return value
        self._seen[key] = value, value
        if kind is not Kind.HOLDER:
            self._waiting.append(value)
        elif not (new := self._replace_in(old := parts.read(value))).is_same(old):
            self._seen[key] = value, parts.rebuild(value, new)
        return self._seen[key][1]

    def _replace_in(self, old: Parts) -> Parts:
        replace, items = self._replace, old.items
        if isinstance(items, dict):
            if not ATOMS.issuperset(map(type, (*items, *items.values()))):
                items = {replace(key): replace(part) for key, part in items.items()}
        elif items and not ATOMS.issuperset(map(type, items)):
            items = list(map(replace, items))
        return Parts({name: replace(part) for name, part in old.attributes.items()}, items)
