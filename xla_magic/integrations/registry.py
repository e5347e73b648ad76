"""The libraries that xla_magic knows, and what they say together.

Importing a library's file declares its patches. The file may also define any of the names below.
"""

from collections.abc import Iterable
from typing import Any

from xla_magic.integrations import (
    accelerate,
    bars,
    data_libraries,
    hub,
    lightning,
    optuna,
    torch,
    torch_xla,
    torchmetrics,
    transformers,
)
from xla_magic.integrations.integration import Reduced

FILES = (
    torch,
    torch_xla,
    data_libraries,
    accelerate,
    hub,
    lightning,
    optuna,
    torchmetrics,
    bars,
    transformers,
)


def _collect(name: str) -> list[Any]:
    return [entry for file in FILES for entry in getattr(file, name, ())]


PRELOADS = _collect("PRELOADS")
"""A fork server may import these modules ahead. They are slow, and open no device and no thread."""
SETTINGS = {name: entry for file in FILES for name, entry in vars(file).get("SETTINGS", {}).items()}
"""Each is a `LibrarySetting`. Side files store these under their names, so a name never changes."""
PACKAGES_WITH_ALL_SETTINGS = _collect("PACKAGES_WITH_ALL_SETTINGS")
"""A call into one of these packages changes nothing that SETTINGS does not carry."""
OPAQUE_PACKAGES = _collect("OPAQUE_PACKAGES")
"""Only a pickle shows the state of their objects. The attributes include caches."""
ONE_RANK_CLASSES = _collect("ONE_RANK_CLASSES")
"""These record the number of ranks when they are made, so the notebook's are refused."""
ADVICE = _collect("ADVICE")
"""Each is a pattern for an error's text, and what to do about that error."""
REDUCERS = _collect("REDUCERS")
"""These pickle the objects whose own pickle would lose something, and give None for others."""


def preloadable(modules: Iterable[str]) -> list[str]:
    """Choose the modules that a fork server may import ahead of the ranks."""
    prefixes = tuple(f"{name}." for name in PRELOADS)
    return sorted({name for name in modules if f"{name}.".startswith(prefixes)})


def reduce(value: Any) -> Reduced | None:
    for reducer in REDUCERS:
        if reduced := reducer(value):
            return tuple(reduced)
    return None
