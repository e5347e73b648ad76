"""A run's card, as HTML and as plain text, for live views and saved notebooks alike."""

import re
import time

from xla_magic import phrases
from xla_magic.store.run import Attempt, Run
from xla_magic.views import charts, logs, markup, profiles, readings, tables
from xla_magic.views.markup import div, escape, span, tag


def overview(run: Run, after: str = "", *, is_live: bool = True, key: str = "") -> str:
    """Write the card, with `after` before its foot. keeper.js finds its parts by `key`."""
    foot = _about(run)
    if run.ended is None or not is_live:
        foot += f". %xla_logs {run.id} prints the logs"
    return markup.card(
        _header(run),
        _notices(run),
        tables.items(run, key) if run.items else "",
        tables.ranks(run, key),
        profiles.time_bar(readings.active_ranks(run)),
        charts.section(readings.charted(run), is_live=is_live),
        after,
        div("foot", escape(foot)),
        kinds="live" if is_live and run.ended is None else "",
    )


def saved(run: Run, *, with_report: bool = False, key: str = "") -> dict[str, str]:
    """Give the card as a MIME bundle that needs no kernel. A failing cell shows its own report."""
    with run.lock:
        report = run.report if with_report else ""
        box = div("is-failed", tag("pre", "log", escape(report))) if report else ""
        html = overview(run, box + logs.saved(run, key), is_live=False, key=key)
        return {"text/html": html, "text/plain": phrases.joined("\n", text(run), report)}


def text(run: Run) -> str:
    ranks = readings.active_ranks(run)
    lines = [f"{readings.title(run)}: {readings.state(run)}, {phrases.duration(run.elapsed)}"]
    lines += [f"{notice.level.capitalize()}: {notice.text}" for notice in run.notices]
    if len(run.attempts) > 1:
        lines += [_attempt_line(run, attempt) for attempt in run.attempts[-readings.MOST_ITEMS :]]
    lines += [f"  {name}: mean {spread}" for name, spread in readings.spreads(run).items()]
    rows: dict[str, list[int]] = {}
    for rank in ranks:
        rows.setdefault(readings.row(rank), []).append(rank.number)
    if list(rows) != ["done"]:
        for row, numbers in list(rows.items())[:16]:
            who = phrases.joined(
                ", ", readings.item_label(run, run.current), phrases.ranks(numbers)
            )
            lines.append(f"  {who}: {row}")
    lines += [*charts.as_text(readings.charted(run)), run.status, *logs.as_text(ranks), _about(run)]
    if len(run.items) > 1:
        lines[-1] += f". %xla_logs {run.id} prints each item's log"
    return phrases.joined("\n", *lines).encode(errors="replace").decode()


def _attempt_line(run: Run, attempt: Attempt) -> str:
    line = f"  {readings.attempt_name(run, attempt) or 'attempt 1'}: {attempt.state}"
    if attempt.state == "succeeded":
        for name, value in run.returned.get(attempt.item, {}).items():
            line += f", {name} {readings.number(value)}"
    return line


def _about(run: Run) -> str:
    about = f"Run {run.id} ({run.name})" if run.name else f"Run {run.id}"
    if run.ended is None:
        now = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        return f"{about}. Snapshot as of {now}. %xla_status {run.id} shows it now"
    return f"{about}. Its ranks were kept for later --keep cells" if run.is_kept else about


def _header(run: Run) -> str:
    state = readings.state(run)
    style = f"background-color:{markup.tone(state)}2e"
    pill = span("pill state", tables.state(state, state.capitalize()), style)
    at = f"at {time.strftime('%H:%M:%S')}" if run.ended is None else ""
    attempt = readings.attempt_name(run, run.current) if run.attempts and not run.items else ""
    kept = "kept" if run.is_kept else ""
    remarks = span("faint", escape(phrases.joined(" · ", at, attempt, kept, run.name)))
    clock = span("right", phrases.duration(run.elapsed))
    return div("head", f"{pill} <b>{escape(readings.title(run))}</b> {remarks} {clock}")


def _notices(run: Run) -> str:
    notices = [(notice.level.capitalize(), notice.text) for notice in run.notices]
    notices += [("Note", readings.fallbacks(readings.active_ranks(run))), ("Now", run.status)]
    html = ""
    for word, notice in notices:
        if notice:
            body = re.sub(r"`([^`\n]+)`", tag("code", "code", r"\1"), escape(notice))
            html += div(
                "notice note" if word == "Note" else "notice warning", f"<b>{word}</b> {body}"
            )
    return html
