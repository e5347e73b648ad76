"""The card's tables: a row for each rank, and one for each item of --each."""

import collections
import itertools
import re
import time
from collections.abc import Iterable, Mapping, Sequence

from xla_magic import phrases
from xla_magic.protocol.events import Health
from xla_magic.store.run import AT_WORK, Attempt, Rank, Run
from xla_magic.views import markup, readings, scores
from xla_magic.views.markup import div, escape, span, tag

Columns = list[tuple[str, list[str]]]
"""Each column's heading and cells, as HTML."""
_WEEK = 7 * 24 * 3600
_MOST_METRICS = 4
_BAR = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*/.*\]$|━{5}")


def ranks(run: Run, key: str, *, is_live: bool) -> str:
    active = run.active_ranks
    if not active or (run.items and run.world_size == 1):
        return ""  # An item's own row says it all.
    shown = readings.notable(active)
    slow = readings.stragglers(active)
    marks = dict.fromkeys(slow, " " + span("slow", "slow"))
    heading = phrases.joined(": ", escape(run.current.label), "Rank")
    columns = [
        (heading, [f"<b>{rank.number}</b>" for rank in shown]),
        ("Host", [escape(rank.host) for rank in shown]),
        ("State", [_state(rank.state, is_live) + marks.get(rank.number, "") for rank in shown]),
        ("Progress", [_progress(rank, is_live) for rank in shown]),
        *(_numbers([readings.latest(rank) for rank in shown]) or _postfixes(shown)),
        ("Compiles", [_compiles(rank.pulse.health) for rank in shown]),
        ("Device memory", [_device_memory(rank.pulse.health) for rank in shown]),
        (
            "Memory",
            [phrases.size(rank.pulse.memory) if rank.pulse.memory else "" for rank in shown],
        ),
        ("Last line", [_last_line(rank) for rank in shown]),
    ]
    tiles = _tiles(active, slow) if len(shown) < len(active) else ""
    return tiles + _table(columns, [rank.state for rank in shown], f"{key}-ranks")


