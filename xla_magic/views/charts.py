"""Draws curves, at a cost that does not grow with their length, and groups them into charts."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.protocol.events import RankState
from xla_magic.store.curves import Curve, Span
from xla_magic.store.run import Attempt
from xla_magic.views import styles
from xla_magic.views.markup import escape
from xla_magic.views.readings import number
from xla_magic.views.styles import div, span

_WIDTH, _HEIGHT = 330, 132
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 322, 8, 114
_SPANS, _HOVERS, _SPARKS = 90, 34, 40
_SPARK = "▁▂▃▄▅▆▇█"
_MOST_CHARTS, _MOST_LINES, _MOST_IN_ALL = 8, 10, 32
_HELD_OUT = re.compile(
    r"^(val|valid|validation|eval|test)[_/ .]|[_/ .](val|valid|validation|test)$"
)
_TRAINING = re.compile(r"^train(ing)?[_/ .]|[_/ .](train|step)$")

Labelled = Sequence[tuple[str, Attempt]]
"""With empty labels, it is one attempt alone."""


@dataclass
class Line:
    label: str
    curve: Curve
    end: int
    """How many slots to draw."""
    axis: str
    colour: str
    most: int = _SPANS

    @functools.cached_property
    def spans(self) -> list[Span]:
        return self.curve.spans(self.end, self.most)

    @functools.cached_property
    def whole(self) -> Span:
        return self.curve.joined(self.spans)

    @functools.cached_property
    def slots(self) -> list[int]:
        """Each part's extremes, so that no spike is lost."""
        extremes = (slot for own in self.spans for slot in (own.lowest, own.highest) if slot >= 0)
        ends = (slot for slot in (0, self.end - 1) if math.isfinite(self.curve.means[slot]))
        return sorted({*extremes, *ends})

    def x(self, slot: int) -> float:
        return self.curve.x(slot, self.axis)

    def reading(self, slot: int) -> str:
        value = float(f"{self.curve.means[slot]:.10g}")
        return f"{number(value)} at {self.axis.removeprefix('optimizer ')} {number(self.x(slot))}"


