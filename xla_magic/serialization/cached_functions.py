"""Pickling for the user's `functools.cache` and `lru_cache` functions, with what they remember."""

from __future__ import annotations

import functools
import gc
from typing import Any

from xla_magic.serialization.definitions import Reduced

CLASS = type(functools.lru_cache(len))
_Call = tuple[tuple[Any, ...], dict[str, Any], Any]


def reduce(cached: Any, *, with_contents: bool) -> Reduced:
    own = {name: part for name, part in vars(cached).items() if name != "cache_parameters"}
    state = own, _contents(cached) if with_contents else []
    return _cached, (cached.cache_parameters(),), state, None, None, _fill_cache


def _contents(cached: Any) -> list[_Call]:
    """Each call that it remembers, oldest first. Only the garbage collector can see them."""
    size, parameters = cached.cache_info().currsize, cached.cache_parameters()
    if not size:
        return []
    held = gc.get_referents(cached)[1:]  # The first is its class.
    if parameters["maxsize"] is None:
        pairs = list(next(own for own in held if type(own) is dict).items())
    else:  # Each link of its list gives a key, a result and the link's class.
        pairs = list(zip(held[: 3 * size : 3], held[1 : 3 * size : 3], strict=True))
    mark = next(own for own in reversed(held) if type(own) is object)
    return [(*_arguments(key, mark, parameters["typed"]), result) for key, result in pairs]


def _arguments(key: Any, mark: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the arguments, a mark, the named ones in pairs, and perhaps the types of all."""
    if type(key) is not tuple:
        return (key,), {}
    count = next((n for n, part in enumerate(key) if part is mark), None)
    if count is None:
        return key[: len(key) // 2 if is_typed else None], {}
    named = key[count + 1 :]
    if is_typed:
        named = named[: (len(named) - count) // 3 * 2]
    return key[:count], dict(zip(named[::2], named[1::2], strict=True))


def _cached(parameters: dict[str, Any]) -> Any:
    """Its function comes later, since that may refer to the cache."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return cached.__wrapped__(*args, **kwargs)

    cached: Any = functools.lru_cache(**parameters)(call)
    return cached


def _fill_cache(cached: Any, state: tuple[dict[str, Any], list[_Call]]) -> None:
    attributes, calls = state
    for args, kwargs, result in calls:
        cached.__wrapped__ = lambda *_, result=result, **__: result
        cached(*args, **kwargs)
    vars(cached).update(attributes)
