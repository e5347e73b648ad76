"""TorchTPU in a rank: plain PyTorch, with a device that starts when the rank opens."""

import atexit
import importlib
import os
import warnings
import weakref
from typing import Any

import torch
import torch._dynamo.backends.common  # TorchTPU needs these, and they take seconds to import.
import torch._inductor.compile_fx

from xla_magic.backends import compilation_cache, reads
from xla_magic.backends.runtime import Scalar
from xla_magic.backends.torch_dist.runtime import TorchDistRuntime
from xla_magic.backends.torch_tpu.backend import AUTOLOAD
from xla_magic.integrations.integration import services
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Patcher
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import Kind

_OUR_DOING = r"<TorchTpu/(Performance/TcMalloc/|ApiStage/ExperimentalApi/> the TORCH_TPU_)"


class TorchTpuRuntime(TorchDistRuntime):
    is_lazy = True
    group_backend = "cpu:gloo,tpu:tpu_dist"

    def __init__(self, patcher: Patcher) -> None:
        super().__init__(patcher)
        self._kept: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        patcher.install("torch_tpu")
        patcher.apply(catalog.TPU_RUNTIME, self._take_internals)
        reads.watch(lambda tensor: not self.is_computed([tensor]))

    def leftovers(self, plan: ProcessPlan) -> list[str]:
        # Its store is named by the ranks' parent, so the next run would find this one's keys.
        return [
            f"/dev/shm/torch_tpu_pg_store_{os.getppid()}",
            f"/dev/shm/torch_tpu_cache/{_tier_2_name()}",
        ]

    def open(self, plan: ProcessPlan) -> None:
        super().open(plan)
        del os.environ[AUTOLOAD]
        # It wants the master's address now. The job brings the true one.
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", "1")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
        os.environ.setdefault("TORCH_TPU_TIER2_COMPILATION_CACHE", _tier_2_name())
        if plan.index == 0:
            compilation_cache.prune()
        compilation_cache.use("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", "torch_tpu")
        warnings.filterwarnings("ignore", _OUR_DOING)
        importlib.import_module("torch_tpu")
        if not hasattr(torch, "tpu"):
            raise RuntimeError("No TPU device found by TorchTPU.")
        self._native._get_local_device_attributes()  # It starts the runtime.
        self._device = torch.device("tpu", torch.accelerator.current_device_index())

    def sync(self) -> None:
        if unread := list(self._kept.values()):  # It may put off what nothing has asked for.
            self._sync.synchronize(unread, wait=True)
        services.rank().timed(Kind.DEVICE, torch.accelerator.synchronize, [])

    def close(self) -> None:
        super().close()
        self._native._shutdown_runtime()

    def seed(self) -> None:
        self._native.manual_seed(torch.initial_seed())

    def keep(self, tensor: Any) -> Scalar:
        scalar = super().keep(tensor)
        self._kept[id(scalar.value)] = scalar.value
        return scalar

    def is_computed(self, tensors: list[Any]) -> bool:
        return all(tensor.is_cpu or self._sync.is_materialized(tensor) for tensor in tensors)

    def memory(self, device: Any) -> tuple[int | None, int | None]:
        accelerator: Any = torch.accelerator
        free, limit = accelerator.get_memory_info()
        return (limit - free, limit) if limit else (None, None)

    def compilations(self) -> int:
        return int(self._native._get_cache_misses())

    def ended_compilations(self) -> tuple[int, float]:
        stats = self._native._get_cache_stats()
        seconds = sum(entry.compilation_duration.total_seconds() for entry in stats.per_entry_stats)
        return stats.num_compilations, seconds

    def _take_internals(self, editor: Editor) -> None:
        internal: Any = editor.module._internal
        self._native = internal.device._device_ops_backend
        self._sync = internal.sync
        # Its own exit hook enters a barrier, which never ends after another rank has failed.
        atexit.unregister(internal.device._device_module.TpuDeviceModule._shutdown_runtime)


def _tier_2_name() -> str:
    """Name the cache in memory through which a host's ranks compile each program only once."""
    return f"xla-magic-{os.getppid()}"


create = TorchTpuRuntime
