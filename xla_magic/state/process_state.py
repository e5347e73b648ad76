"""The notebook's state that is in no variable: generators, defaults, logging, warnings."""

import contextlib
import ctypes
import functools
import logging
import os
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, MethodType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.integrations import registry
from xla_magic.integrations.integration import LibrarySetting, Reduced
from xla_magic.patches.import_hook import when_imported
from xla_magic.state import loggers

State = Mapping[str, Any]
_SINGLETONS = (
    ("os", "environ"),
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("sys", "stdin"),
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
    ("matplotlib", "rcParams"),
)
_SETTERS = {
    "random": "random.seed random.setstate",
    "numpy": "numpy.random.seed numpy.random.set_state",
    "torch": "torch.manual_seed torch.set_rng_state torch.default_generator",
    "dtype": "torch.set_default_dtype",
    "deterministic": "torch.use_deterministic_algorithms",
    "precision": "torch.set_float32_matmul_precision",
    "torch printing": "torch.set_printoptions",
    "numpy printing": "numpy.set_printoptions",
    "numpy errors": "numpy.seterr",
    "grad": "torch.set_grad_enabled",
    "logging off": "logging.disable",
    "directory": "os.chdir",
}
"""Calling one of these is a change even if the notebook's state stays as it was."""
SETTER_NAMES = frozenset(
    place.rpartition(".")[2] for places in _SETTERS.values() for place in places.split()
)


def capture() -> dict[str, Any]:
    """Read the state without importing anything or advancing any generator."""
    state: dict[str, Any] = {
        **generators(),
        "warnings": _filters(),
        "logging off": logging.root.manager.disable,
        **loggers.capture(),
        "recursion": sys.getrecursionlimit(),
    }
    for name, setting in registry.SETTINGS.items():
        if setting.module in sys.modules:
            with contextlib.suppress(AttributeError):  # It may be another module of that name.
                state[name] = setting.read(sys.modules[setting.module])
    if sys.argv[1:] != sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] or len(sys.argv) < 2:
        state["arguments"] = list(sys.argv)  # A kernel's own would only trip up argparse.
    if torch := _imported("torch"):
        state["dtype"] = torch.get_default_dtype()
        state["deterministic"] = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        state["precision"] = _precision(torch)
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
    return state


def generators() -> dict[str, Any]:
    state: dict[str, Any] = {"random": random.getstate()}
    if numpy := _imported("numpy.random"):
        state["numpy"] = numpy.get_state()
    if torch := _imported("torch"):
        state["torch"] = torch.get_rng_state()
    return state


def _imported(name: str) -> Any:
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _precision(torch: Any) -> Any:
    # torch 2.9 calls this deprecated, and will not say once per-backend settings are mixed in.
    with warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")
        precision = torch.get_float32_matmul_precision()
        # Unless the notebook has chosen one, the ranks keep their default, which TorchTPU lowers.
        is_chosen = getattr(torch.backends.cuda.matmul, "fp32_precision", "") != "none"
        return precision if is_chosen or precision != "highest" else None


def comparable(value: Any) -> object:
    """Give one part of the state in a form that == compares."""
    if hasattr(value, "untyped_storage"):
        return ctypes.string_at(value.data_ptr(), value.nbytes)
    if type(value) is tuple and len(value) > 1 and hasattr(value[1], "tobytes"):
        return value[1].tobytes(), *value[2:]
    return value


def seeds(state: State) -> dict[str, Any]:
    """Seed the generators that the notebook has not imported, so that all ranks start alike."""
    seed = random.SystemRandom().getrandbits(32)
    return {f"{name} seed": seed for name in ("numpy", "torch") if name not in state}


