"""The list of the libraries that xla_magic knows, and what they say together."""

from collections.abc import Iterable
from typing import Any

from xla_magic.integrations import (
    accelerate,
    data_libraries,
    hub,
    lightning,
    optuna,
    rich,
    safetensors,
    torch,
    torchmetrics,
    tqdm,
    transformers,
)
from xla_magic.integrations.integration import Reduced
from xla_magic.patches import catalog, patch  # noqa: F401  # It declares its patches.
from xla_magic.verify import patches  # noqa: F401  # So does this.

ALL = (
    torch.INTEGRATION,
    *data_libraries.INTEGRATIONS,
    accelerate.INTEGRATION,
    hub.INTEGRATION,
    lightning.INTEGRATION,
    optuna.INTEGRATION,
    rich.INTEGRATION,
    safetensors.INTEGRATION,
    torchmetrics.INTEGRATION,
    tqdm.INTEGRATION,
    transformers.INTEGRATION,
)
PATCHES = tuple(patch.DECLARED)
SETTINGS = {name: setting for library in ALL for name, setting in library.settings.items()}
PACKAGES_WITH_ALL_SETTINGS = {name for library in ALL for name in library.has_all_settings}
OPAQUE_PACKAGES = {name for library in ALL for name in library.opaque_packages}
ONE_RANK_CLASSES = {name for library in ALL for name in library.one_rank_classes}
ADVICE = tuple(row for library in ALL for row in library.advice)
_PRELOADS = tuple(f"{name}." for library in ALL for name in library.preloads)
_REDUCERS = tuple(dict.fromkeys(library.reduce for library in ALL))


def preloadable(modules: Iterable[str]) -> list[str]:
    """Choose the modules that a fork server may import ahead of the ranks."""
    return sorted({name for name in modules if f"{name}.".startswith(_PRELOADS)})


def reduce(value: Any) -> Reduced | None:
    for reducer in _REDUCERS:
        if reduced := reducer(value):
            return reduced
    return None
