"""Exchanges small Python values between the ranks of a cell, on the host and on any backend.

*Plain* values travel with no pickle, so that reading them runs no code. They are None, numbers,
texts and bytes, the host's tensors and arrays of numbers, and lists, tuples and dicts of these.
Their bytes are the size of a JSON text, the text, and then the raw data that it refers to.
"""

import collections
import contextlib
import ctypes
import itertools
import json
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from xla_magic import phrases
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing import clock

T = TypeVar("T")
_ENVELOPE_BYTES = 248
"""A value of this size takes one round. A larger one takes two."""
_pickles = itertools.count()
_latest: collections.deque[object] = collections.deque(maxlen=8)
"""torch prints a warning if gloo's thread is the last to let go of a tensor."""
_SCALARS = frozenset({type(None), bool, int, float, str})
_SIZE_BYTES = 8


class Peers:
    """Every member must make the same exchanges, in the same order. By default, a world of one.

    gloo's sockets authenticate nobody, so nothing that comes through them is unpickled. A value
    that needs a pickle goes through `store`, which the controller keeps.
    """

    def __init__(
        self,
        rank: int = 0,
        members: tuple[int, ...] = (0,),
        group: Any = None,
        store: Any = None,
        waiting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.rank = rank
        self.members = members
        self._group = group
        self._store = store
        self._waiting = waiting

    def exchange(self, value: T) -> dict[int, T]:
        """Give every member's value, by rank."""
        if len(self.members) == 1:
            return {self.rank: value}
        data = self._encode(value)
        with self._waiting():
            envelopes = self._gather(
                len(data).to_bytes(8, "big") + data[:_ENVELOPE_BYTES].ljust(_ENVELOPE_BYTES)
            )
            longest = max(int.from_bytes(envelope[:8], "big") for envelope in envelopes)
            rows = [envelope[8:] for envelope in envelopes]
            if longest > _ENVELOPE_BYTES:
                rows = self._gather(data.ljust(longest))
            pairs = zip(self.members, rows, strict=True)
            return {member: self._decode(member, row) for member, row in pairs}

    def _encode(self, value: object) -> bytes:
        try:
            return encode_plain([None, value])
        except NotPlain:
            data = pickle.dumps(value)
        number = next(_pickles)
        pieces = range(0, len(data), CHUNK_BYTES)
        for member in self.members:
            for start in pieces:
                key = f"pickle/{self.rank}/{number}/{member}/{start}"
                self._store.set(key, data[start : start + CHUNK_BYTES])
        return encode_plain([number, len(data)])

    def _decode(self, sender: int, row: bytearray) -> Any:
        number, value = decode_plain(row)
        if number is None:
            return value
        keys = (
            f"pickle/{sender}/{number}/{self.rank}/{start}"
            for start in range(0, value, CHUNK_BYTES)
        )
        return pickle.loads(b"".join(map(self._store.take, keys)))

    def _gather(self, data: bytes) -> list[bytearray]:
        import torch

        from xla_magic.backends import process_groups

        buffers = [bytearray(data) for _ in range(len(self.members) + 1)]
        sent, *rows = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
        _latest.append((sent, rows))
        work = self._group.allgather([rows], [sent])
        clock.timed(Kind.PEERS, lambda: process_groups.finish(work))
        return buffers[1:]


class PeerGroups(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._groups: dict[str, Any] = {}
        """Never emptied: destroying a group waits for an exchange that was abandoned."""

    def peers(self, operation: str, thread: str) -> Peers:
        from xla_magic.backends import process_groups

        rank = self._rank
        members = tuple(sorted(rank.active))
        if len(members) == 1:
            return Peers(rank.number, members)

        def waiting() -> AbstractContextManager[object]:
            return rank.collectives.enter(members, operation, holds_gil=False, line=" on the host")

        name = f"{rank.generation()}/{phrases.spans(members)}/peers/{thread}"
        if name not in self._groups:
            store = process_groups.RelayedStore(context.current, name)
            with waiting():
                group = process_groups.gloo_group(store, rank.number, members, rank.plan.address)
            self._groups[name] = group, store
        watch = contextlib.nullcontext if thread else waiting
        group, store = self._groups[name]
        return Peers(rank.number, members, group, store, watch)


def find(operation: str, *, thread: str = "") -> Peers:
    """Give the ranks of this cell. `operation` is what a report says that a rank waits in.

    Call it on the cell's thread. If another will make the exchanges, name its job as `thread`.
    """
    rank = context.find()
    if rank is None or rank.is_child:
        return Peers()
    return rank.hooks.find(PeerGroups).peers(operation, thread)


class NotPlain(TypeError):
    """The value holds something that only a pickle can carry."""


def encode_plain(value: object) -> bytes:
    data = bytearray()
    text = json.dumps(_outline(value, data)).encode()
    return b"".join([len(text).to_bytes(_SIZE_BYTES, "big"), text, data])


def decode_plain(encoded: bytes | bytearray) -> Any:
    """Bytes after the value's end are passed over."""
    end = _SIZE_BYTES + int.from_bytes(encoded[:_SIZE_BYTES], "big")
    return _rebuild(json.loads(encoded[_SIZE_BYTES:end]), memoryview(encoded)[end:])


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
    if kind is torch.Tensor and value.is_cpu and _is_dense(value):
        whole = value.detach().resolve_conj().resolve_neg().contiguous()
        data += (ctypes.c_char * whole.nbytes).from_address(whole.data_ptr())
        return ["tensor", start, len(data), str(value.dtype).removeprefix("torch."), value.shape]
    is_numpys = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
    if is_numpys and value.dtype.kind in "biufc":
        data += value.tobytes()
        form = "array" if kind.__name__ == "ndarray" else "element"
        return [form, start, len(data), value.dtype.str, value.shape]
    raise NotPlain


def _is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized)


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
            import torch

            if start == end:
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            return torch.frombuffer(bytearray(data[start:end]), dtype=getattr(torch, dtype)).view(
                shape
            )
        case ["array" | "element" as form, start, end, dtype, shape]:
            import numpy

            array = numpy.frombuffer(bytearray(data[start:end]), dtype).reshape(shape)
            return array if form == "array" else array[()]
    return outline
