"""The torch_xla backend: what xmp.spawn does for a rank, on TPU or on XLA:CPU."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla._internal.rendezvous
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader
import torch_xla.runtime as xr
from torch.utils._pytree import tree_leaves

from xla_magic.backends import compilation_cache, process_groups, reads
from xla_magic.backends.runtime import RankDevice
from xla_magic.backends.torch_xla import large_models, laziness, loaders, scalars
from xla_magic.backends.torch_xla.backend import loads_its_cache
from xla_magic.backends.torch_xla.cpu_collectives import CpuCollectives
from xla_magic.backends.torch_xla.graphs import ProfiledRuntime
from xla_magic.backends.torch_xla.splitter import XlaSplitter
from xla_magic.integrations.integration import services
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import Kind

_XLAC = torch_xla._XLAC
_BARRIER = "xla_tpu_use_enhanced_launch_barrier"


class XlaRuntime(ProfiledRuntime):
    is_lazy = True
    splitter = XlaSplitter
    keep = staticmethod(scalars.keep)
    is_computed = staticmethod(scalars.are_computed)
    read = staticmethod(scalars.read)

    def __init__(self, patcher: Patcher) -> None:
        super().__init__(patcher)
        patcher.wrap(catalog.XLA_SCALARS, scalars.read_before_sync)
        self._step_marker: Any = getattr(_XLAC, "_xla_step_marker", None)
        patcher.wrap(catalog.XLA_STEPS, self._step)
        patcher.wrap(catalog.XLA_SPMD, self._use_spmd)
        patcher.wrap(catalog.XLA_SPAWN, self._spawn_here)
        patcher.apply(catalog.XLA_STORE, self._serve_store)
        patcher.wrap(catalog.XLA_LOADER_ERRORS, loaders.pass_on_errors)
        patcher.wrap(catalog.XLA_FSDP_KEYS, large_models.make_fsdp)
        patcher.apply(catalog.RECOMPUTATION, large_models.adapt_recomputation)
        patcher.install("torch_xla")
        reads.watch(lambda tensor: self._laziness.note_read([tensor]))

    def open(self, plan: ProcessPlan) -> None:
        self.plan = plan
        os.environ.update(
            PJRT_DEVICE=plan.device.upper(),
            PJRT_LOCAL_PROCESS_RANK=str(plan.index),
            PJRT_LOCAL_PROCESS_COUNT=str(plan.siblings),
        )
        self.patcher.replace(catalog.XLA_HOST_INDEX, lambda: plan.host)
        process_groups.listen_on(plan.address)
        if services.rank().clock and plan.index == 0:
            self.start_graph_log()
        if plan.device == "tpu":
            # Importing jax turns this on, and torch_xla hangs with it.
            flags = os.environ.get("LIBTPU_INIT_ARGS", "")
            os.environ["LIBTPU_INIT_ARGS"] = flags.replace(f"{_BARRIER}=true", f"{_BARRIER}=false")
            # torch_xla would take the task's id for the worker's.
            self.patcher.replace(catalog.XLA_WORKER_ID, lambda: plan.host)
            if plan.index == 0:
                compilation_cache.prune()
        if plan.spmd:
            os.environ.pop("XLA_USE_SPMD", None)
            xr.use_spmd.__wrapped__()
        self._devices = xm.get_xla_supported_devices()
        self.patcher.apply(catalog.XLA_IN_FORKS, loaders.refuse_xla_in_forks)
        if plan.device == "tpu" and not plan.spmd:
            xm.set_replication(torch_xla.device(), self._devices if plan.world_size > 1 else [])
            self.patcher.wrap(catalog.XLA_RENDEZVOUS, self._rendezvous)
            self.patcher.wrap(catalog.XLA_INTO_VIEWS, _write_through)
        elif not plan.spmd:
            CpuCollectives(services.rank(), self.patcher)

    def enter(self, thread: int) -> RankDevice:
        plan = self.plan
        if plan.spmd:
            in_one_world = plan.device == "tpu" and xr.process_count() == plan.world_size
            rank = xr.process_index() if in_one_world else plan.host
        else:
            _XLAC._xla_set_default_device(self._devices[thread])
            xr._init_world_size_ordinal()
            rank = xr.global_ordinal()
        if plan.device == "tpu" and loads_its_cache(torch_xla.__version__):
            folder = f"{torch_xla.__version__}/rank-{rank}"
            compilation_cache.use("XLA_PERSISTENT_CACHE_PATH", folder)
        return RankDevice(rank, plan.index * plan.threads + thread, torch_xla.device())

    @property
    def _laziness(self) -> laziness.Laziness:
        return laziness.of(services.rank())

    def begin(self) -> None:
        self._laziness.begin_cell()

    def optimized(self, optimizer: Any) -> None:
        self._laziness.optimized(optimizer)

    def batch_read(self) -> None:
        self._laziness.batch_read()

    def waiting_reads(self) -> dict[str, int]:
        return self._laziness.reads

    def flush(self, *, is_users: bool = False) -> None:
        device = _XLAC._xla_get_default_device()
        waiting = self._laziness.before_flush()
        mark = self._step_marker
        services.rank().timed(Kind.DEVICE, lambda: mark(device, [], wait=False, reset_scope=False))
        if is_users:
            # Else the next collective would follow the last one's token, and so run that again.
            _XLAC._set_all_reduce_token(device, None)
            self._laziness.synced()
        else:
            self._laziness.note_waiting(waiting)

    def sync(self) -> None:
        self._laziness.check_precision()
        self.flush(is_users=True)
        xm._run_step_closures()
        xm.wait_device_ops()

    def come_to_rest(self, compiling: Callable[[bool], None]) -> None:
        xm.wait_device_ops()
        # Another rank may wait in a collective that this one has recorded, but not yet run.
        if self.plan.device == "tpu" and self.plan.world_size > 1:
            compiling(True)
            self.flush(is_users=True)
            compiling(False)
            xm.wait_device_ops()

    def close(self) -> None:
        if self.plan.device == "tpu" or os.environ.get("PT_XLA_DEBUG"):
            torch_xla._prepare_to_exit()

    def seed(self) -> None:
        xm.set_rng_state(torch.initial_seed())

    def memory(self, device: Any) -> tuple[int | None, int | None]:
        memory = xm.get_memory_info(device) if self.plan.device == "tpu" else {}
        return memory.get("bytes_used"), memory.get("bytes_limit")

    def _serve_store(self, editor: Editor) -> None:
        editor.replace("pjrt_rendezvous_handler", self._meet)
        sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["xla"] = self._meet

    def _rendezvous(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        everyone = range(self.plan.world_size)
        with services.rank().collective(everyone, "rendezvous", holds_gil=True):
            return original(*args, **kwargs)

    def _step(self, original: Original, *args: Any, **kwargs: Any) -> None:
        rank = services.rank()
        rank.timed(Kind.DEVICE, lambda: original(*args, **kwargs))
        laziness.of(rank).stepped()
        rank.hooks.call_in_cell("stepped")

    def _use_spmd(self, original: Original, auto: bool = False) -> None:
        if not self.plan.spmd and self.plan.world_size > 1:
            raise RuntimeError(
                f"xr.use_spmd() needs one process that owns all of a host's devices, but this cell "
                f"has {self.plan.world_size} separate ranks. Run it with %%xla_spawn --spmd."
            )
        if auto or not self.plan.spmd:
            original(auto)

    def _spawn_here(
        self,
        _: Original,
        fn: Callable[..., object],
        nprocs: int | None = None,
        start_method: str = "spawn",
        args: tuple[object, ...] = (),
    ) -> None:
        if nprocs not in (None, self.plan.world_size):
            raise ValueError(
                f"The cell asks xmp.spawn for nprocs={nprocs}, but is already running on "
                f"{self.plan.world_size} ranks. Drop nprocs, or use %%xla_spawn --nprocs {nprocs}."
            )
        fn(xr.global_ordinal(), *args)

    def _meet(self, url: str, **_: object) -> Iterator[tuple[dist.Store, int, int]]:
        """Serve xla:// from rank 0. torch_xla's handler needs a collective to find the server."""
        rank = services.rank()
        yield process_groups.tcp_store(rank), rank.number, self.plan.world_size


@catalog.XLA_WAITS.wraps()
def _wait(original: Original, *args: Any, **kwargs: Any) -> Any:
    return services.rank().timed(Kind.DEVICE, lambda: original(*args, **kwargs), [])


def _write_through(original: Original, *args: Any) -> Any:
    """Pass a collective's results on to their aliases, which torch_xla does not do for a view.

    A Linear layer's gradient is a view. So after `clip_grad_norm_`, `xm.optimizer_step` would
    average a copy, and each rank would step with its own gradient.
    """
    token = original(*args)
    targets = args[1] if isinstance(args[0], str) else args[0]
    for target in filter(torch._is_functional_tensor, tree_leaves(targets)):
        torch._functionalize_commit_update(target)
    return token


create = XlaRuntime
