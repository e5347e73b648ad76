"""Pickling for the user's `functools.cache` and `lru_cache` functions. They arrive empty."""

from __future__ import annotations

import functools
from typing import Any

from xla_magic.serialization.definitions import Reduced

CLASS = type(functools.lru_cache(len))
_Call = tuple[tuple[Any, ...], dict[str, Any], Any]


def reduce(cached: Any) -> Reduced:
    attributes = {name: part for name, part in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.cache_parameters(),), (attributes, []), None, None, _fill_cache


def _cached(parameters: dict[str, Any]) -> Any:
    """Its function comes later, since that may refer to the cache."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return cached.__wrapped__(*args, **kwargs)

    cached: Any = functools.lru_cache(**parameters)(call)
    return cached


def _fill_cache(cached: Any, state: tuple[dict[str, Any], list[_Call]]) -> None:
    """Only the files of release 0.1 hold remembered calls."""
    attributes, calls = state
    for args, kwargs, result in calls:
        cached.__wrapped__ = lambda *_, result=result, **__: result
        cached(*args, **kwargs)
    vars(cached).update(attributes)
