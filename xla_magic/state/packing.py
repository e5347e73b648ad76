"""Packs the notebook's variables that a cell needs, and all that those need in turn.

`planning` is the first phase, which decides what goes. This is the second. It adds what can only be
said of the finished pickle, such as which objects are in it.
"""

import itertools
import re
import sys
from collections.abc import Iterator
from types import ModuleType

from xla_magic import origins, phrases
from xla_magic.data_parallel import places
from xla_magic.errors import UsageError
from xla_magic.state.code import cell_module
from xla_magic.state.code.facts import Facts
from xla_magic.state.edits import kinds, parts, walk
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.graph import Graph
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Step
from xla_magic.state.modules import baseline, library_changes
from xla_magic.state.payload import Payload
from xla_magic.state.planning import PackedVariables, PackRequest, Plan

_ADDRESS = re.compile(rb"\x8a(?:\x05(.{5})|\x06(.{6}))", re.DOTALL)
"""This is how a pickle spells an integer that is as large as an address."""
_SETS_UP = {"add", "append", "clear", "configure", "extend", "insert", "remove", "set", "update"}


def pack(request: PackRequest) -> PackedVariables:
    """Raises UsageError if the cell needs something that cannot be sent."""
    plan = Plan(request)
    packed = plan.packed
    pickler = plan.pickler
    sender = plan.sender
    _add_results_within_others(plan)
    packed.sizes = {name: pickler.sizes[name] for name in plan.variables}
    packed.payload_sizes = {key: size for key, size in pickler.sizes.items() if ":" in key}
    packed.modules.update(record.name for record in sender.sent_by_value())
    packed.definitions = pickler.sent
    tail = _identities(plan)
    tail.sources = packed.sources = cell_module.sources_defining(pickler.sent.values())
    tail.submodules = _submodules(plan)
    tail.library_objects = list(_library_objects(plan))
    if request.context.is_data_parallel:
        tail.gpu_places = places.find(request.namespace, sender.sources())
    tail.needed_modules = [record.name for record in filter(sender.is_needed, plan.module_edits)]
    for record, edits in plan.module_edits.items():
        tail.module_edits[record.name] = sender.with_copies(record, edits, plan.pickled, plan.held)
    warnings = [*packed.warnings, *_import_losses(plan), *_changed_meanings(plan)]
    packed.warnings = list(dict.fromkeys(warnings))
    for key, value in tail.entries().items():
        pickler.add(key, value)
    packed.buffers = pickler.buffers()
    packed.files = pickler.shared_files
    return packed


def check_fit(packed: PackedVariables, ranks: int, available: int) -> None:
    """Refuse variables that one host's memory cannot hold for this many ranks."""
    sizes = packed.payload_sizes | packed.sizes
    costs = {name: copied * (ranks + 1) + shared for name, (copied, shared) in sizes.items()}
    if sum(costs.values()) > available:
        largest = sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        named = [f"`{name.lstrip(':')}` ({phrases.size(costs[name])})" for name in largest]
        raise UsageError(
            f"The cell's variables need {phrases.size(sum(costs.values()))} for "
            f"{phrases.count(ranks, 'rank')}, but {phrases.size(available)} of memory is free. "
            f"The largest: {', '.join(named)}.\n"
            "Load the data in the cell, a shard on each rank, or withhold it with --skip."
        )


def _add_results_within_others(plan: Plan) -> None:
    """Name the results that the cell gets inside another variable, as in `train(*args)`."""
    request = plan.request
    for name in {*request.results} - plan.used - request.names.binds:
        value = request.namespace.get(name)
        is_missing = request.may_send(name) and not request.is_current(name)
        if is_missing and kinds.can_change(value) and id(value) in plan.pickled:
            plan.variables[name] = value
            plan.pickler.add(name, value)


def _identities(plan: Plan) -> Payload:
    """Note the objects that results may change in place, and tell the ranks their ids."""
    request = plan.request
    packed = plan.packed
    modules = plan.sender.modules()
    # A result that is a module's object, as after `table = config.TABLE`, must stay that one.
    modules_data = {
        (Step("module", module.__name__), Step("attribute", name)): value
        for module in modules
        for name, value in parts.read(module).attributes.items()
        if request.outs and not kinds.is_code(value)
    }
    outs = [*map(request.namespace.get, request.outs), *modules_data.values()]
    outs = [value for value in outs if kinds.can_change(value)]
    if draft := request.draft:
        others = [*packed.definitions.values(), *request.payload.args]
        tail = draft.finish(plan.variables, modules, plan.sender.modes(), others, plan.pickled)
        packed.originals = Graph(nodes=draft.graph.reachable(outs))
        return tail
    graph = packed.originals = Graph()
    graph.add((value for value in outs if id(value) in plan.pickled), walk.LIMIT)
    if graph.is_cut_short:
        packed.warnings.append(
            f"--out changes only the nearest {walk.LIMIT:,} objects in place. Any that lie "
            "deeper come back as copies, so another variable that holds one keeps the old."
        )
    objects = {key: node.value for key, node in graph.nodes.items() if key in plan.pickled}
    imported = []
    for route, value in modules_data.items():
        if id(value) not in objects and graph.add([value], 1):
            imported.append(Edit([route], key=id(value), class_name=type(value).__name__))
    return Payload(objects=objects, imported=imported)


