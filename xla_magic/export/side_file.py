"""The file beside an exported script, with the values that cannot be written as text.

Its first line names the format. The rest is PickleBuffers, whose stream has a key and a value in
turn. A value can refer to two things outside the stream. One is an expression, such as the name of
a class that the script defines. The other is a counterpart: as a kept rank does, the script keeps a
table of the objects of its earlier cells, by their ids in the notebook.
"""

import importlib.util
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import IO, Any, NamedTuple

from xla_magic import api, settings
from xla_magic.backends import registry
from xla_magic.backends.backend import Kernel
from xla_magic.client import session
from xla_magic.errors import UsageError
from xla_magic.patches.patcher import Patcher
from xla_magic.state import loading, process_state
from xla_magic.state.edits import editing
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.modules import importing
from xla_magic.state.pickle import shared_data, unpickling
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.pickler import Pickler, nan_names
from xla_magic.state.pickle.unpickling import UnpickleContext

MARK = b"xla_magic inputs, format "
_HEADER = (MARK + b"2\n").ljust(64)
_FIRST_HEADER = (MARK + b"1\n").ljust(64)
"""Format 1 uses no stable names and no edits. Its scripts call `pass_on` and `replace`."""
IMPORTS = "<imports>"
_COUNTERPARTS = "<counterparts>"


class LibraryPlace(NamedTuple):
    """In format 1, this names a part of a library."""

    route: Route
    how: Any
    key: Any


class SideFileWriter:
    """`refer` gives the script's expression for an object, if it has one or can get one."""

    def __init__(self, namespace: dict[str, Any], refer: Callable[[object], str | None]) -> None:
        self._namespace = namespace
        self._refer = refer
        self._views: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._counterparts: dict[int, tuple[object, int]] = {}
        """The objects that the script's table has, each with its key there."""
        self._pickler = self._new_pickler(self._taken)
        self.keys: set[int] = set()
        """All the keys of that table."""
        self.sizes: dict[str, int] = {}

    def note_views(self, values: list[object]) -> None:
        """Arrays among these that are views of one another stay so."""
        self._views |= shared_data.views(values, lambda _: False)

    def has(self, value: object) -> bool:
        """Say whether it is in the file already, so that a literal for it would be a copy."""
        return id(value) in self._taken or self.is_counterpart(value)

    def is_counterpart(self, value: object) -> bool:
        return id(value) in self._counterparts

    def prepare(self, value: object) -> None:
        """Have the script define all that a value refers to. That may add other values first."""
        self._new_pickler(set()).dump(value)

    def add(self, key: str, value: object) -> str:
        """Store a value. Give its key, which has a number added if it was taken."""
        self.prepare(value)
        wish = key
        number = 1
        while key in self.sizes:
            number += 1
            key = f"{wish} {number}"
        before = sum(self._pickler.size)
        self._pickler.dump(key.encode())
        self._pickler.dump(value)
        self.sizes[key] = sum(self._pickler.size) - before
        return key

    def add_returned(self, returned: list[Edit], copies: Mapping[int, object]) -> None:
        """Begin a later kept cell: the script enters into its table what the last one returned.

        `copies` are this cell's objects. From now on, those that the table has are referred to.
        """
        if returned:
            self.add(_COUNTERPARTS, (returned, {}))
        self.keys.update(edit.key for edit in returned)
        for key in self.keys & copies.keys():
            self._counterparts[id(copies[key])] = copies[key], key

    def add_counterparts(
        self, objects: Mapping[int, object], is_named: Callable[[object], bool]
    ) -> None:
        """End a kept cell: the script enters into its table those of its objects that it has."""
        stored = self._pickler.pickled_ids()
        new = {
            key: value
            for key, value in objects.items()
            if key not in self.keys and (id(value) in stored or is_named(value))
        }
        self.add(_COUNTERPARTS, ([], new))
        self.keys.update(new)
        self._counterparts.update((id(value), (value, key)) for key, value in new.items())

    def contains(self, text: str) -> bool:
        return text.encode(errors="replace") in bytes(self._pickler.buffers().segments[0])

    def write(self, file: IO[bytes]) -> None:
        file.write(_HEADER)
        file.writelines(self._pickler.buffers().pieces())

    def _new_pickler(self, taken: set[int]) -> Pickler:
        name_nan = nan_names()

        def name(value: object) -> object:
            if expression := self._refer(value):
                return evaluate, expression.encode()
            if self.is_counterpart(value):
                return hex(self._counterparts[id(value)][1])
            if isinstance(value, list | dict | set) or type(value).__dictoffset__:
                taken.add(id(value))
            return name_nan(value)

        pickler = Pickler(self._namespace)
        pickler.persistent_id = name
        pickler.shares_files = True
        pickler.stand_in = lambda value: self._views.get(id(value))
        return pickler


