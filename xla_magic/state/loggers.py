"""The set-up of `logging`: every logger's level, handlers and filters."""

from __future__ import annotations

import functools
import io
import logging
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.patches.import_hook import when_imported
from xla_magic.state.pickle.definitions import Reduced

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
    """Those that are not as a new logger is."""
    found = {}
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        if not isinstance(logger, logging.Logger) or name.startswith(_KERNELS_OWN):
            continue
        is_new = logger.propagate and not (logger.level or logger.handlers or logger.filters)
        if logger.disabled or not is_new:
            found[_PREFIX + name] = _setup(logger)
    return found


def is_setup(key: str) -> bool:
    return key.startswith(_PREFIX)


def restore(state: Mapping[str, Any]) -> None:
    for key, setup in state.items():
        if is_setup(key):
            apply = functools.partial(_apply, key.removeprefix(_PREFIX), setup or Setup())
            when_imported(setup.library if setup and setup.library else "logging", apply)


def reduce(value: Any) -> Reduced | None:
    if isinstance(value, logging.Logger):
        is_listed = (
            value is logging.root or logging.root.manager.loggerDict.get(value.name) is value
        )
        return None if is_listed else (object.__new__, (type(value),), _unlisted(value))
    if not isinstance(value, logging.Handler):
        return None
    kind, own = type(value), {name: part for name, part in vars(value).items() if name != "lock"}
    if not _is_standard_or_users(value.formatter):
        own["formatter"] = None
    if isinstance(value, logging.StreamHandler):
        if not _is_standard_or_users(value):
            kind = next(base for base in kind.__mro__ if base.__module__ == "logging")
            own = {name: own[name] for name in own.keys() & _STANDARD_ATTRIBUTES}
        own.pop("flush", None)
        if isinstance(value, logging.FileHandler):
            own |= {"stream": None, "mode": "a", "delay": True}
        elif not (value.stream is sys.stdout or type(value.stream) is io.StringIO):
            own["stream"] = sys.stdout if value.stream is sys.__stdout__ else sys.stderr
        else:
            own["stream"] = value.stream
    return _handler, (kind,), own


def _setup(logger: logging.Logger) -> Setup:
    package = logger.name.partition(".")[0]
    module = None if logger is logging.root or package == "__main__" else sys.modules.get(package)
    library = package if module and not origins.is_users_module(module) else ""
    handlers = _carried(logger, library)
    filters = tuple(own for own in logger.filters if _is_standard_or_users(own))
    outline = tuple(map(_outline, handlers))
    return Setup(
        logger.level, logger.propagate, logger.disabled, handlers, filters, outline, library
    )


def _carried(logger: logging.Logger, library: str) -> tuple[logging.Handler, ...]:
    """A library makes its own handlers again."""
    return tuple(
        handler
        for handler in logger.handlers
        if (_is_standard_or_users(handler) or isinstance(handler, logging.StreamHandler))
        and (not library or all(map(_is_standard_or_users, (handler, handler.formatter))))
    )


def _is_standard_or_users(value: Any) -> bool:
    own = value if isinstance(value, FunctionType) else type(value)
    return value is None or own.__module__.startswith("logging") or origins.is_users_definition(own)


def _outline(handler: logging.Handler) -> object:
    is_stdout = getattr(handler, "stream", None) is sys.stdout
    text = getattr(handler.formatter, "_fmt", None), getattr(handler.formatter, "datefmt", None)
    place = getattr(handler, "baseFilename", is_stdout)
    return type(handler).__name__, handler.level, place, text, len(handler.filters)


def _apply(name: str, setup: Setup, _: object) -> None:
    logger = logging.getLogger(name or None)
    if logger.level != setup.level:  # Setting it visits every logger.
        logger.setLevel(setup.level)
    logger.propagate, logger.disabled = setup.propagate, setup.disabled
    logger.filters[:] = [
        *(own for own in logger.filters if not _is_standard_or_users(own)),
        *setup.filters,  # type: ignore[list-item]
    ]
    own = _carried(logger, setup.library)
    if not setup.library or tuple(map(_outline, own)) != setup.outline:
        logger.handlers[:] = [
            *(kept for kept in logger.handlers if kept not in own),
            *setup.handlers,
        ]


def _handler(kind: Any) -> Any:
    handler = kind.__new__(kind)
    logging.Handler.__init__(handler)
    return handler


def _unlisted(logger: logging.Logger) -> dict[str, Any]:
    return {name: part for name, part in vars(logger).items() if name != "manager"}
