"""Checks that TorchTPU can run, plans its processes, and keeps the kernel off its chips."""

import ctypes
import dataclasses
import functools
import importlib.util
import sys
import types
from collections.abc import Mapping
from typing import Any, NoReturn

from xla_magic.backends.backend import Backend, Kernel, Obstacle, temporary_variable
from xla_magic.backends.topology import Topology, as_text
from xla_magic.machine.facts import release
from xla_magic.machine.tpu import chips
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Patcher
from xla_magic.protocol.hosts import DeviceName, ProcessPlan, Tpu

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_GUARD_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
_PRIVATE_USE = 20
"""c10::DeviceType::PrivateUse1, which TorchTPU renames."""
_OLDEST_TORCH = (2, 11)
_NEWEST_TORCH = (2, 15)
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
    startup_lines = Backend.startup_lines + (
        rb"|Tip: For better libtpu host|Successfully renamed PrivateUse1|Registered Python module "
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

    def rank_counts(self, tpu: Tpu) -> list[int]:
        """Keep the counts that are in TorchTPU's own table of topologies."""
        if tpu.generation in ("v2", "v3", "v4"):
            return []
        missing = {"7x": 1, "v5p": None}.get(tpu.generation, 2)
        return [count for count in super().rank_counts(tpu) if count != missing]

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        env: dict[str, str | None] = {
            **dict.fromkeys(_SET_BY_TORCH_TPU),
            **topology.without_other_hosts(),
            "TORCH_TPU_TOPOLOGY": as_text(topology.bounds),
            "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(topology.addresses),
            "TORCH_TPU_DEVICES_PER_HOST": str(plan.siblings),
        }
        return dataclasses.replace(plan, env=env)

    def fork_server_variables(self, *, is_used: bool) -> dict[str, str]:
        # TorchTPU is loaded after the fork, when the rank's variables are in place.
        return {AUTOLOAD: "0"}

    def keep_off_devices(self, patcher: Patcher) -> None:
        patcher.apply(catalog.TPU_NATIVE_DEVICE, _hide_native_device)

    def guard_kernel(self, kernel: Kernel) -> None:
        """A seed or a backward pass would take the chips."""
        if not chips()[1]:
            return
        is_installed = "torch_tpu" in sys.modules or importlib.util.find_spec("torch_tpu")
        if not is_installed or kernel.warn_if_it_holds_chips():
            return
        for module in ("torch", "torch_tpu"):
            kernel.patcher.around_import(module, lambda: temporary_variable(AUTOLOAD, "0"))
        self.keep_off_devices(kernel.patcher)
        kernel.patcher.apply(catalog.TPU_KERNEL_DEVICE, _offer_empty_device)


def _hide_native_device(editor: Editor) -> None:
    """Hide TorchTPU from autograd, which would start it by asking for its devices."""
    library = ctypes.CDLL(f"{sys.modules['torch'].__path__[0]}/lib/libc10.so")
    guards = (ctypes.c_void_p * (_PRIVATE_USE + 1)).in_dll(library, _GUARD_REGISTRY)
    editor.on_undo(functools.partial(guards.__setitem__, _PRIVATE_USE, guards[_PRIVATE_USE]))
    guards[_PRIVATE_USE] = None


def _offer_empty_device(editor: Editor) -> None:
    """Make a `tpu` device that can be named, and sent to the ranks, but holds no tensors."""
    torch = editor.module
    device: Any = types.ModuleType("torch.tpu")
    device.is_available = device.is_initialized = device._is_in_bad_fork = lambda: False
    device.device_count = lambda: 0
    device.manual_seed = device.manual_seed_all = lambda seed: None
    device.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    device._lazy_init = _refuse
    torch.utils.rename_privateuse1_backend("tpu")
    editor.replace("tpu", device)
    if loaded := sys.modules.get("torch.tpu"):
        editor.on_undo(functools.partial(sys.modules.__setitem__, "torch.tpu", loaded))
    sys.modules["torch.tpu"] = device


def _refuse() -> NoReturn:
    raise RuntimeError(
        "An ordinary cell cannot put tensors on the TPU, since xla_magic keeps it free for "
        "%%xla_spawn cells. Leave the model and the data on the CPU here, and write "
        "model.to(device) in a %%xla_spawn cell."
    )
