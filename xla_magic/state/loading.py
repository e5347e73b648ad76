"""In a rank: loads what was packed, and joins it with what the rank has already."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.state.edits import changes, kinds, merging, parts, tracking
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.merging import MOST_SEARCHED, Match
from xla_magic.state.edits.parts import Route
from xla_magic.state.edits.tracking import Walker
from xla_magic.state.modules import library_changes, overlays
from xla_magic.state.payload import Adoption, Field, Global, Lookups, Payload, Sample
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.state.resets.writes import doubt_warnings

_FIELDS = {
    "function": "The function",
    "args": "The function's arguments",
    "items": "The items of --each",
    "process_state": "The notebook's settings",
}


class Arrival:
    """One job's. Its variables also go into the context's namespace."""

    def __init__(self, context: UnpickleContext) -> None:
        self._context = context
        self.variables: dict[str, Any] = {}
        self.payload = Payload()
        self.warnings: list[str] = []
        self._targets: dict[int, Any] = {}
        self._trained: dict[str, list[Sample]] = {}
        self._modules: dict[str, Any] = {}

    def load(self, buffers: PickleBuffers) -> Arrival:
        context = self._context
        while context.waiting:
            context.waiting.pop()()
        before, known = dict(context.namespace), set(context.definitions.by_token)
        try:
            self._unpack(buffers)
        except BaseException:
            for name in self.variables:
                context.namespace.pop(name)
            context.namespace.update(before)
            for token in context.definitions.by_token.keys() - known:
                context.definitions.discard(token)
            for name in self._modules:
                sys.modules.pop(name, None)
            raise
        self._join()
        if self.payload.lookups:
            self.warnings += doubt_warnings(self.payload.lookups.doubts, context.namespace)
        return self

    def _unpack(self, buffers: PickleBuffers) -> None:
        values = self._context.unpack(buffers)
        for key in values:
            try:
                value = next(values)
            except Exception as error:
                raise RuntimeError(f"{_describe(key)} could not be loaded in the rank") from error
            if isinstance(key, Global):
                self._modules[key.module] = sys.modules[key.module]
                vars(sys.modules[key.module])[key.name] = value
            elif isinstance(key, Field):
                self._take(key.name, value)
            else:
                self.variables[key] = self._context.namespace[key] = value

    def _take(self, name: str, value: Any) -> None:
        setattr(self.payload, name, value)
        if name == "import_conditions":
            self._context.waiting += overlays.guard_imports(value)
        elif name == "lookups":
            self._look_up(value)
        for module in value if name == "imports" else ():
            with suppress(ImportError):  # Another host may lack one that the module can do without.
                importlib.import_module(module)

    def _look_up(self, lookups: Lookups) -> None:
        context = self._context
        self._forget(lookups.stale)
        self._adopt(lookups.adoptions)
        walker, followed = Walker(context.namespace), set(map(id, context.objects.values()))
        for key, routes in lookups.routes.items():
            own, found = context.objects.get(key), [(r, walker.follow(r)) for r in routes]
            if not any(there is own is not None for _, there in found):
                others = (there for r, there in found if len(r) == 1 or id(there) not in followed)
                own = next((there for there in others if _may_succeed(there, own)), own)
                self._check_reach(key, own, routes)
            if own is not None:
                self._targets[key] = own
        for name, samples in lookups.overwritten.items():
            found_now = (self._targets.get(s.key, context.objects.get(s.key)) for s in samples)
            if any(map(_differs, found_now, samples)):
                self._trained[name] = samples

    def _check_reach(self, key: int, target: object, routes: list[Route]) -> None:
        if not routes or routes[0][0].how != "variable" or key in self._context.released:
            return
        name = routes[0][0].key
        reached = tracking.walk([self._context.namespace.get(name)], MOST_SEARCHED)
        if not any(own is target for own in reached):
            self.warnings.append(
                f"The notebook changed `{parts.describe(routes[0])}`, but the kept ranks have put "
                f"something else in its place. To send them the notebook's, add --in {name}."
            )

    def _join(self) -> None:
        context, payload = self._context, self.payload
        loaded = [self.variables, vars(payload), *self._modules.values()]
        fields, payload.objects = payload.objects, {}
        changed, layers, linked = payload.changes, payload.overlays, payload.library_objects
        payload.changes, payload.overlays, payload.library_objects = {}, (), ()
        payload.loaded_only = ()
        matches = [
            Match(context.objects[key], copy)
            for key, copy in fields.items()
            if key in context.objects and not (key in changed and changed[key].has_content)
        ]
        for key, change in changed.items():
            if key in self._targets and changes.fits(change, self._targets[key]):
                _place_like_predecessors(change, self._targets[key])
                matches.append(Match(self._targets[key], fields.get(key), change))
        new = {key: own for key, own in fields.items() if key not in context.objects}
        replacements = merging.merge(matches, [*loaded, new])
        context.objects |= new
        context.released -= fields.keys()
        for match in matches:
            if token := context.definitions.token_of(match.copy):
                context.definitions.add(token, match.target)
        self._replace(replacements)
        for overlay in layers:
            roots = [
                *loaded,
                new,
                *(vars(layer.change) for layer in overlay.layers if layer.change),
            ]
            context.waiting.append(overlays.lay(overlay, roots, self._replace))
        merging.merge(list(_library_matches(linked)), [*loaded, new])
        context.objects |= new
        context.namespace.update(self.variables)
        context.constants |= {n: v for n, v in self.variables.items() if type(v) in kinds.ATOMS}
        library_changes.apply(payload.library_changes, payload.library_undone, context.originals)
        self._adopt(payload.adoptions)
        self._forget(payload.forgotten)
        while context.followed:
            context.followed.pop().settle(lambda held, own: held is own)
        for name, samples in self._trained.items():
            if name in self.variables or any(sample.key in changed for sample in samples):
                self.warnings.append(
                    f"The notebook's change to `{name}` replaced weights that the kept ranks had "
                    f"trained. To change trained weights, first bring them back with --out {name}."
                )

    def _replace(self, replacements: dict[int, Any]) -> None:
        if replacements:
            context = self._context
            world = [self.variables, context.namespace, context.objects]
            world += origins.users_modules().values()
            merging.substitute(world, replacements, limit=MOST_SEARCHED)

    def _adopt(self, adoptions: Iterable[Adoption]) -> None:
        objects, walker = self._context.objects, Walker(self._context.namespace)
        for key, parent, step, class_name in adoptions:
            if key not in objects and (parent is None or parent in objects):
                own = walker.follow((step,), objects.get(parent or 0))
                if type(own).__name__ == class_name:
                    objects[key] = own

    def _forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._context.objects.pop(key, None)
            self._context.released.discard(key)


def release_device_memory(context: UnpickleContext) -> list[int]:
    """Drop the counterparts that only the table keeps alive, if some are on a device."""
    on_device = [key for key, own in context.objects.items() if _is_on_device(own)]
    if not on_device:
        return []
    roots = [context.namespace, *map(vars, origins.users_modules().values())]
    reached = {id(own) for own in tracking.walk(roots, MOST_SEARCHED)}
    unused = {key for key in on_device if id(context.objects[key]) not in reached}
    if not unused or len(reached) >= MOST_SEARCHED:
        return []
    others = ((key, own) for key, own in context.objects.items() if id(own) not in reached)
    keys = [key for key, own in others if not isinstance(own, type | FunctionType | ModuleType)]
    for key in keys:
        del context.objects[key]
    context.released.update(keys)
    return keys


def _describe(key: str | Field | Global) -> str:
    if isinstance(key, Field):
        return _FIELDS.get(key.name, "Something that the notebook had imported or changed")
    return f"`{key.module}.{key.name}`" if isinstance(key, Global) else f"The notebook's `{key}`"


def _may_succeed(found: object, own: object) -> bool:
    if found is None or kinds.of(found) is kinds.Kind.VALUE:
        return False
    are_tensors = all(kinds.is_a(type(each), "torch", "Tensor") for each in (found, own))
    return own is None or are_tensors or type(found) is type(own)


def _is_on_device(value: Any) -> bool:
    return kinds.is_a(type(value), "torch", "Tensor") and not (value.is_cpu or value.is_meta)


def _differs(weight: Any, sample: Sample) -> bool:
    import torch

    if not torch.is_tensor(weight):
        return False
    with suppress(RuntimeError, ValueError):  # It may have been freed or sharded.
        first = torch.frombuffer(bytearray(sample.data), dtype=sample.dtype).to(weight.dtype)
        return not weight.detach().cpu().flatten()[: len(first)].equal(first)
    return False


def _place_like_predecessors(change: Change, target: object) -> None:
    """A layer that the notebook replaces goes to the device that the rank's was on."""
    if not isinstance(target, dict):
        return
    for name, new in change.entries.items():
        both = (kinds.is_a(type(own), "torch.nn", "Module") for own in (new, target.get(name)))
        if all(both) and _is_on_device(weight := next(target[name].parameters(), None)):
            new.to(getattr(weight, "device", None))


def _library_matches(linked: Iterable[tuple[library_changes.Place, Any]]) -> Iterable[Match]:
    for place, copy in linked:
        # The notebook may have put it there, and then it has no twin.
        with suppress(ImportError, AttributeError):
            if type(own := library_changes.look_up(place)) is type(copy):
                change = changes.whole(parts.read(copy))
                change.is_whole = False
                yield Match(own, copy, change)
