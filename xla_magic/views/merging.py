"""One log for all ranks in the order of time, in which the lines that they share stand once."""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_magic.store.screen import Line

_SECONDS_ALIKE = 2.0
"""Equal lines that lie further apart are two events."""
_PLACE = operator.attrgetter("place")


@dataclass(eq=False)
class Merged:
    line: Line
    ranks: list[int]
    place: float = 0
    """It rises along each rank's lines."""


def merge(logs: Iterable[tuple[int, Sequence[Line]]]) -> list[Merged]:
    """Each rank's lines keep their order."""
    by_text: dict[str, list[Merged]] = collections.defaultdict(list)
    end = 0.0
    for rank, lines in logs:
        reached, own, new = 0.0, list[Merged](), list[Merged]()
        for line in lines:
            twin = _twin(by_text.get(line.text, []), line, reached)
            if twin is None:
                own.append(Merged(line, [rank]))
                continue
            twin.ranks.append(rank)
            new += _spread(own, reached, twin.place)
            reached, own = twin.place, []
        new += _spread(own, end, end := end + len(own) + 1)
        for entry in new:
            bisect.insort(by_text[entry.line.text], entry, key=_PLACE)
    merged = sorted((entry for same in by_text.values() for entry in same), key=_PLACE)
    latest: dict[int, float] = {}
    moments = {}
    for entry in merged:
        moments[entry] = max(entry.line.time, *(latest.get(rank, 0) for rank in entry.ranks))
        latest.update(dict.fromkeys(entry.ranks, moments[entry]))
    return sorted(merged, key=moments.__getitem__)


def _twin(same: list[Merged], line: Line, reached: float) -> Merged | None:
    start = bisect.bisect(same, reached, key=_PLACE)
    near = (
        own for own in same[start : start + 32] if abs(own.line.time - line.time) <= _SECONDS_ALIKE
    )
    return next(near, None)


def _spread(entries: list[Merged], after: float, before: float) -> list[Merged]:
    for number, entry in enumerate(entries, 1):
        entry.place = after + (before - after) * number / (len(entries) + 1)
    return entries
