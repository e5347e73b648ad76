"""Which versions are installed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from xla_magic.diagnostics import suppress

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
    "tqdm",
    "rich",
)
_RECORD = re.compile(r"(\w+)-([^-]+).*\.(?:dist|egg)-info")


def installed(path: Iterable[str]) -> dict[str, str]:
    """Read from folder names, since this runs before every launch and must import nothing."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, path):
        with suppress(OSError):
            for entry in os.listdir(folder):
                match = entry.endswith("-info") and _RECORD.fullmatch(entry)
                if match and match[1].lower() in WATCHED:
                    versions.setdefault(match[1].lower(), match[2])
    return versions


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def release(version: str) -> tuple[int, ...]:
    """The first two numbers, for comparing."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
