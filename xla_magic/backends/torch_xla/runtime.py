"""The torch_xla backend: what xmp.spawn does for a rank, on TPU or on XLA:CPU."""

import importlib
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

from xla_magic.backends import compilation_cache, process_groups
from xla_magic.backends.runtime import RankDevice, Runtime, Splitter
from xla_magic.backends.torch_xla import (
    cpu_collectives,
    device_loader,
    forks,
    fsdp,
    graphs,
    recomputation,
)
from xla_magic.backends.torch_xla.backend import loads_its_cache
from xla_magic.backends.torch_xla.gloo_world import GlooWorld
from xla_magic.backends.torch_xla.graphs import GraphLog
from xla_magic.backends.torch_xla.laziness import Laziness, PrecisionCheck
from xla_magic.backends.torch_xla.scalars import XlaScalars
from xla_magic.backends.torch_xla.splitter import XlaSplitter
from xla_magic.integrations import registry
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import GraphChange, Kind
from xla_magic.protocol.services import CurrentRank
from xla_magic.watching import asking_device, harmlessly

_XLAC = torch_xla._XLAC
_READ = "aten::_local_scalar_dense"
_LAUNCH_BARRIER = "xla_tpu_use_enhanced_launch_barrier"


class XlaRuntime(Runtime):
    is_lazy = True

    def __init__(self, services: CurrentRank, patcher: Patcher) -> None:
        super().__init__(services, patcher)
        self.scalars = XlaScalars(patcher)
        self._has_monitor = False
        self._syncs = 0
        self._graph_log: GraphLog | None = None
        self._precision: PrecisionCheck | None = None
        patcher.apply(catalog.XLA_STEPS, self._count_steps)
        patcher.wrap(catalog.XLA_SPMD, self._use_spmd)
        patcher.wrap(catalog.XLA_SPAWN, self._spawn_here)
        patcher.apply(catalog.XLA_STORE, self._serve_store)
        self._laziness = Laziness(services)
        device_loader.install(patcher, services)
        fsdp.install(patcher)
        recomputation.install(patcher)
        for integration in registry.ALL:
            integration.adapt_to_xla(patcher, services)

    def install_monitor(self) -> None:
        self._has_monitor = True
        self.patcher.wrap(catalog.XLA_WAITS, self._wait)
        self._laziness.install(self.patcher)
        device_loader.warn_of_reuse(self.patcher, self.services)

    def open(self, plan: ProcessPlan) -> None:
        self.plan = plan
        os.environ.update(
            PJRT_DEVICE=plan.device.upper(),
            PJRT_LOCAL_PROCESS_RANK=str(plan.index),
            PJRT_LOCAL_PROCESS_COUNT=str(plan.siblings),
        )
        self.patcher.replace(catalog.XLA_HOST_INDEX, lambda: plan.host)
        process_groups.listen_on(plan.address)
        if self._has_monitor:
            self._graph_log = GraphLog() if plan.index == 0 else None
            self._precision = PrecisionCheck(self.services)
        if plan.device == "tpu":
            self._prepare_tpu()
        if plan.spmd:
            os.environ.pop("XLA_USE_SPMD", None)
            xr.use_spmd.__wrapped__()
        self._devices = xm.get_xla_supported_devices()
        forks.install(self.patcher)
        if plan.spmd:
            return
        if plan.device == "tpu":
            xm.set_replication(torch_xla.device(), self._devices if plan.world_size > 1 else [])
        else:
            cpu_collectives.install(
                GlooWorld(plan, self.services), self._laziness, self.flush, self.patcher
            )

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
            compilation_cache.use(
                "XLA_PERSISTENT_CACHE_PATH", f"{torch_xla.__version__}/rank-{rank}"
            )
        return RankDevice(rank, plan.index * plan.threads + thread, torch_xla.device())

    def begin(self) -> None:
        self._laziness.reset()
        self._syncs = 0

    def splitter(self) -> Splitter:
        return XlaSplitter()

    def optimized(self, optimizer: Any) -> None:
        if self._has_monitor:
            with harmlessly:
                self._laziness.optimized(optimizer)

    def batch_read(self) -> None:
        self._laziness.batch_read()

    def waiting_reads(self) -> dict[str, int]:
        return self._laziness.account.reads

    def sync(self) -> None:
        self._check_precision()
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
        if self._graph_log:
            self._graph_log.close()
        if self.plan.device == "tpu" or os.environ.get("PT_XLA_DEBUG"):
            torch_xla._prepare_to_exit()

    def seed(self) -> None:
        xm.set_rng_state(torch.initial_seed())

    def memory(self, device: Any) -> tuple[int | None, int | None]:
        memory = xm.get_memory_info(device) if self.plan.device == "tpu" else {}
        return memory.get("bytes_used"), memory.get("bytes_limit")

    def compilations(self) -> int:
        return _XLAC._xla_counter_value("UncachedCompile") or 0

    def ended_compilations(self) -> tuple[int, float]:
        count, nanoseconds, _samples = _XLAC._xla_metric_data("CompileTime") or (0, 0, ())
        return count, nanoseconds / 1e9

    def is_compiling(self) -> bool:
        self.compile_seconds()
        return self._ended_count < self.compilations()

    def fallbacks(self) -> dict[str, int]:
        # The counters have a lock, and torch_xla's list of fallbacks has none.
        names = (name for name in _XLAC._xla_counter_names() if name.startswith("aten::"))
        return {name: _XLAC._xla_counter_value(name) or 0 for name in names if name != _READ}

    def record_lines(self, is_on: bool) -> None:
        if not os.environ.get("XLA_IR_DEBUG"):
            _XLAC._set_ir_debug(is_on)

    def read_graph(self, tensors: list[Any] | None) -> graphs.CompiledGraph | None:
        if self.plan.spmd:
            # Dumping a graph reads the shards of its inputs, and a step in flight has none yet.
            # The sync or the read that is about to run waits for that step too.
            with asking_device:
                _XLAC._xla_wait_device_ops.__wrapped__([])
        return graphs.read(tensors)

    def compare_graphs(self, old: Any, new: Any) -> GraphChange | None:
        return graphs.compare(old, new)

    def start_trace(self, folder: str) -> Callable[[], object]:
        profiler = importlib.import_module("torch_xla.debug.profiler")
        profiler.start_trace(folder)

        def stop() -> None:
            try:
                with asking_device:
                    xm.wait_device_ops()
            finally:
                profiler.stop_trace()

        return stop

    def take_compiled(self) -> dict[str, float]:
        return self._graph_log.take() if self._graph_log else {}

    def _check_precision(self) -> None:
        if self._precision:
            with harmlessly:
                self._precision.check()

    def _serve_store(self, editor: Editor) -> None:
        editor.replace("pjrt_rendezvous_handler", self._meet)
        sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["xla"] = self._meet

    def _prepare_tpu(self) -> None:
        plan = self.plan
        # Importing jax turns this on, and torch_xla hangs with it.
        flags = os.environ.get("LIBTPU_INIT_ARGS", "")
        os.environ["LIBTPU_INIT_ARGS"] = flags.replace(
            f"{_LAUNCH_BARRIER}=true", f"{_LAUNCH_BARRIER}=false"
        )
        # torch_xla would take the task's id for the worker's.
        self.patcher.replace(catalog.XLA_WORKER_ID, lambda: plan.host)
        if plan.index == 0:
            compilation_cache.prune()
        if not plan.spmd:
            self.patcher.wrap(catalog.XLA_RENDEZVOUS, self._rendezvous)
            self.patcher.wrap(catalog.XLA_INTO_VIEWS, _write_through)

    def _rendezvous(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        everyone = range(self.plan.world_size)
        with self.services().collective(everyone, "rendezvous", holds_gil=True):
            return original(*args, **kwargs)

    def flush(self, *, is_users: bool = False) -> None:
        device = _XLAC._xla_get_default_device()
        with self._laziness.unseen():
            self.services().timed(
                Kind.DEVICE,
                lambda: self._step_marker(device, [], wait=False, reset_scope=False),
            )
        if is_users:
            # Else the next collective would follow the last one's token, and so run that again.
            _XLAC._set_all_reduce_token(device, None)
            self._laziness.synced()

    def _count_steps(self, editor: Editor) -> None:
        self._step_marker = _XLAC._xla_step_marker
        editor.wrap("_XLAC._xla_step_marker", self._step)

    def _wait(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return self.services().timed(Kind.DEVICE, lambda: original(*args, **kwargs), [])

    def _step(self, original: Original, *args: Any, **kwargs: Any) -> None:
        services = self.services()
        services.timed(Kind.DEVICE, lambda: original(*args, **kwargs))
        self._laziness.synced()
        self._syncs += 1
        if self._syncs.bit_count() == 1:  # At syncs 1, 2, 4...: it is set before the loop.
            self._check_precision()
        services.stepped()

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
        rank = int(os.environ["RANK"]) if self.plan.spmd else xr.global_ordinal()
        store = process_groups.tcp_store(self.services(), rank)
        yield store, rank, self.plan.world_size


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
