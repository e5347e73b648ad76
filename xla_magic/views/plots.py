"""Draws curves, at a cost that does not grow with their length.

A trace is one curve in one chart. Its slots are summed up in at most 90 spans (see store/curves),
and only the lowest and the highest point of each span is drawn, so that no spike is lost.

A plot takes whatever width it is given. Only its lines stretch: the labels keep their size.
"""

import bisect
import functools
import itertools
import math
import urllib.parse
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_magic.store.curves import AXES, COUNT, OPTIMIZER, Curve, Span
from xla_magic.views import markup
from xla_magic.views.markup import div, escape
from xla_magic.views.readings import number

_WIDTH = 330
_HEIGHT = 144
_LEFT = 50
_RIGHT = 314
_TOP = 8
_BOTTOM = 114
_SPANS = 90
_STRIP_WIDTH = 7
_LARGEST = 1e300
_UNSTRETCHED = 'vector-effect="non-scaling-stroke"'


@dataclass
class Trace:
    label: str
    curve: Curve
    end: int
    """How many slots to draw."""
    colour: str
    members: str = ""
    """What its band spans, such as "ranks". Without that, it has no band."""
    remark: str = ""
    axis: str = COUNT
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
        """Give a point's value and its place, as in "0.4 at step 90 (epoch 2)"."""
        given = {axis: self.curve.x(slot, axis) for axis in reversed(AXES)}
        axis = self.axis
        if axis == OPTIMIZER and (math.isnan(given["step"]) or given["step"] == self.x(slot)):
            axis = "step"
        others = [
            f"{name} {number(x)}" for name, x in given.items() if name != axis and not math.isnan(x)
        ]
        text = f"{self.value(slot)} at {axis} {number(self.x(slot))}"
        return f"{text} ({', '.join(others)})" if others else text


def share(value: float, low: float, high: float) -> float:
    """Place a value between two bounds, from 0 to 1. It works in halves, which cannot overflow."""
    whole = high / 2 - low / 2
    return min(max((value / 2 - low / 2) / whole, 0), 1) if whole else 0.5


