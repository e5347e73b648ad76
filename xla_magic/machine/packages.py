"""Which versions are installed, and whether they can work together."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping

WATCHED = (
    "torch",
    "torch_xla",
    "torch_tpu",
    "libtpu",
    "numpy",
    "jax",
    "tensorflow",
    "ipython",
    "ipykernel",
    "ipywidgets",
    "cloudpickle",
    "lightning",
    "accelerate",
    "transformers",
    "ray",
)
LIBTPU_FOR = {"2.6": "0.0.7", "2.7": "0.0.11", "2.8": "0.0.17", "2.9": "0.0.21"}
INSTALL_PAIR = 'pip install torch==2.9.0 "torch_xla[tpu]==2.9.0"'
_RECORD = re.compile(r"(\w+)-([^-]+).*\.(?:dist|egg)-info")


def installed(path: Iterable[str]) -> dict[str, str]:
    """Read from folder names, since this runs before every launch and must import nothing."""
    versions: dict[str, str] = {}
    for folder in path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                match = entry.endswith("-info") and _RECORD.fullmatch(entry)
                if match and match[1].lower() in WATCHED:
                    versions.setdefault(match[1].lower(), match[2])
    return versions


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def problem(versions: Mapping[str, str], backend: str, device: str) -> tuple[str, str] | None:
    """What keeps this backend from running here, and the way out."""
    torch, xla = versions.get("torch"), versions.get("torch_xla")
    install = INSTALL_PAIR if device == "tpu" else INSTALL_PAIR.replace("[tpu]", "")
    if backend == "xla" and not xla:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return "torch_xla is not installed, and exists for x86-64 Linux only", "--backend torch"
        return "torch_xla is not installed", install
    if backend == "xla" and xla and minor(torch or "") != minor(xla):
        found = f"torch {torch} is installed" if torch else "torch is not installed"
        return f"torch_xla {xla} needs torch {minor(xla)}, but {found}", (
            f'pip install "torch=={minor(xla)}.*"'
        )
    if not torch:
        return "torch is not installed", install if device == "tpu" else "pip install torch"
    if backend == "torch" and device == "tpu" and "torch_tpu" not in versions:
        return "plain PyTorch needs torch_tpu to use a TPU", "pip install torch_tpu"
    return None
