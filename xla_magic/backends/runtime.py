"""The small interface between a rank and its device. Each backend has a Runtime."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.events import Health
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import Change
from xla_magic.protocol.services import CurrentRank


class Scalar:
    """A tensor that nothing else changes, and once that is read, its float."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def is_read(self) -> bool:
        return type(self.value) is float


class Scalars:
    def keep(self, tensor: Any) -> Scalar:
        return Scalar(tensor.clone())  # A running total may change in place later.

    def is_computed(self, scalar: Scalar) -> bool:
        """Whether it can be read without running anything."""
        return True

    def read(self, scalars: Sequence[Scalar]) -> None:
        for scalar in scalars:
            scalar.value = float(scalar.value)


@dataclass(frozen=True)
class RankDevice:
    rank: int
    local_rank: int
    device: Any


class Runtime(abc.ABC):
    """Made in the fork server, which must not open a device. The rest happens after the fork."""

    plan: ProcessPlan
    is_lazy = False
    """Whether operations are recorded, and run later as compiled graphs."""

    def __init__(self, services: CurrentRank, patcher: Patcher) -> None:
        self.services = services
        self.patcher = patcher
        self.scalars = Scalars()

    def install_monitor(self) -> None:  # noqa: B027
        """Apply the patches of the profiler and the checks. It is not called if they are off."""

    def leftovers(self, plan: ProcessPlan) -> list[str]:
        """Files and folders in /dev/shm that the agent must remove when the process has ended."""
        return []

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

    def flush(self, *, is_users: bool = False) -> None:  # noqa: B027  For lazy devices.
        """Start what is pending, without counting a step. `is_users`: a TPU's rank would too."""

    def optimized(self, optimizer: Any) -> None:  # noqa: B027
        """It has taken a step."""

    def batch_read(self) -> None:  # noqa: B027
        """The cell has taken a batch straight from a DataLoader."""

    def waiting_reads(self) -> dict[str, int]:
        """By line, how often this cell has read a value that waited on a collective."""
        return {}

    def seed(self) -> None:  # noqa: B027  Nothing to do on CPU.
        """Start the device's generator from the CPU generator's seed."""

    def come_to_rest(self, compiling: Callable[[bool], None]) -> None:
        """After a failure, wait until the device has no work that could mix with the next cell's.

        Raise if the device is of no more use. Call `compiling` before and after a compilation.
        """
        self.sync()

    def is_computed(self, tensors: list[Any]) -> bool:
        """Say whether reading these would run nothing."""
        return True

    def health(self, rank_device: RankDevice) -> Health:
        """May be called from any thread."""
        return Health()

    def compilations(self) -> int:
        return 0

    def compile_seconds(self) -> float:
        """Of the compilations that have ended."""
        return 0

    def is_compiling(self) -> bool:
        return False

    def fallbacks(self) -> dict[str, int]:
        """How often each operation has run on the CPU."""
        return {}

    def record_lines(self, is_on: bool) -> None:  # noqa: B027
        """Have graphs note the line of each operation, which is slow."""

    def read_graph(self, tensors: list[Any] | None) -> Any:
        """For `compare_graphs`. Without `tensors`, that of all that is pending."""
        return None

    def compare_graphs(self, old: Any, new: Any) -> Change | None:
        return None

    def start_trace(self, folder: str) -> Callable[[], object]:
        """Gives the call that stops it, and writes XProf's files there."""
        raise NotImplementedError

    def take_compiled(self) -> dict[str, float]:
        """Seconds by graph hash, since the last call. Only what no cache will keep."""
        return {}


def load(backend: str, services: CurrentRank, patcher: Patcher) -> Runtime:
    module = importlib.import_module(f"xla_magic.backends.{backend}.runtime")
    runtime: Runtime = module.create(services, patcher)
    return runtime
