"""Packs the notebook's variables that a cell needs, and all that those need in turn.

`planning` is the first phase, which decides what goes. This is the second. It writes that out, and
then adds what can only be said of the finished pickle, such as which objects are in it.
"""

import functools
import itertools
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from types import ModuleType

from xla_magic import origins, phrases
from xla_magic.data_parallel import places
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state.code import cell_module
from xla_magic.state.code.facts import Facts
from xla_magic.state.edits import kinds, parts, walk
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.graph import Graph
from xla_magic.state.edits.kinds import Kind
from xla_magic.state.edits.parts import Step
from xla_magic.state.modules import baseline, library_changes
from xla_magic.state.pack_request import PackedVariables, PackRequest
from xla_magic.state.payload import Payload, Stream
from xla_magic.state.planning import Plan

_ADDRESS = re.compile(rb"\x8a(?:\x05(.{5})|\x06(.{6}))", re.DOTALL)
"""This is how a pickle spells an integer that is as large as an address."""
_SETS_UP = {"add", "append", "clear", "configure", "extend", "insert", "remove", "set", "update"}


def pack(request: PackRequest) -> PackedVariables:
    """Raises UsageError if the cell needs something that cannot be sent."""
    if request.context.is_data_parallel:  # A notebook for one GPU has its own `device` and `rank`.
        request = replace(request, withheld=request.withheld - {*GIVEN_NAMES})
    plan = Plan(request)
    stream = plan.trial
    if not plan.is_as_tried:
        stream = Stream(plan.new_pickler())
        for key, value in plan.entries():
            stream.add(key, value)
    return _Finisher(plan, stream).finish()