def _submodules(plan: Plan) -> list[ModuleType]:
    """`import a.b` binds only `a`, so look for the loaded parts that the code mentions."""

    def mentioned_in(package: str) -> list[str]:
        names = (f"{package}.{attribute}" for attribute in plan.attributes)
        return [n for n in names if getattr(sys.modules.get(n), "__name__", None) == n]

    search = walk.Walk([], mentioned_in, key=str)
    for value in map(plan.request.namespace.get, plan.used):
        if isinstance(value, ModuleType) and not origins.is_users_module(value):
            search.add(mentioned_in(value.__name__))
    return [sys.modules[name] for name in sorted(search)]


def _library_objects(plan: Plan) -> Iterator[Edit]:
    """After `from zoo import SUFFIXES`, the variable must be the rank's `zoo.SUFFIXES`."""
    spaces = [plan.variables, *(vars(record.module) for record in plan.sender.sent_by_value())]
    values = {id(value): value for space in spaces for value in space.values()}
    for key, value in values.items():
        route = plan.sender.imported_objects.get(key)
        if (
            route
            and library_changes.is_library(route[0].key)
            and kinds.of(value) is ObjectKind.PLAIN
        ):
            # If it is not in the pickle, the rank gets it in another way.
            is_copied = key in plan.pickled
            if is_copied and not library_changes.is_users(value):
                yield Edit([route], copy=value)


def _import_losses(plan: Plan) -> Iterator[str]:
    """Warn where the ranks import something that may lack the notebook's changes."""
    for name, value in plan.variables.items():
        if id(value) in plan.from_modules:
            is_lost = kinds.of(value) is not ObjectKind.PLAIN
        else:
            is_lost = id(value) in plan.from_libraries and _may_be_set_up(value, plan.sender.facts)
        if is_lost:
            yield (
                f"`{name}` cannot be pickled, so each rank imports its own, without what the "
                "notebook did to it. If they need that, repeat it in the cell."
            )
    advice = "the ranks may lack what the notebook has changed in it. Repeat that in the cell."
    if imports := plan.request.imports:
        for name in sorted(imports.log.unrecorded & plan.packed.modules):
            yield f"xla_magic could not read the module `{name}` when it was imported, so {advice}"
    for record in filter(plan.sender.is_needed, plan.module_edits):
        if record.baseline.is_cut_short:
            limit = baseline.OBJECT_LIMIT
            yield f"The module `{record.name}` holds over {limit:,} objects, so {advice}"


def _may_be_set_up(value: object, facts: Facts) -> bool:
    """Say whether the user's code could have changed this object of a library's."""
    if kinds.of(value) is not ObjectKind.PLAIN:
        return False
    is_called = any(hasattr(type(value), name) for name in _SETS_UP & facts.names)
    return is_called or not facts.stored.isdisjoint(parts.read(value).attributes)


def _changed_meanings(plan: Plan) -> Iterator[str]:
    """Warn of what can be pickled, but means something else in a rank."""
    pickler = plan.pickler
    stream = pickler.buffers().segments[0]
    problems = []
    for name in plan.variables:
        # A table of ids has them from its start, so the first numbers are enough.
        matches = itertools.islice(_ADDRESS.finditer(stream, *pickler.spans[name]), 200)
        numbers = (int.from_bytes(match[1] or match[2], "little") for match in matches)
        if any(number % 8 == 0 and number in plan.pickled for number in numbers):
            problems.append(f"`{name}` holds the id() of objects, which have other ids in a rank")
    for file in pickler.copied_files:
        called = f" {file.name}" if isinstance(file.name, str) else ""
        problems.append(f"the open file{called} is a copy in each rank, so writes to it are lost")
    if problems:
        them = "it" if len(problems) == 1 else "them"
        yield f"Not all can be carried: {phrases.listed(problems[:5])}. Create {them} in the cell."
