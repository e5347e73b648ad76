"""The notebook's state that is in no variable: generators, torch's defaults, logging, warnings."""

from __future__ import annotations

import ctypes
import logging
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, MethodType
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.serialization import library_settings
from xla_magic.serialization.definitions import Reduced

State = Mapping[str, Any]
_SINGLETONS = (("os", "environ"), ("numpy.random.mtrand", "_rand"), ("matplotlib", "rcParams"))


def capture() -> dict[str, Any]:
    """Read the state without importing anything or advancing any generator."""
    state: dict[str, Any] = {
        "random": random.getstate(),
        "warnings": [entry for entry in warnings.filters if entry[2].__module__ == "builtins"],
        "logging": _logger_state(logging.root),
        **library_settings.capture(),
    }
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = numpy.get_state()
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        state["dtype"] = torch.get_default_dtype()
        state["deterministic"] = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        state["precision"] = _precision(torch)
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
    return state


def _precision(torch: Any) -> Any:
    # torch 2.9 calls this deprecated, and will not say once per-backend settings are mixed in.
    with warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")
        precision = torch.get_float32_matmul_precision()
        # Unless the notebook has chosen one, the ranks keep their default, which TorchTPU lowers.
        is_chosen = getattr(torch.backends.cuda.matmul, "fp32_precision", "") != "none"
        return precision if is_chosen or precision != "highest" else None


def comparable(value: Any) -> object:
    """One part of the state, in a form that == compares."""
    if hasattr(value, "untyped_storage"):
        return ctypes.string_at(value.data_ptr(), value.nbytes)
    if type(value) is tuple and len(value) > 1 and hasattr(value[1], "tobytes"):
        return value[1].tobytes(), *value[2:]
    return value


def seeds(state: State) -> dict[str, Any]:
    """Generators that the notebook has not even imported still start alike on all ranks."""
    seed = random.SystemRandom().getrandbits(32)
    return {f"{name} seed": seed for name in ("numpy", "torch") if name not in state}


def restore(state: State) -> None:
    import torch

    def set_deterministic(modes: tuple[bool, bool]) -> None:
        if modes[0] != torch.are_deterministic_algorithms_enabled():  # Setting it imports inductor.
            torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])

    def set_precision(precision: str) -> None:
        if precision != _precision(torch):
            torch.set_float32_matmul_precision(precision)

    def set_filters(filters: list[Any]) -> None:
        own = [entry for entry in warnings.filters if entry not in filters]
        warnings.resetwarnings()
        warnings.filters[:] = [*filters, *own]  # type: ignore[index]

    setters: dict[str, Callable[[Any], object]] = {
        "random": random.setstate,
        "warnings": set_filters,
        "logging": lambda saved: _logger("", *saved),
        "torch": torch.set_rng_state,
        "torch seed": torch.default_generator.manual_seed,
        "dtype": torch.set_default_dtype,
        "deterministic": set_deterministic,
        "precision": set_precision,
    }
    if numpy := sys.modules.get("numpy.random"):
        setters |= {"numpy": numpy.set_state, "numpy seed": numpy.seed}
    for name, value in state.items():
        if value is not None and name in setters:
            setters[name](value)
    library_settings.restore(state)


def restore_on_device(state: State, device: Any) -> None:
    import torch

    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)


def reduce_output(value: object) -> Reduced | None:
    """The notebook's streams and generators stand for the rank's. A logger takes its set-up."""
    if isinstance(value, MethodType | BuiltinMethodType):
        for module in filter(None, map(sys.modules.get, ("random", "numpy.random"))):
            if getattr(module, getattr(value, "__name__", ""), None) == value:
                return getattr, (module, value.__name__)
    for home, name in _SINGLETONS:
        if value is getattr(sys.modules.get(home), name, _SINGLETONS):
            return getattr, (sys.modules[home], name)
    if value is sys.stdout or value is sys.stderr:
        return _stream, ("stdout" if value is sys.stdout else "stderr",)
    if isinstance(value, logging.Logger) and value is not logging.root:
        return _logger, (value.name, *_logger_state(value))
    return None


def _stream(name: str) -> object:
    return getattr(sys, name)


def _logger_state(logger: logging.Logger) -> tuple[Any, ...]:
    handlers = [
        (getattr(handler, "baseFilename", None), handler.level, _formatter(handler))
        for handler in logger.handlers
        if isinstance(handler, logging.StreamHandler)
    ]
    return logger.level, logger.propagate, handlers


def _formatter(handler: logging.Handler) -> logging.Formatter | None:
    return handler.formatter if type(handler.formatter) is logging.Formatter else None


def _logger(name: str, level: int, propagate: bool, handlers: list[Any]) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate = propagate
    logger.handlers.clear()
    for path, handler_level, formatter in handlers:
        handler = logging.FileHandler(path, delay=True) if path else logging.StreamHandler()
        handler.setLevel(handler_level)
        handler.setFormatter(formatter)
        logger.addHandler(handler)
    return logger
