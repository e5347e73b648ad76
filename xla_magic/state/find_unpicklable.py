"""Finds the part of a value that cannot be pickled, so that an error can name it."""

import collections
from collections.abc import Callable, Iterator
from types import FunctionType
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
    search = Walk[Any](
        [value],
        enters=lambda held: kinds.can_change(held) or type(held) is FunctionType,
        limit=20_000,
    )
    for holder in search:
        for step, held in _edges(holder):
            routes.setdefault(id(held), (*routes[id(holder)], step))
            search.add([held])
        if id(part) in routes:
            return phrases.shortened(parts.describe(routes[id(part)]), 200), part
    return name, value


def _edges(holder: Any) -> Iterator[tuple[parts.Step, object]]:
    """Give an object's parts. Those in a closure go by the names that the user gave them."""
    if type(holder) is FunctionType:
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                yield parts.Step("attribute", f"<closure>.{name}"), cell.cell_contents
    is_opaque = kinds.of(holder) is kinds.ObjectKind.OPAQUE
    yield from (parts.read_plainly(holder) if is_opaque else parts.read(holder)).edges()


def describe(path: str, part: object, error: BaseException) -> str:
    reason = phrases.shortened(str(error), 200)
    return f"`{path}` ({type(part).__name__}) cannot be pickled: {reason}"
