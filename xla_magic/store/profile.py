"""Joins the ranks' costs into findings: where a run's time went, why, and what to do."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.protocol.profiles import PARTS, Cost, Kind, Profiled, fix_for

_RECOMPILES = (
    Kind.RECOMPILE,
    Kind.SHAPE,
    Kind.LAST_BATCH,
    Kind.NUMBER,
    Kind.PATH,
    Kind.NO_SYNC,
    Kind.GENERATE,
)
_WAITS = (Kind.PEERS, Kind.DEVICE)
PLAIN = (Kind.PYTHON, Kind.HOST)
_BRIEF_SECONDS = 0.5
_SLIGHT: dict[str, float] = {
    Kind.INPUT: 0.25,
    Kind.HOST: 0.25,
    Kind.SLOW_RANK: 0.2,
    Kind.LAST_BATCH: 0.05,
}
"""Below these shares of a run, there is nothing worth doing."""

Reports = Mapping[int, Profiled]
"""The profiles of one attempt, by rank."""
_Key = tuple[str, str]
"""A cost's place and kind."""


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
    """Add up the costs of all attempts, and give them as findings, the costliest first."""
    whole = 0.0
    steps = 0
    totals: dict[_Key, Cost] = {}
    for reports in filter(None, attempts):
        reports = _without_prompts(reports)
        means = _mean_costs(reports)
        # A slow rank's line has that rank's own seconds, which may be more than the ranks' mean.
        mean_seconds = statistics.fmean(report.seconds for report in reports.values())
        whole += max(mean_seconds, sum(cost.seconds for cost in means))
        steps += max(report.steps for report in reports.values())
        for cost in means:
            key = cost.where, cost.kind
            total = totals.get(key, replace(cost, seconds=0, count=0))
            seconds = total.seconds + cost.seconds
            totals[key] = replace(total, seconds=seconds, count=total.count + cost.count)
    costs = sorted(totals.values(), key=lambda cost: -cost.seconds)
    return [_finding(cost, cost.seconds / (whole or 1), steps) for cost in costs]


def main_avoidable(profile: Sequence[Finding]) -> tuple[Finding, float] | None:
    """Find the avoidable cause with the largest share. Give its costliest line, and that share."""
    by_cause: dict[str, list[Finding]] = {}
    for finding in profile:
        if finding.fix:
            cause = Kind.RECOMPILE if finding.kind in _RECOMPILES else finding.kind
            by_cause.setdefault(cause, []).append(finding)
    causes = [(same[0], sum(finding.share for finding in same)) for same in by_cause.values()]
    return max(causes, key=lambda cause: cause[1], default=None)


def _without_prompts(reports: Reports) -> Reports:
    """Take out the time that each rank spent waiting for another, which was at a prompt."""
    longest = max((report.prompt_seconds for report in reports.values()), default=0)
    shortened = {}
    for rank, report in reports.items():
        seconds = min(longest - report.prompt_seconds, _waited(report.costs))
        costs = _with_less_waiting(report.costs, seconds)
        shortened[rank] = replace(report, seconds=report.seconds - seconds, costs=costs)
    return shortened


def _with_less_waiting(costs: Iterable[Cost], seconds: float) -> list[Cost]:
    """Take these seconds from the waits, the longest first."""
    shortened = []
    for cost in sorted(costs, key=lambda cost: -cost.seconds):
        taken = min(seconds, cost.seconds) if cost.kind in _WAITS else 0
        seconds -= taken
        shortened.append(replace(cost, seconds=cost.seconds - taken))
    return shortened


