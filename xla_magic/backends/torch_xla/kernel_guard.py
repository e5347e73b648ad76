"""torch_xla's private side, as the kernel needs it: kept on CPU, and spawning through us."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from xla_magic import system
from xla_magic.patching import Original, Undo, wrap


def start_on_cpu(torch_xla: Any) -> bool:
    """Start the runtime on CPU, for good. Says no if it is too late.

    PJRT_DEVICE is put back, so that `!python train.py` still gets the TPU.
    """
    if system.has_loaded("libtpu"):  # On 2.8, even asking a runtime that failed would abort.
        return False
    before = os.environ.get("PJRT_DEVICE")
    os.environ["PJRT_DEVICE"] = "CPU"
    try:
        torch_xla._XLAC._xla_get_devices()
    finally:
        if before is None:
            del os.environ["PJRT_DEVICE"]
        else:
            os.environ["PJRT_DEVICE"] = before
    return True


def executions() -> int:
    data = sys.modules["torch_xla"]._XLAC._xla_metric_data("ExecuteTime")
    return int(data[0]) if data else 0


def redirect(
    torch_xla: Any,
    spawn: Callable[[Callable[..., object], tuple[object, ...], int | None], object],
    asked_for_rank: Callable[[str], None],
) -> list[Undo]:
    @wrap(sys.modules["torch_xla._internal.pjrt"], "spawn")
    def undo_spawn(
        _: Original,
        fn: Callable[..., object],
        nprocs: int | None = None,
        start_method: str = "spawn",
        args: tuple[object, ...] = (),
    ) -> None:
        spawn(fn, args, nprocs)

    @wrap(torch_xla.runtime, "set_device_type")
    def undo_device_type(_: Original, pjrt_device: str) -> None:
        os.environ["PJRT_DEVICE"] = pjrt_device

    def noticed(original: Original) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller == "__main__":  # Libraries ask all the time, and cope.
            asked_for_rank(original.__name__)
        return original()

    watched = [wrap(torch_xla.runtime, name)(noticed) for name in ("world_size", "global_ordinal")]
    return [undo_spawn, undo_device_type, *watched]
