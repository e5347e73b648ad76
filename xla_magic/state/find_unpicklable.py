"""Finds the part of a value that cannot be pickled, so that an error can name it."""

import collections
from collections.abc import Callable
from typing import Any

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.walk import Walk
from xla_magic.state.pickle.pickler import Pickler


def find(name: str, value: object, new_pickler: Callable[[], Pickler]) -> tuple[str, object]:
    """Give the part that fails, with its path, such as `config.hooks['lock']`.

    That is the last object which a pickler asks about. If no path to it is found, as among very
    many parts, the result is the value itself.
    """
    latest = collections.deque([value], maxlen=1)
    pickler = new_pickler()
    pickler.stand_in = latest.append
    with suppress(Exception):  # A __reduce__ may raise anything.
        pickler.dump(value)
    part = latest.pop()
    routes: dict[int, parts.Route] = {id(value): (parts.Step("variable", name),)}
    search = Walk[Any]([value], enters=kinds.can_change, limit=20_000)
    for holder in search:
        for step, held in parts.read(holder).edges():
            routes.setdefault(id(held), (*routes[id(holder)], step))
            search.add([held])
        if id(part) in routes:
            return phrases.shortened(parts.describe(routes[id(part)]), 200), part
    return name, value


def describe(path: str, part: object, error: BaseException) -> str:
    reason = phrases.shortened(str(error), 200)
    return f"`{path}` ({type(part).__name__}) cannot be pickled: {reason}"
