"""Several runs at once: a table of them, and a comparison. Each gives a MIME bundle."""

from __future__ import annotations

import difflib
import time
from collections.abc import Mapping, Sequence

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.store import folders
from xla_magic.store.run import Run
from xla_magic.views import charts, readings, styles, tables
from xla_magic.views.markup import escape
from xla_magic.views.styles import div, span, tag

_MOST_DIFF_LINES = 80
Columns = dict[str, list[str]]


def listing(runs: Sequence[Run]) -> dict[str, str]:
    columns = {
        "Run": [run.id for run in runs],
        "Time": [time.strftime("%b %d %H:%M", time.localtime(run.started)) for run in runs],
        "Name": [run.name for run in runs],
        "Notebook": [run.notebook for run in runs],
        "State": [readings.state(run) for run in runs],
        "Duration": [phrases.duration(run.elapsed) for run in runs],
        "Last metrics": [_last_metrics(run) for run in runs],
        "First line": [phrases.shortened(_first_line(run), 60) or " " for run in runs],
    }
    return {"text/html": styles.card(html_table(columns)), "text/plain": text_table(columns)}


def comparison(runs: Sequence[Run], texts: Mapping[str, str]) -> dict[str, str]:
    """`texts` has what this kernel knows of the parameters that are stored as digests only."""
    names = [run.name for run in runs]
    labels = [own.name if own.name and names.count(own.name) == 1 else own.id for own in runs]
    rows = {
        "state": [readings.state(run) for run in runs],
        "duration": [phrases.duration(run.elapsed) for run in runs],
        "last metrics": [_last_metrics(run) for run in runs],
    }
    settings = [{"hardware": readings.title(run), **run.parameters} for run in runs]
    for name in dict.fromkeys(name for own in settings for name in own):
        if len(set(values := [own.get(name, "") for own in settings])) > 1:
            rows[name] = [texts.get(value, value) or "not used" for value in values]
    columns = {" ": list(rows)} | {
        label: [row[n] for row in rows.values()] for n, label in enumerate(labels)
    }
    charted = [
        (", ".join(filter(None, [label, item])), attempt)
        for label, run in zip(labels, runs, strict=True)
        for item, attempt in readings.charted(run)
    ]
    diffs = [
        line
        for label, run in zip(labels[1:], runs[1:], strict=True)
        for line in _diff(runs[0], run, labels[0], label)
    ]
    tones = {"+": styles.GREEN, "-": styles.RED}
    coloured = (
        span("", escape(line), f"color:{tones[line[0]]}" if line[:1] in tones else "")
        for line in diffs
    )
    html = styles.card(
        html_table(columns),
        charts.section(charted, is_live=False),
        div("part", tag("pre", "log", "\n".join(coloured), "padding:0")),
    )
    lines = [text_table(columns), *charts.as_text(charted), *diffs]
    return {"text/html": html, "text/plain": "\n".join(lines)}


def html_table(columns: Columns) -> str:
    cells = [
        (escape(name), [tables.state(own) if name == "State" else escape(own) for own in column])
        for name, column in columns.items()
    ]
    return styles.table([*cells, ("", [" "] * len(cells[0][1]))], [""] * len(cells[0][1]))


def text_table(columns: Columns) -> str:
    kept = [[name, *column] for name, column in columns.items() if any(column)]
    padded = [[own.ljust(max(map(len, column))) for own in column] for column in kept]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _last_metrics(run: Run) -> str:
    if spreads := readings.spreads(run):
        return ", ".join(f"{name} {text}" for name, text in list(spreads.items())[:4])
    lines = charts.lines_by_name(readings.charted(run)[-1:])
    parts = [
        f"{phrases.shortened(name, 30)} {readings.number(own.curve.means[own.end - 1])}"
        for name, (own,) in list(lines.items())[:4]
    ]
    item = f"{run.items[run.current.item]}: " if run.items and parts else ""
    return item + ", ".join(parts + [f"{len(lines) - 4} more"] * (len(lines) > 4))


def _cell(run: Run) -> list[str]:
    with suppress(OSError):
        return (run.directory / folders.MODULE).read_text(errors="replace").splitlines()[1:]
    return [run.function] * bool(run.function)


def _first_line(run: Run) -> str:
    return next((line.strip() for line in _cell(run) if line.strip()), "")


def _diff(first: Run, other: Run, old: str, new: str) -> list[str]:
    lines = list(difflib.unified_diff(_cell(first), _cell(other), old, new, n=1, lineterm=""))
    if len(lines) > _MOST_DIFF_LINES:
        lines[_MOST_DIFF_LINES:] = [f"… and {len(lines) - _MOST_DIFF_LINES:,} more lines"]
    return [phrases.shortened(line, 200) for line in lines] or [f"{new} ran the same cell."]
