"""The small interface between a rank and its device. Each backend has a Runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import GraphChange


@dataclass(eq=False, slots=True)
class Scalar:
    """A logged value: at first a tensor that nothing else changes, and once read, its float."""

    value: Any


class Splitter:
    """Splits batches by rows over a process's devices. This one serves a single eager device."""

    devices = 1

    def upload(self, batch: Any, device: Any) -> Any:
        """Send each of this host's devices its rows of a tensor on the host."""
        return batch.to(device)

    def replicate(self, weight: Any, device: Any) -> Any:
        return weight.to(device)

    def split(self, batch: Any) -> None:
        """Mark a tensor that is on the device already."""

    def readable(self, tensor: Any) -> Any:
        """Give a computed tensor in a form that is cheap to read, perhaps a copy on the host."""
        return tensor

    def take_rows(self, rows: Any, table: Any, start: int) -> None:
        """Keep the offset of `rows = table[start:...]` out of the graph."""

    def sync(self) -> None:
        """End a step. Later random numbers are the same as without this call."""


class RankDevice(NamedTuple):
    rank: int
    local_rank: int
    device: Any


class Runtime:
    """A runtime is made in the fork server, which must not open a device. A rank then opens it.

    Apart from `enter`, each method does by default what suits an eager device.
    """

    plan: ProcessPlan
    is_lazy = False
    """Whether operations are recorded, and run later as compiled graphs."""
    splitter = Splitter

    def __init__(self, patcher: Patcher) -> None:
        self.patcher = patcher
        self._ended = 0, 0.0
        """What `ended_compilations` gave last."""

    def leftovers(self, plan: ProcessPlan) -> list[str]:
        """List the files and folders in /dev/shm for the agent to remove after the process."""
        return []

    def open(self, plan: ProcessPlan) -> None:
        """Open this process's devices."""

    def enter(self, thread: int) -> RankDevice:
        """Give the calling thread one of the process's devices."""
        raise NotImplementedError

    def begin(self) -> None:
        """Get ready for a cell. Every rank does, also those that will not run it."""

    def sync(self) -> None:
        """Finish all pending work, so that a lazy error is raised now."""

    def close(self) -> None:
        """Release the devices, just before the process exits."""

    def flush(self, *, is_users: bool = False) -> None:
        """Start what is pending, counting no step. With `is_users`, it acts as the cell's sync."""

    def optimized(self, optimizer: Any) -> None:
        """Note that the optimizer has taken a step."""

    def batch_read(self) -> None:
        """Note that the cell has taken a batch straight from a DataLoader."""

    def waiting_reads(self) -> dict[str, int]:
        """Count by line how often this cell has read a value that waited on a collective."""
        return {}

    def seed(self) -> None:
        """Start the device's generator from the CPU generator's seed."""

    def come_to_rest(self, compiling: Callable[[bool], None]) -> None:
        """After a failure, wait until the device has no work that could mix with the next cell's.

        Raise if the device is of no more use. Call `compiling` before and after a compilation.
        """
        self.sync()

    def keep(self, tensor: Any) -> Scalar:
        """Keep a logged tensor's present value, until reading it costs the device nothing."""
        return Scalar(tensor.clone())  # A running total may change in place later.

    def is_computed(self, tensors: list[Any]) -> bool:
        """Say whether reading these would run nothing."""
        return True

    def read(self, scalars: list[Scalar]) -> None:
        for scalar in scalars:
            scalar.value = float(scalar.value)

    def memory(self, device: Any) -> tuple[int | None, int | None]:
        """Return the bytes of the device's memory that are in use, and its limit."""
        return None, None

    def compilations(self) -> int:
        """Count the compilations that have begun. This must be cheap."""
        return 0

    def ended_compilations(self) -> tuple[int, float]:
        """Count the compilations that have ended, and their seconds. This may be slow."""
        return 0, 0

    def compile_seconds(self) -> float:
        if self._ended[0] != self.compilations():
            self._ended = self.ended_compilations()
        return self._ended[1]

    def is_compiling(self) -> bool:
        return False

    def fallbacks(self) -> dict[str, int]:
        """Count how often each operation has run on the CPU instead."""
        return {}

    def record_lines(self, is_on: bool) -> None:
        """Have graphs note the line of each operation, which is slow."""

    def read_graph(self, tensors: list[Any] | None) -> Any:
        """Read the graph of these tensors, or of all pending ones, for `compare_graphs`."""
        return None

    def compare_graphs(self, old: Any, new: Any) -> GraphChange | None:
        return None

    def start_trace(self, folder: str) -> Callable[[], object]:
        """Start a trace, and return the call that stops it and writes XProf's files there."""
        raise NotImplementedError

    def take_compiled(self) -> dict[str, float]:
        """Give the seconds, by graph hash, of the new compilations that no cache keeps."""
        return {}
