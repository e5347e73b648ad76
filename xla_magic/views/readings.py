"""What every view says about a run and its ranks, as plain values."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from xla_magic import phrases
from xla_magic.protocol.events import Bar, RankState
from xla_magic.store.curves import AXES
from xla_magic.store.run import Attempt, Rank, Run

MOST_ITEMS = 40
"""How many items, or attempts, a card shows."""
_MOST_ROWS = 8


def title(run: Run) -> str:
    if not run.world_size:
        return f"Run {run.id}"
    active = run.active_ranks
    ranks = phrases.count(run.world_size, "rank")
    if 0 < len(active) < run.world_size:
        ranks = f"{phrases.ranks(rank.number for rank in active)} of {run.world_size}"
    if "data parallel on" in run.hardware:
        ranks = ""  # What counts is its devices, which `hardware` names.
    items = phrases.count(len(run.items), "item") if run.items else ""
    return phrases.joined(" on ", phrases.joined(" of ", items, ranks), run.hardware)


def state(run: Run) -> str:
    """Give `run.state`, or "stopping" or "paused" for a live run that is so."""
    if run.ended is None and run.is_stopping:
        return "stopping"
    is_paused = any(rank.state == RankState.PAUSED for rank in run.ranks)
    return "paused" if is_paused and run.ended is None else run.state


def row(rank: Rank) -> str:
    """Describe a rank in one line: its state, its progress, its metrics and its error."""
    bars = [f"{bar.label} {bar_text(bar, seconds_left(bar, rank))}" for bar in rank.pulse.bars]
    values = [
        f"{phrases.shortened(name, 60)} {number(value)}" for name, value in latest(rank).items()
    ]
    parts = [rank.state, *(bars or [steps_text(rank)]), doing(rank), *first(values, 6), rank.error]
    return ", ".join(part.strip() for part in parts if part)


def first(texts: list[str], most: int) -> list[str]:
    """Give the first texts, and then the count of any others."""
    return texts if len(texts) <= most else [*texts[:most], f"{len(texts) - most:,} more"]


def doing(rank: Rank) -> str:
    return rank.pulse.doing if rank.state == RankState.RUNNING else ""


def by_item(attempts: Iterable[Attempt]) -> list[Attempt]:
    """Put attempts in the order of their items, in which --resume does not run them."""
    return sorted(attempts, key=lambda attempt: attempt.item)


def latest_attempts(run: Run) -> dict[int, Attempt]:
    """Give the latest attempt at each item."""
    return {attempt.item: attempt for attempt in by_item(run.attempts)}


def recent_attempts(run: Run) -> list[Attempt]:
    """Give the attempts that a card names: the last ones, and the current one in any case."""
    attempts = run.attempts[-MOST_ITEMS:]
    if attempts and run.current not in attempts:
        attempts[0] = run.current
    return by_item(attempts)


def left_out(path: Path) -> str:
    return f"Some text is left out. All of it is in {phrases.nearby(str(path))}"


def number(value: float) -> str:
    is_whole = math.isfinite(value) and value == int(value) and abs(value) < 1e9
    return f"{value:,.0f}" if is_whole else f"{value:.4g}"


def bar_text(bar: Bar, seconds: float = 0, *, with_rate: bool = True) -> str:
    """Write a bar's figures, as in "5/9 · 2.0 it/s · 2.0 s left". `seconds` are those left."""
    parts = [f"{number(bar.done)}/{number(bar.total)}" if bar.total else number(bar.done)]
    if bar.rate and with_rate:
        rate = max(bar.rate, 1 / bar.rate)
        unit = f"s/{bar.unit}" if bar.rate < 1 else f"{bar.unit}/s"
        parts.append(f"{rate:,.0f} {unit}" if rate >= 100 else f"{rate:.1f} {unit}")
    if seconds:
        parts.append(f"{phrases.duration(seconds)} left")
    return " · ".join(parts)


def seconds_left(bar: Bar, rank: Rank) -> float:
    if rank.state == RankState.RUNNING and bar.rate and bar.total:
        return max(bar.total - bar.done, 0) / bar.rate
    return 0


def steps_text(rank: Rank) -> str:
    return phrases.count(rank.pulse.health.steps, "step") if rank.pulse.health.steps else ""


def latest(rank: Rank) -> dict[str, float]:
    """Give the last value of each of a rank's metrics."""
    series = rank.points.series
    return {name: series[name][-1] for name in series if series[name] and name not in AXES}


def fallbacks(ranks: Sequence[Rank]) -> str:
    operations = sorted({name for rank in ranks for name in rank.pulse.health.fallbacks})
    where = phrases.ranks(rank.number for rank in ranks if rank.pulse.health.fallbacks)
    names = phrases.shortened(", ".join(operations), 200)
    return f"Fell back to the CPU on {where}: {names}" if operations else ""


def stragglers(ranks: Sequence[Rank]) -> set[int]:
    """Find the running ranks that are well behind the typical one, or that most others await."""
    running = [rank for rank in ranks if rank.state == RankState.RUNNING]
    if 2 * sum(rank.state == RankState.WAITING for rank in ranks) > len(ranks):
        return {rank.number for rank in running}
    paces = {rank.number: float(rank.pulse.health.steps) for rank in ranks}
    if not ranks or statistics.median_high(paces.values()) < 10:
        rates = {rank.number: rank.pulse.bars[-1].rate for rank in ranks if rank.pulse.bars}
        paces = {number: rate for number, rate in rates.items() if rate}
    typical = statistics.median_high(paces.values()) if paces else 0
    return {rank.number for rank in running if paces.get(rank.number, typical) < 0.7 * typical}


def notable(ranks: Sequence[Rank]) -> list[Rank]:
    """Choose the ranks that get a row. Of many, those are the first and the ones in trouble."""
    if len(ranks) <= 2 * _MOST_ROWS:
        return list(ranks)
    slow = stragglers(ranks)
    troubled = [rank for rank in ranks if rank.state == RankState.FAILED or rank.number in slow]
    troubled.sort(key=lambda rank: rank.state != RankState.FAILED)
    return sorted({ranks[0], *troubled[: _MOST_ROWS - 1]}, key=lambda rank: rank.number)
