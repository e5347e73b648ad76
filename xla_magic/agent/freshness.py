"""Whether a fork server still matches the notebook."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping

from xla_magic import origins, settings
from xla_magic.diagnostics import suppress
from xla_magic.protocol.forks import Imported

_READ_BY_NATIVE_CODE = (
    "XLA_",
    "PT_XLA_",
    "TF_",
    "TORCH",
    "PYTORCH_",
    "OMP_",
    "MKL_",
    "KMP_",
    "OPENBLAS_",
    "GLOG_",
    "GRPC_",
    "MALLOC_",
    "PYTHON",
    "LD_",
    "DYLD_",
    "LC_",
)
_READ_LATER = ("PJRT_DEVICE", "XLA_MAGIC_", "XLA_USE_SPMD", "PYTHONBREAKPOINT")


def same_environment(began: Mapping[str, str], imported: Imported, now: Mapping[str, str]) -> bool:
    """Whether importing afresh would have seen the same values.

    A notebook that imports torch_xla itself ends up with the values that the import writes.
    """
    if settings.has_monitor(began) != settings.has_monitor(now):
        return False  # The server applies the monitor's patches.
    for name in {*began, *now}:
        if now.get(name) not in (began.get(name), imported.writes.get(name, began.get(name))):
            matters = name in imported.reads or name.startswith(_READ_BY_NATIVE_CODE)
            if matters and not name.startswith(_READ_LATER):
                return False
    return True


def writes_for(
    began: Mapping[str, str], imported: Imported, now: Mapping[str, str]
) -> dict[str, str]:
    return {
        name: value
        for name, value in imported.writes.items()
        if now.get(name) == began.get(name) and not name.startswith(_READ_LATER)
    }


def installs(path: Iterable[str]) -> dict[str, int]:
    """Give for each folder of packages a number that changes when one is installed or removed."""
    times = {}
    for folder in path:
        with suppress(OSError):
            if origins.holds_packages(folder):
                times[folder] = os.stat(folder).st_mtime_ns
            elif installed := origins.installed_in(folder):  # The user's files change its time too.
                times[folder] = hash(installed)
    return times


def same_sources(began: list[str], now: list[str], packages: Collection[str]) -> bool:
    """Whether these packages would still be found in the same folders."""

    if began == now:
        return True
    homes = _homes(now, packages)  # It may have more: some imports add a folder of their own.
    return all(homes.get(name) == home for name, home in _homes(began, packages).items())


def _homes(path: list[str], packages: Collection[str]) -> dict[str, str]:
    homes: dict[str, str] = {}
    for folder in reversed(path):
        with suppress(OSError):
            names = {entry.removesuffix(".py") for entry in os.listdir(folder)}
            homes |= dict.fromkeys(names.intersection(packages), folder)
    return homes
