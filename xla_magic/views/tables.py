"""The card's tables: a row for each rank, and one for each item of --each."""

import collections
import re
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.events import RunState
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import markup, readings
from xla_magic.views.markup import Columns, div, escape, span

_ROWS = 8
_MOST_METRICS = 4
_BAR = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*/.*\]$|━{5}")


def state(name: str, word: str = "") -> str:
    glyph = span("", readings.GLYPHS.get(name, "·"), f"color:{markup.tone(name)}")
    return f"{glyph} {word or name}"


def ranks(run: Run, key: str) -> str:
    active = readings.active_ranks(run)
    shown = readings.notable(active, _ROWS)
    slow = readings.stragglers(active)
    marks = dict.fromkeys(slow, " " + span("slow", "slow"))
    item = readings.item_label(run, run.current) if active else ""
    columns = [
        (phrases.joined(": ", escape(item), "Rank"), [f"<b>{rank.number}</b>" for rank in shown]),
        ("Host", [escape(rank.host) for rank in shown]),
        ("State", [state(rank.state) + marks.get(rank.number, "") for rank in shown]),
        ("Progress", [_progress(rank) for rank in shown]),
        *_metrics(shown),
        ("Compiles", [readings.health_text(rank) for rank in shown]),
        ("Device memory", [readings.device_text(rank) for rank in shown]),
        ("Memory", [readings.memory_text(rank) for rank in shown]),
        ("Last line", [_last_line(rank) for rank in shown]),
    ]
    tiles = _tiles(active, slow) if len(shown) < len(active) else ""
    return tiles + markup.table(columns, [rank.state for rank in shown], f"{key}-ranks")


def items(run: Run, key: str) -> str:
    """Write the table of items. Of very many, it shows those around the current one."""
    latest = readings.latest_attempts(run)
    most = readings.MOST_ITEMS
    first = max(min(len(latest) - most // 2, len(run.items) - most), 0)
    shown = range(len(run.items))[first : first + most]
    rows = [_item_row(run, item, latest.get(item)) for item in shown]
    labels, states, times, leaders = zip(*rows, strict=True)
    columns = [
        ("Item", [f"<b>{escape(label)}</b>" for label in labels]),
        ("State", [state(name) for name in states]),
        ("Time", list(times)),
    ]
    for name in readings.returned(run):
        columns.append((f"<b>{escape(name)}</b>", [_returned(run, item, name) for item in shown]))
    columns += [(f"last {name}", cells) for name, cells in _metrics(leaders)]
    columns.append(("Last line", [_last_line(rank) if rank else " " for rank in leaders]))
    spreads = readings.spreads(run)
    means = " · ".join(f"{escape(name)} <b>{text}</b>" for name, text in spreads.items())
    done = sum(attempt.state == RunState.SUCCEEDED for attempt in run.attempts)
    summary = div("part", f"Mean ± standard deviation of {done} items: {means}") if means else ""
    return markup.table(columns, [name.split()[0] for name in states], f"{key}-items") + summary


def _item_row(run: Run, item: int, attempt: Attempt | None) -> tuple[str, str, str, Rank | None]:
    """Give an item's label, state and time, and the rank to show: one that failed, or the first."""
    if attempt:
        seconds = (attempt.ended or run.started + run.elapsed) - attempt.started
        leader = min(attempt.active, key=lambda rank: not rank.error, default=None)
        return readings.attempt_name(run, attempt), attempt.state, phrases.duration(seconds), leader
    if item in run.earlier_items:
        return run.items[item], "done earlier", "", None
    is_over = run.ended is not None or run.is_stopping
    return run.items[item], "not run" if is_over else "queued", "", None


def _returned(run: Run, item: int, name: str) -> str:
    value = run.returned.get(item, {}).get(name)
    return "" if value is None else readings.number(value)


def _tiles(active: Sequence[Rank], slow: set[int]) -> str:
    tiles = []
    for rank in active:
        is_slow = rank.number in slow
        style = f"background-color:{markup.AMBER if is_slow else markup.tone(rank.state)}33"
        text = f"{'!' if is_slow else readings.GLYPHS[rank.state]}{rank.number}"
        tiles.append(span("tile", text, style, title=escape(readings.row(rank)[:70])))
    counts = collections.Counter(rank.state for rank in active)
    counts["slow"] = len(slow)
    summary = " · ".join(f"{count} {name}" for name, count in counts.items() if count)
    return div("part", " ".join(tiles) + div("faint", summary))


def _progress(rank: Rank) -> str:
    html = ""
    for bar in rank.pulse.bars:
        track = ""
        if bar.total:
            done = min(max(bar.done / bar.total, 0), 1)
            style = f"width:{done:.1%};background-color:{markup.tone(rank.state)}"
            track = span("track", span("fill", style=style))
        figures = span("faint", escape(readings.bar_text(bar, rank)))
        html += div("bar", f"{track}{escape(phrases.shortened(bar.label, 24))} {figures}")
    html = html or readings.steps_text(rank)
    return f"{html} {span('faint', escape(readings.doing(rank)))}" if rank.pulse.doing else html


def _metrics(shown: Sequence[Rank | None]) -> Columns:
    """Give a column for each of the first metrics, or else one for the bars' postfixes."""
    rows = [readings.latest(rank) if rank else {} for rank in shown]
    names = list(dict.fromkeys(name for row in rows for name in row))
    if not names:
        return [("Metrics", [_postfix(rank) if rank else "" for rank in shown])]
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


def _postfix(rank: Rank) -> str:
    innermost = next((bar.postfix for bar in reversed(rank.pulse.bars) if bar.postfix), "")
    return escape(phrases.shortened(innermost, 48))


def _last_line(rank: Rank) -> str:
    texts = [line.text.strip() for line in rank.screen.lines[-20:]]
    if rank.pulse.bars:  # A finished bar leaves a line in the log, which the row shows already.
        texts = [text for text in texts if not _BAR.search(text)]
    last = next(filter(None, reversed(texts)), " ")
    return escape(phrases.shortened(rank.error or last, 160))
