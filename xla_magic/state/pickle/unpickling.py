"""Unpickling: where values are arriving, and the definitions that both sides know."""

import collections
import contextvars
import functools
import importlib
import io
import pickle
import pickletools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from xla_magic import stable
from xla_magic.state.pickle.buffers import PickleBuffers

_ABSENT = object()
_FETCHING = ("BINGET", "LONG_BINGET")
_MAKING = ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "STACK_GLOBAL", "BINPERSID", "FROZENSET")
_FILLING = ("APPEND", "APPENDS", "ADDITEMS", "BUILD", "SETITEM", "SETITEMS")
"""These are the steps of a pickle that can fail."""


class Lost(NamedTuple):
    """Stands for a value that could not be loaded."""

    error: BaseException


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
        unpickler: _Unpickler | _Salvager = _Unpickler(file, large, self)
        while file.tell() < stream.nbytes:
            token = _current.set(self)
            start = file.tell()
            try:
                value = unpickler.load()
            except BaseException as error:  # A __setstate__ may raise anything, even SystemExit.
                if not salvages or isinstance(unpickler, _Salvager):
                    raise
                unpickler = _Salvager(unpickler, file, large, start)
                unpickler.load(is_lost=True)
                value = Lost(error)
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


class _Salvager(pickle._Unpickler):
    """Takes over from `failed`, at the position where the pickle that it could not load starts.

    The pickles share a *memo*, the numbered list of all objects so far. If the first of two models
    cannot be loaded, the second still refers to names, classes and dtypes by their numbers in the
    first. So we go through the failed pickle with Python's slower unpickler, which lets us pass
    over each failing step. Of what that pickle adds to the memo, only what cannot be half made may
    be used again. A later value that shares anything else with it is lost too.
    """

    def __init__(self, failed: Any, file: io.BytesIO, buffers: list[Any], start: int) -> None:
        file.seek(0)
        steps = collections.Counter[str]()
        while file.tell() < start:
            steps.update(step.name for step, _, _ in pickletools.genops(file))
        super().__init__(file, buffers=buffers[steps["NEXT_BUFFER"] :])
        dispatch = dict(self.dispatch)
        for name in (*_FETCHING, *_MAKING, *_FILLING):
            (code,) = getattr(pickle, name)
            dispatch[code] = functools.partial(_guarded, name, dispatch[code])
        vars(self).update(find_class=failed.find_class, persistent_load=failed.persistent_load)
        vars(self).update(dispatch=dispatch)
        self.errors: list[BaseException] = []
        self.memo = {
            key: value for key, value in failed.memo.copy().items() if key < steps["MEMOIZE"]
        }

    def load(self, *, is_lost: bool = False) -> Any:
        """`is_lost` says that an earlier try has failed, and may have used up the buffers."""
        first = len(self.memo)
        self.errors.clear()
        value = super().load()
        if self.errors or is_lost:
            for key in range(first, len(self.memo)):
                if not _is_whole(self.memo[key]):
                    self.memo[key] = _ABSENT
        return Lost(self.errors[0]) if self.errors else value


def _guarded(name: str, step: Callable[[Any], None], salvager: Any) -> None:
    """Take a step. If it fails, note the error, and leave the stack as deep as a success would."""
    try:
        step(salvager)
    except BaseException as error:
        salvager.errors.append(error)
        if name == "REDUCE":
            salvager.stack.pop()
        if name in _MAKING:
            salvager.append(object())
    if name in _FETCHING and salvager.stack[-1] is _ABSENT:
        salvager.errors.append(ValueError("it shares an object with another that was not loaded"))


def _is_whole(value: Any) -> bool:
    """Say whether it is a text, a dtype, or a class or function that its module has."""
    if not issubclass(type(value), type | FunctionType | BuiltinFunctionType):
        return any(kind.__name__ in ("str", "bytes", "dtype") for kind in type(value).__mro__)
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value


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
