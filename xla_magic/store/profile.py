"""Joins the ranks' costs into findings: where a run's time went, why, and what to do."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.protocol.profiles import FIXES, Cost, Kind, Profiled

_RECOMPILES = (Kind.RECOMPILE, Kind.SHAPE, Kind.LAST_BATCH, Kind.NUMBER, Kind.PATH, Kind.GENERATE)
_WAITS = (Kind.PEERS, Kind.DEVICE)
_BRIEF_SECONDS = 0.5
_SLIGHT: dict[str, float] = {
    Kind.INPUT: 0.25,
    Kind.HOST: 0.25,
    Kind.SLOW_RANK: 0.2,
    Kind.LAST_BATCH: 0.05,
}
"""Below these shares of a run, there is nothing worth doing."""
_WORDS = {
    Kind.DEVICE: "waiting for the device",
    Kind.PEERS: "waiting for other ranks",
    Kind.HOST: "work on the host, while the device waits",
    Kind.PYTHON: "Python",
}

Reports = Sequence[tuple[int, Profiled]]
"""Each with its rank."""


@dataclass(frozen=True)
class Finding:
    """One line and one cause.

    Attributes:
        where: Such as "line 7", or "cell In[3], line 2".
        seconds: The mean over the ranks, summed over items and attempts.
        share: Of the ranks' time in the cell.
        kind: The cause, in a word.
        fix: Empty if nothing need be done.
    """

    where: str
    code: str
    seconds: float
    share: float
    kind: str
    cause: str
    fix: str


def findings(attempts: Sequence[Reports]) -> list[Finding]:
    """The costliest first."""
    whole = sum(statistics.fmean(own.seconds for _, own in ranks) for ranks in attempts if ranks)
    steps = sum(max(own.steps for _, own in ranks) for ranks in attempts if ranks)
    joined: dict[tuple[str, str], Cost] = {}
    for cost in (cost for ranks in attempts if ranks for cost in _mean_costs(ranks)):
        before = joined.get(key := (cost.where, cost.kind), replace(cost, seconds=0, count=0))
        joined[key] = replace(
            before, seconds=before.seconds + cost.seconds, count=before.count + cost.count
        )
    found = [_finding(cost, cost.seconds / (whole or 1), steps) for cost in joined.values()]
    return sorted(found, key=lambda own: -own.seconds)


def main_avoidable(found: Sequence[Finding]) -> tuple[Finding, float] | None:
    """The costliest line of the avoidable cause that takes the largest share, and that share."""
    shares: collections.Counter[str] = collections.Counter()
    avoidable = [
        (Kind.RECOMPILE if own.kind in _RECOMPILES else own.kind, own) for own in found if own.fix
    ]
    for cause, own in avoidable:
        shares[cause] += own.share  # type: ignore[assignment]
    for cause, share in shares.most_common(1):
        return next(own for other, own in avoidable if other == cause), share
    return None


def _mean_costs(ranks: Reports) -> list[Cost]:
    by_key: dict[tuple[str, str], dict[int, Cost]] = collections.defaultdict(dict)
    for rank, report in ranks:
        for cost in report.costs:
            by_key[cost.where, cost.kind][rank] = cost
    costs = {
        key: replace(
            next(iter(own.values())),
            seconds=sum(cost.seconds for cost in own.values()) / len(ranks),
            count=max(cost.count for cost in own.values()),
        )
        for key, own in by_key.items()
    }
    if slow := _slow_rank(ranks, by_key):
        cost, key = slow
        # The others' waiting for it is the same time, seen from their side.
        waits = sum(own.seconds for own in costs.values() if own.kind in _WAITS)
        kept = max(1 - (cost.seconds - costs[key].seconds) / waits, 0) if waits else 1
        costs = {
            k: replace(own, seconds=own.seconds * kept) if own.kind in _WAITS else own
            for k, own in costs.items()
        }
        costs[key] = cost
    return list(costs.values())


def _slow_rank(
    ranks: Reports, by_key: dict[tuple[str, str], dict[int, Cost]]
) -> tuple[Cost, tuple[str, str]] | None:
    """The rank that waits least, if one line of its own explains most of the difference."""
    waits = {n: sum(cost.seconds for cost in own.costs if cost.kind in _WAITS) for n, own in ranks}
    slowest = min(waits, key=waits.__getitem__)
    if not (others := [rank for rank in waits if rank != slowest]):
        return None
    gap = statistics.median(waits[rank] for rank in others) - waits[slowest]
    excess = {
        key: own[slowest].seconds
        - statistics.median(own[n].seconds if n in own else 0 for n in others)
        for key, own in by_key.items()
        if slowest in own and key[1] not in (*_WAITS, Kind.COMPILE)
    }
    key = max(excess, key=excess.__getitem__, default=None)
    if (
        key is None
        or gap < dict(ranks)[slowest].seconds * _SLIGHT[Kind.SLOW_RANK]
        or excess[key] < gap / 2
    ):
        return None
    cost = by_key[key][slowest]
    doing = (
        "is in this line"
        if cost.kind in (Kind.PYTHON, Kind.HOST)
        else f"has this: {_cause(cost, 0)}"
    )
    detail = f"the others wait for rank {slowest}, which {doing}"
    return replace(cost, kind=Kind.SLOW_RANK.value, detail=detail), key


def _finding(cost: Cost, share: float, steps: int) -> Finding:
    # With no steps, a read is what runs the graph at all. A rare one costs little.
    is_needed = cost.kind == Kind.READ and (steps < 3 or cost.count < steps / 4)
    is_brief = (
        cost.kind in (Kind.INPUT, Kind.HOST, Kind.SLOW_RANK) and cost.seconds < _BRIEF_SECONDS
    )
    is_slight = share < _SLIGHT.get(cost.kind, 0) or is_needed or is_brief
    fix = "" if is_slight else FIXES.get(cost.kind, "")
    return Finding(
        cost.where,
        cost.code,
        cost.seconds,
        share,
        cost.kind,
        _cause(cost, 0 if is_needed else steps),
        fix,
    )


def _cause(cost: Cost, steps: int) -> str:
    times = phrases.count(cost.count, "time")
    if cost.kind in _RECOMPILES:
        return f"compiling again, {times}" + f": {cost.detail}" * bool(cost.detail)
    if cost.kind == Kind.READ and steps:
        return f"reading a value cuts the step's graph, {cost.count / steps:.2g} times a step"
    causes: dict[str, str] = {
        Kind.COMPILE: f"compiling, {times}",
        Kind.READ: f"computing a value that is read, {times}",
        Kind.INPUT: "waiting for input" + f", which is at {cost.detail}" * bool(cost.detail),
        Kind.FALLBACK: f"{cost.detail} falls back to the CPU",
        Kind.SLOW_RANK: cost.detail,
    }
    return (causes | _WORDS).get(cost.kind, cost.kind)
