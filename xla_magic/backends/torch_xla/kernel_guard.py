"""Keeps the kernel's torch_xla on CPU, and takes over xmp.spawn and notebook_launcher."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from xla_magic import origins, system
from xla_magic.backends import topology
from xla_magic.backends.backend import Kernel, temporary_variable
from xla_magic.integrations import accelerate
from xla_magic.machine import tpu
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original

_MANY_STEPS = 20


class XlaKernelGuard:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._is_on_cpu = self._has_told = self._has_warned = False
        self._executions = 0
        kernel.patcher.apply(catalog.XLA_KERNEL_ON_CPU, self._keep_on_cpu)
        kernel.patcher.wrap(catalog.XLA_SPAWN, self._spawn)
        kernel.patcher.wrap(catalog.XLA_KERNEL_RANK, self._asked_for_rank)
        kernel.patcher.wrap(catalog.XLA_KERNEL_DEVICES, self._count_devices)
        if importlib.util.find_spec("torch_xla"):  # Without it, notebook_launcher works by itself.
            accelerate.take_over_launcher(kernel.patcher, kernel.spawn)

    def after_cell(self, *, is_ours: bool) -> None:
        if not self._is_on_cpu:
            return
        data = sys.modules["torch_xla"]._XLAC._xla_metric_data("ExecuteTime")
        executions = int(data[0]) if data else 0
        steps = executions - self._executions
        self._executions = executions
        has_chips = bool(tpu.chips()[1])
        if not has_chips and os.environ.get("PJRT_DEVICE") != "TPU":
            return
        if not self._has_told:
            self._has_told = True
            why = "to leave the TPU free for" if has_chips else "as there is no TPU. So do"
            print(f"xla_magic: XLA in ordinary cells runs on CPU, {why} %%xla_spawn cells.")
        if steps >= _MANY_STEPS and not is_ours and has_chips:
            self._kernel.warn(
                f"This cell ran {steps} XLA steps on CPU. For the TPU, begin it with %%xla_spawn."
            )

    def _keep_on_cpu(self, editor: Editor) -> None:
        editor.wrap("runtime.set_device_type", _set_variable_only)
        if system.has_loaded("libtpu"):  # On 2.8, even asking a runtime that failed aborts.
            self._kernel.warn_if_it_holds_chips()
            return
        with temporary_variable("PJRT_DEVICE", "CPU"):
            editor.module._XLAC._xla_get_devices()  # This starts the runtime, and cannot be undone.
        self._is_on_cpu = True

    def _spawn(
        self,
        _: Original,
        fn: Callable[..., object],
        nprocs: int | None = None,
        start_method: str = "spawn",
        args: tuple[object, ...] = (),
    ) -> None:
        self._kernel.spawn(fn, args, nprocs)

    def _asked_for_rank(self, original: Original) -> Any:
        # Libraries ask all the time, and cope.
        is_notebook = sys._getframe(2).f_globals.get("__name__") == "__main__"
        if is_notebook and not self._has_warned:
            self._has_warned = True
            self._kernel.warn(
                f"xr.{original.__name__}() in an ordinary cell describes the kernel, a world of "
                "one. In a %%xla_spawn cell, use `rank` and `world_size`."
            )
        return original()

    def _count_devices(self, original: Original) -> Any:
        """Give the notebook's code, and a mesh that it makes, the count that --spmd will have."""
        caller = sys._getframe(2)
        is_users = (
            origins.is_users(caller.f_code.co_filename)
            or caller.f_globals.get("__name__") == "__main__"
        )
        is_mesh = type(caller.f_locals.get("self")).__name__ == "Mesh"
        chips = tpu.find(os.environ) if self._is_on_cpu and (is_users or is_mesh) else None
        if chips is None:
            return original()
        hosts = max(len(chips.workers), 1) if original.__name__.startswith("global") else 1
        return max(topology.counts(chips)) * hosts


def _set_variable_only(_: Original, pjrt_device: str) -> None:
    os.environ["PJRT_DEVICE"] = pjrt_device
