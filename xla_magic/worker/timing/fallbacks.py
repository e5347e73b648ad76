"""Finds the lines at which operations fall back to the CPU.

The device counts each fallback as it begins, but does not say where. So once a count has grown,
the sampler looks at the rank much more often for a moment. If a count grows between two looks
that are close together, the rank is still within that operation at the second.
"""

import collections
import time
from collections.abc import Callable
from types import CodeType

CodeLine = tuple[CodeType, int]
"""The innermost line of Python, which may be a library's."""
SEARCH_PAUSE_SECONDS = 0.0005
_CLOSE_SECONDS = 0.01
_SEARCH_SECONDS = 3.0
_SIGHTINGS = 2
"""A single sighting may be of the line after a fallback that was very quick."""
_ENOUGH_SIGHTINGS = 4


class FallbackFinder:
    """Only the sampler's thread uses it. `counts` says how often each operation fell back."""

    def __init__(self, counts: Callable[[], dict[str, int]]) -> None:
        self._counts = counts
        self.operations: dict[CodeLine, str] = {}
        """The operation that falls back at each line that has been found."""
        self._sightings: collections.Counter[tuple[CodeLine, str]] = collections.Counter()
        self._seen = counts()
        self._searched: set[str] = set()
        self._looked_at = self._search_until = self._next_search = 0.0
        self._pause = 5.0
        """The time between two searches for the same operations. It grows with each search."""

    @property
    def is_searching(self) -> bool:
        return time.monotonic() < self._search_until

    def begun(self) -> str:
        """Name the operation that has only just begun to fall back, if there is one."""
        now = time.monotonic()
        before = self._seen
        self._seen = self._counts()
        is_close = now - self._looked_at < _CLOSE_SECONDS
        self._looked_at = now
        grown = sorted(name for name, count in self._seen.items() if count != before.get(name))
        if grown and (now > self._next_search or not self._searched.issuperset(grown)):
            self._searched.update(grown)
            self._pause *= 4
            self._search_until = now + _SEARCH_SECONDS
            self._next_search = self._search_until + self._pause
        return ", ".join(grown) if is_close else ""

    def sighted(self, place: CodeLine, operation: str) -> None:
        self._sightings[place, operation] += 1
        if self._sightings[place, operation] >= _SIGHTINGS:
            self.operations[place] = operation
        if self._sightings[place, operation] >= _ENOUGH_SIGHTINGS:  # The loop has come round.
            self._search_until = 0
