"""Keeps TorchTPU from taking the chips in the kernel, where a seed or a backward pass would.

The kernel gets a `tpu` device that can be named, and sent to the ranks, but holds no tensors.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import sys
import types
from typing import Any, NoReturn

from xla_magic.backends.backend import Kernel, temporary_variable
from xla_magic.machine import tpu
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Patcher

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_GUARD_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
_PRIVATE_USE = 20
"""c10::DeviceType::PrivateUse1, which TorchTPU renames."""


def install(kernel: Kernel) -> None:
    if not tpu.chips()[1]:
        return
    is_installed = "torch_tpu" in sys.modules or importlib.util.find_spec("torch_tpu")
    if not is_installed or kernel.warn_if_it_holds_chips():
        return
    for module in ("torch", "torch_tpu"):
        kernel.patcher.around_import(module, lambda: temporary_variable(AUTOLOAD, "0"))
    hide_native_device(kernel.patcher)
    kernel.patcher.apply(catalog.TPU_KERNEL_DEVICE, _offer_empty_device)


def hide_native_device(patcher: Patcher) -> None:
    """Hide TorchTPU from autograd, which would start it by asking for its devices."""

    def hide(editor: Editor) -> None:
        library = ctypes.CDLL(f"{sys.modules['torch'].__path__[0]}/lib/libc10.so")
        guards = (ctypes.c_void_p * (_PRIVATE_USE + 1)).in_dll(library, _GUARD_REGISTRY)
        editor.on_undo(functools.partial(guards.__setitem__, _PRIVATE_USE, guards[_PRIVATE_USE]))
        guards[_PRIVATE_USE] = None

    patcher.apply(catalog.TPU_NATIVE_DEVICE, hide)


def _offer_empty_device(editor: Editor) -> None:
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
