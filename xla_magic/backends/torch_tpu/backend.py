"""Checks that TorchTPU can run, and plans its processes."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence

from xla_magic.backends.backend import Backend, Kernel, Obstacle
from xla_magic.backends.topology import Topology, as_text
from xla_magic.backends.torch_tpu import kernel_guard
from xla_magic.machine.facts import release
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.hosts import DeviceName, ProcessPlan

_OLDEST_TORCH, _NEWEST_TORCH = (2, 11), (2, 15)
_SET_BY_TORCH_TPU = (
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_BOUNDS",
    "TPU_PROCESS_PORT",
    "TPU_VISIBLE_CHIPS",
    "CLOUD_TPU_TASK_ID",
)


class TorchTpuBackend(Backend):
    name = package = "torch_tpu"
    flag_value = "torch"
    label = "TorchTPU"
    devices = ("tpu",)
    startup_lines = (
        rb"Tip: For better libtpu host|Successfully renamed PrivateUse1|Registered Python module "
        rb"for 'tpu'|Device type: tpu, Device index: default|Initializing TPU distributed runtime"
        rb"|WARNING: All log messages before absl"
        rb"|(\[rank\d+\]:)?\[W\d+ .*(<TorchTpu/ApiStage/.* the TORCH_TPU_|No backend of type 0"
        rb"|Time stats are currently only collected"
        rb"|The hostname of the client socket|Failed to get allocator stats.*\n===.*\n.*\n)"
    )

    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        if self.package in versions:
            torch = versions.get("torch", "0")
            is_limited = versions[self.package] == "0.2.0"  # Its limits are the only ones known.
            if not is_limited or _OLDEST_TORCH <= release(torch) <= _NEWEST_TORCH:
                return None
            why = f"TorchTPU {versions[self.package]} does not work with torch {torch}"
            return Obstacle(why, f"pip install torch-tpu=={versions[self.package]}")
        why = "Plain PyTorch needs TorchTPU to use a TPU"
        if "torch_xla" in versions:
            return Obstacle(
                f"{why}, and installing that would break torch_xla here", "--backend xla"
            )
        if sys.version_info < (3, 11):
            return Obstacle(f"{why}, and that needs Python 3.11 or later", "--backend xla")
        return Obstacle(why, "pip install torch-tpu")

    def rank_counts(self, generation: str, usual: Sequence[int]) -> list[int]:
        """Keep the counts that are in TorchTPU's own table of topologies."""
        if generation in ("v2", "v3", "v4"):
            return []
        missing = {"7x": 1, "v5p": None}.get(generation, 2)
        return [count for count in usual if count != missing]

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        env: dict[str, str | None] = {
            **dict.fromkeys(_SET_BY_TORCH_TPU),
            **topology.without_other_hosts(),
            "TORCH_TPU_TOPOLOGY": as_text(topology.bounds),
            "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(topology.addresses),
            "TORCH_TPU_DEVICES_PER_HOST": str(plan.siblings),
        }
        return dataclasses.replace(plan, env=env)

    def import_environment(self) -> dict[str, str]:
        # TorchTPU is loaded after the fork, when the rank's variables are in place.
        return {kernel_guard.AUTOLOAD: "0"}

    def environment_when_unused(self) -> dict[str, str]:
        return self.import_environment()

    def keep_off_devices(self, patcher: Patcher) -> None:
        kernel_guard.hide_native_device(patcher)

    def guard_kernel(self, kernel: Kernel) -> None:
        kernel_guard.install(kernel)