def figure(name: str, lines: Sequence[Line], *, is_live: bool) -> str:
    """The first line is the chart's own. It is marked, and has the band from rank to rank."""
    is_alone = not lines[0].label
    for line in lines:
        line.most = max(_SPANS * 2 // (len(lines) + 1), 12)
    scale = _Scale(lines, has_band=is_alone)
    drawing, hovers = _svg(lines, scale, is_alone), _hovers(lines, scale)
    size = f"position:relative;width:{_WIDTH}px;height:{_HEIGHT}px"
    if is_live:
        plot = div("plot", drawing + hovers, size)
    else:
        url = urllib.parse.quote(drawing, safe=" <>=/:,.-")
        plot = div("plot", hovers, f"{size};background-image:url('data:image/svg+xml,{url}')")
    last = lines[0].curve.means[lines[0].end - 1]
    now = number(float(f"{last:.10g}")) * is_alone
    heading = f"{escape(phrases.shortened(name, 200))} <b>{now}</b>"
    captions = [_caption(line, is_live) for line in lines[:12]]
    return div("figure", div("", heading, "overflow-wrap:anywhere") + plot + "".join(captions))


def summary(line: Line) -> str:
    whole, curve = line.whole, line.curve
    parts = []
    if whole.lowest >= 0:
        parts += [f"min {line.reading(whole.lowest)}", f"max {line.reading(whole.highest)}"]
        low, high = curve.means[whole.lowest], curve.means[whole.highest]
        if (number(whole.floor), number(whole.ceiling)) != (
            number(low),
            number(high),
        ) and not line.label:
            parts.append(f"single ranks {number(whole.floor)} to {number(whole.ceiling)}")
    if whole.not_finite:
        parts.append(f"{whole.not_finite:,} NaN or infinite")
    return " · ".join(parts)


def _caption(line: Line, is_live: bool) -> str:
    """Where styles are dropped, a row of blocks stands in for the drawing."""
    label = span("", f"● {escape(line.label)}: ", f"color:{line.colour}") * bool(line.label)
    return div("small", label + span("faint", summary(line)) + ("" if is_live else _sparks(line)))


def _sparks(line: Line) -> str:
    if line.whole.lowest < 0:
        return ""
    means, spans = line.curve.means, line.curve.spans(line.end, _SPARKS)
    low, high = means[line.whole.lowest], means[line.whole.highest]
    shares = [_share(means[own.highest], low, high) if own.highest >= 0 else None for own in spans]
    return span("plain", " " + "".join("·" if s is None else _SPARK[round(s * 7)] for s in shares))


def _share(value: float, low: float, high: float) -> float:
    """In halves, which cannot overflow."""
    whole = high / 2 - low / 2
    return min(max((value / 2 - low / 2) / whole, 0), 1) if whole else 0.5


class _Scale:
    def __init__(self, lines: Sequence[Line], *, has_band: bool) -> None:
        values = [line.curve.means[slot] for line in lines for slot in line.slots]
        own = lines[0].whole
        values += [bound for bound in (own.floor, own.ceiling) if has_band and math.isfinite(bound)]
        self.low, self.high = min(values, default=0), max(values, default=0)
        self.first = min(line.x(0) for line in lines)
        self.last = max(line.x(line.end - 1) for line in lines)

    def across(self, x: float) -> float:
        return _LEFT + _share(x, self.first, self.last) * (_RIGHT - _LEFT)

    def down(self, value: float) -> float:
        return _BOTTOM - _share(value, self.low, self.high) * (_BOTTOM - _TOP)

    def point(self, x: float, value: float) -> str:
        return f"{self.across(x):.0f} {self.down(value):.1f}"


def _svg(lines: Sequence[Line], scale: _Scale, has_band: bool) -> str:
    parts = [_axes(scale, lines[0].axis)]
    if has_band and (banded := [own for own in lines[0].spans if own.floor <= own.ceiling]):
        xs = [lines[0].x(own.first) for own in banded]
        edge = [scale.point(x, own.ceiling) for x, own in zip(xs, banded, strict=True)]
        edge += [scale.point(x, own.floor) for x, own in zip(xs, banded, strict=True)][::-1]
        parts.append(f'<path d="M{"L".join(edge)}z" fill="{lines[0].colour}" opacity=".16"/>')
    for line in lines:
        means = line.curve.means
        path = "L".join(scale.point(line.x(slot), means[slot]) for slot in line.slots)
        gaps = (scale.across(line.x(own.first)) for own in line.spans if own.not_finite)
        marks = (line.whole.lowest, line.whole.highest) if line.slots else ()
        dots = "".join(f"M{scale.point(line.x(slot), means[slot])}h0" for slot in marks)
        for commands, colour, width in (
            ("".join(f"M{x:.0f} {_BOTTOM}v-9" for x in gaps), styles.RED, 3),
            (path and f"M{path}", line.colour, 1.7),
            (dots, line.colour, 7),
        ):
            parts += [f'<path d="{commands}" stroke="{colour}" stroke-width="{width}"/>'] * bool(
                commands
            )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" fill="none" '
        f'stroke-linecap="round" stroke-linejoin="round" font-size="10" font-family="sans-serif">'
        f"{''.join(parts)}</svg>"
    )


