"""Draws curves, at a cost that does not grow with their length, and groups them into charts.

A trace is one curve in one chart. Its slots are summed up in at most 90 spans (see store/curves),
and only the lowest and the highest point of each span is drawn, so that no spike is lost.
"""

import bisect
import functools
import itertools
import math
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.protocol.events import RankState
from xla_magic.store.curves import Curve, Span
from xla_magic.store.run import Attempt
from xla_magic.views import markup
from xla_magic.views.markup import div, escape, span
from xla_magic.views.readings import number

_WIDTH, _HEIGHT = 330, 132
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 322, 8, 114
_SPANS = 90
_SPARKS = 40
_STRIP_WIDTH = 7
_SPARK = "▁▂▃▄▅▆▇█"
_MOST_CHARTS = 8
_MOST_ATTEMPTS = 10
_MOST_TRACES = 32
_FINISHED = (RankState.DONE, RankState.FAILED, RankState.STOPPED)
_HELD_OUT = re.compile(r"^(val(id|idation)?|eval|test)[_/ .]|[_/ .](val(id|idation)?|test)$")
_TRAINING = re.compile(r"^train(ing)?[_/ .]|[_/ .](train|step)$")

Labelled = Sequence[tuple[str, Attempt]]
"""Attempts with their labels. One that is charted alone has an empty label."""


@dataclass
class Trace:
    label: str
    curve: Curve
    end: int
    """How many slots to draw."""
    axis: str
    colour: str
    most_spans: int = _SPANS

    @functools.cached_property
    def spans(self) -> list[Span]:
        return self.curve.spans(self.end, self.most_spans)

    @functools.cached_property
    def whole(self) -> Span:
        return self.curve.joined(self.spans)

    @functools.cached_property
    def slots(self) -> list[int]:
        """The slots to draw: both ends, and the extremes of each span."""
        slots = {slot for slot in (0, self.end - 1) if math.isfinite(self.curve.means[slot])}
        for part in self.spans:
            slots |= {part.lowest, part.highest}
        return sorted(slots - {-1})

    def x(self, slot: int) -> float:
        return self.curve.x(slot, self.axis)

    def value(self, slot: int) -> str:
        return number(float(f"{self.curve.means[slot]:.10g}"))  # A mean of 3s may be 2.999...

    def reading(self, slot: int) -> str:
        axis = self.axis.removeprefix("optimizer ")
        return f"{self.value(slot)} at {axis} {number(self.x(slot))}"

    def summary(self) -> str:
        whole = self.whole
        parts = []
        if whole.lowest >= 0:
            parts += [f"min {self.reading(whole.lowest)}", f"max {self.reading(whole.highest)}"]
            of_means = [number(self.curve.means[slot]) for slot in (whole.lowest, whole.highest)]
            of_ranks = [number(whole.floor), number(whole.ceiling)]
            if of_ranks != of_means and not self.label:
                parts.append(f"single ranks {' to '.join(of_ranks)}")
        if whole.not_finite:
            parts.append(f"{whole.not_finite:,} NaN or infinite")
        return " · ".join(parts)


def traces_by_name(attempts: Labelled) -> dict[str, list[Trace]]:
    """Give the traces of each metric. Where their axes differ, all get one that they share."""
    by_name: dict[str, list[Trace]] = {}
    for (label, attempt), colour in zip(attempts[-_MOST_ATTEMPTS:], markup.PALETTE, strict=False):
        finished = {rank.number for rank in attempt.ranks if rank.state in _FINISHED}
        for name, curve in attempt.curves.items():
            if end := curve.settled(finished):
                by_name.setdefault(name, []).append(Trace(label, curve, end, curve.axis, colour))
    for traces in by_name.values():
        if len({trace.axis for trace in traces}) > 1:
            has_steps = all(trace.curve.steps[-1] for trace in traces)
            for trace in traces:
                trace.axis = "optimizer step" if has_steps else "point"
    return by_name


