"""The small interface between a rank and its device. Each backend is one class behind it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from xla_magic.backends.scalars import Scalars
from xla_magic.protocol.events import Health
from xla_magic.protocol.hosts import BackendName, ProcessPlan


@dataclass(frozen=True)
class RankDevice:
    rank: int
    local_rank: int
    device: Any


class RankServices(Protocol):
    """What the calling thread's rank does for its device."""

    def put(self, key: str, value: bytes) -> None:
        """Set a key that every rank can get."""

    def get(self, key: str) -> bytes:
        """Wait for a key."""

    def era(self) -> str:
        """Changes, alike on all ranks, whenever they may have fallen out of step."""

    def require(self, members: Sequence[int], operation: str) -> None:
        """Raise if one of these ranks is not running this cell."""

    def collective(
        self, members: Sequence[int], operation: str, *, holds_gil: bool = False
    ) -> AbstractContextManager[int]:
        """Surround a wait for other ranks. Gives the collective's number in its group."""

    def place(self) -> str:
        """The user's line that is running."""

    def stepped(self) -> None:
        """A training step has ended."""


class Runtime(abc.ABC):
    """Made in the fork server, which must not open a device. The rest happens after the fork."""

    plan: ProcessPlan

    def __init__(self, peers: Callable[[], RankServices]) -> None:
        self.peers = peers
        self.scalars = Scalars()

    @abc.abstractmethod
    def open(self, plan: ProcessPlan) -> None:
        """Open this process's devices."""

    @abc.abstractmethod
    def enter(self, thread: int) -> RankDevice:
        """Make one of them the calling thread's."""

    @abc.abstractmethod
    def begin(self) -> None:
        """Get ready for a cell. Every rank does, also those that will not run it."""

    @abc.abstractmethod
    def sync(self) -> None:
        """Finish all pending work, so that a lazy error is raised now."""

    @abc.abstractmethod
    def close(self) -> None:
        """The process is about to exit."""

    def seed(self) -> None:  # noqa: B027  Nothing to do on CPU.
        """Start the device's generator from the CPU generator's seed."""

    def is_broken(self) -> bool:
        """After an error: whether this process can never use its device again."""
        return False

    def health(self, rank_device: RankDevice) -> Health:
        """May be called from any thread."""
        return Health()

    def compilations(self) -> int:
        return 0


def load(name: BackendName, peers: Callable[[], RankServices]) -> Runtime:
    if name == "xla":
        from xla_magic.backends.torch_xla.runtime import XlaRuntime

        return XlaRuntime(peers)
    from xla_magic.backends.torch_dist.runtime import TorchRuntime

    return TorchRuntime(peers)
