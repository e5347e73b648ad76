"""The dashboard as HTML and as plain text. The same markup serves widgets and saved notebooks."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from importlib import resources

from xla_magic import phrases
from xla_magic.protocol.events import Bar, RankState
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import curves, logs, readings
from xla_magic.views.markup import escape

_ROWS = 8
_MOST_ITEM_ROWS = 40
_MOST_METRICS = 4
_BAR = re.compile(r"\[[\d:]+(<[\d:?]+)?, .*/.*\]$|━{5}")


@functools.cache
def style() -> str:
    css = resources.files(__package__).joinpath("dashboard.css").read_text(encoding="utf-8")
    return "<style>" + re.sub(r"/\*.*?\*/|\n\s*", "", css, flags=re.DOTALL) + "</style>"


def overview(run: Run, after: str = "") -> str:
    ranks = run.attempts[-1].active if run.attempts else []
    parts = [_header(run), _notices(run, ranks)]
    if run.items:
        parts.append(_items(run))
    if len(ranks) > 2 * _ROWS:
        parts.append(_tiles(ranks))
    parts += [_table(ranks), curves.charts(ranks), after]
    return f'<div class="xm xm-card tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def saved(run: Run, *, with_report: bool = False) -> dict[str, str]:
    """A MIME bundle that needs no kernel. A failing cell shows the report itself, as its error."""
    with run.lock:
        report = run.report * with_report
        box = f'<pre class="xm-log xm-report">{escape(report)}</pre>' if report else ""
        html = style() + overview(run, box + logs.folded(run))
        return {"text/html": html, "text/plain": "\n".join(filter(None, [text(run), report]))}


def text(run: Run) -> str:
    ranks = run.attempts[-1].active if run.attempts else []
    lines = [f"{readings.title(run)}: {run.state}, {phrases.duration(run.elapsed)}"]
    lines += [f"{notice.level.capitalize()}: {notice.text}" for notice in run.notices]
    for attempt in run.attempts[-_MOST_ITEM_ROWS:] if len(run.attempts) > 1 else ():
        lines.append(f"  {readings.attempt_name(run, attempt) or 'attempt 1'}: {attempt.state}")
    rows: dict[str, list[int]] = {}
    for rank in ranks:
        rows.setdefault(row_text(rank), []).append(rank.number)
    if list(rows) != ["done"]:
        lines += [f"  {phrases.ranks(same)}: {row}" for row, same in list(rows.items())[:16]]
    whole = "\n".join(filter(None, [*lines, run.status, *logs.as_text(ranks)]))
    return whole.encode(errors="replace").decode()


def row_text(rank: Rank) -> str:
    is_running = rank.state == RankState.RUNNING
    bars = [
        f"{bar.label} {readings.bar_text(bar, is_running=is_running)}" for bar in rank.pulse.bars
    ]
    values = [f"{name} {value}" for name, value in readings.latest(rank)[:6]]
    parts = [rank.state, *(bars or [readings.steps_text(rank)]), *values]
    return ", ".join(part.strip() for part in parts if part)


def _state(state: str) -> str:
    return f'<span class="xm-state xm-{state}"><em>{readings.GLYPHS[state]}</em> {state}</span>'


def _header(run: Run) -> str:
    name = readings.attempt_name(run, run.attempts[-1]) if run.attempts and not run.items else ""
    return (
        f'<div class="xm-head">{_state(run.state)} <b>{escape(readings.title(run))}</b> '
        f'<i>{name}</i> <span class="xm-clock">{phrases.duration(run.elapsed)}</span></div>'
    )


def _notices(run: Run, ranks: Sequence[Rank]) -> str:
    notices: list[tuple[str, str]] = [(notice.level, notice.text) for notice in run.notices]
    notices += [("note", readings.fallbacks(ranks)), ("status", run.status)]
    words = {"warning": "Warning", "note": "Note", "status": "Quiet"}
    return "".join(
        f'<div class="xm-notice xm-{level}"><b>{words[level]}</b> <span>{_coded(text)}</span></div>'
        for level, text in notices
        if text
    )


def _coded(text: str) -> str:
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(text))


def _grid(columns: dict[str, list[str]], classes: Sequence[str]) -> str:
    """A table of those columns that have anything in them."""
    kept = {name: cells for name, cells in columns.items() if any(cells)}
    kinds = ["xm-value" if "<" in name else f"xm-{name.split()[0].lower()}" for name in kept]
    head = "".join(
        f'<th class="{kind}">{name}</th>' for kind, name in zip(kinds, kept, strict=True)
    )
    body = "".join(
        f'<tr class="{row_class}">'
        + "".join(f'<td class="{kind}">{cell}</td>' for kind, cell in zip(kinds, row, strict=True))
        + "</tr>"
        for row_class, *row in zip(classes, *kept.values(), strict=True)
    )
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="xm-wide">{table}</div>' if body else ""


def _table(every: Sequence[Rank]) -> str:
    ranks, slow = readings.notable(every, _ROWS), readings.stragglers(every)
    behind = ' <span class="xm-slow">slow</span>'
    columns = {
        "Rank": [str(rank.number) for rank in ranks],
        "Host": [escape(rank.host) for rank in ranks],
        "State": [_state(rank.state) + behind * (rank.number in slow) for rank in ranks],
        "Progress": [_progress(rank) for rank in ranks],
        **_metrics(ranks),
        "Compiles": [readings.health_text(rank) for rank in ranks],
        "Device memory": [_device_memory(rank) for rank in ranks],
        "Memory": [phrases.size(rank.pulse.memory) * bool(rank.pulse.memory) for rank in ranks],
        "Last line": [_last_line(rank) for rank in ranks],
    }
    columns["Last line"] = [cell or " " for cell in columns["Last line"]]  # It takes up the slack.
    return _grid(columns, [f"xm-is-{rank.state}" for rank in ranks])


def _items(run: Run) -> str:
    latest: dict[int, Attempt] = {attempt.item: attempt for attempt in run.attempts}
    first = max(min(len(latest) - _MOST_ITEM_ROWS // 2, len(run.items) - _MOST_ITEM_ROWS), 0)
    items = range(len(run.items))[first : first + _MOST_ITEM_ROWS]
    attempts = [latest.get(item) for item in items]
    columns = {
        "Item": [
            escape(readings.attempt_name(run, attempt) if attempt else run.items[item])
            for item, attempt in zip(items, attempts, strict=True)
        ],
        "State": [_state(attempt.state if attempt else "queued") for attempt in attempts],
        "Time": [
            phrases.duration((attempt.ended or run.started + run.elapsed) - attempt.started)
            if attempt
            else ""
            for attempt in attempts
        ],
        **_metrics([attempt.ranks[0] if attempt else None for attempt in attempts]),
        "Last line": [
            (_last_line(attempt.ranks[0]) if attempt else "") or " " for attempt in attempts
        ],
    }
    return _grid(
        columns, [f"xm-is-{attempt.state if attempt else 'queued'}" for attempt in attempts]
    )


def _tiles(ranks: Sequence[Rank]) -> str:
    slow, tiles = readings.stragglers(ranks), []
    for rank in ranks:
        done = readings.fraction(rank.pulse.bars[0]) if rank.pulse.bars else None
        glyph = "!" if rank.number in slow else readings.GLYPHS[rank.state]
        tiles.append(
            f'<span class="xm-{"late" if rank.number in slow else rank.state}" '
            f'style="--done:{done or 0:.0%}" title="{escape(row_text(rank)[:120])}">'
            f"<em>{glyph}</em>{rank.number}</span> "
        )
    states = [rank.state for rank in ranks]
    counts = [f"{states.count(state)} {state}" for state in dict.fromkeys(states)]
    summary = " · ".join(counts + [f"{len(slow)} slow"] * bool(slow))
    return f'<div class="xm-tiles">{"".join(tiles)}</div><div class="xm-sum"><i>{summary}</i></div>'


def _progress(rank: Rank) -> str:
    bars = "".join(_bar(bar, rank.state == RankState.RUNNING) for bar in rank.pulse.bars)
    return bars or readings.steps_text(rank)


def _bar(bar: Bar, is_running: bool) -> str:
    done = readings.fraction(bar)
    track = (
        ""
        if done is None
        else f'<span class="xm-track"><span style="width:{done:.1%}"></span></span>'
    )
    label = f'<span class="xm-label">{escape(bar.label)}</span> '
    figures = escape(readings.bar_text(bar, is_running=is_running))
    return f'<div class="xm-bar">{label}{track} <span>{figures}</span></div>'


def _metrics(ranks: Sequence[Rank | None]) -> dict[str, list[str]]:
    """A column for each of the first metrics, or else one for the bars' own notes."""
    values = [dict(readings.latest(rank)) if rank else {} for rank in ranks]
    names = list(dict.fromkeys(name for own in values for name in own))[:_MOST_METRICS]
    columns = {
        f"<span>{escape(phrases.shortened(name, 20))}</span>": [own.get(name, "") for own in values]
        for name in names
    }
    bars = [rank.pulse.bars if rank else [] for rank in ranks]
    notes = [next((bar.postfix for bar in reversed(own) if bar.postfix), "") for own in bars]
    return columns or {"Metrics": [escape(phrases.shortened(note, 48)) for note in notes]}


def _device_memory(rank: Rank) -> str:
    used, limit = rank.pulse.health.device_memory, rank.pulse.health.device_memory_limit
    return (
        "" if used is None else phrases.size(used) + (f" of {phrases.size(limit)}" if limit else "")
    )


def _last_line(rank: Rank) -> str:
    """A finished bar leaves a line in the log, which the row shows already."""
    texts = (line.text.strip() for line in reversed(rank.screen.lines[-20:]))
    last = next(
        (text for text in texts if text and not (rank.pulse.bars and _BAR.search(text))), ""
    )
    return escape(phrases.shortened(last, 160))
