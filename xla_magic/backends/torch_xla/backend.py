"""Checks that torch_xla can run, plans its processes, and keeps the kernel's own XLA on CPU."""

import dataclasses
import importlib.util
import math
import os
import platform
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any

from xla_magic import origins, system
from xla_magic.backends.backend import Backend, Kernel, Obstacle, temporary_variable
from xla_magic.backends.topology import Topology, as_text, counts
from xla_magic.integrations import accelerate
from xla_magic.machine import tpu
from xla_magic.machine.facts import minor, release
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original
from xla_magic.protocol.hosts import DeviceName, HostFacts, ProcessPlan

_MANY_STEPS = 20
_NEWEST = "2.9.0"
_LIBTPU_FOR = {"2.6": "0.0.7", "2.7": "0.0.11", "2.8": "0.0.17", "2.9": "0.0.21"}


def loads_its_cache(version: str) -> bool:
    """Say whether the persistent cache works. From 2.7 on, each hit fails and compiles again."""
    return release(version) < (2, 7)


class TorchXlaBackend(Backend):
    name = label = package = "torch_xla"
    flag_value = "xla"
    devices = ("tpu", "cpu")
    supports_spmd = supports_trace = shares_a_host = True
    startup_lines = Backend.startup_lines + rb"|[W\d].* GSPMD sharding propagation is going to be"

    def is_available(self, versions: Mapping[str, str]) -> bool:
        # Installing TorchTPU leaves torch_xla behind with a torch that does not fit.
        is_displaced = minor(versions.get("torch", "")) != minor(versions.get(self.package, ""))
        return self.package in versions and not (is_displaced and "torch_tpu" in versions)

    def requirements(self, version: str, *, has_tpu: bool) -> list[str]:
        if not has_tpu:
            return [f"torch_xla=={version}"]
        # The extra `tpu` pins a libtpu that has no wheel for Python 3.13. Later patches do.
        if libtpu := _LIBTPU_FOR.get(minor(version)):
            return [f"torch_xla=={version}", f"libtpu=={libtpu}.*"]
        return [f"torch_xla[tpu]=={version}"]

    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        torch = versions.get("torch", "")
        xla = versions.get("torch_xla")
        if not xla and (sys.platform, platform.machine()) != ("linux", "x86_64"):
            why = "torch_xla is not installed, and exists for x86-64 Linux only"
            return Obstacle(why, "--backend torch")
        if "torch_tpu" in versions and not self.is_available(versions):
            why = "torch_xla cannot run beside TorchTPU, which needs a later torch"
            return Obstacle(why, "--backend torch, without --spmd")
        if not xla:
            return Obstacle("torch_xla is not installed", install_line(has_tpu=device == "tpu"))
        if minor(torch) != minor(xla):
            actual = f"torch {torch} is installed" if torch else "torch is not installed"
            why = f"torch_xla {xla} needs torch {minor(xla)}, but {actual}"
            return Obstacle(why, f'pip install "torch=={minor(xla)}.*"')
        return None

    def risks(self, host: HostFacts) -> list[Obstacle]:
        versions = host.versions
        risks = []
        if "tensorflow" in versions and "torch_xla" in versions:
            fix = "pip uninstall -y tensorflow && pip install tensorflow-cpu"
            risks.append(Obstacle("tensorflow can take the TPU from torch_xla", fix))
        wanted = _LIBTPU_FOR.get(minor(versions.get("torch_xla", "")))
        installed = versions.get("libtpu", "none")
        is_used = host.tpu and "TPU_LIBRARY_PATH" not in host.environment.env
        if wanted and is_used and installed.split(".")[:3] != wanted.split("."):
            why = f"torch_xla expects libtpu {wanted}, but {installed} is installed"
            risks.append(Obstacle(why, f'pip install "libtpu=={wanted}.*"'))
        return risks

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        task = plan.host * plan.siblings + plan.index
        if plan.spmd:
            process_bounds = topology.host_bounds
            chip_bounds = topology.chip_bounds
        else:
            process_bounds = topology.bounds
            chip_bounds = (1, 1, 1)
        # libtpu counts chips here, though a 7x chip has two nodes.
        first_chip = (topology.first_node or 0) + plan.index
        visible = range(first_chip, first_chip + math.prod(chip_bounds))
        is_whole_host = plan.spmd and topology.nodes == len(topology.tpu.nodes)
        env = {
            "TPU_PROCESS_BOUNDS": as_text(process_bounds),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": as_text(chip_bounds),
            "TPU_PROCESS_ADDRESSES": ",".join(topology.addresses),
            "TPU_PROCESS_PORT": topology.addresses[task].rpartition(":")[2],
            "TPU_VISIBLE_CHIPS": None if is_whole_host else ",".join(map(str, visible)),
            "CLOUD_TPU_TASK_ID": str(task),
            **topology.without_other_hosts(),
        }
        if topology.first_node is not None:
            env["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
        return dataclasses.replace(plan, env=env, rank=None)

    def fork_server_variables(self, *, is_used: bool) -> dict[str, str]:
        # Else accelerate and transformers choose XLA wherever it is installed.
        return {} if is_used else {"USE_TORCH_XLA": "0"}

    def guard_kernel(self, kernel: Kernel) -> None:
        XlaKernelGuard(kernel)


def install_line(*, has_tpu: bool) -> str:
    needed = TorchXlaBackend().requirements(_NEWEST, has_tpu=has_tpu)
    return shlex.join(["pip", "install", f"torch=={_NEWEST}", *needed])


class XlaKernelGuard:
    """Keeps the kernel's torch_xla on CPU, and takes over xmp.spawn and notebook_launcher."""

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

    def _after_cell(self, is_ours: bool) -> None:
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
        self._kernel.after_cell.append(self._after_cell)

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
        return max(counts(chips)) * hosts


def _set_variable_only(_: Original, pjrt_device: str) -> None:
    os.environ["PJRT_DEVICE"] = pjrt_device
