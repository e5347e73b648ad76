"""What the kernel and the controller know of a backend. None of it imports torch."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from xla_magic import system
from xla_magic.backends.request import DeviceRequest
from xla_magic.backends.topology import Topology
from xla_magic.machine import tpu
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.hosts import DeviceName, HostFacts, ProcessPlan


class Obstacle(NamedTuple):
    why: str
    fix: str


@dataclass(frozen=True)
class Kernel:
    """What a guard may do in the notebook's kernel."""

    patcher: Patcher
    spawn: Callable[[Callable[..., object], tuple[object, ...], int | None], object]
    warn: Callable[[str], None]

    def warn_if_it_holds_chips(self) -> bool:
        holds = any(pid == os.getpid() for _, pid in system.holders(tpu.chips()[1]))
        if holds:
            self.warn(
                "This kernel holds the TPU already, so no rank can open it. Restart the kernel, "
                "and run %load_ext xla_magic first."
            )
        return holds


class KernelGuard(Protocol):
    def after_cell(self, *, is_ours: bool) -> None:
        """`is_ours` says whether the cell was one of xla_magic's magics."""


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
    """The best first."""
    shares_a_host = False
    """Whether several worlds can run on one host's TPU, each on chips of its own."""
    supports_spmd = supports_trace = False
    startup_lines = b""
    """A pattern for the lines with which its runtime announces itself. Logs leave them out."""

    def is_available(self, versions: Mapping[str, str]) -> bool:
        """Whether to choose it when the user has named none."""
        return self.package in versions

    @abc.abstractmethod
    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        """What keeps it from running with these packages."""

    def risks(self, host: HostFacts) -> list[Obstacle]:
        """For %xla_doctor: what may go wrong on this host."""
        return []

    def warnings(self, request: DeviceRequest, host: HostFacts, device: DeviceName) -> list[str]:
        return []

    def rank_counts(self, generation: str, usual: Sequence[int]) -> list[int]:
        """Which of the ways to split a TPU host it can use."""
        return list(usual)

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        """Add what the TPU's runtime must be told."""
        return plan

    def on_cpu_or_gpu(self, plan: ProcessPlan, devices: int) -> ProcessPlan:
        """The same elsewhere. `devices` is how many this process has."""
        return plan

    def import_environment(self) -> dict[str, str]:
        """Variables to set before the fork server imports anything."""
        return {}

    def environment_when_unused(self) -> dict[str, str]:
        """The same, where it is installed and the ranks use another backend."""
        return {}

    def keep_off_devices(self, patcher: Patcher) -> None:  # noqa: B027
        """In the ranks of another backend: keep this one's library from taking a device."""

    def requirements(self, version: str, *, has_tpu: bool) -> list[str]:
        """What pip must install for this version."""
        return [f"{self.package}=={version}"]

    def may_preload(self, module: str) -> bool:
        return True

    def guard_kernel(self, kernel: Kernel) -> KernelGuard | None:
        """Keep the kernel from taking the devices that the ranks need."""
        return None