def round_levels(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Give at most seven round numbers, evenly spaced, whose range covers `low` and `high`."""
    low, high = (min(max(bound, -_LARGEST), _LARGEST) for bound in (low, high))
    size = max(abs(low), abs(high))
    least = max((high - low) / 5, size / 5000, least_gap, 1 / _LARGEST)
    if low == high:
        least = max(size / 10 or 1, least)
    unit = 10.0 ** math.floor(math.log10(least))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least * 0.999)
    first = math.floor(round(low / gap, 6))
    last = math.ceil(round(high / gap, 6))
    return [count * gap for count in range(first, last + 1)]


def _label(level: float) -> str:
    if 1e4 <= abs(level) < 1e6:
        return f"{level / 1e3:g}k"
    if 1e6 <= abs(level) < 1e9:
        return f"{level / 1e6:g}M"
    return f"{level:g}".replace("e-0", "e-").replace("e+0", "e")


def _stroke(commands: str, colour: str, width: float) -> str:
    if not commands:
        return ""
    return f'<path d="{commands}" stroke="{colour}" stroke-width="{width}" {_UNSTRETCHED}/>'


class Plot:
    """Traces on one scale."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        most_spans = max(_SPANS * 2 // (len(traces) + 1), 12)
        self.traces = [replace(trace, most_spans=most_spans) for trace in traces]
        values = []
        for trace in self.traces:
            values += [trace.curve.means[slot] for slot in trace.slots]
            if trace.members:
                values += filter(math.isfinite, (trace.whole.floor, trace.whole.ceiling))
        self._levels = round_levels(min(values, default=0), max(values, default=0))
        self._first = min(trace.x(0) for trace in traces)
        self._last = max(trace.x(trace.end - 1) for trace in traces)

    def html(self, *, is_live: bool) -> str:
        """An untrusted notebook drops svg tags, so a saved plot is a background image."""
        size = f"position:relative;height:{_HEIGHT}px"
        if is_live:
            return div("plot", self._svg() + self._hovers(), size)
        url = urllib.parse.quote(self._svg(), safe=" <>=/:,.-")
        image = f"background-image:url('data:image/svg+xml,{url}')"
        return div("plot", self._hovers(), f"{size};{image}")

    def _svg(self) -> str:
        grid = "".join(f"M{_LEFT} {self._down(level):.1f}H{_RIGHT}" for level in self._levels)
        lines = _stroke(grid, f"{markup.GREY}4d", 1)
        lines += "".join([*map(self._band, self.traces), *map(self._paths, self.traces)])
        name = f"xm-{zlib.crc32(lines.encode()):x}"  # A page has many plots.
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" width="100%" height="100%" fill="none" '
            'stroke-linecap="round" stroke-linejoin="round" font-size="10" '
            f'font-family="sans-serif"><symbol id="{name}" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
            f'preserveAspectRatio="none">{lines}</symbol><use href="#{name}" height="{_HEIGHT}"/>'
            f'<g fill="{markup.GREY}">{self._labels()}</g></svg>'
        )

    def _hovers(self) -> str:
        """Write upright strips, whose titles give the values of the points nearest to them."""
        drawn = [trace for trace in self.traces[:8] if trace.slots]
        borders = []
        for trace in drawn:
            xs = [self._across(trace.x(slot)) for slot in trace.slots]
            borders.append([(left + right) / 2 for left, right in itertools.pairwise(xs)])
        strips: dict[str, int] = {}
        for left in range(_LEFT, _RIGHT, _STRIP_WIDTH):
            texts = []
            for trace, halfway in zip(drawn, borders, strict=True):
                slot = trace.slots[bisect.bisect_left(halfway, left + _STRIP_WIDTH / 2)]
                texts.append(f"{trace.label[:24]} {trace.reading(slot)}".strip())
            strips.setdefault(escape("\n".join(texts)), left)
        html = ""
        for (title, left), (_, right) in itertools.pairwise([*strips.items(), ("", _WIDTH)]):
            place = f"left:{left / _WIDTH:.1%};width:{(right - left) / _WIDTH:.1%}"
            style = f"position:absolute;top:0;height:100%;{place}"
            html += f'<div class="xm-at" title="{title}" style="{style}"></div>'
        return html

    def _across(self, x: float) -> float:
        return _LEFT + share(x, self._first, self._last) * (_RIGHT - _LEFT)

    def _down(self, value: float) -> float:
        return _BOTTOM - share(value, self._levels[0], self._levels[-1]) * (_BOTTOM - _TOP)

    def _point(self, x: float, value: float) -> str:
        return f"{self._across(x):.0f} {self._down(value):.1f}"

    def _labels(self) -> str:
        is_long = max(len(_label(y)) for y in self._levels) > 5  # A narrow plot would clip it.
        left: float = 0 if is_long else _LEFT - 6
        side = "start" if is_long else "end"
        texts = [(left, self._down(y) + 3, side, _label(y)) for y in self._levels]
        are_whole = self._first % 1 == self._last % 1 == 0
        levels = round_levels(self._first, self._last, least_gap=are_whole)
        for x in [x for x in levels if self._first <= x <= self._last] or [self._first]:
            texts.append((self._across(x), _BOTTOM + 14, "middle", _label(x)))
        texts.append(((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", self.traces[0].axis))
        return "".join(
            f'<text x="{x / _WIDTH:.1%}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'
            for x, y, anchor, text in texts
        )

    def _band(self, trace: Trace) -> str:
        parts = [part for part in trace.spans if part.floor <= part.ceiling]
        if not (trace.members and parts):
            return ""
        edge = [self._point(trace.x(part.first), part.ceiling) for part in parts]
        edge += [self._point(trace.x(part.first), part.floor) for part in reversed(parts)]
        if len(parts) == 1:
            return _stroke(f"M{'L'.join(edge)}", f"{trace.colour}40", 12)
        return f'<path d="M{"L".join(edge)}z" fill="{trace.colour}" opacity=".16"/>'

    def _paths(self, trace: Trace) -> str:
        """Draw red marks where values are not finite, the line, and dots at its extremes."""
        gaps = [self._across(trace.x(part.first)) for part in trace.spans if part.not_finite]
        svg = _stroke("".join(f"M{x:.0f} {_BOTTOM}v-9" for x in gaps), markup.RED, 3)
        points = {slot: self._point(trace.x(slot), trace.curve.means[slot]) for slot in trace.slots}
        if points:
            dots = f"M{points[trace.whole.lowest]}h.01M{points[trace.whole.highest]}h.01"
            svg += _stroke("M" + "L".join(points.values()), trace.colour, 1.7)
            svg += _stroke(dots, trace.colour, 7)
        return svg
