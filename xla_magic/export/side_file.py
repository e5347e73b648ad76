"""The file beside an exported script, with the values that cannot be written as text.

Layout: a first line that names the format, padded, and then PickleBuffers. The stream has a key and
a value in turn. What the script defines is in it as an expression, evaluated when it is loaded.
"""

from __future__ import annotations

import importlib.util
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import IO, Any

from xla_magic import api, settings
from xla_magic.backends import registry
from xla_magic.backends.backend import Kernel
from xla_magic.client import session
from xla_magic.errors import UsageError
from xla_magic.patches.patcher import Patcher
from xla_magic.state import process_state
from xla_magic.state.edits import merging
from xla_magic.state.modules import library_changes, overlays
from xla_magic.state.pickle import shared_data, unpickling
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.pickler import Pickler, nan_names
from xla_magic.state.pickle.unpickling import UnpickleContext

MARK = b"xla_magic inputs, format "
_HEADER = (MARK + b"2\n").ljust(64)
_FIRST_HEADER = (MARK + b"1\n").ljust(64)
"""Format 1 differs only in that its pickles do not use stable names."""
IMPORTS = "<imports>"
Refer = Callable[[object], str | None]


class SideFileWriter:
    def __init__(self, namespace: dict[str, Any], refer: Refer) -> None:
        self._namespace, self._refer = namespace, refer
        self._views: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._pickler = self._new_pickler(self._taken)
        self.sizes: dict[str, int] = {}

    def note_views(self, values: list[object]) -> None:
        """Arrays among these that are views of one another stay so."""
        self._views |= shared_data.views(values, lambda _: False)

    def has(self, value: object) -> bool:
        return id(value) in self._taken

    def add(self, key: str, value: object) -> str:
        """Gives the key that it got."""
        self._new_pickler(set()).dump(value)  # Referring to something may add that first.
        base, number = key, 1
        while key in self.sizes:
            key = f"{base} {(number := number + 1)}"
        before = sum(self._pickler.size)
        self._pickler.dump(key.encode())
        self._pickler.dump(value)
        self.sizes[key] = sum(self._pickler.size) - before
        return key

    def contains(self, text: str) -> bool:
        return text.encode(errors="replace") in bytes(self._pickler.buffers().segments[0])

    def write(self, file: IO[bytes]) -> None:
        file.write(_HEADER)
        file.writelines(self._pickler.buffers().pieces())

    def _new_pickler(self, taken: set[int]) -> Pickler:
        refer, views, name_nan = self._refer, self._views, nan_names()

        def name(value: object) -> object:
            if expression := refer(value):
                return evaluate, expression.encode()
            if isinstance(value, list | dict | set) or type(value).__dictoffset__:
                taken.add(id(value))
            return name_nan(value)

        pickler = Pickler(self._namespace)
        pickler.persistent_id, pickler.shares_files = name, True
        pickler.stand_in = lambda value: views.get(id(value))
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
        context = UnpickleContext(namespace, shares_memory=True, keeps_devices=True)
        self._stream: Iterator[Any] = context.unpack(_read(self._path))
        self._namespace, self._values = namespace, dict[str, Any]()
        if settings.TAKEOVER.get(os.environ):
            kernel = Kernel(Patcher(), api.spawn, lambda text: print(text, file=sys.stderr))
            for backend in registry.BACKENDS:
                backend.guard_kernel(kernel)
        overlays.guard_imports(self[IMPORTS])

    def __getitem__(self, key: str) -> Any:
        """Those before it are loaded too, since they may share objects with it."""
        while key not in self._values:
            if (found := next(self._stream, None)) is None:
                raise UsageError(f"{self._path} has no `{key}`. It is from another export.")
            self._values[found.decode()] = next(self._stream)
        return self._values[key]

    def restore(self, key: str) -> None:
        """Set the random generators, and the libraries' settings, as they were at the launch."""
        state, changes = self[key]
        if "numpy seed" in state and importlib.util.find_spec("numpy"):
            importlib.import_module("numpy.random")
        library_changes.apply(changes, (), {})
        process_state.restore(state)
        if "cuda" in state and (torch := sys.modules["torch"]).cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])

    def pass_on(self, changes: FunctionType) -> None:
        """Call it, so that kept ranks get each write, even one that changes nothing here."""
        statements = session.current().statements
        with statements.running(changes, changes.__code__):
            changes()

    def replace(self, old: object, new: object) -> None:
        """Wherever the script's variables hold it. For a data frame or a generator that changed."""
        merging.substitute([self._namespace], {id(old): new}, limit=merging.MOST_SEARCHED)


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
