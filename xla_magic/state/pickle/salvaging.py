"""Goes on through a stream of pickles, after one of them has failed to load.

The pickles share a *memo*, the numbered list of all objects so far. If the first of two models
cannot be loaded, the second still refers to names, classes and dtypes by their numbers in the
first. So we go through the failed pickle with Python's slower unpickler, which lets us pass over
each failing step. Of what that pickle adds to the memo, only what cannot be half made may be used
again. A later value that shares anything else with it is lost too.
"""

import io
import pickle
import pickletools
import sys
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, ClassVar, NamedTuple

_MAKING = (pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.STACK_GLOBAL, pickle.BINPERSID, pickle.FROZENSET)
_APPENDING = (pickle.APPEND, pickle.APPENDS, pickle.ADDITEMS)
_FILLING = (*_APPENDING, pickle.BUILD, pickle.SETITEM, pickle.SETITEMS)
_Step = Callable[[Any], None]


class Lost(NamedTuple):
    error: BaseException


def _guarded(code: bytes, step: _Step) -> _Step:
    """Make a step that notes its error, and leaves the stack as deep as a success would."""

    def guarded(salvager: Any) -> None:
        try:
            step(salvager)
        except BaseException as error:
            salvager.errors.append(error)
            if code == pickle.REDUCE:
                salvager.stack.pop()
            if code not in _FILLING:
                salvager.append(object())

    return guarded


class _Memo(dict[int, Any]):
    def __init__(self, entries: dict[int, Any], errors: list[BaseException]) -> None:
        super().__init__(entries)
        self.spoilt: set[int] = set()
        self._errors = errors

    def __getitem__(self, number: int) -> Any:
        if number in self.spoilt:
            self._errors.append(ValueError("it shares an object with another that was not loaded"))
        return super().__getitem__(number)


class Salvager(pickle._Unpickler):
    """Takes over from `failed`, at the position where the pickle that it could not load starts."""

    dispatch: ClassVar[dict[int, _Step]] = dict(pickle._Unpickler.dispatch)
    for _code in (pickle.REDUCE, *_MAKING, *_FILLING):
        dispatch[_code[0]] = _guarded(_code, dispatch[_code[0]])

    def __init__(self, failed: Any, file: io.BytesIO, buffers: list[Any], start: int) -> None:
        file.seek(0)
        steps: Counter[str] = Counter()
        while file.tell() < start:
            steps.update(step.name for step, _, _ in pickletools.genops(file))
        super().__init__(file, buffers=buffers[steps["NEXT_BUFFER"] :])
        vars(self).update(find_class=failed.find_class, persistent_load=failed.persistent_load)
        self.errors: list[BaseException] = []
        entries = failed.memo.copy()
        self.memo = _Memo({key: entries[key] for key in range(steps["MEMOIZE"])}, self.errors)

    def load(self, *, is_lost: bool = False) -> Any:
        """`is_lost` says that an earlier try has failed, and may have used up the buffers."""
        first = len(self.memo)
        self.errors.clear()
        value = super().load()
        if self.errors or is_lost:
            added = range(first, len(self.memo))
            self.memo.spoilt.update(key for key in added if not _is_whole(self.memo.get(key)))
        return Lost(self.errors[0]) if self.errors else value


def _is_whole(value: Any) -> bool:
    """Say whether it is a text, a dtype, or a class or function that its module has."""
    if not issubclass(type(value), type | FunctionType | BuiltinFunctionType):
        return any(kind.__name__ in ("str", "bytes", "dtype") for kind in type(value).__mro__)
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value
