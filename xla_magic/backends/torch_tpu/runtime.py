"""TorchTPU in a rank."""

from __future__ import annotations

from xla_magic.backends.torch_dist.runtime import TorchDistRuntime
from xla_magic.protocol.hosts import ProcessPlan


class TorchTpuRuntime(TorchDistRuntime):
    @property
    def group_backend(self) -> str:
        return "tpu_dist"

    def open(self, plan: ProcessPlan) -> None:
        super().open(plan)
        import torch_tpu  # noqa: F401  Registers the device and tpu_dist.


create = TorchTpuRuntime
