"""One log for all ranks, in which the lines that they share stand once."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_magic.store.screen import Line


@dataclass(eq=False)
class Merged:
    line: Line
    ranks: list[int]


def merge(logs: Iterable[tuple[int, Sequence[Line]]]) -> list[Merged]:
    """Each rank's lines keep their order."""
    merged: list[Merged] = []
    for rank, lines in logs:
        places: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
        for place, entry in enumerate(merged):
            places[entry.line.text].append(place)
        before: dict[int, list[Merged]] = {}
        own: list[Merged] = []
        reached = -1
        for line in lines:
            same = places.get(line.text)
            while same and same[0] <= reached:
                same.popleft()
            if same:
                reached = same.popleft()
                merged[reached].ranks.append(rank)
                before[reached], own = own, []
            else:
                own.append(Merged(line, [rank]))
        merged = [
            merged_line
            for n, entry in enumerate(merged)
            for merged_line in (*before.get(n, ()), entry)
        ] + own
    return merged
