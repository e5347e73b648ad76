"""Several runs at once: a table of them, and a comparison. Each gives a MIME bundle."""

import difflib
import functools
import itertools
import time
from collections.abc import Mapping, Sequence

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.state.code import cell_module
from xla_magic.store import folders
from xla_magic.store.provenance import Differences
from xla_magic.store.run import Run
from xla_magic.views import charts, markup, readings, scores
from xla_magic.views.markup import div, escape, span, tag

_MOST_LISTED_SCORES = 3
_MOST_COMPARED_SCORES = 12
_DIFF_STYLES = {"+": f"color:{markup.GREEN}", "-": f"color:{markup.RED}"}


def listing(runs: Sequence[Run]) -> dict[str, str]:
    columns = {
        "Run": [run.id for run in runs],
        "Time": [time.strftime("%b %d %H:%M", time.localtime(run.started)) for run in runs],
        "Name": [run.name for run in runs],
        "Notebook": [run.notebook for run in runs],
        "State": [readings.state(run) for run in runs],
        "Duration": [_duration(run) for run in runs],
        "Scores": [_scores(run) for run in runs],
        "First line": [_first_line(run) for run in runs],
    }
    entries = itertools.starmap(_entry, zip(*columns.values(), strict=True))
    return {"text/html": markup.card(*entries), "text/plain": _text_table(columns)}


def _entry(*cells: str) -> str:
    """Write a run of the list in two blocks, which stand side by side if there is room."""
    run, start, name, notebook, state, duration, figures, first_line = map(escape, cells)
    heading = f"{markup.state(state)} <b>{name}</b> {span('faint', duration)}"
    origin = div("small faint", phrases.joined(" · ", run, start, notebook))
    code = div("small faint", first_line)
    left = div("", heading + origin, "flex:0 1 360px")
    right = div("", (figures or "No scores") + code, "flex:1 1 300px")
    return div("part", left + right, "display:flex;flex-wrap:wrap;overflow-wrap:anywhere")


def comparison(runs: Sequence[Run], texts: Mapping[str, str]) -> dict[str, str]:
    """Compare runs. `texts` has the parameters that this kernel knows, by their stored digests."""
    names = [run.name for run in runs]
    labels = [run.name if run.name and names.count(run.name) == 1 else run.id for run in runs]
    rows = _result_rows(runs)
    settings = [{"hardware": readings.title(run), **run.parameters} for run in runs]
    for name in dict.fromkeys(itertools.chain(*settings)):
        values = [of_run.get(name, "") for of_run in settings]
        if len(set(values)) > 1:
            title = f"{name} (given)" if name in rows else name
            rows[title] = [texts.get(value, value) or "not used" for value in values]
    columns = {" ": list(rows)}
    diffs = []
    verdicts = []
    for index, (label, run) in enumerate(zip(labels, runs, strict=True)):
        columns[label] = [row[index] for row in rows.values()]
        if index:
            diffs += _diff(runs[0], run, labels[0], label)
            verdicts.append(_verdict(runs[0], run, labels[0], label))
        verdicts += _mixture(run, label)
        verdicts += [f"{label}, {line}" for line in scores.of_grid(run)]
    curves = charts.of_runs(list(zip(labels, map(scores.counted_attempts, runs), strict=True)))
    coloured = (span("", escape(line), _DIFF_STYLES.get(line[:1], "")) for line in diffs)
    html = markup.card(
        _html_table(columns),
        div("part", "".join(div("", markup.with_code(verdict)) for verdict in verdicts)),
        charts.html(curves, is_live=False),
        div("part", tag("pre", "log", "\n".join(coloured), "padding:0")) if diffs else "",
    )
    lines = [_text_table(columns), *verdicts, *charts.captions(curves), *diffs]
    return {"text/html": html, "text/plain": "\n".join(lines)}


