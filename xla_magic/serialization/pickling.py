"""The one pickler that all variables go through, so that what they share stays shared."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Collection, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from xla_magic.serialization import (
    attribute_dicts,
    definitions,
    library_objects,
    process_state,
    rank_dependent_objects,
    tensors,
    torch_modules,
)
from xla_magic.serialization.definitions import Reduced
from xla_magic.serialization.pickle_buffers import PickleBuffers
from xla_magic.serialization.unpickling import Definitions


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values one by one, noting the code and modules that they depend on.

    Args:
        namespace: Functions with these globals are rebuilt on the namespace where they arrive.
            It is None on the way back, where functions take a copy of their globals along.
        known: The definitions that the other side has.
        changed: Ids of known definitions to send by value all the same.
        stand_ins: Reductions to use for these object ids.
    """

    def __init__(
        self,
        namespace: dict[str, Any] | None,
        known: Definitions | None = None,
        *,
        changed: Collection[int] = (),
        stand_ins: Mapping[int, Reduced] | None = None,
    ) -> None:
        self._stream = io.BytesIO()
        self._buffers = _LargeBuffers()
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.offer)
        self._namespace = namespace
        self._known = known or Definitions()
        self._changed = changed
        self._stand_ins = {} if stand_ins is None else stand_ins
        self.shares_files = False
        """Whether the other side is on this machine."""
        self.sent: dict[str, Any] = {}
        """The definitions that went by value, by token."""
        self.functions: list[FunctionType] = []
        self.modules: set[str] = set()

    @property
    def size(self) -> tuple[int, int]:
        """Bytes so far: in the stream, which each rank copies, and in buffers, which they share."""
        return self._stream.tell(), self._buffers.size

    def buffers(self) -> PickleBuffers:
        return PickleBuffers([memoryview(self._stream.getvalue()), *self._buffers.views])

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return definitions.reduce_module(value) or NotImplemented
        if wrapper := definitions.reduce_wrapper(value):
            return wrapper
        if issubclass(type(value), type | FunctionType):
            return self.reduce_definition(value)
        reduced = tensors.reduce_tensor(value) or tensors.reduce_array(value)
        reduced = reduced or torch_modules.reduce(value) or library_objects.reduce(value)
        if reduced is None and self.shares_files:
            reduced = library_objects.reduce_mapped_file(value)
        if reduced is None and self._namespace is not None:
            reduced = process_state.reduce_output(value) or rank_dependent_objects.reduce_for_rank(
                value
            )
        return reduced or attribute_dicts.reduce(value) or NotImplemented

    def reduce_definition(self, value: Any) -> Any:
        token = self._known.token_of(value)
        if token and id(value) not in self._changed:
            return definitions.by_token(token)
        if isinstance(value, FunctionType) and value.__globals__ is self._namespace:
            self.functions.append(value)
            reduced = definitions.reduce_function(value)
        else:
            reduced = super().reducer_override(value)
            if reduced is NotImplemented or len(reduced) < 3:
                self.modules.add(str(value.__module__))
                return reduced
            if isinstance(value, FunctionType):
                return definitions.reduce_library_function(value) or reduced
            reduced = definitions.untracked(reduced)
        token = token or self.new_token(value)
        self.sent[token] = value
        return definitions.under_token(token, reduced)

    def new_token(self, definition: Any) -> str:
        return f"{os.getpid()}:{id(definition)}"


class _LargeBuffers:
    """Apart from the pickler, which would otherwise be in a cycle that keeps big arrays alive."""

    def __init__(self) -> None:
        self.views: list[memoryview] = []
        self.size = 0

    def offer(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < tensors.LARGE_BYTES:
            return True
        self.views.append(view)
        self.size += view.nbytes
        return False