def restore(state: State) -> None:
    """Set each part of the state that is given, and is not None."""
    import torch

    setters: dict[str, Callable[[Any], object]] = {
        "random": random.setstate,
        "warnings": _set_filters,
        "recursion": sys.setrecursionlimit,
        "directory": os.chdir,
        "environment": os.environ.update,
        "torch": torch.set_rng_state,
        "torch seed": torch.default_generator.manual_seed,
        "dtype": torch.set_default_dtype,
    }
    if numpy := sys.modules.get("numpy.random"):
        setters |= {"numpy": numpy.set_state, "numpy seed": numpy.seed}
    for name, value in state.items():
        if value is not None and name in setters:
            setters[name](value)
    sys.argv[:] = state.get("arguments") or sys.argv
    # These are slow to set. The first visits every logger, and the second imports inductor.
    if state.get("logging off") not in (None, logging.root.manager.disable):
        logging.disable(state["logging off"])
    modes = state.get("deterministic")
    if modes and modes[0] != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])
    if state.get("precision") and state["precision"] != _precision(torch):
        torch.set_float32_matmul_precision(state["precision"])
    loggers.restore(state)
    for name, setting in registry.SETTINGS.items():
        if state.get(name) is not None:
            when_imported(setting.module, functools.partial(_write, setting, state[name]))


def _write(setting: LibrarySetting, value: object, module: object) -> None:
    try:
        setting.write(module, value)
    except Exception as error:  # This may run inside the user's `import`.
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"A setting of {setting.module} did not reach the rank. {reason}", stacklevel=1
        )


def restore_on_device(state: State, device: Any) -> None:
    import torch

    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)


def is_singleton(value: object) -> bool:
    """Say whether it is the one generator, environment or stream that each process has."""
    return _place_of_singleton(value) is not None


def reduce_singleton(value: object) -> Reduced | None:
    """Pickle the notebook's streams and generators so that they arrive as the rank's."""
    if issubclass(type(value), MethodType | BuiltinMethodType):
        name = getattr(value, "__name__", "")
        for module in filter(None, map(sys.modules.get, ("random", "numpy.random"))):
            if getattr(module, name, None) == value:
                return getattr, (module, name)
    place = _place_of_singleton(value)
    return (getattr, place) if place else None


def _place_of_singleton(value: object) -> tuple[object, str] | None:
    for home, name in _SINGLETONS:
        module = sys.modules.get(home)
        if value is getattr(module, "__dict__", {}).get(name, _SINGLETONS):
            return module, name
    return None


def setter_of(called: object) -> str | None:
    """Name the part of the state that this function sets, or that this generator is."""
    for key, places in _SETTERS.items():
        for home, _, name in (place.rpartition(".") for place in places.split()):
            known = _dictionary(home).get(name, _SETTERS)
            if called is known or (type(called) is MethodType and called == known):
                return key
    return None


def setter_name(key: str) -> str:
    """Name the function that usually sets this part of the state."""
    return _SETTERS[key].split()[0]


def _dictionary(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _filters() -> list[tuple[Any, ...]]:
    """A library's category goes by name, so that no library is imported for its sake."""
    filters: Any = warnings.filters
    return [
        (action, text, kind if origins.is_users_definition(kind) else _name(kind), *rest)
        for action, text, kind, *rest in filters
    ]


def _name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


class _ByName(type):
    """The class of a category that matches another, once that is imported."""

    place: tuple[str, str]

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.place in map(_name, other.__mro__)


def _set_filters(filters: list[tuple[Any, ...]]) -> None:
    ranks_own = [
        entry
        for entry, named in zip(warnings.filters, _filters(), strict=True)
        if named not in filters
    ]
    entries = [(action, text, _category(kind), *rest) for action, text, kind, *rest in filters]
    warnings.resetwarnings()
    warnings.filters[:] = [*entries, *ranks_own]  # type: ignore[index]


def _category(kind: type | tuple[str, str]) -> Any:
    if isinstance(kind, type):
        return kind
    module, name = kind
    category = _dictionary(module).get(name)
    return category or _ByName(name, (Warning,), {"place": kind, "__module__": module})
