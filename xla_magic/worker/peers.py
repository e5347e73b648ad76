"""Exchanges small Python values between the ranks of a cell, on the host and on any backend."""

from __future__ import annotations

import collections
import contextlib
import itertools
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from xla_magic import phrases
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.worker import context, plain_values
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing import clock

T = TypeVar("T")
_ENVELOPE_BYTES = 248
"""A value of this size takes one round. A larger one takes two."""
_pickles = itertools.count()
_latest: collections.deque[object] = collections.deque(maxlen=8)
"""torch prints a warning if gloo's thread is the last to let go of a tensor."""


class Peers:
    """Every member must make the same exchanges, in the same order. By default, a world of one.

    gloo's sockets authenticate nobody, so nothing that comes through them is unpickled. A value
    that needs a pickle goes through `store`, which the controller keeps.
    """

    def __init__(
        self,
        own: int = 0,
        members: tuple[int, ...] = (0,),
        group: Any = None,
        store: Any = None,
        waiting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.own, self.members = own, members
        self._group, self._store, self._waiting = group, store, waiting

    def exchange(self, value: T) -> dict[int, T]:
        """Every member's value, by rank."""
        if len(self.members) == 1:
            return {self.own: value}
        data = self._encode(value)
        with self._waiting():
            envelopes = self._gather(
                len(data).to_bytes(8, "big") + data[:_ENVELOPE_BYTES].ljust(_ENVELOPE_BYTES)
            )
            longest = max(int.from_bytes(own[:8], "big") for own in envelopes)
            rows = [own[8:] for own in envelopes]
            if longest > _ENVELOPE_BYTES:
                rows = self._gather(data.ljust(longest))
            pairs = zip(self.members, rows, strict=True)
            return {member: self._decode(member, row) for member, row in pairs}

    def _encode(self, value: object) -> bytes:
        try:
            return plain_values.encode([None, value])
        except plain_values.NotPlain:
            data = pickle.dumps(value)
        number = next(_pickles)
        pieces = range(0, len(data), CHUNK_BYTES)
        for member in self.members:
            for start in pieces:
                key = f"pickle/{self.own}/{number}/{member}/{start}"
                self._store.set(key, data[start : start + CHUNK_BYTES])
        return plain_values.encode([number, len(data)])

    def _decode(self, sender: int, row: bytearray) -> Any:
        number, value = plain_values.decode(row)
        if number is None:
            return value
        keys = (
            f"pickle/{sender}/{number}/{self.own}/{start}" for start in range(0, value, CHUNK_BYTES)
        )
        return pickle.loads(b"".join(map(self._store.take, keys)))

    def _gather(self, data: bytes) -> list[bytearray]:
        import torch

        from xla_magic.backends import process_groups

        buffers = [bytearray(data) for _ in range(len(self.members) + 1)]
        own, *rows = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers)
        _latest.append((own, rows))
        work = self._group.allgather([rows], [own])
        clock.timed(Kind.PEERS, lambda: process_groups.finish(work))
        return buffers[1:]


class PeerGroups(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._groups: dict[str, Any] = {}
        """Never emptied: destroying a group waits for an exchange that was abandoned."""

    def peers(self, operation: str, *, in_background: bool) -> Peers:
        from xla_magic.backends import process_groups

        rank, members = self._rank, tuple(sorted(self._rank.active))
        if len(members) == 1:
            return Peers(rank.number, members)

        def waiting() -> AbstractContextManager[object]:
            return rank.collectives.enter(members, operation, holds_gil=False, line=" on the host")

        name = f"{rank.era()}/{phrases.spans(members)}/peers/{in_background}"
        if name not in self._groups:
            store = process_groups.RelayedStore(context.current, name)
            with waiting():
                group = process_groups.gloo_group(store, rank.number, members, rank.plan.address)
            self._groups[name] = group, store
        watch = contextlib.nullcontext if in_background else waiting
        group, store = self._groups[name]
        return Peers(rank.number, members, group, store, watch)


def find(operation: str, *, in_background: bool = False) -> Peers:
    """Call it on the cell's thread. `operation` is what a report says that a rank waits in."""
    rank = context.find()
    if rank is None or rank.is_child:
        return Peers()
    return rank.hooks.find(PeerGroups).peers(operation, in_background=in_background)
