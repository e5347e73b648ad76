"""In a rank: loads what was packed, and joins it with what the rank has already."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.patches.import_hook import when_imported
from xla_magic.state.edits import changes, editing, kinds, parts, walk
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.modules import importing
from xla_magic.state.payload import Payload, Sample
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.state.resets.writes import doubt_warnings

_FIELDS = {
    ":function": "The function",
    ":args": "The function's arguments",
    ":items": "The items of --each",
    ":process_state": "The notebook's settings",
}


class Loader:
    """Loads one job. Its variables also go into the context's namespace."""

    def __init__(self, context: UnpickleContext) -> None:
        self._context = context
        self._before = dict(context.namespace)
        self._modules: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self.payload = Payload()
        self.warnings: list[str] = []

    def load(self, buffers: PickleBuffers) -> Loader:
        """If something cannot be loaded, the rank stays as it was."""
        context = self._context
        while context.waiting:
            context.waiting.pop()()
        known = set(context.definitions.by_token)
        try:
            self._unpack(buffers)
        except BaseException:
            for name in self.variables:
                context.namespace.pop(name)
            context.namespace.update(self._before)
            for token in context.definitions.by_token.keys() - known:
                context.definitions.discard(token)
            for name in self._modules:
                sys.modules.pop(name, None)
            raise
        self._join()
        self._before = {}
        self.warnings += doubt_warnings(self.payload.doubts, context.namespace)
        return self

    def _unpack(self, buffers: PickleBuffers) -> None:
        values = self._context.unpack(buffers)
        for key in values:
            try:
                value = next(values)
            except Exception as error:
                raise RuntimeError(f"{_describe(key)} could not be loaded in the rank") from error
            module, colon, name = key.partition(":")
            if not colon:
                self.variables[key] = self._context.namespace[key] = value
            elif module:
                self._modules[module] = sys.modules[module]
                vars(sys.modules[module])[name] = value
            else:
                self._take(name, value)

    def _take(self, name: str, value: Any) -> None:
        """Some fields must take effect at once, since what follows them depends on it."""
        setattr(self.payload, name, value)
        if name == "import_conditions":
            self._context.waiting += importing.guard_imports(value)
        elif name == "stale":
            self._forget(value)
        elif name == "returned":
            find_counterparts(self._context, value)
        elif name == "imports":
            for module in value:
                with suppress(ImportError):  # Another host may lack one that is optional.
                    importlib.import_module(module)

    def _join(self) -> None:
        """Make the edits, and have all that was loaded hold the rank's objects, not new copies."""
        context = self._context
        sent = self.payload
        self.payload = replace(sent, objects={}, edits=(), module_edits={}, library_objects=())
        new = {key: copy for key, copy in sent.objects.items() if key not in context.objects}
        loaded = [self.variables, vars(self.payload), new, *self._modules.values()]
        self._edit_counterparts(sent, loaded)
        for name, edits in sent.module_edits.items():
            if name in sent.needed_modules:
                with suppress(Exception):  # If the cell uses it, its own import shows the error.
                    importlib.import_module(name)
            self._edit_module(name, edits, loaded if name in sys.modules else [])
        for edit in sent.library_objects:
            edit.change = replace(changes.whole(parts.read(edit.copy)), is_whole=False)
        editing.apply(sent.library_objects, _librarys_twin, loaded)
        context.objects |= new
        context.released -= sent.objects.keys()
        context.namespace.update(self.variables)
        context.constants |= {n: v for n, v in self.variables.items() if type(v) in kinds.ATOMS}
        importing.edit_libraries(sent.library_edits, sent.library_undone, context.originals)
        find_counterparts(context, sent.imported)
        self._forget(sent.forgotten)
        while context.followed:
            context.followed.pop().settle(lambda held, variable: held is variable)

    def _edit_counterparts(self, sent: Payload, loaded: list[Any]) -> None:
        context = self._context
        targets = self._find_targets(sent.edits)
        self._warn_of_lost_training(sent, targets)
        with_content = {edit.key for edit in sent.edits if edit.change.has_content}
        known = (sent.objects.keys() & context.objects.keys()) - with_content
        edits = [Edit(key=key, copy=sent.objects[key]) for key in known]
        for edit in sent.edits:
            if edit.key in targets:
                edits.append(replace(edit, copy=sent.objects.get(edit.key)))
                _place_like_predecessors(edit.change, targets[edit.key])

        def locate(edit: Edit) -> Any:
            return targets[edit.key] if edit.change else context.objects.get(edit.key)

        replacements = editing.apply(edits, locate, loaded)
        for edit in edits:
            if token := context.definitions.token_of(edit.copy):
                context.definitions.add(token, locate(edit))
        self._replace(replacements, loaded)

    def _find_targets(self, edits: Iterable[Edit]) -> dict[int, Any]:
        """Find the object for each edit, by its key.

        That is the counterpart, unless the ranks have put another object in its place. After
        `optimizer.load_state_dict(state)`, for example, its `param_groups` are new ones.
        """
        counterparts = self._context.objects
        follower = RouteFollower(self._before)
        taken = set(map(id, counterparts.values())) if edits else set()
        targets = {}
        for edit in edits:
            target = counterparts.get(edit.key)
            ends = [(route, follower.follow(route)) for route in edit.routes]
            if target is None or all(end is not target for _, end in ends):
                others = (end for route, end in ends if len(route) == 1 or id(end) not in taken)
                target = next((end for end in others if _may_succeed(end, target)), target)
                self._warn_if_unreachable(edit, target)
            if target is not None:
                targets[edit.key] = target
        return targets

    def _warn_if_unreachable(self, edit: Edit, target: object) -> None:
        if not edit.routes or edit.key in self._context.released:
            return
        how, name = edit.routes[0][0]
        search = walk.objects([self._before.get(name)])
        if how == "variable" and all(value is not target for value in search):
            verb = "may have" if search.is_cut_short else "have"
            self.warnings.append(
                f"The notebook changed `{parts.describe(edit.routes[0])}`, but the kept ranks "
                f"{verb} put something else in its place. To send them the notebook's, add "
                f"--in {name}."
            )

    def _warn_of_lost_training(self, sent: Payload, targets: Mapping[int, Any]) -> None:
        edited = {edit.key for edit in sent.edits}
        for name, samples in sent.overwritten.items():
            weights = (targets.get(s.key, self._context.objects.get(s.key)) for s in samples)
            is_replaced = name in self.variables or any(s.key in edited for s in samples)
            if is_replaced and any(map(_differs, weights, samples)):
                self.warnings.append(
                    f"The notebook's change to `{name}` replaced weights that the kept ranks had "
                    f"trained. To change trained weights, first bring them back with --out {name}."
                )

    def _edit_module(self, name: str, edits: list[Edit], loaded: list[Any]) -> None:
        """Edit it now, or when the cell imports it. A route may be gone if its file was edited."""

        def apply(_module: object) -> None:
            self._replace(editing.apply(edits, RouteFollower({}).locate, loaded), loaded)

        self._context.waiting.append(when_imported(name, apply))

    def _replace(self, replacements: dict[int, Any], loaded: list[Any]) -> None:
        roots = [*loaded, self._context.namespace, self._context.objects]
        self.warnings += editing.replace_everywhere(replacements, roots)

    def _forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._context.objects.pop(key, None)
            self._context.released.discard(key)


