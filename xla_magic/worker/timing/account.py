"""Adds up seconds by their cause."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from xla_magic.protocol.profiles import Kind, Line

_PARTS = {
    Kind.INPUT: "input",
    Kind.PEERS: "peers",
    Kind.FALLBACK: "fallback",
    Kind.READ: "device",
    Kind.DEVICE: "device",
    Kind.PYTHON: "python",
    Kind.HOST: "python",
}
"""The part of the dashboard's bar that each kind is in. All other kinds are "compiling"."""
_MOST_COSTS = 16
_MOST_EXTRA_COSTS = 4


class CostCause(NamedTuple):
    line: Line
    kind: Kind
    detail: str = ""

    def among(self, known: Iterable[CostCause]) -> CostCause:
        """Give the known cause that differs at most in its detail, or else this one."""
        for other in known:
            if other.line == self.line and other.kind is self.kind:
                return other
        return self


@dataclass
class Account:
    seconds: dict[CostCause, float] = field(default_factory=lambda: collections.defaultdict(float))
    counts: dict[CostCause, int] = field(default_factory=lambda: collections.defaultdict(int))

    def add(self, cause: CostCause, seconds: float, count: int = 1) -> None:
        self.seconds[cause] += seconds
        self.counts[cause] += count

    def remove(self, kind: Kind) -> float:
        """Take the causes of this kind out of the account, and give their seconds."""
        causes = [cause for cause in self.seconds if cause.kind is kind]
        return sum(map(self.seconds.pop, causes))

    def copy(self) -> Account:
        """Another thread may call this while the rank adds to the account."""
        return Account(self.seconds.copy(), self.counts.copy())

    def by_part(self) -> dict[str, float]:
        parts: dict[str, float] = collections.defaultdict(float)
        for cause, seconds in self.seconds.items():
            parts[_PARTS.get(cause.kind, "compiling")] += seconds
        return parts

    def costliest(self) -> list[CostCause]:
        """Give the costliest causes, and a few reads and fallbacks, which matter even if brief."""
        causes = sorted(self.seconds, key=self.seconds.__getitem__)
        extra = [cause for cause in causes if cause.kind in (Kind.READ, Kind.FALLBACK)]
        return list(dict.fromkeys(causes[-_MOST_COSTS:] + extra[-_MOST_EXTRA_COSTS:]))
