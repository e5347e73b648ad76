"""What all backends need of torch.distributed: stores, gloo groups, and a count of collectives."""

import contextlib
import os
import re
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import IO, Any

import torch.distributed as dist

from xla_magic import system
from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank, RankServices

FOREVER = timedelta(days=20)
"""A rank in a debugger, or in a long compilation, must not time the others out."""
_TURN = timedelta(milliseconds=50)
_served: dict[int, dist.Store] = {}
"""The first store on each port. It keeps the server alive, which later stores share."""
_diverting = threading.Lock()
_diverters: list[tuple[int, IO[bytes]]] = []
"""For each thread that is connecting: the true descriptor 1, and the file in its place."""


class RelayedStore(dist.Store):
    """A store with no port, whose keys the controller keeps. A group can connect through it."""

    def __init__(self, services: CurrentRank, prefix: str) -> None:
        super().__init__()
        self._services = services
        self._prefix = prefix

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._services().put(f"{self._prefix}/{key}", data)

    def get(self, key: str) -> bytes:
        return self._services().get(f"{self._prefix}/{key}")

    def take(self, key: str) -> bytes:
        """Get a key that no other rank needs, and remove it."""
        return self._services().get(f"{self._prefix}/{key}", removes=True)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def listen_on(address: str) -> None:
    """Have the gloo groups that torch.distributed makes use this address, and no other."""
    if interface := system.interface_of(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def tcp_store(services: RankServices, rank: int) -> dist.Store:
    """Connect to torch's own store at MASTER_ADDR and MASTER_PORT, served by rank 0."""
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    if rank:
        services.get(f"store/{port}")  # A client that knocks too early backs off for a second.
    listening = None
    if rank == 0 and port not in _served:  # By itself, the store would listen on every address.
        listening = socket.create_server((address, port), backlog=socket.SOMAXCONN).detach()
    store = dist.TCPStore(
        address,
        port,
        is_master=rank == 0,
        timeout=FOREVER,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listening,
    )
    _served.setdefault(port, store)
    services.put(f"store/{port}", b"")
    return store


def gloo_group(store: RelayedStore, rank: int, members: Sequence[int], address: str) -> Any:
    """Make a private group, which torch.distributed does not know of."""
    store.set(f"here/{rank}", b"")
    store.wait([f"here/{member}" for member in members])
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = FOREVER
    options._threads = 1
    with without_gloo_banner():
        return gloo(store, sorted(members).index(rank), len(members), options)


def finish(work: Any) -> None:
    """Wait in short turns, so that an interrupt gets through."""
    while not work.is_completed():
        with contextlib.suppress(RuntimeError):
            work.wait(_TURN)
    work.wait()


@contextlib.contextmanager
def without_gloo_banner() -> Iterator[None]:
    """Hide gloo's announcement of each connection on descriptor 1, and pass on all else."""
    with _diverting:
        _diverters.append(_diverters[0] if _diverters else _divert())
    try:
        yield
    finally:
        with _diverting:  # Two ranks in one process connect at the same time.
            saved, held = _diverters.pop()
            if not _diverters:
                os.dup2(saved, 1)
                os.close(saved)
                with held:
                    held.seek(0)
                    os.write(1, re.sub(rb"\[Gloo\] Rank .*\n", b"", held.read()))


def _divert() -> tuple[int, IO[bytes]]:
    saved = os.dup(1)
    held = tempfile.TemporaryFile()  # noqa: SIM115
    os.dup2(held.fileno(), 1)
    return saved, held


class GroupWatch:
    """Counts the default group's collectives, and refuses one that not every rank will reach."""

    def __init__(self, services: CurrentRank, patcher: Patcher) -> None:
        self._services = services
        self._point_to_point = self._from_python = 0
        patcher.apply(catalog.POINT_TO_POINT, self._leave_out_sends)
        patcher.wrap(catalog.PARTIAL_COLLECTIVES, self._check)

    def entered(self) -> int:
        """Count the collectives that this rank has begun. Only gloo sees DDP's, in native code."""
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
        if not dist.is_initialized():
            self._point_to_point = 0

    def _check(self, original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(KeyError, ValueError):  # Not a group that torch.distributed made.
            self._services().require(dist.get_process_group_ranks(group), original.__name__)
        if group is dist.group.WORLD and not _is_gloo():
            self._from_python += 1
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
