"""The plain PyTorch backend: torchrun's variables, and a process group that is ready."""

import os
from typing import Any

import torch
import torch.distributed as dist

from xla_magic.backends import process_groups
from xla_magic.backends.runtime import RankDevice, Runtime
from xla_magic.integrations.integration import services
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.hosts import ProcessPlan


class TorchDistRuntime(Runtime):
    group_backend = "gloo"
    _store: dist.Store | None = None
    _groups_made = 0

    def __init__(self, patcher: Patcher) -> None:
        super().__init__(patcher)
        patcher.wrap(catalog.READY_PROCESS_GROUP, self._init_unless_ready)

    def open(self, plan: ProcessPlan) -> None:
        self.plan = plan
        os.environ.update(
            RANK=str(plan.rank),
            LOCAL_RANK=str(plan.index),
            WORLD_SIZE=str(plan.world_size),
            GROUP_RANK=str(plan.host),
            GROUP_WORLD_SIZE=str(plan.world_size // plan.siblings),
            ROLE_RANK=str(plan.rank),
            ROLE_WORLD_SIZE=str(plan.world_size),
            TORCHELASTIC_RUN_ID="xla_magic",
        )
        process_groups.listen_on(plan.address)
        self._device = torch.device("cpu")
        if plan.device == "cpu":  # Else each rank's Accelerator is a world of one.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        elif plan.device == "cuda":
            self.group_backend = "nccl"
            self._device = torch.device("cuda", plan.index)
            torch.cuda.set_device(plan.index)

    def enter(self, thread: int) -> RankDevice:
        return RankDevice(self.plan.rank or 0, self.plan.index, self._device)

    def begin(self) -> None:
        if not dist.is_initialized():
            dist.init_process_group()

    def sync(self) -> None:
        if self.plan.device == "cuda":
            torch.cuda.synchronize()

    def close(self) -> None:
        if self.plan.device != "cpu" and dist.is_initialized():
            dist.destroy_process_group()

    def seed(self) -> None:
        if self.plan.device == "cuda":
            torch.cuda.manual_seed(torch.initial_seed())

    def optimized(self, optimizer: Any) -> None:
        services.rank().hooks.call_in_cell("stepped")

    def memory(self, device: Any) -> tuple[int | None, int | None]:
        if self.plan.device != "cuda":
            return None, None
        limit = torch.cuda.get_device_properties(device).total_memory
        return torch.cuda.memory_allocated(device), limit

    def _init_unless_ready(self, original: Original, *_: Any, **__: Any) -> None:
        """Give a script's own call the group that suits this machine, whatever it asks for."""
        if dist.is_initialized():
            return
        self._store = self._store or process_groups.tcp_store(services.rank())
        self._groups_made += 1
        original(
            self.group_backend,
            store=dist.PrefixStore(f"xla_magic/{self._groups_made}", self._store),
            rank=self.plan.rank,
            world_size=self.plan.world_size,
            timeout=process_groups.FOREVER,
            device_id=self._device if self.plan.device == "cuda" else None,
        )


create = TorchDistRuntime
