"""A run's card, as HTML and as plain text, for live views and saved notebooks alike."""

from __future__ import annotations

import re
import time

from xla_magic import phrases
from xla_magic.store.run import Run
from xla_magic.views import charts, logs, profiles, readings, styles, tables
from xla_magic.views.markup import escape
from xla_magic.views.styles import div, span, tag

_MOST_ATTEMPTS = 40


def overview(run: Run, after: str = "", *, is_live: bool = True, key: str = "") -> str:
    ranks = run.current.active if run.attempts else []
    return styles.card(
        _header(run),
        _notices(run),
        tables.items(run, key) if run.items else "",
        tables.ranks(run, key),
        profiles.time_bar(ranks),
        charts.section(readings.charted(run), is_live=is_live),
        after,
        div("foot", _footer(run, is_live)),
        kinds="live" * (is_live and run.ended is None),
    )


def saved(run: Run, *, with_report: bool = False, key: str = "") -> dict[str, str]:
    """A MIME bundle that needs no kernel. A failing cell shows the report itself, as its error."""
    with run.lock:
        report = run.report * with_report
        box = div("is-failed", tag("pre", "log", escape(report))) if report else ""
        html = overview(run, box + logs.saved(run, key), is_live=False, key=key)
        return {"text/html": html, "text/plain": "\n".join(filter(None, [text(run), report]))}


def text(run: Run) -> str:
    ranks = run.current.active if run.attempts else []
    lines = [f"{readings.title(run)}: {readings.state(run)}, {phrases.duration(run.elapsed)}"]
    lines += [f"{notice.level.capitalize()}: {notice.text}" for notice in run.notices]
    for attempt in run.attempts[-_MOST_ATTEMPTS:] if len(run.attempts) > 1 else ():
        numbers = run.returned.get(attempt.item, {}) if attempt.state == "succeeded" else {}
        row = [attempt.state, *(f"{name} {readings.number(n)}" for name, n in numbers.items())]
        lines.append(f"  {readings.attempt_name(run, attempt) or 'attempt 1'}: {', '.join(row)}")
    lines += [f"  {name}: mean {spread}" for name, spread in readings.spreads(run).items()]
    rows: dict[str, list[int]] = {}
    for rank in ranks:
        rows.setdefault(readings.row(rank), []).append(rank.number)
    if list(rows) != ["done"]:
        item = f"{run.items[run.current.item]}, " if run.items and ranks else ""
        lines += [f"  {item}{phrases.ranks(same)}: {row}" for row, same in list(rows.items())[:16]]
    lines += [*charts.as_text(readings.charted(run)), run.status, *logs.as_text(ranks)]
    lines.append(
        _about(run) + f". %xla_logs {run.id} prints each item's log" * (len(run.items) > 1)
    )
    return "\n".join(filter(None, lines)).encode(errors="replace").decode()


def _about(run: Run) -> str:
    parts = [f"Run {run.id}" + f" ({run.name})" * bool(run.name)]
    if run.ended is None:
        now = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        parts.append(f"Snapshot as of {now}. %xla_status {run.id} shows it now")
    elif run.is_kept:
        parts.append("Its ranks were kept for later --keep cells")
    return ". ".join(parts)


def _footer(run: Run, is_live: bool) -> str:
    more = f". %xla_logs {run.id} prints the logs" * (run.ended is None or not is_live)
    return escape(_about(run) + more)


def _header(run: Run) -> str:
    state = readings.state(run)
    tone = styles.TONES.get(state, styles.GREY)
    pill = span("pill state", tables.state(state, state.capitalize()), f"background-color:{tone}2e")
    attempt = readings.attempt_name(run, run.current) if run.attempts and not run.items else ""
    at = f"at {time.strftime('%H:%M:%S')}" * (run.ended is None)
    remarks = " · ".join(filter(None, [at, attempt, "kept" * run.is_kept, run.name]))
    clock = span("right", phrases.duration(run.elapsed))
    return div(
        "head",
        f"{pill} <b>{escape(readings.title(run))}</b> {span('faint', escape(remarks))} {clock}",
    )


def _notices(run: Run) -> str:
    ranks = run.current.active if run.attempts else []
    notices: list[tuple[str, str]] = [(notice.level, notice.text) for notice in run.notices]
    notices += [("note", readings.fallbacks(ranks)), ("status", run.status)]
    words = {"warning": "Warning", "note": "Note", "status": "Now"}
    return "".join(
        div(
            f"notice {'note' if level == 'note' else 'warning'}",
            f"<b>{words[level]}</b> {coded(text)}",
        )
        for level, text in notices
        if text
    )


def coded(text: str) -> str:
    return re.sub(r"`([^`\n]+)`", lambda found: tag("code", "code", found[1]), escape(text))
