"""What all backends need of torch.distributed: a store with no port, and gloo's manners."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank, RankServices

FOREVER = timedelta(days=20)
"""A rank in a debugger, or in a long compilation, must not time the others out."""


class RelayedStore(dist.Store):
    """Keys kept by the controller. Enough for a process group to connect."""

    def __init__(self, services: CurrentRank, prefix: str) -> None:
        super().__init__()
        self._services, self._prefix = services, prefix

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._services().put(f"{self._prefix}/{key}", data)

    def get(self, key: str) -> bytes:
        return self._services().get(f"{self._prefix}/{key}")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def tcp_store(services: RankServices, rank: int) -> dist.Store:
    """torch's own store at MASTER_ADDR and MASTER_PORT, served by rank 0."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank:
        services.get(f"store/{port}")  # A client that knocks too early backs off for a second.
    store = dist.TCPStore(
        address, port, None, rank == 0, FOREVER, wait_for_workers=False, multi_tenant=True
    )
    services.put(f"store/{port}", b"")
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


class GroupWatch:
    """Counts the default group's collectives, and refuses one that not every rank will reach."""

    def __init__(self, services: CurrentRank, patcher: Patcher) -> None:
        self._services = services
        self._point_to_point = self._from_python = 0
        patcher.apply(catalog.POINT_TO_POINT, self._leave_out_sends)
        patcher.wrap(catalog.PARTIAL_COLLECTIVES, self._check)

    def entered(self) -> int:
        """How many this rank has begun. Only gloo also counts DDP's, in native code."""
        return _sequence() - self._point_to_point if _is_gloo() else self._from_python

    def _leave_out_sends(self, editor: Editor) -> None:
        for name in ("send", "recv", "recv_anysource"):
            editor.wrap(f"ProcessGroup.{name}", self._count)
        editor.wrap("destroy_process_group", self._forget)

    def _count(self, original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        before = _sequence()
        try:
            return original(group, *args, **kwargs)
        finally:
            self._point_to_point += _sequence() - before

    def _forget(self, original: Original, group: Any = None) -> None:
        original(group)
        self._point_to_point *= dist.is_initialized()

    def _check(self, original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(KeyError, ValueError):  # Not a group that torch.distributed made.
            self._services().require(dist.get_process_group_ranks(group), original.__name__)
        self._from_python += group is dist.group.WORLD and not _is_gloo()
        return original(group, *args, **kwargs)


def _is_gloo() -> bool:
    try:
        return dist.is_initialized() and dist.get_backend() == "gloo"
    except (ValueError, KeyError):  # Another thread is making or destroying the group.
        return False


def _sequence() -> int:
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group()) if world and _is_gloo() else 0
