"""What every view says about a run and its ranks, as plain values."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.events import Bar, RankState
from xla_magic.store.curves import AXES
from xla_magic.store.run import Attempt, Rank, Run

GLYPHS = {
    "starting": "◌",
    "running": "▶\N{VARIATION SELECTOR-15}",
    "waiting": "‖",
    "paused": "‖",
    "stopping": "■",
    "done": "✓",
    "succeeded": "✓",
    "failed": "✕",
    "stopped": "■",
    "queued": "·",
}


def title(run: Run) -> str:
    if not run.world_size:
        return f"Run {run.id}"
    active = run.current.active if run.attempts else run.ranks
    ranks = phrases.count(run.world_size, "rank")
    if 0 < len(active) < run.world_size:
        ranks = f"{phrases.ranks(rank.number for rank in active)} of {run.world_size}"
    return f"{ranks} on {run.hardware}"


def state(run: Run) -> str:
    """Says more than `run.state` about a run that is not over."""
    if run.ended is None and run.is_stopping:
        return "stopping"
    is_paused = any(rank.state == RankState.PAUSED for rank in run.ranks)
    return "paused" if is_paused and run.ended is None else run.state


def row(rank: Rank) -> str:
    is_running = rank.state == RankState.RUNNING
    bars = [f"{bar.label} {bar_text(bar, is_running=is_running)}" for bar in rank.pulse.bars]
    values = [f"{phrases.shortened(name, 60)} {value}" for name, value in latest(rank)]
    values[6:] = [f"{len(values) - 6:,} more"] * (len(values) > 6)
    doing = rank.pulse.doing * is_running
    parts = [rank.state, *(bars or [steps_text(rank)]), doing, *values, rank.error]
    return ", ".join(part.strip() for part in parts if part)


def charted(run: Run) -> list[tuple[str, Attempt]]:
    """The latest attempt at each item, with the item's label."""
    by_item = {attempt.item: attempt for attempt in run.attempts}
    return [(run.items[item] if run.items else "", by_item[item]) for item in sorted(by_item)]


def spreads(run: Run) -> dict[str, str]:
    """The mean and the standard deviation of each number that the items have returned."""
    columns: dict[str, list[float]] = {}
    for numbers in run.returned.values():
        for name, value in numbers.items():
            columns.setdefault(name, []).append(value)
    return {
        name: f"{number(statistics.mean(own))} ± {statistics.stdev(own):.2g}"
        if math.isfinite(sum(own))
        else "nan"
        for name, own in list(columns.items())[:6]
        if len(own) > 1
    }


def device_text(rank: Rank) -> str:
    health = rank.pulse.health
    sizes = [own for own in (health.device_memory, health.device_memory_limit) if own is not None]
    return " of ".join(map(phrases.size, sizes))


def attempt_name(run: Run, attempt: Attempt) -> str:
    item = [run.items[attempt.item]] if run.items else []
    return ", ".join(item + [f"attempt {attempt.number}"] * (attempt.number > 1))


def number(value: float) -> str:
    is_whole = math.isfinite(value) and value == int(value) and abs(value) < 1e9
    return f"{value:,.0f}" if is_whole else f"{value:.4g}"


def fraction(bar: Bar) -> float | None:
    return min(max(bar.done / bar.total, 0), 1) if bar.total else None


def bar_text(bar: Bar, *, is_running: bool) -> str:
    parts = [f"{number(bar.done)}/{number(bar.total)}" if bar.total else number(bar.done)]
    if bar.rate:
        is_slow = bar.rate < 1
        rate = 1 / bar.rate if is_slow else bar.rate
        unit = f"s/{bar.unit}" if is_slow else f"{bar.unit}/s"
        parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} {unit}")
        if is_running and bar.total and bar.done < bar.total:
            parts.append(f"{phrases.duration((bar.total - bar.done) / bar.rate)} left")
    return " · ".join(parts)


def steps_text(rank: Rank) -> str:
    return phrases.count(rank.pulse.health.steps, "step") if rank.pulse.health.steps else ""


def latest(rank: Rank) -> list[tuple[str, str]]:
    return [
        (name, number(values[-1]))
        for name, values in rank.points.series.items()
        if values and name not in AXES
    ]


def health_text(rank: Rank) -> str:
    health = rank.pulse.health
    if not health.compilations:
        return ""
    return f"{health.compilations:,} in {phrases.duration(health.compile_seconds)}"


def fallbacks(ranks: Sequence[Rank]) -> str:
    operations = sorted({name for rank in ranks for name in rank.pulse.health.fallbacks})
    where = phrases.ranks(rank.number for rank in ranks if rank.pulse.health.fallbacks)
    names = phrases.shortened(", ".join(operations), 200)
    return f"Fell back to the CPU on {where}: {names}" if operations else ""


def stragglers(ranks: Sequence[Rank]) -> set[int]:
    """The running ranks that are well behind the typical one, or that most others wait for."""
    running = [rank for rank in ranks if rank.state == RankState.RUNNING]
    if 2 * sum(rank.state == RankState.WAITING for rank in ranks) > len(ranks):
        return {rank.number for rank in running}
    paces = {rank.number: float(rank.pulse.health.steps) for rank in ranks}
    if not ranks or statistics.median_high(paces.values()) < 10:
        rates = {rank.number: rank.pulse.bars[-1].rate for rank in ranks if rank.pulse.bars}
        paces = {number: rate for number, rate in rates.items() if rate}
    typical = statistics.median_high(paces.values()) if paces else 0
    return {rank.number for rank in running if paces.get(rank.number, typical) < 0.7 * typical}


def notable(ranks: Sequence[Rank], most: int) -> list[Rank]:
    """The ranks that get a row when there are too many: those in trouble, and the first."""
    if len(ranks) <= 2 * most:
        return list(ranks)
    slow = stragglers(ranks)
    by_trouble = sorted(
        ranks,
        key=lambda rank: (
            rank is not ranks[0],
            rank.state != RankState.FAILED,
            rank.number not in slow,
        ),
    )
    chosen = [rank for rank in by_trouble if rank.state == RankState.FAILED or rank.number in slow]
    return sorted({ranks[0], *chosen[: most - 1]}, key=lambda rank: rank.number)
