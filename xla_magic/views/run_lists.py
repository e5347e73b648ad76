"""Several runs at once: a table of them, and a comparison. Each gives a MIME bundle."""

import difflib
import itertools
import time
from collections.abc import Mapping, Sequence

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.state.code import cell_module
from xla_magic.store import folders
from xla_magic.store.run import Run
from xla_magic.views import charts, markup, readings, tables
from xla_magic.views.markup import div, escape, span, tag

_MOST_DIFF_LINES = 80
_DIFF_STYLES = {"+": f"color:{markup.GREEN}", "-": f"color:{markup.RED}"}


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
    return {"text/html": markup.card(_html_table(columns)), "text/plain": _text_table(columns)}


def comparison(runs: Sequence[Run], texts: Mapping[str, str]) -> dict[str, str]:
    """Compare runs. `texts` has the parameters that this kernel knows, by their stored digests."""
    names = [run.name for run in runs]
    labels = [run.name if run.name and names.count(run.name) == 1 else run.id for run in runs]
    rows = {
        "state": [readings.state(run) for run in runs],
        "duration": [phrases.duration(run.elapsed) for run in runs],
        "last metrics": [_last_metrics(run) for run in runs],
    }
    settings = [{"hardware": readings.title(run), **run.parameters} for run in runs]
    for name in dict.fromkeys(itertools.chain(*settings)):
        values = [of_run.get(name, "") for of_run in settings]
        if len(set(values)) > 1:
            rows[name] = [texts.get(value, value) or "not used" for value in values]
    columns = {" ": list(rows)}
    charted = []
    diffs = []
    for index, (label, run) in enumerate(zip(labels, runs, strict=True)):
        columns[label] = [row[index] for row in rows.values()]
        for item, attempt in readings.charted(run):
            charted.append((phrases.joined(", ", label, item), attempt))
        if index:
            diffs += _diff(runs[0], run, labels[0], label)
    coloured = (span("", escape(line), _DIFF_STYLES.get(line[:1], "")) for line in diffs)
    html = markup.card(
        _html_table(columns),
        charts.section(charted, is_live=False),
        div("part", tag("pre", "log", "\n".join(coloured), "padding:0")),
    )
    lines = [_text_table(columns), *charts.as_text(charted), *diffs]
    return {"text/html": html, "text/plain": "\n".join(lines)}


def _html_table(columns: dict[str, list[str]]) -> str:
    written = []
    for name, cells in columns.items():
        write = tables.state if name == "State" else escape
        written.append((escape(name), [write(cell) for cell in cells]))
    height = len(written[0][1])
    return markup.table([*written, ("", [" "] * height)], [""] * height)


def _text_table(columns: dict[str, list[str]]) -> str:
    padded = []
    for name, cells in columns.items():
        if any(cells):
            width = max(map(len, [name, *cells]))
            padded.append([cell.ljust(width) for cell in [name, *cells]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _last_metrics(run: Run) -> str:
    if spreads := readings.spreads(run):
        return ", ".join(f"{name} {text}" for name, text in list(spreads.items())[:4])
    values = []
    for name, (trace,) in charts.traces_by_name(readings.charted(run)[-1:]).items():
        last = readings.number(trace.curve.means[trace.end - 1])
        values.append(f"{phrases.shortened(name, 30)} {last}")
    item = readings.item_label(run, run.current) if values else ""
    return phrases.joined(": ", item, ", ".join(readings.first(values, 4)))


def _cell(run: Run) -> list[str]:
    with suppress(OSError):
        source = (run.directory / folders.MODULE).read_text(errors="replace")
        return cell_module.without_header(source).splitlines()
    return run.function.splitlines()


def _first_line(run: Run) -> str:
    return next((line.strip() for line in _cell(run) if line.strip()), "")


def _diff(first: Run, other: Run, old: str, new: str) -> list[str]:
    lines = list(difflib.unified_diff(_cell(first), _cell(other), old, new, n=1, lineterm=""))
    if len(lines) > _MOST_DIFF_LINES:
        lines[_MOST_DIFF_LINES:] = [f"… and {len(lines) - _MOST_DIFF_LINES:,} more lines"]
    return [phrases.shortened(line, 200) for line in lines] or [f"{new} ran the same cell."]