def items(run: Run, key: str, *, is_live: bool) -> str:
    """Write the table of items. Of very many, it shows those around the current one."""
    latest = readings.latest_attempts(run)
    most = readings.MOST_ITEMS
    first = max(min(len(latest) - most // 2, len(run.items) - most), 0)
    shown = range(len(run.items))[first : first + most]
    rows = [_item_row(run, item, latest.get(item)) for item in shown]
    labels, states, times, leaders = zip(*rows, strict=True)
    numbers = [scores.of_item(run, latest[item]) if item in latest else {} for item in shown]
    columns = [
        ("Item", [f"<b>{escape(label)}</b>" for label in labels]),
        ("State", [_state(name, is_live) for name in states]),
        *(_numbers(numbers, scores.of(run)) or _postfixes(leaders)),
        ("Time", list(times)),
        ("Progress", [_progress(rank, is_live) if rank else "" for rank in leaders]),
        ("Last line", [_last_line(rank) if rank else " " for rank in leaders]),
    ]
    return _table(columns, [name.split()[0] for name in states], f"{key}-items")


def _item_row(run: Run, item: int, attempt: Attempt | None) -> tuple[str, str, str, Rank | None]:
    """Give an item's label, state and time, and the rank to show: one that failed, or the first."""
    if attempt:
        seconds = (attempt.ended or run.started + run.elapsed) - attempt.started
        leader = min(attempt.active, key=lambda rank: not rank.error, default=None)
        return attempt.name, attempt.state, phrases.duration(seconds), leader
    if item in run.earlier_items:
        return run.items[item], "done earlier", "", None
    is_over = run.ended is not None or run.is_stopping
    return run.items[item], "not run" if is_over else "queued", "", None


def _table(columns: Columns, states: list[str], key: str) -> str:
    """Write a row for each state. Empty columns are left out, and the last takes up the slack."""
    kept = [(name, cells) for name, cells in columns if any(cells)]
    rows = tag("tr", "row", "".join(tag("td", "title", f"{name} ") for name, _ in kept))
    for state, *cells, last in zip(states, *(cells for _, cells in kept), strict=True):
        row = "".join(tag("td", "cell", cell) for cell in cells) + tag("td", "cell last", last)
        rows += tag("tr", f"row is-{state}", row)
    return div("wide", tag("table", "table", rows), data_keep=key)


def _state(name: str, is_live: bool) -> str:
    if name not in AT_WORK:
        return markup.state(name)
    return markup.timely(markup.state(name) if is_live else "", span("faint", f"was {name}"))


def _compiles(health: Health) -> str:
    text = f"{health.compilations:,} in {phrases.duration(health.compile_seconds)}"
    return text if health.compilations else ""


def _device_memory(health: Health) -> str:
    sizes = health.device_memory, health.device_memory_limit
    return " of ".join(phrases.size(size) for size in sizes if size is not None)


def _tiles(active: Sequence[Rank], slow: set[int]) -> str:
    tiles = []
    for rank in active:
        glyph, colour = ("!", markup.AMBER) if rank.number in slow else markup.STATES[rank.state]
        style = f"background-color:{colour}33"
        title = escape(readings.row(rank)[:70])
        tiles.append(span("tile", f"{glyph}{rank.number}", style, title=title))
    counts = collections.Counter(rank.state for rank in active)
    counts["slow"] = len(slow)
    summary = " · ".join(f"{count} {name}" for name, count in counts.items() if count)
    return div("part", " ".join(tiles) + div("faint", summary))


def _progress(rank: Rank, is_live: bool) -> str:
    """Write a rank's bars on one line, so that its row keeps its height as inner ones close."""
    doing = span("faint", escape(readings.doing(rank))) if readings.doing(rank) else ""
    if not rank.pulse.bars:
        return phrases.joined(" ", readings.steps_text(rank), doing)
    bars = rank.pulse.bars
    outer = bars[0]
    figures = [escape(readings.bar_text(bar, with_rate=bar is bars[-1])) for bar in bars]
    seconds = readings.seconds_left(outer, rank)
    if seconds and is_live:
        figures[0] = markup.timely(f"{figures[0]} · {phrases.duration(seconds)} left", figures[0])
    elif 0 < seconds < _WEEK:  # Unlike the time left, the time of its end stays true.
        figures[0] += time.strftime(" · due %a %H:%M", time.localtime(time.time() + seconds))
    html = f" {span('faint', '&rsaquo;')} ".join(
        f"{escape(phrases.shortened(bar.label, 24))} {span('faint', text)}"
        for bar, text in zip(bars, figures, strict=True)
    )
    if outer.total:
        done = min(max(outer.done / outer.total, 0), 1)
        style = f"width:{done:.1%};background-color:{markup.tone(rank.state)}"
        html = span("track", span("fill", style=style)) + html
    return div("bar", phrases.joined(" ", html, doing))


def _numbers(values: Sequence[Mapping[str, float]], leading: Iterable[str] = ()) -> Columns:
    """Give a column for each of the first names, beginning with those in `leading`."""
    rows = [{name: readings.number(value) for name, value in row.items()} for row in values]
    names = list(dict.fromkeys(itertools.chain(leading, *rows)))
    first = names[:_MOST_METRICS]
    columns = []
    for name, short in zip(first, phrases.told_apart(first, 24), strict=True):
        heading = span("", escape(short), title=escape(name[:200]))
        columns.append((heading, [row.get(name, "") for row in rows]))
    if rest := names[_MOST_METRICS:]:
        cells = []
        for row in rows:
            others = ", ".join(f"{name[:60]} {row[name]}" for name in rest[:12] if name in row)
            cells.append(span("faint", "…", title=escape(others)))
        columns.append((f"{len(rest):,} more", cells))
    return columns


def _postfixes(shown: Sequence[Rank | None]) -> Columns:
    return [("Metrics", [_postfix(rank) if rank else "" for rank in shown])]


def _postfix(rank: Rank) -> str:
    innermost = next((bar.postfix for bar in reversed(rank.pulse.bars) if bar.postfix), "")
    return escape(phrases.shortened(innermost, 48))


def _last_line(rank: Rank) -> str:
    texts = [line.text.strip() for line in rank.screen.lines[-20:]]
    if rank.pulse.bars:  # A finished bar leaves a line in the log, which the row shows already.
        texts = [text for text in texts if not _BAR.search(text)]
    last = next(filter(None, reversed(texts)), " ")
    return escape(phrases.shortened(last, 160))
