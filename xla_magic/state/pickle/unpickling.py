"""Unpickling: where values are arriving, and the definitions that both sides know."""

import contextvars
import importlib
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magic import stable
from xla_magic.state.pickle import salvaging
from xla_magic.state.pickle.buffers import PickleBuffers

_ABSENT = object()


class Definitions:
    """Classes and functions that were sent by value, under tokens that both sides share.

    One that the other side already has travels as its token. So a result is an instance of the
    notebook's own class, and loading it never rewrites that class.
    """

    def __init__(self) -> None:
        self.by_token: dict[str, Any] = {}
        self._tokens: dict[int, str] = {}

    def add(self, token: str, definition: object) -> None:
        self.discard(token)
        self.by_token[token] = definition
        self._tokens[id(definition)] = token

    def discard(self, token: str) -> None:
        self._tokens.pop(id(self.by_token.pop(token, None)), None)

    def token_of(self, definition: object) -> str | None:
        return self._tokens.get(id(definition))


@dataclass
class UnpickleContext:
    namespace: dict[str, Any] = field(default_factory=dict)
    """The globals of the notebook's functions, once they are here."""
    definitions: Definitions = field(default_factory=Definitions)
    device: Any = None
    """Where tensors that were on an accelerator go. None means the CPU."""
    keeps_devices: bool = False
    """Whether they go to the device that they were on instead."""
    rank: int = 0
    world_size: int = 1
    shares_memory: bool = False
    """Whether tensors should stay in the buffers' pages instead of being copied out."""
    uses_up_buffers: bool = False
    """Whether a buffer's memory may be given back once it has been copied out."""
    objects: dict[int, Any] = field(default_factory=dict)
    """The counterparts of the notebook's objects, by the ids that those have in the notebook."""
    released: set[int] = field(default_factory=set)
    """The ids of those that the rank had no more use for."""
    originals: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    """What a library had where the notebook has put something else, by the route to there."""
    constants: dict[str, Any] = field(default_factory=dict)
    """The variables that have arrived and cannot change."""
    waiting: list[Callable[[], None]] = field(default_factory=list)
    """Each cancels something that the last job left to be done at an import."""
    followed: list[Any] = field(default_factory=list)
    """The FollowedGlobals that have arrived and are not yet settled."""

    def unpack(self, buffers: PickleBuffers, *, salvages: bool = False) -> Iterator[Any]:
        """Load the values one by one. Objects that they share stay shared.

        With `salvages`, a value that cannot be loaded is given as a `Lost`, and the rest follow.
        """
        stream, *large = buffers.segments
        file = io.BytesIO(stream)
        unpickler: pickle.Unpickler | salvaging.Salvager = _Unpickler(file, large, self)
        while file.tell() < stream.nbytes:
            token = _current.set(self)
            start = file.tell()
            try:
                value = unpickler.load()
            except BaseException as error:  # A __setstate__ may raise anything, even SystemExit.
                if not salvages or isinstance(unpickler, salvaging.Salvager):
                    raise
                unpickler = salvaging.Salvager(unpickler, file, large, start)
                unpickler.load(is_lost=True)
                value = salvaging.Lost(error)
            finally:
                _current.reset(token)
            yield value


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, large: list[memoryview], here: UnpickleContext) -> None:
        super().__init__(file, buffers=large)
        self._objects = here.objects
        self._nans: dict[str, float] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Release 0.1 stored our functions under the places that they had then."""
        if stable_name := stable.name_at(module, name):
            return stable.find(stable_name)
        return super().find_class(module, name)

    def persistent_load(self, name: Any) -> Any:
        match name:
            case str():
                return self._objects[int(name, 16)]
            case "nan", "numpy" | "math" as module:
                return importlib.import_module(module).nan
            case "nan", label:
                return self._nans.setdefault(label, float("nan"))
        find, *arguments = name
        return find(*arguments)


_current: contextvars.ContextVar[UnpickleContext] = contextvars.ContextVar("unpickle_context")


def current() -> UnpickleContext:
    """Give the context of the pickle that is loading, to the functions that it calls."""
    return _current.get()


class FollowedGlobals(dict[str, Any]):
    """The globals of a function that has come back from a rank.

    They hold what the function read in the rank, and otherwise follow the notebook's namespace. If
    the notebook later sets one of the held names, its value wins.
    """

    def __init__(self, namespace: dict[str, Any] | None = None) -> None:
        self.namespace = {} if namespace is None else namespace
        self._older: dict[str, object] | None = None
        """What the namespace had under the names that are held here, when these arrived."""

    def __getitem__(self, name: str) -> Any:
        return self.namespace[name] if self._follows(name) else super().__getitem__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()

    def held(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self and not self._follows(name)}

    def settle(self, is_same: Callable[[Any, Any], bool]) -> None:
        """Drop what the namespace has too. Call it once that has all that arrived."""
        for name in [name for name in self if name in self.namespace and name[:2] != "__"]:
            if is_same(self.get(name), self.namespace[name]):
                del self[name]
        self._older = {name: self.namespace.get(name, _ABSENT) for name in self}

    def _follows(self, name: str) -> bool:
        if name not in self.namespace:
            return False
        if name not in self:
            return True
        older = self._older or {}
        return name in older and self.namespace[name] is not older[name]


def _arrive() -> FollowedGlobals:
    context = current()
    followed = FollowedGlobals(context.namespace)
    context.followed.append(followed)
    followed["__name__"] = "__main__"
    return followed
