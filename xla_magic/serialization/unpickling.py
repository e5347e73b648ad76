"""Unpickling: where values are arriving, and the definitions that both sides know."""

from __future__ import annotations

import contextvars
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magic.serialization.pickle_buffers import PickleBuffers


class Definitions:
    """Classes and functions that were sent by value, under tokens that both sides share.

    One that the other side already has travels as its token. So a result is an instance of the
    notebook's own class, and loading it never rewrites that class.
    """

    def __init__(self) -> None:
        self.by_token: dict[str, Any] = {}
        self._tokens: dict[int, str] = {}

    def add(self, token: str, definition: object) -> None:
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
    rank: int = 0
    world_size: int = 1
    shares_memory: bool = False
    """Whether tensors should stay in the buffers' pages instead of being copied out."""

    def unpack(self, buffers: PickleBuffers) -> Iterator[Any]:
        """Load the values one by one. Objects that they share stay shared."""
        stream, *large = buffers.segments
        file = io.BytesIO(stream)
        unpickler = pickle.Unpickler(file, buffers=large)
        while file.tell() < stream.nbytes:
            token = _current.set(self)
            try:
                value = unpickler.load()
            finally:
                _current.reset(token)
            yield value


_current: contextvars.ContextVar[UnpickleContext] = contextvars.ContextVar("unpickle_context")


def current() -> UnpickleContext:
    """For the functions that a pickle calls to rebuild its objects."""
    return _current.get()
