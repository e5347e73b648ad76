"""What both backends need of torch.distributed: a store with no port, and gloo's manners."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from xla_magic.backends.runtime import RankServices
from xla_magic.patching import Original, wrap

FOREVER = timedelta(days=20)
"""A rank in a debugger, or in a long compilation, must not time the others out."""
_point_to_point = 0


class RelayedStore(dist.Store):
    """Keys kept by the kernel. Enough for a process group to connect."""

    def __init__(self, peers: Callable[[], RankServices], prefix: str) -> None:
        super().__init__()
        self._peers, self._prefix = peers, prefix

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._peers().put(f"{self._prefix}/{key}", data)

    def get(self, key: str) -> bytes:
        return self._peers().get(f"{self._prefix}/{key}")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def tcp_store(peers: RankServices, rank: int) -> dist.Store:
    """torch's own store at MASTER_ADDR and MASTER_PORT, served by rank 0."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank:
        peers.get(f"store/{port}")  # A client that knocks too early backs off for a second.
    store = dist.TCPStore(
        address, port, None, rank == 0, FOREVER, wait_for_workers=False, multi_tenant=True
    )
    peers.put(f"store/{port}", b"")
    return store


@contextlib.contextmanager
def without_gloo_banner() -> Iterator[None]:
    """Gloo announces each connection on descriptor 1. Anything else printed is passed on."""
    saved = os.dup(1)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
            held.seek(0)
            os.write(1, re.sub(rb"\[Gloo\] Rank .*\n", b"", held.read()))


def watch(peers: Callable[[], RankServices]) -> None:
    """Keep `entered` true, and refuse a collective that not every rank will reach."""

    def count(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        global _point_to_point
        before = _sequence()
        try:
            return original(group, *args, **kwargs)
        finally:
            _point_to_point += _sequence() - before

    def check(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(KeyError, ValueError):  # Not a group that torch.distributed made.
            peers().require(dist.get_process_group_ranks(group), original.__name__)
        return original(group, *args, **kwargs)

    def forget(original: Original, group: Any = None) -> None:
        global _point_to_point
        original(group)
        _point_to_point *= dist.is_initialized()

    for name in ("send", "recv", "recv_anysource"):
        wrap(dist.ProcessGroup, name)(count)
    for name in ("allreduce", "allgather", "broadcast", "barrier", "reduce", "gather", "scatter"):
        wrap(dist.ProcessGroup, name)(check)
    wrap(dist, "destroy_process_group")(forget)


def entered() -> int | None:
    """How many collectives this rank has begun in the default group, if that is gloo's.

    It counts those begun in native code too, such as DDP's.
    """
    return _sequence() - _point_to_point if _is_gloo() else None


def _is_gloo() -> bool:
    try:
        return dist.is_initialized() and dist.get_backend() == "gloo"
    except (ValueError, KeyError):  # Another thread is making or destroying the group.
        return False


def _sequence() -> int:
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group()) if world and _is_gloo() else 0
