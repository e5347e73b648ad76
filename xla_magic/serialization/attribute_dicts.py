"""Pickling for home-made configuration objects, which pickle alone breaks.

One with a `__getattr__` is asked for `__setstate__` while it is still empty, and one that is its
own `__dict__` comes apart into two dictionaries.
"""

from __future__ import annotations

from typing import Any

from xla_magic.serialization.definitions import Reduced

_OWN_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"}


def reduce(value: Any) -> Reduced | None:
    kind: type = type(value)
    if not (issubclass(kind, dict) or hasattr(kind, "__getattr__")):
        return None
    own = [base for base in kind.__mro__ if base not in (dict, object)]
    # A class with a built-in base, or with pickling of its own, has state that is not seen here.
    if not own or any(_OWN_PICKLING & vars(base).keys() for base in own):
        return None
    if kind.__new__ not in (dict.__new__, object.__new__) or not kind.__dictoffset__:
        return None
    attributes = object.__getattribute__(value, "__dict__")
    if attributes is not value and not hasattr(kind, "__getattr__"):
        return None
    items = dict(dict.items(value)) if issubclass(kind, dict) else None
    return _empty, (kind,), (items, None if attributes is value else attributes), None, None, _fill


def _empty(kind: Any) -> Any:
    return kind.__new__(kind)


def _fill(value: Any, state: tuple[dict[Any, Any] | None, dict[str, Any] | None]) -> None:
    items, attributes = state
    if items:
        dict.update(value, items)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    else:
        object.__getattribute__(value, "__dict__").update(attributes)
