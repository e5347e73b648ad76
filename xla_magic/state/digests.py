"""Digests of values and code, which are the same in every process.

A pickle would not do: it varies with the order of sets, with which equal parts are one object, and
with the number of the cell that defined a function. So a value is taken apart here, and its digest
is that of its parts' digests.
"""

import collections
import copyreg
import functools
import hashlib
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from xla_magic import diagnostics, origins
from xla_magic.state.code import facts
from xla_magic.state.edits import fingerprints, kinds, parts, walk
from xla_magic.state.edits.kinds import ObjectKind

UNREAD = "<?>"
"""This stands for a value that was too large to read, or must not be stored."""
PARTLY_READ = "?>"
"""This ends a digest that leaves out a part of its value, such as an open file."""
WEIGHTS = "<weights "
"""This begins a model's digest."""
_BYTES_AN_OBJECT = 32 << 10
_ATOMS_AN_OBJECT = 50
"""Reading this many bytes, or numbers in a list, takes about as long as reading one object."""
_ATOMS = kinds.ATOMS - {range}
_SEQUENCES = (list, tuple, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, MappingProxyType)


class _TooLarge(Exception):
    pass


class Digests:
    """Gives up on the values that would take it beyond `most_objects` in all.

    With `by_name`, code counts by its name alone and a model by its layers. That is what stays
    the same when a notebook is mended and run again.
    """

    def __init__(self, most_objects: int, *, by_name: bool = False) -> None:
        self.facts = facts.Facts()
        """What the user's code that has been met imports and mentions."""
        self._left = most_objects
        self._by_name = by_name
        self._data: dict[int, tuple[object, object]] = {}
        self._seen: dict[int, tuple[object, str]] = {}
        self._is_partial = False

    def of(self, value: object) -> str:
        """Write a number as it is, and any other value as a digest."""
        if is_number(value):
            return repr(value)
        self._seen = {}
        self._is_partial = False
        try:
            digest = self._digest([value])
        except (_TooLarge, RecursionError):
            return UNREAD
        start = WEIGHTS if kinds.is_model(value) else "<"
        return start + digest + (PARTLY_READ if self._is_partial else ">")

    def _spend(self, objects: int) -> None:
        if objects > self._left:
            raise _TooLarge
        self._left -= objects

    def _digest(self, value: Any) -> str:
        if type(value) in _MAPPINGS and not value:  # Each layer of a model has a dozen.
            return ""
        if type(value) is CodeType:
            return _of_code(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"  # Holding the value keeps its id its own.
            self._seen[id(value)] = value, self._of_all(self._parts(value))
        return self._seen[id(value)][1]

    def _of_all(self, members: list[Any]) -> str:
        self._spend(len(members) // _ATOMS_AN_OBJECT)
        if not _ATOMS.issuperset(map(type, members)):
            self._spend(len(members))
            members = [part if type(part) in _ATOMS else self._digest(part) for part in members]
        return of_bytes(marshal.dumps(members, 2))  # Later versions show what is shared.

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in _SEQUENCES:
            return [kind.__name__, *value]
        if kind in _MAPPINGS:
            return [*value, *value.values()]
        if kind in (set, frozenset):
            return sorted(self._of_all([member]) for member in value)
        try:
            return self._code(value) if kinds.is_code(value) else self._state(value)
        except (_TooLarge, RecursionError):
            raise
        except Exception as error:  # A __reduce__ may raise anything.
            diagnostics.note_error(error)
            self._is_partial = True
            return [kind]

    def _code(self, value: Any) -> list[Any]:
        if issubclass(type(value), ModuleType):
            self.facts.imports.add(value.__name__)
            is_users = origins.is_users_module(value) and not self._by_name
            return [value.__name__, members_of(value) if is_users else None]
        is_anonymous = "<" in value.__qualname__
        is_users = origins.is_users_definition(value)
        if not (is_users and (is_anonymous or not self._by_name)):
            wrapped = vars(value).get("__wrapped__")
            named = [value.__module__, value.__qualname__, wrapped]
            # A library made it from arguments. But a wrapper may hold a cache, which is no input.
            if is_anonymous and type(value) is FunctionType and wrapped is None:
                return [*named, value.__defaults__, value.__closure__]
            return named
        self.facts.imports.add(str(value.__module__))
        if type(value) is not FunctionType:
            return [value.__name__, value.__bases__, members_of(value)]
        used = facts.of_code(value.__code__)
        self.facts.add(used)
        # The notebook's globals are inputs of their own.
        home = {} if value.__globals__.get("__name__") == "__main__" else value.__globals__
        read = [home[name] for name in sorted(used.reads & home.keys()) if name[:2] != "__"]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, read]

    def _state(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind.__module__ == "_thread":  # A lock says nothing of an experiment.
            return []
        if kind in (pickle.PickleBuffer, bytearray):
            self._spend(memoryview(value).nbytes // _BYTES_AN_OBJECT)
            return [self._of_data(pickle.PickleBuffer(value).raw())]
        is_array = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
        if kinds.is_tensor(value) or (is_array and not value.dtype.hasobject):
            is_transposed = is_array and value.flags.fnc  # Its memory is read as it lies.
            return [tuple(value.shape), str(value.dtype), is_transposed, self._contents(value)]
        if self._by_name and kinds.is_model(value):
            return [kind, repr(value)]
        is_plain = kinds.of(value) in (ObjectKind.PLAIN, ObjectKind.HOLDER)
        if is_plain or kinds.has_users_pickling(kind):
            read = self._read_plain(value) if is_plain else parts.read_plainly(value)
            # A copy may have got its attributes in another order.
            return [kind, dict(sorted(read.attributes.items())), read.items, read.derived]
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _read_plain(self, value: object) -> parts.Parts:
        return parts.read(value, is_passive=True)

    def _contents(self, value: Any) -> object:
        if id(value) not in self._data:  # A model and its optimizer hold the same weights.
            self._spend(value.nbytes // _BYTES_AN_OBJECT)
            self._data[id(value)] = value, self._of_data(value)
        digest = self._data[id(value)][1]
        self._is_partial |= bool(value.nbytes and not digest)
        return digest

    def _of_data(self, value: Any) -> object:
        return fingerprints.hashes([fingerprints.memory(value)])[0]


class RankDigests(Digests):
    """These are the same for a rank's copy of a value, even if it is on a device.

    Code counts by its name alone, since what it holds may be each rank's own. The exceptions are
    the classes and functions for which `is_read` says yes.
    """

    def __init__(self, is_read: Callable[[Any], bool] = lambda definition: False) -> None:
        super().__init__(walk.LIMIT)
        self._is_read = is_read

    def _code(self, value: Any) -> list[Any]:
        return super()._code(value) if self._is_read(value) else [value.__name__]

    def _read_plain(self, value: object) -> parts.Parts:
        """What the user's `__getstate__` leaves out never reaches a rank."""
        return parts.read(value)

    def _of_data(self, value: Any) -> object:
        """The quicker xxhash may be missing on another host."""
        on_host = value.detach().cpu() if kinds.is_on_device(value) else value
        return of_bytes(fingerprints.memory(on_host))


def are_alike(first: object, second: object) -> bool:
    """Say whether one could be a copy of the other. If they are too large to tell, say no."""
    if first is second or type(first) is not type(second):
        return first is second
    digest = Digests(walk.LIMIT).of(first)
    return not digest.endswith(PARTLY_READ) and digest == Digests(walk.LIMIT).of(second)


def of_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.lru_cache(maxsize=8192)
def _of_code(code: CodeType) -> str:
    """Code never changes, so it is read once, and not at every launch."""
    return Digests(sys.maxsize).of([code.co_code, code.co_consts, code.co_names, code.co_varnames])


def is_number(value: Any) -> bool:
    """Whether the value is None, or a number whose repr is short and gives it back."""
    return value is None or (type(value) in (bool, int, float) and abs(value) < 1 << 64)


def members_of(definition: object) -> dict[str, Any]:
    """Give what a class or a module holds, apart from what Python has put there."""
    members = parts.read(definition).attributes
    return {
        name: member
        for name, member in members.items()
        if not name.startswith("__") or type(member) is FunctionType
    }
