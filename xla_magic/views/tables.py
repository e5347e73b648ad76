"""The card's tables: a row for each rank, and one for each item of --each."""

from __future__ import annotations

import re
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.events import Bar, RankState, RunState
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import readings, styles
from xla_magic.views.markup import escape
from xla_magic.views.styles import div, span

_ROWS, _MOST_ITEMS, _MOST_METRICS = 8, 40, 4
_BAR = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*/.*\]$|━{5}")
Columns = list[tuple[str, list[str]]]


def state(name: str, word: str = "") -> str:
    glyph = span("", readings.GLYPHS.get(name, "·"), f"color:{styles.TONES.get(name, styles.GREY)}")
    return f"{glyph} {word or name}"


def ranks(run: Run, key: str) -> str:
    every = run.current.active if run.attempts else []
    shown, slow = readings.notable(every, _ROWS), readings.stragglers(every)
    behind = " " + span("slow", "slow")
    item = f"{escape(run.items[run.current.item])}: " if run.items and every else ""
    columns = [
        (f"{item}Rank", [f"<b>{rank.number}</b>" for rank in shown]),
        ("Host", [escape(rank.host) for rank in shown]),
        ("State", [state(rank.state) + behind * (rank.number in slow) for rank in shown]),
        ("Progress", [_progress(rank) for rank in shown]),
        *_metrics(shown),
        ("Compiles", [readings.health_text(rank) for rank in shown]),
        ("Device memory", [readings.device_text(rank) for rank in shown]),
        ("Memory", [phrases.size(rank.pulse.memory) * bool(rank.pulse.memory) for rank in shown]),
        ("Last line", [_last_line(rank) for rank in shown]),
    ]
    tiles = _tiles(every, slow) if len(every) > 2 * _ROWS else ""

    rows = styles.table(columns, [rank.state for rank in shown], f"{key}-ranks")
    return tiles + rows


def items(run: Run, key: str) -> str:
    latest: dict[int, Attempt] = {attempt.item: attempt for attempt in run.attempts}
    first = max(min(len(latest) - _MOST_ITEMS // 2, len(run.items) - _MOST_ITEMS), 0)
    numbers = range(len(run.items))[first : first + _MOST_ITEMS]
    attempts = [latest.get(item) for item in numbers]
    to_come = "not run" if run.ended is not None or run.is_stopping else "queued"
    states = [
        own.state if own else "done earlier" if item < run.first_item else to_come
        for item, own in zip(numbers, attempts, strict=True)
    ]
    spreads, now = readings.spreads(run), run.started + run.elapsed
    names = list(dict.fromkeys(name for own in run.returned.values() for name in own))[:6]
    labels = (
        readings.attempt_name(run, own) if own else run.items[item]
        for item, own in zip(numbers, attempts, strict=True)
    )
    leaders = [_leader(own) for own in attempts]
    columns = [
        ("Item", [f"<b>{escape(label)}</b>" for label in labels]),
        ("State", [state(own) for own in states]),
        ("Time", [phrases.duration((o.ended or now) - o.started) if o else "" for o in attempts]),
        *((f"<b>{escape(name)}</b>", [_returned(run, n, name) for n in numbers]) for name in names),
        *((f"last {name}", cells) for name, cells in _metrics(leaders)),
        ("Last line", [_last_line(rank) if rank else " " for rank in leaders]),
    ]
    means = " · ".join(f"{escape(name)} <b>{text}</b>" for name, text in spreads.items())
    done = sum(own.state == RunState.SUCCEEDED for own in run.attempts)
    summary = div("part", f"Mean ± standard deviation of {done} items: {means}") if means else ""
    return styles.table(columns, [own.split()[0] for own in states], f"{key}-items") + summary


def _leader(attempt: Attempt | None) -> Rank | None:
    return (
        min(attempt.active, key=lambda rank: not rank.error) if attempt and attempt.active else None
    )


def _returned(run: Run, item: int, name: str) -> str:
    value = run.returned.get(item, {}).get(name)
    return "" if value is None else readings.number(value)


def _tiles(every: Sequence[Rank], slow: set[int]) -> str:
    tiles = []
    for rank in every:
        is_slow = rank.number in slow
        tone = styles.TONES.get("late" if is_slow else rank.state, styles.GREY)
        title = f'title="{escape(readings.row(rank)[:70])}"'
        text = f"{'!' if is_slow else readings.GLYPHS[rank.state]}{rank.number}"
        tiles.append(span("tile", text, f"background-color:{tone}33", title))
    states = [rank.state for rank in every]
    counts = [f"{states.count(own)} {own}" for own in dict.fromkeys(states)]
    summary = " · ".join(counts + [f"{len(slow)} slow"] * bool(slow))
    return div("part", " ".join(tiles) + div("faint", summary))


def _progress(rank: Rank) -> str:
    bars = "".join(_bar(bar, rank.state) for bar in rank.pulse.bars)
    doing = span("faint", escape(rank.pulse.doing)) if rank.state == RankState.RUNNING else ""
    return (bars or readings.steps_text(rank)) + f" {doing}" * bool(rank.pulse.doing)


def _bar(bar: Bar, rank_state: str) -> str:
    done, tone = readings.fraction(bar), styles.TONES.get(rank_state, styles.GREY)
    fill = span("fill", style=f"width:{done or 0:.1%};background-color:{tone}")
    figures = escape(readings.bar_text(bar, is_running=rank_state == RankState.RUNNING))
    label = escape(phrases.shortened(bar.label, 24))
    return div("bar", f"{span('track', fill) * (done is not None)}{label} {span('faint', figures)}")


def _metrics(shown: Sequence[Rank | None]) -> Columns:
    """A column for each of the first metrics, or else one for the bars' own notes."""
    values = [dict(readings.latest(rank)) if rank else {} for rank in shown]
    names = list(dict.fromkeys(name for own in values for name in own))
    first, rest = names[:_MOST_METRICS], names[_MOST_METRICS:]
    columns = [
        (
            span("", escape(short), attributes=f'title="{escape(name[:200])}"'),
            [own.get(name, "") for own in values],
        )
        for name, short in zip(first, phrases.told_apart(first, 24), strict=True)
    ]
    if rest:
        others = (", ".join(f"{n[:60]} {own[n]}" for n in rest[:12] if n in own) for own in values)
        cells = [span("faint", "…", attributes=f'title="{escape(own)}"') for own in others]
        columns.append((f"{len(rest):,} more", cells))
    bars = [rank.pulse.bars if rank else [] for rank in shown]
    notes = [next((bar.postfix for bar in reversed(own) if bar.postfix), "") for own in bars]
    return columns or [("Metrics", [escape(phrases.shortened(note, 48)) for note in notes])]


def _last_line(rank: Rank) -> str:
    """A finished bar leaves a line in the log, which the row shows already."""
    texts = (line.text.strip() for line in reversed(rank.screen.lines[-20:]))
    last = next((own for own in texts if own and not (rank.pulse.bars and _BAR.search(own))), "")
    return escape(phrases.shortened(rank.error or last, 160)) or " "
