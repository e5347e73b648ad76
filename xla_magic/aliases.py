"""Keeps importable the module paths that tracebacks, reprs and pickles of release 0.1 showed."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "xla_magic.on_hosts": "xla_magic.api",
    "xla_magic.runner.run": "xla_magic.store.run",
    "xla_magic.rank.calls": "xla_magic.worker.calls",
    "xla_magic.rank.matplotlib_backend": "xla_magic.worker.matplotlib_backend",
    "xla_magic.devices.gloo_world": "xla_magic.backends.torch_xla.gloo_world",
    "xla_magic.shipping.world_of_one": "xla_magic.serialization.rank_dependent_objects",
}
PACKAGES = {name.rpartition(".")[0] for name in MOVED} - {"xla_magic"}


class AliasFinder:
    """Goes last on sys.meta_path, so it is asked only for what does not exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MOVED and name not in PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=name in PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in MOVED:
            sys.modules[name] = importlib.import_module(MOVED[name])
        else:
            vars(module)["__getattr__"] = lambda child: submodule(name, child)


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: these were there after a run, with no import of the user's."""
    path = f"{package}.{name}"
    if path not in (*MOVED, *PACKAGES, "xla_magic.api"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(path)
