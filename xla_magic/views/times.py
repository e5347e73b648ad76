"""Where the ranks' time went, as one bar."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.profiles import PARTS
from xla_magic.store.run import Rank
from xla_magic.views import styles
from xla_magic.views.styles import div, span

_COLOURS = {
    "compiling": "#b267e6",
    "device": styles.GREEN,
    "input": "#e8772e",
    "peers": styles.AMBER,
    "fallback": styles.RED,
    "python": styles.BLUE,
}
_LEAST_SECONDS = 0.5


def shares(ranks: Sequence[Rank]) -> dict[str, float]:
    """Of the time of all ranks together. Empty for a very short run."""
    seconds = {part: sum(rank.pulse.times.get(part, 0) for rank in ranks) for part in PARTS}
    whole = sum(seconds.values())
    is_long = ranks and whole >= _LEAST_SECONDS * len(ranks)
    return (
        {part: own / whole for part, own in seconds.items() if own >= whole / 200}
        if is_long
        else {}
    )


def step_text(ranks: Sequence[Rank]) -> str:
    steps = [rank.pulse.step_seconds for rank in ranks if rank.pulse.step_seconds]
    return (
        f"{phrases.short_duration(statistics.median(steps))} a step after warm-up" if steps else ""
    )


def bar(ranks: Sequence[Rank]) -> str:
    found = shares(ranks)
    # Widths that were rounded up could pass 100%, and the last piece would drop out of sight.
    widths = {part: int(share * 1000) / 10 for part, share in found.items()}
    pieces = (
        span("", style=f"float:left;height:8px;width:{width}%;background-color:{_COLOURS[part]}")
        for part, width in widths.items()
    )
    legend = (
        f"{span('', '■', f'color:{_COLOURS[part]}')} {PARTS[part]} {share:.0%}"
        for part, share in found.items()
    )
    track = div("", "".join(pieces), "height:8px;margin:3px 0;border-radius:4px;overflow:hidden")
    words = div("small", " &nbsp; ".join(legend) + " " + span("right", step_text(ranks)))
    return div("part times", track + words) if found else ""
