"""What the kernel and the controller know of a backend. None of it imports torch."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from xla_magic import system
from xla_magic.backends.topology import Topology, counts
from xla_magic.machine import tpu
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.hosts import DeviceName, HostFacts, ProcessPlan, Tpu


class Obstacle(NamedTuple):
    why: str
    fix: str


@dataclass(frozen=True)
class Kernel:
    """What a guard may do in the notebook's kernel."""

    patcher: Patcher
    spawn: Callable[[Callable[..., object], tuple[object, ...], int | None], object]
    warn: Callable[[str], None]
    after_cell: list[Callable[[bool], None]] = field(default_factory=list)
    """These are called after each cell, and told whether it was one of xla_magic's magics."""

    def warn_if_it_holds_chips(self) -> bool:
        holds = any(pid == os.getpid() for _, pid in system.holders(tpu.chips()[1]))
        if holds:
            self.warn(
                "This kernel holds the TPU already, so no rank can open it. Restart the kernel, "
                "and run %load_ext xla_magic first."
            )
        return holds


@contextlib.contextmanager
def temporary_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable only for a while, so that `!python train.py` still gets the TPU."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Backend(abc.ABC):
    name: str
    """Its folder in this package, where `runtime.create` makes its Runtime."""
    flag_value: str
    """What --backend calls it. Backends for different devices may share one."""
    label: str
    """What dashboards call it."""
    package: str
    """The distribution that provides it."""
    devices: tuple[DeviceName, ...]
    """The devices that it can use, the best first."""
    shares_a_host = False
    """Whether several worlds can run on one host's TPU, each on chips of its own."""
    supports_spmd = supports_trace = False
    startup_lines = rb"\[Gloo\] Rank "
    """A pattern for the lines with which its libraries announce themselves. Logs leave them out."""

    def is_available(self, versions: Mapping[str, str]) -> bool:
        """Say whether to choose it when the user has named none."""
        return self.package in versions

    @abc.abstractmethod
    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        """Say what keeps it from running with these packages, if anything."""

    def risks(self, host: HostFacts) -> list[Obstacle]:
        """List what may go wrong on this host, for %xla_doctor."""
        return []

    def warnings_as_default(self, host: HostFacts) -> list[str]:
        """List what to tell a user who gets this backend without having named it."""
        return []

    def rank_counts(self, tpu: Tpu) -> list[int]:
        """List the numbers of ranks that it can run on one host."""
        return counts(tpu)

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        """Add to the plan what the TPU's runtime must be told."""
        return plan

    def fork_server_variables(self, *, is_used: bool) -> dict[str, str]:
        """Give the variables that any backend's fork server needs where this one is installed."""
        return {}

    def keep_off_devices(self, patcher: Patcher) -> None:  # noqa: B027
        """Keep its library from taking a device in the ranks of another backend."""

    def requirements(self, version: str, *, has_tpu: bool) -> list[str]:
        """List what pip must install for this version."""
        return [f"{self.package}=={version}"]

    def may_preload(self, module: str) -> bool:
        return True

    def guard_kernel(self, kernel: Kernel) -> None:  # noqa: B027
        """Keep the kernel from taking the devices that the ranks need."""
