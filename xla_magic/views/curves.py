"""Chooses which curves share a chart: a metric and its validation twin, or several attempts'."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.events import RankState
from xla_magic.store.run import Attempt
from xla_magic.views import charts, styles
from xla_magic.views.charts import Line
from xla_magic.views.markup import escape

_MOST_CHARTS, _MOST_LINES, _MOST_IN_ALL = 8, 10, 32
_HELD_OUT = re.compile(
    r"^(val|valid|validation|eval|test)[_/ .]|[_/ .](val|valid|validation|test)$"
)
_TRAINING = re.compile(r"^train(ing)?[_/ .]|[_/ .](train|step)$")

Labelled = Sequence[tuple[str, Attempt]]
"""With empty labels, it is one attempt alone."""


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
        charts.figure(name, [*found[name], *_twins(name, found)], is_live=is_live)
        for name in names[:most]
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
        f"  {name[:80]}{f', {line.label}' * bool(line.label)}: {charts.summary(line)}"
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
