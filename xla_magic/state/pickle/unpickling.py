"""Unpickling: where values are arriving, and the definitions that both sides know."""

from __future__ import annotations

import contextvars
import importlib
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magic import stable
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
    originals: dict[tuple[int, Any], Any] = field(default_factory=dict)
    """What a library had where the notebook put something, by the owner's id and the key."""
    constants: dict[str, Any] = field(default_factory=dict)
    """The variables that have arrived and cannot change."""
    waiting: list[Callable[[], None]] = field(default_factory=list)
    """Each cancels something that the last job left to be done at an import."""
    followed: list[Any] = field(default_factory=list)
    """The FollowedGlobals that have arrived and are not yet settled."""

    def unpack(self, buffers: PickleBuffers) -> Iterator[Any]:
        """Load the values one by one. Objects that they share stay shared."""
        stream, *large = buffers.segments
        file = io.BytesIO(stream)
        unpickler = _Unpickler(file, large, self)
        while file.tell() < stream.nbytes:
            token = _current.set(self)
            try:
                value = unpickler.load()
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
            case "nan", own:
                return self._nans.setdefault(own, float("nan"))
        find, *arguments = name
        return find(*arguments)


_current: contextvars.ContextVar[UnpickleContext] = contextvars.ContextVar("unpickle_context")


def current() -> UnpickleContext:
    """For the functions that a pickle calls to rebuild its objects."""
    return _current.get()


class FollowedGlobals(dict[str, Any]):
    """Holds what the function read in the rank. A name that is set here later wins."""

    def __init__(self, namespace: dict[str, Any] | None = None) -> None:
        self.namespace = {} if namespace is None else namespace
        self._older: dict[str, object] | None = None
        """What the namespace had under the names that are held here, when these arrived."""

    def __getitem__(self, name: str) -> Any:
        return self.namespace[name] if self._follows(name) else super().__getitem__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()

    def own(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self and not self._follows(name)}

    def settle(self, is_same: Callable[[Any, Any], bool]) -> None:
        """Call it once the namespace has all that arrived. What that has as well is dropped."""
        for name in [name for name in self if name in self.namespace and name[:2] != "__"]:
            if is_same(self.get(name), self.namespace[name]):
                del self[name]
        self._older = {name: self.namespace.get(name, _ABSENT) for name in self}

    def _follows(self, name: str) -> bool:
        if name not in self or self._older is None:
            return name not in self and name in self.namespace
        return self.namespace.get(name, _ABSENT) is not self._older.get(name, self) and (
            name in self._older and name in self.namespace
        )


def _arrive() -> FollowedGlobals:
    context = current()
    context.followed.append(followed := FollowedGlobals(context.namespace))
    followed["__name__"] = "__main__"
    return followed
