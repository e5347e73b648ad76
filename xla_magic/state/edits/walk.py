"""The one search through objects. It visits each once, and says if it stopped at its limit."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from xla_magic.state.edits import kinds, parts

LIMIT = 200_000
"""A search ends after this many objects, which takes about a second."""
T = TypeVar("T")


class Walk(Generic[T]):
    """Goes through the roots and all that they lead to, nearest first.

    Whoever concludes something from what was not found must first look at `is_cut_short`.

    Args:
        follow: Gives what an item leads to. The loop's body may also call `add`.
        enters: Says whether an item is to be visited.
        key: Tells whether two items are the same one.
    """

    def __init__(
        self,
        roots: Iterable[T],
        follow: Callable[[T], Iterable[T]] = lambda item: (),
        *,
        enters: Callable[[T], bool] = lambda item: True,
        key: Callable[[T], Hashable] = id,
        limit: float = LIMIT,
    ) -> None:
        self._waiting = collections.deque(roots)
        self._follow = follow
        self._enters = enters
        self._key = key
        self._limit = limit
        self._visited: dict[Hashable, T] = {}
        self.is_cut_short = False

    def add(self, items: Iterable[T]) -> None:
        self._waiting.extend(items)

    def __iter__(self) -> Iterator[T]:
        while self._waiting:
            item = self._waiting.popleft()
            key = self._key(item)
            if key in self._visited or not self._enters(item):
                continue
            if len(self._visited) >= self._limit:
                self.is_cut_short = True
                return
            self._visited[key] = item  # While it is held, no other object can get its id.
            yield item
            self._waiting.extend(self._follow(item))


def objects(roots: Iterable[object], limit: float = LIMIT) -> Walk[Any]:
    """Walk the objects that the roots lead to now, apart from those that cannot change."""
    return Walk(roots, _held_by, enters=kinds.can_change, limit=limit)


def _held_by(value: object) -> Iterator[object]:
    return (part for _, part in parts.read(value).edges())
