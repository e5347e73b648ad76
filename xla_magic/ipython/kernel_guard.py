"""Keeps the kernel off the TPU, and sends its xmp.spawn calls through our launcher."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from xla_magic import system
from xla_magic.backends.torch_xla import kernel_guard
from xla_magic.client import api
from xla_magic.machine import tpu
from xla_magic.patching import when_imported

_MANY_STEPS = 20


class KernelGuard:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._is_on_cpu = self._has_told = self._has_warned = False
        self._executions = 0
        self._undo.callback(when_imported("torch_xla", self._take_over))

    def close(self) -> None:
        """A runtime that has started stays on CPU. All else is put back."""
        self._undo.close()

    def after_cell(self, *, is_ours: bool) -> None:
        if not self._is_on_cpu:
            return
        before, self._executions = self._executions, kernel_guard.executions()
        steps = self._executions - before
        if not tpu.chips()[1] and os.environ.get("PJRT_DEVICE") != "TPU":
            return
        if not self._has_told:
            self._has_told = True
            why = "to leave the TPU free for" if tpu.chips()[1] else "as there is no TPU. So do"
            print(f"xla_magic: XLA in ordinary cells runs on CPU, {why} %%xla_spawn cells.")
        if steps >= _MANY_STEPS and not is_ours and tpu.chips()[1]:
            _warn(
                f"This cell ran {steps} XLA steps on CPU. For the TPU, begin it with %%xla_spawn."
            )

    def _take_over(self, torch_xla: Any) -> None:
        self._is_on_cpu = kernel_guard.start_on_cpu(torch_xla)
        if not self._is_on_cpu and any(
            pid == os.getpid() for _, pid, _ in system.holders(tpu.chips()[1])
        ):
            _warn(
                "This kernel holds the TPU already, so no rank can open it. Restart the kernel, "
                "and run %load_ext xla_magic first."
            )
        for undo in kernel_guard.redirect(torch_xla, _spawn, self._asked_for_rank):
            self._undo.callback(undo)

    def _asked_for_rank(self, function: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(
                f"xr.{function}() in an ordinary cell describes the kernel, a world of one. In a "
                "%%xla_spawn cell, use `rank` and `world_size`."
            )


def _spawn(fn: Callable[..., object], args: tuple[object, ...], nprocs: int | None) -> None:
    api.spawn(fn, args, nprocs)


def _warn(text: str) -> None:
    print(f"xla_magic: {text}", file=sys.stderr)
