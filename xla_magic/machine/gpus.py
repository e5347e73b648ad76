"""Counts this host's NVIDIA GPUs without starting CUDA."""

from __future__ import annotations

import functools
import glob
import os
import shutil
import subprocess
from collections.abc import Mapping

from xla_magic.diagnostics import suppress


def count(env: Mapping[str, str]) -> int:
    present = len(glob.glob("/dev/nvidia[0-9]*"))
    if not present and os.path.exists("/dev/dxg"):
        present = _under_wsl(env.get("PATH", ""))
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


@functools.cache
def _under_wsl(path: str) -> int:
    """There one node stands for all GPUs of any maker, so only the driver can tell."""
    if tool := shutil.which("nvidia-smi", path=f"{path}:/usr/lib/wsl/lib"):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run([tool, "-L"], capture_output=True, timeout=10, check=True)
            return sum(line.startswith(b"GPU ") for line in listed.stdout.splitlines())
    return 0
