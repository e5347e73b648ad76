"""Decides whether a fork server still matches the notebook.

Here `began` is the environment or import path that the server started with, and `now` the run's.
"""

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
"""The prefixes of variables that imports may read without going through os.environ."""
_READ_AFTER_FORK = ("PJRT_DEVICE", "XLA_MAGIC_", "XLA_USE_SPMD", "PYTHONBREAKPOINT")


def same_environment(began: Mapping[str, str], imported: Imported, now: Mapping[str, str]) -> bool:
    """Say whether importing afresh would see the same values as the server's imports did."""
    if settings.has_monitor(began) != settings.has_monitor(now):
        return False  # The server applies the monitor's patches.
    # A notebook that imports torch_xla itself ends up with the values that the import writes.
    after_imports = {**began, **imported.writes}
    for name in {*began, *now}:
        if now.get(name) in (began.get(name), after_imports.get(name)):
            continue
        was_read = name in imported.reads or name.startswith(_READ_BY_NATIVE_CODE)
        if was_read and not name.startswith(_READ_AFTER_FORK):
            return False
    return True


def writes_for(
    began: Mapping[str, str], imported: Imported, now: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that the imports wrote, except those that the user has changed since."""
    return {
        name: value
        for name, value in imported.writes.items()
        if now.get(name) == began.get(name) and not name.startswith(_READ_AFTER_FORK)
    }


def installs(path: Iterable[str]) -> dict[str, int]:
    """Give for each folder of packages a number that changes when one is installed or removed."""
    stamps = {}
    for folder in path:
        with suppress(OSError):
            if origins.holds_packages(folder):
                stamps[folder] = os.stat(folder).st_mtime_ns
            elif installed := origins.installed_in(folder):  # The user's files change its time too.
                stamps[folder] = hash(installed)
    return stamps


def same_sources(began: list[str], now: list[str], packages: Collection[str]) -> bool:
    """Say whether these packages would still be found in the same folders."""
    if began == now:
        return True
    # `now` may find more packages, since some imports add a folder of their own.
    return _folders_of(packages, began).items() <= _folders_of(packages, now).items()


def _folders_of(packages: Collection[str], path: list[str]) -> dict[str, str]:
    folders: dict[str, str] = {}
    for folder in reversed(path):
        with suppress(OSError):
            names = {entry.removesuffix(".py") for entry in os.listdir(folder)}
            folders |= dict.fromkeys(names.intersection(packages), folder)
    return folders