def _axes(scale: _Scale, axis: str) -> str:
    levels = dict.fromkeys((scale.low, scale.low / 2 + scale.high / 2, scale.high))
    grid = "".join(f"M{_LEFT} {scale.down(own):.1f}H{_RIGHT}" for own in levels)
    texts = [(_LEFT - 6, scale.down(own) + 3, "end", f"{own:.4g}") for own in levels]
    texts += [
        (_LEFT, _HEIGHT - 4, "start", number(scale.first)),
        ((_LEFT + _RIGHT) // 2, _HEIGHT - 4, "middle", axis),
        (_RIGHT, _HEIGHT - 4, "end", number(scale.last)),
    ]
    labels = (
        f'<text x="{x}" y="{y:.0f}" text-anchor="{at}">{text}</text>' for x, y, at, text in texts
    )
    grey = styles.GREY
    return f'<path d="{grid}" stroke="{grey}" opacity=".3"/><g fill="{grey}">{"".join(labels)}</g>'


def _hovers(lines: Sequence[Line], scale: _Scale) -> str:
    """Strips whose titles give the values of the points nearest to them."""
    places = [[scale.across(line.x(slot)) for slot in line.slots] for line in lines[:8]]
    strips: list[tuple[int, str]] = []
    width = (_RIGHT - _LEFT) // _HOVERS
    for left in range(_LEFT, _RIGHT, width):
        texts = []
        for line, xs in zip(lines, places, strict=False):
            middle = left + width / 2
            after = bisect.bisect(xs, middle)
            near = range(max(after - 1, 0), min(after + 1, len(xs)))
            if near:
                slot = line.slots[min(near, key=lambda n, xs=xs, at=middle: abs(xs[n] - at))]  # type: ignore[misc]
                texts.append(f"{line.label[:24]} {line.reading(slot)}".strip())
        if not strips or strips[-1][1] != "\n".join(texts):
            strips.append((left, "\n".join(texts)))
    ends = [*(left for left, _ in strips[1:]), _WIDTH]
    return "".join(
        f'<div class="xm-at" title="{escape(text)}" style="position:absolute;top:0;height:100%;'
        f'left:{left}px;width:{end - left}px"></div>'
        for (left, text), end in zip(strips, ends, strict=True)
    )


def lines_by_name(attempts: Labelled) -> dict[str, list[Line]]:
    found: dict[str, list[Line]] = {}
    for (label, attempt), colour in zip(attempts[-_MOST_LINES:], itertools.cycle(styles.PALETTE)):
        over = (RankState.DONE, RankState.FAILED, RankState.STOPPED)
        finished = {rank.number for rank in attempt.ranks if rank.state in over}
        for name, curve in attempt.curves.items():
            if end := curve.settled(finished):
                found.setdefault(name, []).append(Line(label, curve, end, curve.axis, colour))
    for lines in found.values():
        if len({line.axis for line in lines}) > 1:
            for line in lines:
                line.axis = (
                    "optimizer step" if all(own.curve.steps[-1] for own in lines) else "point"
                )
    return found


def section(attempts: Labelled, *, is_live: bool) -> str:
    found = lines_by_name(attempts)
    most = min(_MOST_CHARTS, max(_MOST_IN_ALL // max(len(attempts[-_MOST_LINES:]), 1), 2))
    names = list(found)
    parts = [
        figure(name, [*found[name], *_twins(name, found)], is_live=is_live) for name in names[:most]
    ]
    if rest := names[most:]:
        listed = escape(phrases.shortened(", ".join(rest), 400))
        parts.append(styles.div("faint", f"{len(rest):,} more in Run.history(): {listed}"))
    if len(attempts) > _MOST_LINES and names:
        parts.append(styles.div("faint", f"The curves are those of the last {_MOST_LINES}."))
    return styles.div("part charts", "".join(parts)) if names else ""


def as_text(attempts: Labelled) -> list[str]:
    found = itertools.islice(lines_by_name(attempts).items(), _MOST_CHARTS)
    return [
        f"  {name[:80]}{f', {line.label}' * bool(line.label)}: {summary(line)}"
        for name, lines in found
        for line in lines
        if line.end > 1
    ]


def _twins(name: str, found: dict[str, list[Line]]) -> list[Line]:
    """Such as val_loss for loss, on the axis of the latter."""
    own = found[name][0]
    if own.label or _HELD_OUT.search(name):
        return []
    twins = [
        (other, lines[0])
        for other, lines in found.items()
        if _HELD_OUT.search(other) and _HELD_OUT.sub("", other) == _TRAINING.sub("", name)
    ]
    return [
        Line(other, line.curve, line.end, own.axis, colour)
        for (other, line), colour in zip(twins[:3], styles.PALETTE[1:], strict=False)
        if line.axis == own.axis or (own.axis.endswith("step") and line.curve.steps[-1])
    ]
