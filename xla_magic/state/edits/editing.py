"""The one format for "make this change there", and the one function that applies it."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.state.edits import changes, kinds, parts, walk
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Parts, Route, Step
from xla_magic.state.edits.walk import Walk

CUT_SHORT = (
    f"An object that cannot change in place, such as a data frame, was replaced by a newer copy. "
    f"The search for all that holds it ended after {walk.LIMIT:,} objects, so something deep "
    "within a large variable may still hold the old one."
)


@dataclass
class Edit:
    """With no change and no copy, an edit only says where an object's counterpart is.

    Side files store these, so a field keeps its name and a new one needs a plain default.
    """

    routes: list[Route] = field(default_factory=list)
    change: Change = field(default_factory=Change)
    key: int = 0
    """The object's id in the notebook."""
    class_name: str = ""
    """If this is given, an object of another class at the end of a route is not the one."""
    copy: Any = None
    """A new copy of the object, if one arrived too. It has the content, such as a tensor's data.

    If a list `[copy]` has arrived with it, that becomes `[counterpart]`.
    """
    replaces: bool = False
    """Whether the copy is to take the counterpart's place instead, wherever that is held."""

    def places(self) -> list[str]:
        """Name what it changes, as the user would write it."""
        route = self.routes[0] if self.routes else (Step("variable", self.class_name),)
        steps = self.change.steps() or [changes.EVERYTHING]
        return [parts.describe((*route, step)) for step in steps]


class RouteFollower:
    """Follows routes through objects as they are now, and reads each object once.

    `counterparts` are those of the notebook's objects, by their ids there.
    """

    def __init__(
        self, namespace: Mapping[str, Any], counterparts: Mapping[int, Any] | None = None
    ) -> None:
        self._roots: dict[str, Mapping[Any, Any]] = {
            "variable": namespace,
            "module": sys.modules,
            "counterpart": {} if counterparts is None else counterparts,
        }
        self._read: dict[int, tuple[object, Parts]] = {}

    def follow(self, route: Route, start: object = None) -> Any:
        """Give the object at the end of the route, or None if there is none."""
        value = start
        for step in route:
            if step.how in self._roots:
                value = self._roots[step.how].get(step.key)
                continue
            if id(value) not in self._read:
                self._read[id(value)] = value, parts.read(value)
            try:
                value = self._read[id(value)][1].take(step)
            except (LookupError, TypeError):
                return None
        return value

    def locate(self, edit: Edit) -> Any:
        """Give the first object of the right class that one of the edit's routes leads to."""
        for target in map(self.follow, edit.routes):
            if target is not None and edit.class_name in ("", type(target).__name__):
                return target
        return None


def apply(
    edits: Iterable[Edit], locate: Callable[[Edit], Any], loaded: Iterable[object] = ()
) -> dict[int, Any]:
    """Make each edit on the object that `locate` gives for it, if there is one.

    `loaded` is all else that came in the same pickle. Wherever it holds an edit's copy, it gets the
    edited object instead. But some objects cannot take new content, as a data frame cannot. Their
    copies are returned, by the id of the object that each must replace, for `replace_everywhere`.
    """
    located = [(edit, locate(edit)) for edit in edits]
    targets = [(e, t) for e, t in located if t is not None and changes.fits(e.change, t)]
    targets_by_copy: dict[int, Any] = {}
    replacements: dict[int, Any] = {}
    for edit, target in targets:
        if edit.copy is None or edit.copy is target:
            continue
        can_stay = not edit.replaces
        if can_stay and edit.change.has_content:
            can_stay = changes.fill(target, edit.copy, is_recast=edit.change.is_recast)
        if can_stay:
            targets_by_copy[id(edit.copy)] = target
        else:
            replacements[id(target)] = edit.copy
    pending = [(e.change, t) for e, t in targets if e.change and id(t) not in replacements]
    if targets_by_copy:
        arrived = [*loaded, *replacements.values(), *(vars(change) for change, _ in pending)]
        avoided = {id(target) for _, target in targets}
        _Substitution(targets_by_copy, avoided, math.inf).run(arrived)
    for change, target in pending:
        changes.apply(change, target)
    return replacements


def replace_everywhere(replacements: Mapping[int, Any], roots: Iterable[object]) -> list[str]:
    """Put new objects in the place of old ones, within the roots and the user's modules.

    The replacements go by the ids of the old objects. The result is a warning, if one is due.
    """
    if not replacements:
        return []
    substitution = _Substitution(replacements, (), walk.LIMIT)
    substitution.run([*roots, *origins.users_modules().values()])
    return [CUT_SHORT] if substitution.owners.is_cut_short else []


def sendable(
    edits: list[Edit], can_pickle: Callable[[object], bool]
) -> tuple[list[Edit], list[Route]]:
    """Give the edits without the parts that cannot be pickled, and the routes to those parts.

    The cell may have no use for such a part, so it must not stop the run.
    """
    if not edits or can_pickle(edits):
        return edits, []
    fit_edits = []
    unsent = []
    for edit in edits:
        change, steps = edit.change.without(lambda part: not can_pickle(part))
        fit_edits.append(replace(edit, change=change))
        if not can_pickle(edit.copy):
            change.has_content = False
            fit_edits[-1].copy = None
            steps.append(changes.EVERYTHING)
        route = edit.routes[0] if edit.routes else (Step("variable", edit.class_name),)
        unsent += [(*route, step) for step in steps]
    return fit_edits, unsent


class _Substitution:
    """Puts new objects, the `successors`, in the place of old ones, whose ids are their keys.

    Each object that it meets joins `owners`, and is later changed in place. One that cannot change,
    such as a tuple, is built anew. It does not look into the objects whose ids are in `avoided`.
    """

    def __init__(
        self, successors: Mapping[int, Any], avoided: Collection[int], limit: float
    ) -> None:
        self._successors = successors
        self._avoided = avoided
        self._holders: dict[int, tuple[object, object]] = {}
        """Each holder and its successor, by the id of the first."""
        self.owners = Walk[Any]((), limit=limit)

    def run(self, roots: Iterable[object]) -> None:
        for root in roots:
            if issubclass(type(root), ModuleType):
                self.owners.add([root])
            else:
                self._successor_of(root)
        for owner in self.owners:
            old = parts.read(owner)
            new = self._replace_in(old)
            if not new.is_same(old):
                change = changes.between(Parts(old.attributes), Parts(new.attributes))
                if not parts.are_same(old.items, new.items):
                    change.items = new.items
                changes.apply(change, owner)

    def _successor_of(self, value: Any) -> Any:
        key = id(value)
        if key in self._successors:
            return self._successors[key]
        kind = kinds.of(value)
        is_closure = type(value) is FunctionType and value.__closure__  # Even a library's.
        if key in self._avoided or (kind is ObjectKind.VALUE and not is_closure):
            return value
        if kind is not ObjectKind.HOLDER:
            self.owners.add([value])
            return value
        if key not in self._holders:
            self._holders[key] = value, value
            old = parts.read(value)
            new = self._replace_in(old)
            if not new.is_same(old):
                self._holders[key] = value, parts.rebuild(value, new)
        return self._holders[key][1]

    def _replace_in(self, old: Parts) -> Parts:
        if old.has_only_atoms():  # Millions of numbers need not be visited one by one.
            return Parts(Parts(old.attributes).map(self._successor_of).attributes, old.items)
        return old.map(self._successor_of)