def section(attempts: Labelled, *, is_live: bool) -> str:
    by_name = traces_by_name(attempts)
    if not by_name:
        return ""
    most = min(_MOST_CHARTS, _MOST_TRACES // len(attempts[-_MOST_ATTEMPTS:]))
    names = list(by_name)
    html = "".join(
        _figure(name, by_name[name] + _held_out(name, by_name), is_live) for name in names[:most]
    )
    if rest := names[most:]:
        listed = escape(phrases.shortened(", ".join(rest), 400))
        html += div("faint", f"{len(rest):,} more in Run.history(): {listed}")
    if len(attempts) > _MOST_ATTEMPTS:
        html += div("faint", f"The curves are those of the last {_MOST_ATTEMPTS}.")
    return div("part charts", html)


def as_text(attempts: Labelled) -> Iterator[str]:
    for name, traces in list(traces_by_name(attempts).items())[:_MOST_CHARTS]:
        for trace in traces:
            if trace.end > 1:
                yield f"  {phrases.joined(', ', name[:80], trace.label)}: {trace.summary()}"


def _held_out(name: str, by_name: dict[str, list[Trace]]) -> list[Trace]:
    """Give the traces to draw with a training metric, such as val_loss with loss, on its axis."""
    main = by_name[name][0]
    if main.label or _HELD_OUT.search(name):
        return []
    stem = _TRAINING.sub("", name)
    names = [
        other for other in filter(_HELD_OUT.search, by_name) if _HELD_OUT.sub("", other) == stem
    ]
    traces = []
    for other, colour in zip(names[:3], markup.PALETTE[1:], strict=False):
        trace = by_name[other][0]
        if trace.axis == main.axis or (main.axis.endswith("step") and trace.curve.steps[-1]):
            traces.append(replace(trace, label=other, axis=main.axis, colour=colour))
    return traces


def _figure(name: str, traces: Sequence[Trace], is_live: bool) -> str:
    """Write a chart. An untrusted notebook drops svg tags, so a saved one is a background image."""
    most_spans = max(_SPANS * 2 // (len(traces) + 1), 12)
    plot = _Plot([replace(trace, most_spans=most_spans) for trace in traces])
    size = f"position:relative;width:{_WIDTH}px;height:{_HEIGHT}px"
    last = "" if traces[0].label else traces[0].value(traces[0].end - 1)
    html = div(
        "", f"{escape(phrases.shortened(name, 200))} <b>{last}</b>", "overflow-wrap:anywhere"
    )
    if is_live:
        html += div("plot", plot.svg() + plot.hovers(), size)
    else:
        url = urllib.parse.quote(plot.svg(), safe=" <>=/:,.-")
        html += div(
            "plot", plot.hovers(), f"{size};background-image:url('data:image/svg+xml,{url}')"
        )
    for trace in plot.traces:
        caption = span("faint", trace.summary())
        if trace.label:
            caption = span("", f"● {escape(trace.label)}: ", f"color:{trace.colour}") + caption
        html += div("small", caption if is_live else caption + _sparks(trace))
    return div("figure", html)


def _sparks(trace: Trace) -> str:
    """Write the row of blocks that stands in for the drawing where an export drops all styles."""
    if trace.whole.lowest < 0:
        return ""
    means = trace.curve.means
    bounds = means[trace.whole.lowest], means[trace.whole.highest]
    blocks = " "
    for part in trace.curve.spans(trace.end, _SPARKS):
        is_finite = part.highest >= 0
        blocks += _SPARK[round(_share(means[part.highest], *bounds) * 7)] if is_finite else "·"
    return span("plain", blocks)


def _share(value: float, low: float, high: float) -> float:
    """Place a value between two bounds, from 0 to 1. It works in halves, which cannot overflow."""
    whole = high / 2 - low / 2
    return min(max((value / 2 - low / 2) / whole, 0), 1) if whole else 0.5


def _stroke(commands: str, colour: str, width: float) -> str:
    return f'<path d="{commands}" stroke="{colour}" stroke-width="{width}"/>' if commands else ""


class _Plot:
    """Traces on one scale. If the first has no label, it has a band that spans the single ranks."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces = traces
        values = [trace.curve.means[slot] for trace in traces for slot in trace.slots]
        if not traces[0].label:
            values += filter(math.isfinite, (traces[0].whole.floor, traces[0].whole.ceiling))
        self._low = min(values, default=0)
        self._high = max(values, default=0)
        self._first = min(trace.x(0) for trace in traces)
        self._last = max(trace.x(trace.end - 1) for trace in traces)

    def svg(self) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            'fill="none" stroke-linecap="round" stroke-linejoin="round" font-size="10" '
            f'font-family="sans-serif">{self._axes()}{self._band()}'
            f"{''.join(map(self._paths, self.traces))}</svg>"
        )

    def hovers(self) -> str:
        """Write upright strips, whose titles give the values of the points nearest to them."""
        drawn = [trace for trace in self.traces[:8] if trace.slots]
        places = [[self._across(trace.x(slot)) for slot in trace.slots] for trace in drawn]
        strips: list[tuple[int, str]] = []
        for left in range(_LEFT, _RIGHT, _STRIP_WIDTH):
            texts = []
            for trace, xs in zip(drawn, places, strict=True):
                slot = trace.slots[_nearest(xs, left + _STRIP_WIDTH / 2)]
                texts.append(f"{trace.label[:24]} {trace.reading(slot)}".strip())
            title = escape("\n".join(texts))
            if not strips or strips[-1][1] != title:
                strips.append((left, title))
        html = ""
        for (left, title), (right, _) in itertools.pairwise([*strips, (_WIDTH, "")]):
            style = f"position:absolute;top:0;height:100%;left:{left}px;width:{right - left}px"
            html += f'<div class="xm-at" title="{title}" style="{style}"></div>'
        return html

    def _across(self, x: float) -> float:
        return _LEFT + _share(x, self._first, self._last) * (_RIGHT - _LEFT)

    def _down(self, value: float) -> float:
        return _BOTTOM - _share(value, self._low, self._high) * (_BOTTOM - _TOP)

    def _point(self, x: float, value: float) -> str:
        return f"{self._across(x):.0f} {self._down(value):.1f}"

    def _axes(self) -> str:
        grid = labels = ""
        texts = []
        for level in dict.fromkeys((self._low, self._low / 2 + self._high / 2, self._high)):
            grid += f"M{_LEFT} {self._down(level):.1f}H{_RIGHT}"
            texts.append((_LEFT - 6, self._down(level) + 3, "end", f"{level:.4g}"))
        texts.append((_LEFT, _HEIGHT - 4, "start", number(self._first)))
        texts.append(((_LEFT + _RIGHT) // 2, _HEIGHT - 4, "middle", self.traces[0].axis))
        texts.append((_RIGHT, _HEIGHT - 4, "end", number(self._last)))
        for x, y, anchor, text in texts:
            labels += f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'
        grey = markup.GREY
        return f'<path d="{grid}" stroke="{grey}" opacity=".3"/><g fill="{grey}">{labels}</g>'

    def _band(self) -> str:
        trace = self.traces[0]
        parts = [part for part in trace.spans if part.floor <= part.ceiling]
        if trace.label or not parts:
            return ""
        edge = [self._point(trace.x(part.first), part.ceiling) for part in parts]
        edge += [self._point(trace.x(part.first), part.floor) for part in reversed(parts)]
        return f'<path d="M{"L".join(edge)}z" fill="{trace.colour}" opacity=".16"/>'

    def _paths(self, trace: Trace) -> str:
        """Draw red marks where values are not finite, the line, and dots at its extremes."""
        gaps = [self._across(trace.x(part.first)) for part in trace.spans if part.not_finite]
        svg = _stroke("".join(f"M{x:.0f} {_BOTTOM}v-9" for x in gaps), markup.RED, 3)
        points = {slot: self._point(trace.x(slot), trace.curve.means[slot]) for slot in trace.slots}
        if points:
            dots = f"M{points[trace.whole.lowest]}h0M{points[trace.whole.highest]}h0"
            svg += _stroke("M" + "L".join(points.values()), trace.colour, 1.7)
            svg += _stroke(dots, trace.colour, 7)
        return svg


def _nearest(ordered: list[float], value: float) -> int:
    after = bisect.bisect(ordered, value)
    neighbours = range(max(after - 1, 0), min(after + 1, len(ordered)))
    return min(neighbours, key=lambda index: abs(ordered[index] - value))
