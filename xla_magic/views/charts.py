"""Chooses the curves that get a chart, puts each chart on one axis, and writes the captions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from xla_magic import phrases
from xla_magic.store.curves import COUNT, Curve
from xla_magic.store.run import Attempt, Run
from xla_magic.views import markup, plots, readings, scores
from xla_magic.views.markup import div, escape, span
from xla_magic.views.plots import Plot, Trace
from xla_magic.views.readings import number
from xla_magic.views.scores import HELD_OUT

_SPARKS = 40
_SPARK = "▁▂▃▄▅▆▇█"
_MOST_CHARTS = 8
_MOST_ITEMS = 10
_MOST_TRACES = 32
_ONE_LINE = "white-space:nowrap;text-overflow:ellipsis"
_TRAINING = re.compile(r"^train(ing)?[_/ .]|[_/ .](train|step)$")

Charts = dict[str, list[Trace]]


def section(run: Run, *, is_live: bool) -> str:
    note = ""
    if len(readings.latest_attempts(run)) > _MOST_ITEMS:
        note = div("faint across", f"The curves are those of the last {_MOST_ITEMS}.")
    return html(of_run(run), note, is_live=is_live)


def of_run(run: Run) -> Charts:
    """Give each item a line. A run without --each has one, with a band that spans its ranks."""
    attempts = list(readings.latest_attempts(run).values())[-_MOST_ITEMS:]
    groups = [(attempt.label, [attempt]) for attempt in attempts]
    return of_runs(groups, "" if run.items else "ranks")


def of_runs(runs: Sequence[tuple[str, Sequence[Attempt]]], members: str = "ranks") -> Charts:
    """Give each run one colour, one line and one band, which spans its items or else `members`."""
    charts: Charts = {}
    for (label, attempts), colour in zip(runs, markup.PALETTE, strict=False):
        for name in dict.fromkeys(name for attempt in attempts for name in attempt.curves):
            first, *others = (attempt for attempt in attempts if name in attempt.curves)
            curve = first.curves[name]
            if others:
                curves = [curve, *(attempt.curves[name] for attempt in others)]
                mean = Curve.mean_of(curves, _shared_axis(curves))
                trace = Trace(label, mean, len(mean.means), colour, "items")
            else:
                remark = _missing(first, curve)
                trace = Trace(label, curve, first.settled(curve), colour, members, remark)
            charts.setdefault(name, []).append(trace)
    return {name: _on_one_axis(traces) for name, traces in charts.items()}


def html(charts: Charts, note: str = "", *, is_live: bool) -> str:
    if not charts:
        return ""
    names = _chosen(charts)
    figures = "".join(_figure(name, _with_held_out(name, charts), is_live) for name in names)
    if rest := [name for name in charts if name not in names]:
        listed = escape(phrases.shortened(", ".join(rest), 400))
        figures += div("faint across", f"{len(rest):,} more in Run.history(): {listed}")
    return div("part charts", figures + note)


def captions(charts: Charts) -> Iterator[str]:
    for name in _chosen(charts):
        for trace in charts[name]:
            if trace.end > 1:
                yield f"  {phrases.joined(', ', name[:80], trace.label)}: {_summary(trace)}"


def _missing(attempt: Attempt, curve: Curve) -> str:
    """Say what the curve of an ended attempt lacks, since some ranks did not finish."""
    if attempt.ended is None:
        return ""
    if cut := len(curve.means) - attempt.settled(curve):
        return f"{phrases.count(cut, 'later point')} left out for lack of some ranks"
    is_partial = any(rank.error and rank.number not in curve.ranks for rank in attempt.ranks)
    return f"only {phrases.ranks(curve.ranks)}" if is_partial else ""


def _shared_axis(curves: Sequence[Curve]) -> str:
    return next(axis for axis in curves[0].axes if all(axis in curve.axes for curve in curves))


def _on_one_axis(traces: list[Trace]) -> list[Trace]:
    axis = _shared_axis([trace.curve for trace in traces])
    return [replace(trace, axis=axis) for trace in traces]


def _chosen(charts: Charts) -> list[str]:
    """Give the names that get a chart, in the order of logging: the loss, and the most telling."""
    most = min(_MOST_CHARTS, _MOST_TRACES // max(map(len, charts.values()), default=1))
    names = scores.ranked({name: traces[0].end for name, traces in charts.items()})
    names.sort(key=lambda name: _TRAINING.sub("", HELD_OUT.sub("", name)) != "loss")
    return [name for name in charts if name in names[:most]]


def _with_held_out(name: str, charts: Charts) -> list[Trace]:
    """Add to a training metric its held-out ones, as val_loss to loss, if they share an axis."""
    traces = charts[name]
    if traces[0].label or HELD_OUT.search(name):
        return traces
    stem = _TRAINING.sub("", name)
    names = [other for other in filter(HELD_OUT.search, charts) if HELD_OUT.sub("", other) == stem]
    for other, colour in zip(names[:3], markup.PALETTE[1:], strict=False):
        trace = replace(charts[other][0], label=other, colour=colour, members="")
        joint = _on_one_axis([*traces, trace])
        # A count of points means the same for both only if they were logged together.
        if joint[0].axis != COUNT or trace.end == traces[0].end:
            traces = joint
    return traces


def _figure(name: str, traces: Sequence[Trace], is_live: bool) -> str:
    plot = Plot(traces)
    last = "" if traces[0].label else traces[0].value(traces[0].end - 1)
    title = f"{escape(phrases.shortened(name, 200))} <b>{last}</b>"
    figure = div("", title, "overflow-wrap:anywhere") + plot.html(is_live=is_live)
    for trace in plot.traces:
        summary = _summary(trace)
        caption = span("faint", summary)
        if trace.label:
            caption = span("", f"● {escape(trace.label)}: ", f"color:{trace.colour}") + caption
        if is_live:  # The page would bounce if a caption gained or lost a line.
            height = _ONE_LINE if trace.label else "height:32px"
            figure += div("small", caption, f"{height};overflow:hidden", title=summary)
        else:
            figure += div("small", caption + _sparks(trace))
    return div("figure", figure)


def _summary(trace: Trace) -> str:
    whole = trace.whole
    parts = []
    if whole.lowest >= 0:
        parts = [f"min {trace.reading(whole.lowest)}", f"max {trace.reading(whole.highest)}"]
        if trace.end == 1:
            parts = [trace.reading(0)]
        of_means = [number(trace.curve.means[slot]) for slot in (whole.lowest, whole.highest)]
        of_members = [number(whole.floor), number(whole.ceiling)]
        if trace.members and of_members != of_means:
            parts.append(f"single {trace.members} {' to '.join(of_members)}")
    if whole.not_finite:
        parts.append(f"{whole.not_finite:,} NaN or infinite")
    return phrases.joined(" · ", *parts, trace.remark)


def _sparks(trace: Trace) -> str:
    """Write the row of blocks that stands in for the drawing where an export drops all styles."""
    if trace.whole.lowest < 0:
        return ""
    means = trace.curve.means
    bounds = means[trace.whole.lowest], means[trace.whole.highest]
    blocks = " "
    for part in trace.curve.spans(trace.end, _SPARKS):
        level = round(plots.share(means[part.highest], *bounds) * 7) if part.highest >= 0 else None
        blocks += "·" if level is None else _SPARK[level]
    return span("plain", blocks)