class _Finisher:
    def __init__(self, plan: Plan, stream: Stream) -> None:
        self._plan = plan
        self._stream = stream
        self._request = plan.request
        self._sender = plan.sender
        self._packed = plan.packed

    @functools.cached_property
    def _pickled(self) -> Collection[int]:
        """The ids of all that is in the pickle. Listing them is slow, so it is done on demand."""
        return self._stream.pickler.pickled_ids()

    def finish(self) -> PackedVariables:
        packed = self._packed
        pickler = self._stream.pickler
        for key, size in self._stream.sizes.items():
            if isinstance(key, str):
                packed.sizes[key] = size
            else:
                packed.payload_sizes[".".join(key)] = size
        packed.modules.update(record.name for record in self._sender.sent_by_value())
        packed.definitions = pickler.sent
        packed.sources = cell_module.sources_defining(pickler.sent.values())
        tail = self._identities()
        tail.sources = packed.sources
        tail.submodules = self._submodules()
        tail.library_objects = list(self._library_objects())
        if self._request.context.is_data_parallel:
            tail.gpu_places = places.find(self._request.namespace, self._sender.sources())
        edited = self._plan.module_edits
        tail.needed_modules = [record.name for record in edited if self._sender.is_needed(record)]
        tail.module_edits = {
            record.name: self._sender.with_copies(record, edits, self._pickled, self._plan.held)
            for record, edits in edited.items()
        }
        for text in (*self._losses(), *self._unread_modules(), *self._changed_meanings()):
            packed.warn(text)
        for key, value in tail.entries():
            self._stream.add(key, value)
        packed.buffers = pickler.buffers()
        packed.files = [file for file, is_shared in pickler.files if is_shared]
        return packed

    def _identities(self) -> Payload:
        """Note the objects that results may change in place, and tell the ranks their ids."""
        request = self._request
        modules = self._sender.modules()
        outs = [request.namespace[name] for name in request.outs if name in request.namespace]
        outs = [value for value in outs if not issubclass(type(value), ModuleType)]
        # A result that is a module's object, as after `table = config.TABLE`, must stay that one.
        modules_data = [
            (module, name, value)
            for module in modules
            for name, value in parts.read(module).attributes.items()
            if request.outs and not kinds.is_code(value)
        ]
        outs += [value for _, _, value in modules_data]
        if request.draft:
            others = [*self._packed.definitions.values(), *request.payload.args]
            modes = self._sender.modes()
            tail = request.draft.finish(self._plan.variables, modules, modes, others, self._pickled)
            self._packed.originals = Graph(nodes=request.draft.graph.reachable(outs))
            return tail
        graph = self._packed.originals = Graph(reads_data=False)
        graph.add((value for value in outs if id(value) in self._pickled), walk.LIMIT)
        if graph.is_cut_short:
            self._packed.warn(
                f"--out changes only the nearest {walk.LIMIT:,} objects in place. Any that lie "
                "deeper come back as copies, so another variable that holds one keeps the old."
            )
        objects = {key: node.value for key, node in graph.nodes.items() if key in self._pickled}
        imported = []
        for module, name, value in modules_data:
            if id(value) not in objects and graph.add([value], 1):
                route = Step("module", module.__name__), Step("attribute", name)
                imported.append(Edit([route], key=id(value), class_name=type(value).__name__))
        return Payload(objects=objects, imported=imported)

    def _submodules(self) -> list[ModuleType]:
        """`import a.b` binds only `a`, so look for the loaded parts that the code mentions."""

        def mentioned_in(package: str) -> list[str]:
            names = (f"{package}.{attribute}" for attribute in self._plan.attributes)
            return [n for n in names if getattr(sys.modules.get(n), "__name__", None) == n]

        values = (self._request.namespace[name] for name in self._plan.used)
        modules = (value for value in values if isinstance(value, ModuleType))
        packages = [module.__name__ for module in modules if not origins.is_users_module(module)]
        first = [name for package in packages for name in mentioned_in(package)]
        return [sys.modules[name] for name in sorted(walk.Walk(first, mentioned_in, key=str))]

    def _library_objects(self) -> Iterator[Edit]:
        """After `from zoo import SUFFIXES`, the variable must be the rank's `zoo.SUFFIXES`."""
        plan = self._plan
        spaces = [vars(record.module) for record in self._sender.sent_by_value()]
        values = {
            id(value): value for space in (*spaces, plan.variables) for value in space.values()
        }
        for key in values.keys() & self._sender.imported_objects.keys():
            value = values[key]
            route = self._sender.imported_objects[key]
            if key not in self._pickled:  # The rank gets it in another way.
                continue
            is_librarys = library_changes.is_library(route[0].key)
            if (
                is_librarys
                and kinds.of(value) is Kind.PLAIN
                and not library_changes.is_users(value)
            ):
                yield Edit([route], copy=value)

    def _losses(self) -> Iterator[str]:
        for name, value in self._plan.variables.items():
            if id(value) in self._plan.from_modules:
                is_lost = kinds.of(value) is not Kind.PLAIN
            else:
                is_imported = id(value) in self._plan.from_libraries
                is_lost = is_imported and _may_be_set_up(value, self._sender.facts)
            if is_lost:
                yield (
                    f"`{name}` cannot be pickled, so each rank imports its own, without what the "
                    "notebook did to it. If they need that, repeat it in the cell."
                )

    def _unread_modules(self) -> Iterator[str]:
        advice = "the ranks may lack what the notebook has changed in it. Repeat that in the cell."
        unrecorded = self._request.imports.log.unrecorded if self._request.imports else set()
        for name in sorted(unrecorded & self._packed.modules):
            yield f"xla_magic could not read the module `{name}` when it was imported, so {advice}"
        for record in self._plan.module_edits:
            if record.baseline.is_cut_short and self._sender.is_needed(record):
                limit = baseline.OBJECT_LIMIT
                yield f"The module `{record.name}` holds over {limit:,} objects, so {advice}"

    def _changed_meanings(self) -> Iterator[str]:
        """Warn of what can be pickled, but means something else in a rank."""
        pickler = self._stream.pickler
        stream = pickler.buffers().segments[0]
        problems = []
        for name in self._plan.variables:
            span = self._stream.spans[name]
            # A table of ids has them from its start, so the first numbers are enough.
            matches = itertools.islice(_ADDRESS.finditer(stream, span.start, span.stop), 200)
            numbers = (int.from_bytes(match[1] or match[2], "little") for match in matches)
            if any(number % 8 == 0 and number in self._pickled for number in numbers):
                problems.append(
                    f"`{name}` holds the id() of objects, which have other ids in a rank"
                )
        for file in (file for file, is_shared in pickler.files if not is_shared):
            called = f" {file.name}" if isinstance(file.name, str) else ""
            problems.append(
                f"the open file{called} is a copy in each rank, so writes to it are lost"
            )
        if problems:
            them = "it" if len(problems) == 1 else "them"
            listed = phrases.listed(problems[:5], "and")
            yield f"Not all can be carried: {listed}. Create {them} in the cell."


def _may_be_set_up(value: object, facts: Facts) -> bool:
    """Say whether the user's code could have changed this object of a library's."""
    if kinds.of(value) is not Kind.PLAIN:
        return False
    is_called = any(hasattr(type(value), name) for name in _SETS_UP & facts.names)
    return is_called or not facts.stored.isdisjoint(parts.read(value).attributes)
