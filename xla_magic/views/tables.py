"""The card's tables: a row for each rank, and one for each item of --each."""

import collections
import itertools
import re
import time
from collections.abc import Iterable, Mapping, Sequence

from xla_magic import phrases
from xla_magic.store.run import AT_WORK, Rank, Run
from xla_magic.views import markup, readings, scores
from xla_magic.views.markup import div, escape, span, tag

Cells = dict[str, str]
"""A row's cells by their headings, both as HTML."""
_WEEK = 7 * 24 * 3600
_MOST_METRICS = 4
_BAR = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*/.*\]$|━{5}")


def ranks(run: Run, key: str, *, is_live: bool) -> str:
    active = run.active_ranks
    if not active or (run.items and run.world_size == 1):
        return ""  # An item's own row says it all.
    shown = readings.notable(active)
    slow = readings.stragglers(active)
    numbers = _numbers([readings.latest(rank) for rank in shown])
    rows = []
    for rank, own_numbers in zip(shown, numbers, strict=True):
        health = rank.pulse.health
        compiles = f"{health.compilations:,} in {phrases.duration(health.compile_seconds)}"
        on_device = health.device_memory, health.device_memory_limit
        mark = " " + span("slow", "slow") if rank.number in slow else ""
        cells = {
            phrases.joined(": ", escape(run.current.label), "Rank"): f"<b>{rank.number}</b>",
            "Host": escape(rank.host),
            "State": _state(rank.state, is_live) + mark,
            "Progress": _progress(rank, is_live),
            **(own_numbers or _postfix(rank)),
            "Compiles": compiles if health.compilations else "",
            "Device memory": " of ".join(phrases.size(n) for n in on_device if n is not None),
            "Memory": phrases.size(rank.pulse.memory) if rank.pulse.memory else "",
            "Last line": _last_line(rank),
        }
        rows.append((rank.state, cells))
    tiles = _tiles(active, slow) if len(shown) < len(active) else ""
    return tiles + _table(rows, f"{key}-ranks")


def items(run: Run, key: str, *, is_live: bool) -> str:
    """Write the table of items. Of very many, it shows those around the current one."""
    latest = readings.latest_attempts(run)
    most = readings.MOST_ITEMS
    first = max(min(len(latest) - most // 2, len(run.items) - most), 0)
    shown = range(len(run.items))[first : first + most]
    scored = [scores.of_item(run, latest[item]) if item in latest else {} for item in shown]
    rows = []
    for item, numbers in zip(shown, _numbers(scored, scores.of(run)), strict=True):
        state = "not run" if run.ended is not None or run.is_stopping else "queued"
        if item in run.earlier_items:
            state = "done earlier"
        label = run.items[item]
        details = {**numbers, "Last line": " "}
        if attempt := latest.get(item):
            state = attempt.state
            label = attempt.name
            leader = min(attempt.active or attempt.ranks, key=lambda rank: not rank.error)
            seconds = (attempt.ended or run.started + run.elapsed) - attempt.started
            details = {
                **(numbers or _postfix(leader)),
                "Time": phrases.duration(seconds),
                "Progress": _progress(leader, is_live),
                "Last line": _last_line(leader),
            }
        cells = {"Item": f"<b>{escape(label)}</b>", "State": _state(state, is_live), **details}
        rows.append((state.split()[0], cells))
    return _table(rows, f"{key}-items")


def _table(rows: list[tuple[str, Cells]], key: str) -> str:
    """Each row has a state. Empty columns are left out, and the last takes up the slack."""
    fullest = max((cells for _, cells in rows), key=len)
    *names, last = (name for name in fullest if any(cells.get(name) for _, cells in rows))
    html = tag("tr", "row", "".join(tag("td", "title", f"{name} ") for name in [*names, last]))
    for state, cells in rows:
        row = "".join(tag("td", "cell", cells.get(name, "")) for name in names)
        html += tag("tr", f"row is-{state}", row + tag("td", "cell last", cells[last]))
    return div("wide", tag("table", "table", html), data_keep=key)


def _state(name: str, is_live: bool) -> str:
    if name not in AT_WORK:
        return markup.state(name)
    return markup.timely(markup.state(name) if is_live else "", span("faint", f"was {name}"))


def _tiles(active: Sequence[Rank], slow: set[int]) -> str:
    tiles = []
    for rank in active:
        glyph, colour = markup.STATES["slow" if rank.number in slow else rank.state]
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


def _numbers(values: Sequence[Mapping[str, float]], leading: Iterable[str] = ()) -> list[Cells]:
    """Give each row a cell for each of the first names, beginning with those in `leading`."""
    names = list(dict.fromkeys(itertools.chain(leading, *values)))
    first = names[:_MOST_METRICS]
    headings = {}
    for name, short in zip(first, phrases.told_apart(first, 24), strict=True):
        headings[name] = span("", escape(short), title=escape(name[:200]))
    rows = []
    for numbers in values:
        texts = {name: readings.number(value) for name, value in numbers.items()}
        cells = {heading: texts.get(name, "") for name, heading in headings.items()}
        if rest := names[_MOST_METRICS:]:
            others = ", ".join(f"{name[:60]} {texts[name]}" for name in rest[:12] if name in texts)
            cells[f"{len(rest):,} more"] = span("faint", "…", title=escape(others))
        rows.append(cells)
    return rows


def _postfix(rank: Rank) -> Cells:
    innermost = next((bar.postfix for bar in reversed(rank.pulse.bars) if bar.postfix), "")
    return {"Metrics": escape(phrases.shortened(innermost, 48))}


def _last_line(rank: Rank) -> str:
    texts = [line.text.strip() for line in rank.screen.lines[-20:]]
    if rank.pulse.bars:  # A finished bar leaves a line in the log, which the row shows already.
        texts = [text for text in texts if not _BAR.search(text)]
    last = next(filter(None, reversed(texts)), " ")
    return escape(phrases.shortened(last, 160))
