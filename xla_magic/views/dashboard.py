"""A run's card, as HTML and as plain text, for live views and saved notebooks alike."""

import itertools
import os
import time
from collections.abc import Iterator

from xla_magic import phrases
from xla_magic.protocol.events import RunState
from xla_magic.store.run import Run
from xla_magic.views import charts, logs, markup, profiles, readings, scores, tables
from xla_magic.views.logs import LogTabs
from xla_magic.views.markup import div, escape, span, tag, with_code

_MOST_FAILURES = 3
_MOST_SCORES = 6


def new_key() -> str:
    """Make the name by which a card's scripts find its parts."""
    return f"xm{os.urandom(6).hex()}"


def overview(run: Run, *, key: str = "") -> str:
    """Write one frame of the live card. Its logs are shown apart from it, below their tabs."""
    tabs = LogTabs(run, key, is_live=True)
    return markup.card(*_body(run, key, is_live=True), tabs.strip())


def saved(run: Run, *, with_report: bool = False, key: str = "") -> dict[str, str]:
    """Give the card as a MIME bundle that needs no kernel. A failing cell shows its own report."""
    key = key or new_key()
    with run.lock:
        report = run.report if with_report else ""
        html = markup.card(
            *_body(run, key, is_live=False),
            div("is-failed", tag("pre", "log", escape(report))) if report else "",
            LogTabs(run, key, is_live=False).saved(),
            _foot(run),
        )
        return {"text/html": html, "text/plain": phrases.joined("\n", text(run), report)}


def text(run: Run) -> str:
    lines = [f"{readings.title(run)}: {readings.state(run)}, {phrases.duration(run.elapsed)}"]
    lines += [f"{notice.level.capitalize()}: {notice.text}" for notice in run.notices]
    if len(run.attempts) > 1 or run.items:
        for attempt in readings.recent_attempts(run):
            lines.append(f"  {attempt.name or 'attempt 1'}: {attempt.state}")
            if attempt.state == RunState.SUCCEEDED:
                for name, value in run.returned.get(attempt.item, {}).items():
                    lines[-1] += f", {name} {readings.number(value)}"
    lines += [f"  {line}" for line in score_lines(run)]
    rows: dict[str, list[int]] = {}
    for rank in run.active_ranks:
        if not run.items or run.current.state != RunState.SUCCEEDED:  # Its item's line says that.
            rows.setdefault(readings.row(rank), []).append(rank.number)
    if list(rows) != ["done"]:
        for row, numbers in list(rows.items())[:16]:
            who = phrases.joined(", ", run.current.label, phrases.ranks(numbers))
            lines.append(f"  {who}: {row}")
    lines += [*charts.captions(charts.of_run(run)), run.status, *logs.as_text(run.active_ranks)]
    return phrases.joined("\n", *lines, _about(run)).encode(errors="replace").decode()


def score_lines(run: Run) -> list[str]:
    mean = "mean " if run.items else ""
    lines = []
    for name, score in _headline(run).items():
        lines.append(f"{scores.title(run, name)}: {mean}{score.text}")
    lines += scores.of_grid(run)
    return [*lines, scores.remark(run)] if scores.remark(run) else lines


def _headline(run: Run) -> dict[str, scores.Score]:
    """Give the first scores. A single run that has not succeeded has only its charts."""
    if run.state != RunState.SUCCEEDED and not run.items:
        return {}
    return dict(itertools.islice(scores.of(run).items(), _MOST_SCORES))


def _about(run: Run) -> str:
    sentences = [f"Run {run.id} ({run.name})" if run.name else f"Run {run.id}"]
    if run.ended is None:
        sentences += [_snapshot(), f"%xla_status {run.id} shows it now"]
    else:
        if run.is_kept:
            sentences.append("Its ranks were kept for later --keep cells")
        sentences.append("%xla_runs lists all runs")
    if len(run.items) > 1:
        sentences.append(f"%xla_logs {run.id} prints each item's log")
    return ". ".join(sentences)


def _snapshot() -> str:
    return f"Snapshot as of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}"


def _body(run: Run, key: str, *, is_live: bool) -> list[str]:
    return [
        _header(run, is_live),
        *(div(f"notice {kinds}", html) for kinds, html in _notices(run, is_live)),
        _scores(run),
        tables.items(run, key, is_live=is_live) if run.items else "",
        charts.section(run, is_live=is_live),
        tables.ranks(run, key, is_live=is_live),
        profiles.time_bar(*(attempt.active for attempt in run.attempts if not attempt.earlier_run)),
    ]


def _header(run: Run, is_live: bool) -> str:
    state = readings.state(run)
    wash = "background-color:{}29".format
    pill = span("pill", markup.state(state, state.capitalize()), wash(markup.tone(state)))
    if run.ended is None:
        was = span("pill", f"Was {state}", wash(markup.GREY))
        pill = markup.timely(pill if is_live else "", was)
    attempt = run.current.name if run.attempts and not run.items else ""
    hardware = readings.title(run) if run.name else ""
    remarks = phrases.joined(" · ", hardware, attempt, "ranks kept" if run.is_kept else "")
    title = span("name", f"<b>{escape(run.name or readings.title(run))}</b>")
    if remarks:
        title += " " + span("faint", escape(remarks))
    return div("head line", f"{pill} {title} {span('right', phrases.duration(run.elapsed))}")


def _notices(run: Run, is_live: bool) -> Iterator[tuple[str, str]]:
    """Give the style and the HTML of each band below the heading."""
    if run.ended is None:
        advice = f"If no cell is running, `%xla_status {run.id}` shows the run as it is now."
        if is_live:  # A magic would wait behind the running cell.
            advice += " If one is, use a terminal in the notebook's folder: "
            advice += f"`python -m xla_magic status {run.id}`"
        yield "note then", f"<b>{_snapshot()}.</b> {with_code(advice)}"
    failed: dict[tuple[str, str], list[int]] = {}
    for attempt in readings.latest_attempts(run).values():  # A retry takes its errors away.
        for rank in attempt.ranks:
            if rank.error:
                failed.setdefault((attempt.label, rank.error), []).append(rank.number)
    for (item, error), numbers in list(failed.items())[:_MOST_FAILURES]:
        who = phrases.ranks(numbers)
        title = f"{item} failed on {who}" if item else f"{who.capitalize()} failed"
        yield "is-failed", f"<b>{escape(title)}</b> {tag('code', 'code', escape(error))}"
    if len(failed) > _MOST_FAILURES:
        yield "is-failed", f"And {phrases.count(len(failed) - _MOST_FAILURES, 'more error')}"
    notices = [(notice.level.capitalize(), notice.text) for notice in run.notices]
    notices += [("Note", readings.fallbacks(run.active_ranks)), ("Now", run.status)]
    for word, notice in notices:
        if notice:
            yield "note" if word == "Note" else "warning", f"<b>{word}</b> {with_code(notice)}"


def _scores(run: Run) -> str:
    html = ""
    for name, score in _headline(run).items():
        label = scores.title(run, name)
        if not score.is_returned:
            label = f"last {label}"
        caption = div("small faint", escape(phrases.joined(" · ", label, score.counted)))
        html += div("score", caption + div("big", score.figure))
    html += "".join(div("across", escape(line)) for line in scores.of_grid(run))
    if remark := scores.remark(run):
        html += span("slow", remark)
    return div("part line", html) if html else ""


def _foot(run: Run) -> str:
    commands = f"`%xla_logs {run.id}` prints the logs", "`%xla_runs` lists all runs"
    return div("foot line", " ".join(span("", with_code(command)) for command in commands))
