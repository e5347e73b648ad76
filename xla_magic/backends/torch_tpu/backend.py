"""Plans TorchTPU's processes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from xla_magic.backends.backend import Obstacle
from xla_magic.backends.topology import Topology, as_text
from xla_magic.backends.torch_dist.backend import TorchDistBackend
from xla_magic.protocol.hosts import DeviceName, ProcessPlan


class TorchTpuBackend(TorchDistBackend):
    name = package = "torch_tpu"
    devices = ("tpu",)

    def is_available(self, versions: Mapping[str, str]) -> bool:
        return self.package in versions

    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        if self.package not in versions:
            return Obstacle("plain PyTorch needs torch_tpu to use a TPU", "pip install torch_tpu")
        return super().obstacle(versions, device)

    def rank_counts(self, generation: str, usual: Sequence[int]) -> list[int]:
        """Those in its own table of topologies."""
        if generation in ("v2", "v3", "v4"):
            return []
        missing = {"7x": 1, "v5p": None}.get(generation, 2)
        return [count for count in usual if count != missing]

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        env = {
            "TORCH_TPU_TOPOLOGY": as_text(topology.bounds),
            "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(topology.addresses),
            "TPU_PROCESS_ADDRESSES": None,
            "CLOUD_TPU_TASK_ID": None,
        }
        return dataclasses.replace(plan, env=env)