def find_counterparts(context: UnpickleContext, edits: Iterable[Edit]) -> None:
    """Enter into the table the objects that these edits lead to."""
    follower = RouteFollower(context.namespace, context.objects)
    for edit in edits:
        if edit.key not in context.objects and (target := follower.locate(edit)) is not None:
            context.objects[edit.key] = target


def release_device_memory(context: UnpickleContext) -> list[int]:
    """Drop the counterparts that only the table keeps alive, if some are on a device.

    The result is their keys. If the rank holds too much to tell, all stay.
    """
    table = context.objects
    on_device = [value for value in table.values() if kinds.is_on_device(value)]
    if not on_device:
        return []
    search = walk.objects([context.namespace, *map(vars, origins.users_modules().values())])
    reached = set(map(id, search))
    if search.is_cut_short or reached.issuperset(map(id, on_device)):
        return []
    keys = [key for key, v in table.items() if id(v) not in reached and not kinds.is_code(v)]
    for key in keys:
        del table[key]
    context.released.update(keys)
    return keys


def _describe(key: str) -> str:
    if key.startswith(":"):
        return _FIELDS.get(key, "Something that the notebook had imported or changed")
    return f"The notebook's `{key.replace(':', '.')}`"


def _may_succeed(candidate: object, counterpart: object) -> bool:
    """Say whether the candidate can stand for a counterpart that the ranks have replaced."""
    if not kinds.can_change(candidate):
        return False
    if counterpart is None or type(candidate) is type(counterpart):
        return True
    return kinds.is_tensor(candidate) and kinds.is_tensor(counterpart)


def _differs(weight: Any, sample: Sample) -> bool:
    import torch

    if not torch.is_tensor(weight):
        return False
    with suppress(RuntimeError, ValueError):  # It may have been freed or sharded.
        first = torch.frombuffer(bytearray(sample.data), dtype=sample.dtype).to(weight.dtype)
        return not weight.detach().cpu().flatten()[: len(first)].equal(first)
    return False


def _place_like_predecessors(change: Change, target: object) -> None:
    """Move a layer that the notebook has replaced to the device that the rank's was on."""
    if not isinstance(target, dict):
        return
    for name, layer in change.entries.items():
        if kinds.is_model(layer) and kinds.is_model(target.get(name)):
            weight: Any = next(target[name].parameters(), None)
            if kinds.is_on_device(weight):
                layer.to(weight.device)


def _librarys_twin(edit: Edit) -> Any:
    """The notebook may have put the object into the library, and then the rank has none."""
    with suppress(ImportError, AttributeError):
        twin = importing.find_in_library(edit.routes[0])
        return twin if type(twin) is type(edit.copy) else None
    return None
