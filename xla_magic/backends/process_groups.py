"""What all backends need of torch.distributed: stores, gloo groups, and a count of collectives."""

import collections
import contextlib
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from xla_magic import phrases, system
from xla_magic.diagnostics import suppress
from xla_magic.integrations.integration import RankServices, services
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original
from xla_magic.protocol.profiles import Kind

FOREVER = timedelta(days=20)
"""A rank in a debugger, or in a long compilation, must not time the others out."""
_TURN = timedelta(milliseconds=50)
_ENVELOPE_BYTES = 2048
_SIZE_BYTES = 8
_groups: dict[tuple[RankServices, str], "PrivateGroup"] = {}
"""None is ever dropped, since destroying a group waits for an exchange that was abandoned."""
_counts: collections.Counter[str] = collections.Counter()
"""The default group's "sends" with gloo, and without it the collectives "from Python"."""
_served: dict[int, dist.Store] = {}
"""The first store on each port. It keeps the server alive, which later stores share."""


class RelayedStore(dist.Store):
    """A store with no port, whose keys the controller keeps. A group can connect through it."""

    def __init__(self, rank: RankServices, prefix: str) -> None:
        super().__init__()
        self._rank = rank
        self._prefix = prefix

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._rank.put(f"{self._prefix}/{key}", data)

    def get(self, key: str, *, removes: bool = False) -> bytes:
        return self._rank.get(f"{self._prefix}/{key}", removes=removes)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def listen_on(address: str) -> None:
    """Have the gloo groups that torch.distributed makes use this address, and no other."""
    if interface := system.interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def tcp_store(rank: RankServices) -> dist.Store:
    """Connect to torch's own store at MASTER_ADDR and MASTER_PORT, served by rank 0."""
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    is_server = rank.number == 0
    if not is_server:
        rank.get(f"store/{port}")  # A client that knocks too early backs off for a second.
    listening = None
    if is_server and port not in _served:  # By itself, the store would listen on every address.
        listening = socket.create_server((address, port), backlog=socket.SOMAXCONN).detach()
    store = dist.TCPStore(
        address,
        port,
        is_master=is_server,
        timeout=FOREVER,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listening,
    )
    _served.setdefault(port, store)
    rank.put(f"store/{port}", b"")
    return store


class PrivateGroup:
    """A gloo group that torch.distributed does not know of."""

    def __init__(self, rank: RankServices, members: Sequence[int], name: str) -> None:
        self._rank = rank
        self._members = sorted(members)
        self._latest: collections.deque[object] = collections.deque(maxlen=2)
        """torch prints a warning if gloo's thread is the last to let go of a tensor."""
        self.store = RelayedStore(rank, name)
        if len(members) == 1:
            return
        self.store.set(f"here/{rank.number}", b"")
        self.store.wait([f"here/{member}" for member in members])
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=rank.plan.address)]
        options._timeout = FOREVER
        options._threads = 1
        self.gloo = gloo(self.store, self._members.index(rank.number), len(members), options)

    def exchange(self, data: bytes, transfer: Kind = Kind.PEERS) -> dict[int, memoryview]:
        """Give every member's data, by rank.

        The first round has a fixed size, since gloo aborts when sizes differ. Small data fit into
        its envelopes. Larger ones take a second round, whose time counts as `transfer`.
        """
        if len(self._members) == 1:
            return {self._rank.number: memoryview(bytearray(data))}
        envelope = len(data).to_bytes(_SIZE_BYTES, "big") + data[:_ENVELOPE_BYTES]
        envelopes = self._gather(envelope, _SIZE_BYTES + _ENVELOPE_BYTES, Kind.PEERS)
        sizes = [int.from_bytes(row[:_SIZE_BYTES], "big") for row in envelopes]
        if max(sizes) > _ENVELOPE_BYTES:
            rows = self._gather(data, max(sizes), transfer)
        else:
            rows = [row[_SIZE_BYTES:] for row in envelopes]
        by_rank = {}
        for member, row, size in zip(self._members, rows, sizes, strict=True):
            by_rank[member] = row[:size]
        return by_rank

    def _gather(self, data: bytes, size: int, kind: Kind) -> list[memoryview]:
        """Send straight to each member, since gloo's allgather goes round a ring."""
        outgoing = bytearray(data.ljust(size)) * len(self._members)
        incoming = bytearray(len(outgoing))
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (incoming, outgoing)]
        self._latest.append(tensors)
        self._rank.timed(kind, lambda: finish(self.gloo.alltoall_base(*tensors, [], [])), [])
        for tensor in tensors:  # They are held for a while, but their memory need not be.
            tensor.set_()  # type: ignore[call-overload]
        return [memoryview(incoming)[at : at + size] for at in range(0, len(incoming), size)]


def private_group(rank: RankServices, members: Sequence[int], purpose: str = "") -> PrivateGroup:
    """Give the rank's group with these members. The first call waits for all of them."""
    name = f"{rank.generation()}/{phrases.spans(members)}/{purpose}"
    if (rank, name) not in _groups:
        _groups[rank, name] = PrivateGroup(rank, members, name)
    return _groups[rank, name]


def finish(work: Any) -> None:
    """Wait in short turns, so that an interrupt gets through."""
    while not work.is_completed():
        with contextlib.suppress(RuntimeError):
            work.wait(_TURN)
    work.wait()


def collectives_entered() -> int:
    """Count the default group's collectives so far. Only gloo sees DDP's, in native code."""
    return _sequence() - _counts["sends"] if _is_gloo() else _counts["from Python"]


@catalog.POINT_TO_POINT.wraps()
def _leave_out_sends(original: Original, *args: Any, **kwargs: Any) -> Any:
    before = _sequence()
    try:
        return original(*args, **kwargs)
    finally:
        _counts["sends"] += _sequence() - before
        if not dist.is_initialized():  # It was destroy_process_group, so gloo will count afresh.
            _counts["sends"] = 0


@catalog.PARTIAL_COLLECTIVES.wraps()
def _check_members(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse a collective that not every rank will reach."""
    with suppress(KeyError, ValueError):  # Not a group that torch.distributed made.
        services.rank().require(dist.get_process_group_ranks(group), original.__name__)
    if group is dist.group.WORLD and not _is_gloo():
        _counts["from Python"] += 1
    return original(group, *args, **kwargs)


def _is_gloo() -> bool:
    try:
        return dist.is_initialized() and dist.get_backend() == "gloo"
    except (ValueError, KeyError):  # Another thread is making or destroying the group.
        return False


def _sequence() -> int:
    """Read gloo's own count of the default group's operations, which includes sends."""
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group()) if world and _is_gloo() else 0
