"""The set-up of `logging`: every logger's level, handlers and filters."""

import functools
import io
import itertools
import logging
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.integrations.integration import Reduced
from xla_magic.patches.import_hook import when_imported

_PREFIX = "logger "
_KERNELS_OWN = ("IPKernelApp", "IPython", "ipykernel", "tornado", "traitlets", "Comm", "asyncio")
_STANDARD_ATTRIBUTES = {"level", "formatter", "baseFilename", "encoding", "errors", "_builtin_open"}


class Setup(NamedTuple):
    level: int = logging.NOTSET
    propagate: bool = True
    disabled: bool = False
    handlers: tuple[logging.Handler, ...] = ()
    filters: tuple[object, ...] = ()
    outline: tuple[object, ...] = ()
    """What the handlers do, in plain values."""
    library: str = ""
    """The package that sets this logger up when it is imported."""


def capture() -> dict[str, Setup]:
    """Give the set-up of each logger that differs from a new one."""
    setups = {}
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        if not isinstance(logger, logging.Logger) or name.startswith(_KERNELS_OWN):
            continue
        is_new = logger.propagate and not (logger.level or logger.handlers or logger.filters)
        if logger.disabled or not is_new:
            setups[_PREFIX + name] = _setup(logger)
    return setups


def restore(state: Mapping[str, Any]) -> None:
    """A set-up of None makes the logger as a new one is."""
    for key in [key for key in state if key.startswith(_PREFIX)]:
        setup = state[key] or Setup()
        apply = functools.partial(_apply, key.removeprefix(_PREFIX), setup)
        when_imported(setup.library or "logging", apply)


def reduce(value: Any) -> Reduced | None:
    """Pickle a handler, or a logger that `getLogger` would not find."""
    if isinstance(value, logging.Handler):
        return _reduce_handler(value)
    if not isinstance(value, logging.Logger) or value is logging.root:
        return None
    if logging.root.manager.loggerDict.get(value.name) is value:
        return None
    state = {name: part for name, part in vars(value).items() if name != "manager"}
    return object.__new__, (type(value),), state


def _reduce_handler(handler: logging.Handler) -> Reduced:
    kind = type(handler)
    state = {name: part for name, part in vars(handler).items() if name != "lock"}
    if not _is_standard_or_users(handler.formatter):
        state["formatter"] = None
    if isinstance(handler, logging.StreamHandler):
        if not _is_standard_or_users(handler):
            kind = next(base for base in kind.__mro__ if base.__module__ == "logging")
            state = {name: state[name] for name in state.keys() & _STANDARD_ATTRIBUTES}
        state.pop("flush", None)
        if isinstance(handler, logging.FileHandler):
            state |= {"stream": None, "mode": "a", "delay": True}
        elif handler.stream is sys.stdout or type(handler.stream) is io.StringIO:
            state["stream"] = handler.stream
        else:
            state["stream"] = sys.stdout if handler.stream is sys.__stdout__ else sys.stderr
    return _handler, (kind,), state


def _setup(logger: logging.Logger) -> Setup:
    package = logger.name.partition(".")[0]
    module = None if logger is logging.root or package == "__main__" else sys.modules.get(package)
    library = package if module and not origins.is_users_module(module) else ""
    handlers = _carried(logger, library)
    filters = tuple(filter(_is_standard_or_users, logger.filters))
    outline = tuple(map(_outline, handlers))
    return Setup(
        logger.level, logger.propagate, logger.disabled, handlers, filters, outline, library
    )


def _carried(logger: logging.Logger, library: str) -> tuple[logging.Handler, ...]:
    """Give the handlers that travel. A library makes its own again when it is imported."""
    return tuple(
        handler
        for handler in logger.handlers
        if (_is_standard_or_users(handler) or isinstance(handler, logging.StreamHandler))
        and (not library or all(map(_is_standard_or_users, (handler, handler.formatter))))
    )


def _is_standard_or_users(value: Any) -> bool:
    definition = value if isinstance(value, FunctionType) else type(value)
    is_standard = value is None or definition.__module__.startswith("logging")
    return is_standard or origins.is_users_definition(definition)


def _outline(handler: logging.Handler) -> object:
    is_stdout = getattr(handler, "stream", None) is sys.stdout
    text = getattr(handler.formatter, "_fmt", None), getattr(handler.formatter, "datefmt", None)
    place = getattr(handler, "baseFilename", is_stdout)
    return type(handler).__name__, handler.level, place, text, len(handler.filters)


def _apply(name: str, setup: Setup, _: object) -> None:
    logger = logging.getLogger(name or None)
    if logger.level != setup.level:  # Setting it visits every logger.
        logger.setLevel(setup.level)
    logger.propagate = setup.propagate
    logger.disabled = setup.disabled
    librarys_filters = itertools.filterfalse(_is_standard_or_users, logger.filters)
    logger.filters[:] = [*librarys_filters, *setup.filters]  # type: ignore[list-item]
    replaced = _carried(logger, setup.library)
    if not setup.library or tuple(map(_outline, replaced)) != setup.outline:
        others = [handler for handler in logger.handlers if handler not in replaced]
        logger.handlers[:] = [*others, *setup.handlers]


def _handler(kind: Any) -> Any:
    handler = kind.__new__(kind)
    logging.Handler.__init__(handler)
    return handler
