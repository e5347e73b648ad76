"""One rank, and how code finds the rank that it is running in. A process may hold two."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any, TypeVar

from xla_magic import phrases
from xla_magic.backends.runtime import RankDevice, Runtime
from xla_magic.integrations.integration import OutsideRank
from xla_magic.protocol import places
from xla_magic.protocol.events import Notice
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.places import Place
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.ranks import Get, Job, Put, Stack, Suspicion
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.worker.channel import Channel
from xla_magic.worker.hooks import H, Hook, Hooks
from xla_magic.worker.inspection import frames, stacks
from xla_magic.worker.inspection.collectives import CollectiveTracker

if TYPE_CHECKING:
    from xla_magic.worker.timing.clock import Clock

everyone: list[RankContext] = []
"""This process's ranks. Empty in the kernel and in the fork server."""
local = threading.local()
T = TypeVar("T")


def find() -> RankContext | None:
    return getattr(local, "rank", everyone[0]) if everyone else None


def find_unforked() -> RankContext | None:
    """Give the calling thread's rank, but None in a fork of it, such as a DataLoader worker."""
    rank = find()
    return rank if rank and not rank.is_child else None


def current() -> RankContext:
    rank = find()
    if rank is None:
        raise OutsideRank("This works only in a rank.")
    return rank


def hook(kind: type[H]) -> H | None:
    """Give the calling rank's hook of this class, or None outside a rank or if it has none."""
    rank = find()
    return rank.hooks.get(kind) if rank else None


class RankContext:
    """One rank. Its hooks, its runtime and the libraries' patches all act through this."""

    rank_device: RankDevice
    job: Job
    clock: Clock | None = None
    """It puts itself here, unless the monitor is off."""

    def __init__(
        self,
        runtime: Runtime,
        plan: ProcessPlan,
        output: int,
        channel: int,
        hooks: Iterable[Callable[[RankContext], Hook]],
    ) -> None:
        """`output` and `channel` are descriptors."""
        self.runtime = runtime
        self.plan = plan
        self.output = output
        self.module = types.ModuleType("__main__")
        # A spawned DataLoader worker does not run a main module of this name again.
        self.module.__spec__ = ModuleSpec("__main__", None)
        self.namespace: dict[str, Any] = vars(self.module)
        self.unpickle_context = UnpickleContext(
            self.namespace, world_size=plan.world_size, shares_memory=True
        )
        self.cells = stacks.Cells()
        self.thread = threading.main_thread()
        self.channel = Channel(channel, lambda: self.channel.send(Stack(self.stack())))
        self.is_interruptible = self.is_interrupted = False
        self.warned: set[object] = set()
        """The warnings that this cell has had."""
        self.count_collectives(lambda: 0)
        self.hooks = Hooks([make(self) for make in hooks], self.warn)

    @property
    def number(self) -> int:
        return self.rank_device.rank

    @property
    def active(self) -> Sequence[int]:
        """The ranks that run this cell."""
        return self.job.active

    @property
    def is_child(self) -> bool:
        """Whether this process is a fork of the rank, such as a DataLoader worker."""
        return not self.channel.is_open

    def take_device(self, rank_device: RankDevice) -> None:
        self.rank_device = rank_device
        self.unpickle_context.device = rank_device.device
        self.unpickle_context.rank = rank_device.rank

    def allow_interrupt(self) -> None:
        self.is_interrupted = False
        self.is_interruptible = True

    def count_collectives(self, in_default_group: Callable[[], int]) -> None:
        """Start counting afresh."""
        size = self.plan.world_size
        self.collectives = CollectiveTracker(size, self.channel.send, self.stack, in_default_group)

    def take_interrupt(self) -> bool:
        """Say whether to raise KeyboardInterrupt. It is once a cell, so `finally` blocks run."""
        if not self.is_interruptible or self.is_interrupted:
            return False
        self.is_interrupted = True
        return True

    def stack(self) -> list[Place]:
        return self.cells.places_of_code(reversed(frames.of(self.thread.ident)))

    def warn(self, warning: Notice | str) -> None:
        """Show a warning once in a cell. One that has a name comes from checks/mistakes.py."""
        if isinstance(warning, str):
            warning = Notice(warning)
        key = (warning.name, warning.about or warning.text)
        if key not in self.warned:
            self.warned.add(key)
            self.channel.send(warning)

    def warn_if_ranks_differ(self, warning: Notice, digest: str) -> None:
        """Show a warning once every rank has given it, unless their digests are all equal."""
        self.channel.send(Suspicion(warning, digest))

    def put(self, key: str, value: bytes) -> None:
        """Set a key that every rank can get."""
        self.channel.send(Put(key, value))

    def get(self, key: str, *, removes: bool = False) -> bytes:
        """Wait for a key."""
        return self.channel.ask(lambda ticket: Get(ticket, key, removes)).data

    def generation(self) -> str:
        """Give a name for new groups. It changes on all ranks when they may be out of step."""
        if self.is_interrupted:
            return f"{self.job.generation}!"
        return str(self.job.generation)

    def require(self, members: Sequence[int], operation: str) -> None:
        """Raise if one of these ranks is not running this cell."""
        if len(self.active) < self.plan.world_size and {*members} - {*self.active}:
            raise RuntimeError(
                f"{operation} needs {phrases.ranks(members)}, but --ranks runs this cell on "
                f"{phrases.ranks(self.active)} only. Run it without --ranks."
            )

    def collective(
        self, members: Sequence[int], operation: str, *, holds_gil: bool = False
    ) -> contextlib.AbstractContextManager[int]:
        """Surround a wait for other ranks. Give the collective's number in its group."""
        self.require(members, operation)
        if self.is_child:
            raise RuntimeError(f"{operation} cannot run in a rank's child process.")
        return self.collectives.enter(members, operation, holds_gil=holds_gil)

    def place(self) -> str:
        """Describe the user's line that is running."""
        return places.describe(self.stack())

    def timed(self, kind: Kind, call: Callable[[], T], tensors: list[Any] | None = None) -> T:
        """Make a call that waits, and count its time. See `Clock.time` for `tensors`."""
        if not self.clock:
            return call()
        if kind is Kind.READ and self.job.data_parallel:  # A sync comes first, so nothing is cut.
            return self.clock.time(Kind.DEVICE, call)
        return self.clock.time(kind, call, tensors)