def evaluate(expression: bytes) -> Any:
    return eval(expression, unpickling.current().namespace)


class SavedInputs:
    """What %xla_export has put beside a script. Only open a file that you trust, as with pickle.

    Opening it keeps this process off the TPU, as %load_ext does for a kernel.

    Args:
        name: The file's, in the script's folder.
        namespace: The script's globals.
    """

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        self._path = Path(namespace.get("__file__", name)).with_name(name)
        self._context = UnpickleContext(namespace, shares_memory=True, keeps_devices=True)
        self._stream: Iterator[Any] = self._context.unpack(_read(self._path))
        self._values: dict[str, Any] = {}
        session.current().imports.log.start()  # So launches see what `replay` does to a module.
        if settings.TAKEOVER.get(os.environ):
            kernel = Kernel(Patcher(), api.spawn, lambda text: print(text, file=sys.stderr))
            for backend in registry.BACKENDS:
                backend.guard_kernel(kernel)
        importing.guard_imports(self[IMPORTS])

    def __getitem__(self, key: str) -> Any:
        """Give a stored value. Those before it are loaded too, since they may share objects."""
        while key not in self._values:
            encoded = next(self._stream, None)
            if encoded is None:
                raise UsageError(f"{self._path} has no `{key}`. It is from another export.")
            value = self._values[encoded.decode()] = next(self._stream)
            if encoded.decode().startswith(_COUNTERPARTS):
                returned, objects = value
                self._context.objects.update(objects)
                for edit in returned:
                    self._context.objects.pop(edit.key, None)  # A new object may have an old id.
                loading.find_counterparts(self._context, returned)
        return self._values[key]

    def replay(self, key: str) -> None:
        """Make the changes that the notebook made at this point, to modules or to variables."""
        edits, names = self[key]
        namespace = self._context.namespace
        counterparts = self._context.objects
        follower = RouteFollower(namespace)
        targets = {}
        for edit in edits:
            target = follower.locate(edit)
            targets[id(edit)] = counterparts.get(edit.key) if target is None else target
        replacements = editing.apply(edits, lambda edit: targets[id(edit)])
        for warning in editing.replace_everywhere(replacements, [namespace, counterparts]):
            print(warning, file=sys.stderr)
        # Kept ranks must get each write, even one that has changed nothing in this process.
        if kept := session.current().statements.kept():
            kept.writes.names.update(names)
            for edit in edits:
                written = kept.writes.places.setdefault(id(targets[id(edit)]), set())
                written.update(edit.change.steps())
                kept.writes.mentioned.update(route[0].key for route in edit.routes)

    def restore(self, key: str) -> None:
        """Set the random generators, and the libraries' settings, as they were at the launch."""
        state, edits, *undone = self[key]
        if isinstance(edits, dict):  # Format 1.
            routes = ((*place.route, Step(place.how, place.key)) for place in edits)
            edits = list(map(importing.edit_that_sets, routes, edits.values()))
        if "numpy seed" in state and importlib.util.find_spec("numpy"):
            importlib.import_module("numpy.random")
        importing.edit_libraries(edits, undone, self._context.originals)
        replayed = session.current().imports.libraries.replayed
        replayed.update(importing.findings_of(edits))
        for route in undone:
            replayed.pop(route, None)
        process_state.restore(state)
        if "cuda" in state and sys.modules["torch"].cuda.is_available():
            sys.modules["torch"].cuda.set_rng_state(state["cuda"])
        if kept := session.current().statements.kept():
            kept.writes.settings.update(state.keys() - {"directory"})

    def pass_on(self, changes: FunctionType) -> None:
        """For scripts of format 1: call a function, so that kept ranks get each of its writes."""
        with session.current().statements.running(changes, changes.__code__):
            changes()

    def replace(self, old: object, new: object) -> None:
        """For scripts of format 1: put a new object wherever the variables hold an old one."""
        editing.replace_everywhere({id(old): new}, [self._context.namespace])


def _read(path: Path) -> PickleBuffers:
    try:
        with path.open("rb") as file:
            header = file.read(len(_HEADER))
            if header in (_HEADER, _FIRST_HEADER):
                whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                return PickleBuffers.within(memoryview(whole)[len(_HEADER) :])
    except OSError as error:
        raise UsageError(f"The script needs {path} beside it: {error.strerror}.") from None
    if header.startswith(MARK):
        raise UsageError(f"{path} is from a later xla_magic. Upgrade, and run the script again.")
    raise UsageError(f"{path} was not written by %xla_export.")