def _mean_costs(reports: Reports) -> list[Cost]:
    by_key: dict[_Key, dict[int, Cost]] = {}
    for rank, report in reports.items():
        for cost in report.costs:
            by_key.setdefault((cost.where, cost.kind), {})[rank] = cost
    means = {}
    for key, by_rank in by_key.items():
        costs = list(by_rank.values())
        seconds = sum(cost.seconds for cost in costs) / len(reports)
        means[key] = replace(costs[0], seconds=seconds, count=max(cost.count for cost in costs))
    excess = 0.0
    if slow := _slow_rank(reports, by_key):
        slow_key, slow_cost = slow
        excess = slow_cost.seconds - means[slow_key].seconds
        means[slow_key] = slow_cost
    # The others' waiting for a slow rank is the same time, seen from their side.
    return _with_less_waiting(means.values(), excess)


def _waited(costs: Iterable[Cost]) -> float:
    return sum(cost.seconds for cost in costs if cost.kind in _WAITS)


def _slow_rank(reports: Reports, by_key: dict[_Key, dict[int, Cost]]) -> tuple[_Key, Cost] | None:
    """Find the line of the rank that waits least, if it explains most of the others' waiting."""
    waits = {rank: _waited(report.costs) for rank, report in reports.items()}
    slowest = min(waits, key=waits.__getitem__)
    others = [rank for rank in waits if rank != slowest]
    if not others:
        return None
    gap = statistics.median(waits[rank] for rank in others) - waits[slowest]
    excess = {}
    for key, by_rank in by_key.items():
        if slowest in by_rank and by_rank[slowest].kind not in (*_WAITS, Kind.COMPILE):
            usual = (by_rank[rank].seconds if rank in by_rank else 0 for rank in others)
            excess[key] = by_rank[slowest].seconds - statistics.median(usual)
    is_slight = gap < reports[slowest].seconds * _SLIGHT[Kind.SLOW_RANK]
    if is_slight or not excess or max(excess.values()) < gap / 2:
        return None
    key = max(excess, key=excess.__getitem__)
    cost = by_key[key][slowest]
    doing = "is in this line" if cost.kind in PLAIN else f"has this: {_cause(cost, 0)}"
    detail = f"the others wait for rank {slowest}, which {doing}"
    return key, replace(cost, kind=Kind.SLOW_RANK.value, detail=detail)


def _finding(cost: Cost, share: float, steps: int) -> Finding:
    # With no steps, a read is what runs the graph at all. A rare one costs little.
    is_needed = cost.kind == Kind.READ and (steps < 3 or cost.count < steps / 4)
    is_wait = cost.kind in (Kind.INPUT, Kind.HOST, Kind.SLOW_RANK)
    is_slight = share < _SLIGHT.get(cost.kind, 0) or (is_wait and cost.seconds < _BRIEF_SECONDS)
    fix = "" if is_slight or is_needed else fix_for(cost.kind, is_trainers=cost.is_trainers)
    cause = _cause(cost, 0 if is_needed else steps)
    return Finding(cost.where, cost.code, cost.seconds, share, cost.kind, cause, fix)


def _cause(cost: Cost, steps: int) -> str:
    # A compilation is counted when it ends, so one that was cut short has no count.
    times = "once" if cost.count <= 1 else f"{cost.count:,} times"
    if cost.kind in _RECOMPILES:
        return phrases.joined(": ", f"compiling again, {times}", cost.detail)
    if cost.kind == Kind.READ and steps:
        rate = f"{cost.count / steps:.2g}"
        often = "once" if rate == "1" else f"{rate} times"
        return f"reading a value cuts the step's graph, {often} a step"
    causes: dict[str, str] = {
        Kind.COMPILE: f"compiling, {times}",
        Kind.READ: f"computing a value that is read, {times}",
        Kind.INPUT: phrases.joined(", which is at ", "waiting for input", cost.detail),
        Kind.FALLBACK: f"{cost.detail} falls back to the CPU",
        Kind.SLOW_RANK: cost.detail,
        Kind.PYTHON: cost.detail,
        Kind.HOST: "work on the host, while the device waits",
    }
    return causes.get(cost.kind) or PARTS.get(cost.kind, cost.kind)
