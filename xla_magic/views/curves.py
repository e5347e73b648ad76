"""The numbers from log() as small SVG charts. The cost does not grow with their length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from xla_magic.store.run import Rank
from xla_magic.views import markup, readings

_WIDTH, _HEIGHT = 260, 64
_POINTS = 100
_SAMPLES = 6
_MOST_CHARTS = 8
_MOST_LINES = 16


def charts(ranks: Sequence[Rank]) -> str:
    names = list(dict.fromkeys(name for rank in ranks for name in rank.series))
    drawn = "".join(_chart(name, ranks) for name in names[:_MOST_CHARTS])
    if len(names) > _MOST_CHARTS:
        drawn += f"<i>{len(names) - _MOST_CHARTS} more in Run.ranks[i].metrics</i>"
    return f'<div class="xm-charts">{drawn}</div>' if names else ""


def _chart(name: str, ranks: Sequence[Rank]) -> str:
    every = [rank.series[name] for rank in ranks if rank.series.get(name)]
    if not every:
        return ""
    longest = max(map(len, every))
    step = math.ceil(longest / _POINTS)
    lines = [_thinned(values, step) for values in every[:: math.ceil(len(every) / _MOST_LINES)]]
    mean = [_mean(column) for column in itertools.zip_longest(*lines, fillvalue=math.nan)]
    finite = [value for line in lines for value in line if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)

    across = [f"{2 + (_WIDTH - 4) * n / max(len(mean) - 1, 1):.0f}" for n in range(len(mean))]
    span = high / 2 - low / 2  # In halves, which cannot overflow.

    def path(values: list[float], kind: str) -> str:
        commands, is_drawing = [], False
        for x, value in zip(across, values, strict=False):
            if is_finite := math.isfinite(value):
                y = _HEIGHT - 3 - ((value / 2 - low / 2) / span if span else 0.5) * (_HEIGHT - 6)
                commands.append(f"L{x} {y:.1f}" if is_drawing else f"M{x} {y:.1f}h0")
            is_drawing = is_finite
        return f'<path class="{kind}" fill="none" d="{"".join(commands)}"/>'

    faint = "".join(path(line, "xm-each") for line in lines) if len(lines) > 1 else ""
    now = sum(values[-1] / len(every) for values in every)
    tone = "" if math.isfinite(now) else "xm-bad"
    label = markup.escape(name[:60])
    return (
        f'<figure><figcaption><span>{label}</span> <b class="{tone}">'
        f"{readings.number(float(f'{now:.10g}'))}</b></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" role="img" '
        f'preserveAspectRatio="none" aria-label="{label}">{faint}{path(mean, "xm-mean")}</svg>'
        f"<small><span>{readings.number(low)} to {readings.number(high)}</span> "
        f"<span>{longest:,} point{'s' * (longest > 1)}</span></small></figure>"
    )


def _thinned(values: Sequence[float], step: int) -> list[float]:
    if step == 1:
        return list(values)
    stride = math.ceil(step / _SAMPLES)
    return [_mean(values[start : start + step : stride]) for start in range(0, len(values), step)]


def _mean(values: Sequence[float]) -> float:
    if math.isfinite(total := sum(values)):
        return total / len(values)
    finite = [value for value in values if math.isfinite(value)]
    return sum(value / len(finite) for value in finite) if finite else math.nan
