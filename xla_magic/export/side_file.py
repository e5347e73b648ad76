"""The file beside an exported script, with the values that cannot be written as text.

Its first line names the format. The rest is PickleBuffers, whose stream has a key and a value in
turn. A value can refer to two things outside the stream. One is an expression, such as the name of
a class that the script defines. The other is a counterpart: as a kept rank does, the script keeps a
table of the objects of its earlier cells, by their ids in the notebook.
"""

import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from xla_magic import api, settings
from xla_magic.backends import registry
from xla_magic.backends.backend import Kernel
from xla_magic.client import session
from xla_magic.errors import UsageError
from xla_magic.integrations.integration import Reduced
from xla_magic.patches.patcher import Patcher
from xla_magic.state import loading, process_state
from xla_magic.state.edits import editing, kinds
from xla_magic.state.edits.editing import Edit, RouteFollower
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.modules import importing
from xla_magic.state.pickle import unpickling
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.unpickling import UnpickleContext

MARK = b"xla_magic inputs, format "
HEADER = (MARK + b"2\n").ljust(64)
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
        self.views: dict[int, Reduced] = {}
        """How to rebuild each array that is a view of another, by its id."""
        self.keys: set[int] = set()
        """The keys of the script's table of counterparts."""
        self.counterparts: dict[int, int] = {}
        """By an object's id here, its key in that table."""
        self._stored: set[int] = set()
        self.pickler = self._new_pickler(self._stored)

    def has(self, value: object) -> bool:
        """Say whether it is in the file already, so that a literal for it would be a copy."""
        return id(value) in self._stored or id(value) in self.counterparts

    def prepare(self, value: object) -> None:
        """Have the script define all that a value refers to. That may add other values first."""
        self._new_pickler(set()).dump(value)

    def add(self, label: str, value: object) -> str:
        """Store a value. Give its key, which is the label with a number if that was taken."""
        self.prepare(value)
        key = next(key for key in numbered(label, " ") if key.encode() not in self.pickler.sizes)
        self.pickler.add(key.encode(), value)  # A text might be taken for a secret.
        return key

    def add_counterparts(
        self, objects: Mapping[int, object], returned: Sequence[Edit] = ()
    ) -> None:
        """Have the script enter objects into its table, and those that a kept cell has returned."""
        self.add(_COUNTERPARTS, (returned, objects))
        self.keys.update(objects, (edit.key for edit in returned))

    def _new_pickler(self, stored: set[int]) -> Pickler:
        pickler = Pickler(self._namespace)
        pickler.shares_files = True
        pickler.stand_in = lambda value: self.views.get(id(value))
        pickler.refer()
        name_nan = pickler.persistent_id

        def name(value: object) -> object:
            if type(value) is int:  # A generator's state has hundreds.
                return None
            if expression := self._refer(value):
                return evaluate, expression.encode()
            if id(value) in self.counterparts:
                return hex(self.counterparts[id(value)])
            if not kinds.is_plain_key(value):  # The pickler holds it, so its id stays its own.
                stored.add(id(value))
            return name_nan(value)

        pickler.persistent_id = name
        return pickler


def numbered(name: str, joint: str) -> Iterator[str]:
    """Give a name, and then ever more others like it."""
    yield name
    yield from (f"{name}{joint}{number}" for number in itertools.count(2))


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
            header = file.read(len(HEADER))
        if header in (HEADER, _FIRST_HEADER):
            return PickleBuffers.mapped(str(path), len(HEADER))
    except OSError as error:
        raise UsageError(f"The script needs {path} beside it: {error.strerror}.") from None
    if header.startswith(MARK):
        raise UsageError(f"{path} is from a later xla_magic. Upgrade, and run the script again.")
    raise UsageError(f"{path} was not written by %xla_export.")
