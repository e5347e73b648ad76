"""Exchanges small Python values between the ranks of a cell, on the host and on any backend.

*Plain* values travel with no pickle, so that reading them runs no code. They are None, numbers,
texts and bytes, the host's tensors and arrays of numbers, and lists, tuples and dicts of these.
Their bytes are the size of a JSON text, the text, and then the raw data that it refers to.
"""

import contextlib
import ctypes
import itertools
import json
import pickle
import sys
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.worker import context

T = TypeVar("T")
_pickles = itertools.count()
_SCALARS = frozenset({type(None), bool, int, float, str})
_SIZE_BYTES = 8


class Peers:
    """The ranks of this cell. Every member must make the same exchanges, in the same order.

    gloo's sockets authenticate nobody, so nothing that comes through them is unpickled. A value
    that needs a pickle goes through a store that the controller keeps.

    Args:
        operation: What a report says that a rank waits in. With none, this is a world of one.
        thread: Make it on the cell's thread. If another will make the exchanges, name its job.
    """

    def __init__(self, operation: str = "", *, thread: str = "") -> None:
        self._operation = operation
        self._thread = thread
        rank = context.find_unforked() if operation else None
        self.rank = rank.number if rank else 0
        self.members = tuple(sorted(rank.active)) if rank else (0,)
        if rank and len(self.members) > 1:
            from xla_magic.backends import process_groups

            self._context = rank
            with self._waiting():
                self._group = process_groups.private_group(rank, self.members, f"peers/{thread}")

    def exchange(self, value: T) -> dict[int, T]:
        """Give every member's value, by rank."""
        if len(self.members) == 1:
            return {self.rank: value}
        data = self._encode(value)
        with contextlib.nullcontext() if self._thread else self._waiting():
            return {rank: self._decode(row) for rank, row in self._group.exchange(data).items()}

    def _waiting(self) -> AbstractContextManager[object]:
        tracker = self._context.collectives
        return tracker.enter(self.members, self._operation, holds_gil=False, line=" on the host")

    def _encode(self, value: object) -> bytes:
        """Give a plain pair: None and the value, or else the keys of its pickle's chunks."""
        try:
            return encode_plain([None, value])
        except NotPlain:
            data = pickle.dumps(value)
        keys = []
        for start in range(0, len(data), CHUNK_BYTES):
            keys.append(f"pickle/{self.rank}/{next(_pickles)}")
            for member in self.members:
                self._group.store.set(f"{keys[-1]}/{member}", data[start : start + CHUNK_BYTES])
        return encode_plain([keys, None])

    def _decode(self, row: memoryview) -> Any:
        keys, value = decode_plain(row)
        if keys is None:
            return value
        chunks = [self._group.store.get(f"{key}/{self.rank}", removes=True) for key in keys]
        return pickle.loads(b"".join(chunks))


class NotPlain(TypeError):
    """The value holds something that only a pickle can carry."""


def encode_plain(value: object) -> bytes:
    data = bytearray()
    text = json.dumps(_outline(value, data)).encode()
    return b"".join([len(text).to_bytes(_SIZE_BYTES, "big"), text, data])


def decode_plain(encoded: bytes | memoryview) -> Any:
    """Bytes after the value's end are passed over."""
    end = _SIZE_BYTES + int.from_bytes(encoded[:_SIZE_BYTES], "big")
    return _rebuild(json.loads(bytes(encoded[_SIZE_BYTES:end])), memoryview(encoded)[end:])


def _outline(value: Any, data: bytearray) -> Any:
    """Give a scalar as it is, and anything else as a list that begins with its kind."""
    kind = type(value)
    numpy = sys.modules.get("numpy")
    torch = sys.modules["torch"]
    if kind in _SCALARS:
        return value
    if kind is list or kind is tuple:
        return [kind.__name__, *(_outline(part, data) for part in value)]
    if kind is dict:
        return ["dict", *(_outline(entry, data) for entry in value.items())]
    start = len(data)
    if kind is bytes:
        data += value
        return ["bytes", start, len(data)]
    if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided:
        if value.is_nested or value.is_quantized:
            raise NotPlain
        whole = value.detach().resolve_conj().resolve_neg().contiguous()
        data += (ctypes.c_char * whole.nbytes).from_address(whole.data_ptr())
        return ["tensor", start, len(data), str(value.dtype).removeprefix("torch."), value.shape]
    is_numpys = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
    if is_numpys and value.dtype.kind in "biufc":
        data += value.tobytes()
        return [kind.__name__, start, len(data), value.dtype.str, value.shape]
    raise NotPlain


def _rebuild(outline: Any, data: memoryview) -> Any:
    match outline:
        case ["list", *members]:
            return [_rebuild(member, data) for member in members]
        case ["tuple", *members]:
            return tuple(_rebuild(member, data) for member in members)
        case ["dict", *entries]:
            return dict(_rebuild(entry, data) for entry in entries)
        case ["bytes", start, end]:
            return bytes(data[start:end])
        case ["tensor", start, end, dtype, shape]:
            torch = sys.modules["torch"]
            if start == end:
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            flat = torch.frombuffer(bytearray(data[start:end]), dtype=getattr(torch, dtype))
            return flat.view(shape)
        case [kind, start, end, dtype, shape]:
            import numpy

            array = numpy.frombuffer(bytearray(data[start:end]), dtype).reshape(shape)
            return array if kind == "ndarray" else array[()]
    return outline