def _html_table(columns: dict[str, list[str]]) -> str:
    """Write a table whose cells wrap on a narrow page. Each run's heading has its colour."""
    cell = functools.partial(tag, "td", "cell", style="white-space:normal;vertical-align:top")
    headings = [
        tag("b", "", escape(label), f"color:{colour}")
        for label, colour in zip(columns, ("inherit", *markup.PALETTE), strict=False)
    ]
    rows = [headings, *(map(escape, row) for row in zip(*columns.values(), strict=True))]
    html = "".join(tag("tr", "row", "".join(map(cell, row))) for row in rows)
    return div("wide", tag("table", "table", html, "width:auto"))


def _text_table(columns: dict[str, list[str]]) -> str:
    padded = []
    for name, cells in columns.items():
        if any(cells):
            width = max(map(len, [name, *cells]))
            padded.append([cell.ljust(width) for cell in [name, *cells]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _duration(run: Run) -> str:
    earlier = [attempt for attempt in run.attempts if attempt.earlier_run]
    seconds = sum((attempt.ended or attempt.started) - attempt.started for attempt in earlier)
    before = f"{phrases.duration(seconds)} before --resume" if earlier else ""
    return phrases.joined(" + ", phrases.duration(run.elapsed), before)


def _scores(run: Run) -> str:
    """Write the first scores in a line. If all count the same items, that is said once."""
    by_name = scores.of(run)
    counts = {score.counted for score in by_name.values()}
    texts = []
    for name, score in by_name.items():
        figure = score.figure if len(counts) == 1 else score.text
        texts.append(f"{scores.title(run, name)} {figure}")
    line = ", ".join(readings.first(texts, _MOST_LISTED_SCORES))
    remarks = phrases.joined("; ", counts.pop() if len(counts) == 1 else "", scores.remark(run))
    return f"{line} ({remarks})".strip() if remarks else line


def _result_rows(runs: Sequence[Run]) -> dict[str, list[str]]:
    rows = {
        "state": [readings.state(run) for run in runs],
        "duration": [_duration(run) for run in runs],
    }
    by_run = [scores.of(run) for run in runs]
    if any(remarks := [scores.remark(run) for run in runs]):
        rows["checkpoint"] = remarks
    in_turn = itertools.chain(*itertools.zip_longest(*by_run))
    names = list(filter(None, dict.fromkeys(in_turn)))
    for name in names[:_MOST_COMPARED_SCORES]:
        title = max(scores.title(run, name) for run in runs)
        title = f"{name} (score)" if title in rows else title
        rows[title] = [of_run[name].text if name in of_run else "none" for of_run in by_run]
    if rest := names[_MOST_COMPARED_SCORES:]:
        rows[f"{len(rest):,} more"] = ["in Run.history()"] * len(runs)
    return rows


def _cell(run: Run) -> list[str]:
    with suppress(OSError):
        source = (run.directory / folders.MODULE).read_text(errors="replace")
        return cell_module.without_header(source).splitlines()
    return run.about.function.splitlines()


def _first_line(run: Run) -> str:
    return phrases.shortened(next(filter(None, map(str.strip, _cell(run))), " "), 60)


def _diff(first: Run, other: Run, old: str, new: str) -> list[str]:
    lines = difflib.unified_diff(_cell(first), _cell(other), old, new, n=1, lineterm="")
    return [phrases.shortened(line, 200) for line in lines]


def _verdict(first: Run, other: Run, old: str, new: str) -> str:
    differences = Differences()
    differences.add(first.about.inputs, other.about.inputs)
    items = [sorted(map(str, run.about.item_fields or run.items)) for run in (first, other)]
    if items[0] != items[1] and (first.about.inputs or first.items != other.items):
        differences.changed.append("the items of --each")
    if differences.changed:
        return f"From {old} to {new}, this changed: {differences.changes}. {differences.caveat}"
    if first.about.inputs and other.about.inputs:
        same = f"{new} ran the same cell as {old}, with the same functions, variables and flags."
        return f"{same} {differences.caveat}"
    return differences.caveat


def _mixture(run: Run, label: str) -> list[str]:
    differences = Differences()
    for before in run.about.earlier_inputs.values():
        differences.add(before, run.about.inputs, results={*run.outs, *run.gathers})
    text = f"{label} mixes experiments. Before a --resume, this changed: {differences.changes}."
    return [text] if differences.changed else []
