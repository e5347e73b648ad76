"""What the kernel and the controller know of a backend. None of it imports torch."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from xla_magic.backends.request import DeviceRequest
from xla_magic.backends.topology import Topology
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
    supports_spmd = False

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

    def may_preload(self, module: str) -> bool:
        return True

    def guard_kernel(self, kernel: Kernel) -> KernelGuard | None:
        """Keep the kernel from taking the devices that the ranks need."""
        return None
