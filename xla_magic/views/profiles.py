"""Where a run's time went: the card's bar, and the costliest lines for %xla_profile."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.profiles import PARTS
from xla_magic.store.run import Rank, Run
from xla_magic.views import readings, styles
from xla_magic.views.markup import escape
from xla_magic.views.styles import div, span, tag

_MOST_LINES = 10
_LEAST_SHARE = 0.01
_NO_TIMES = "This run has no times by line. It was very short, or ran with --no-monitor."
_COLOURS = {
    "compiling": "#b267e6",
    "device": styles.GREEN,
    "input": "#e8772e",
    "peers": styles.AMBER,
    "fallback": styles.RED,
    "python": styles.BLUE,
}
_LEAST_SECONDS = 0.5


def bundle(run: Run) -> dict[str, str]:
    with run.lock:
        ranks = [rank for attempt in run.attempts for rank in attempt.active]
        found = [
            own
            for n, own in enumerate(run.profile)
            if own.fix or (n < _MOST_LINES and own.share >= _LEAST_SHARE)
        ]
        shares, bar, step = shares_of(ranks), time_bar(ranks), step_text(ranks)
    facts = readings.title(run), readings.state(run), phrases.duration(run.elapsed)
    title = f"Run {run.id}: {', '.join(facts)}"
    lines = [
        title,
        ", ".join(
            filter(None, [*(f"{PARTS[part]} {own:.0%}" for part, own in shares.items()), step])
        ),
    ]
    parts = [div("head", f"<b>{escape(title)}</b>"), bar]
    for own in found:
        cost = f"{phrases.short_duration(own.seconds)} ({own.share:.0%})"
        lines += [f"{cost:>14}  {own.where}: {own.code}".rstrip(": "), f"{'':16}{own.cause}"]
        lines += [f"{'':16}Fix: {own.fix}"] * bool(own.fix)
        heading = f"<b>{cost}</b> {escape(own.where)} {tag('code', 'code', escape(own.code))}"
        fix = div("", f"<b>Fix:</b> {escape(own.fix)}") if own.fix else ""
        parts.append(
            div(
                f"part {'warning' * bool(fix)}",
                heading + div("", span("faint", escape(own.cause))) + fix,
            )
        )
    if not any(own.fix for own in found):
        lines.append("Nothing avoidable was found." if found else _NO_TIMES)
        parts.append(div("part", lines[-1]))
    return {"text/html": styles.card(*parts), "text/plain": "\n".join(filter(None, lines))}


def shares_of(ranks: Sequence[Rank]) -> dict[str, float]:
    """Of the time of all ranks together. Empty for a very short run."""
    seconds = {part: sum(rank.pulse.times.get(part, 0) for rank in ranks) for part in PARTS}
    whole = sum(seconds.values())
    is_long = ranks and whole >= _LEAST_SECONDS * len(ranks)
    return (
        {part: spent / whole for part, spent in seconds.items() if spent >= whole / 200}
        if is_long
        else {}
    )


def step_text(ranks: Sequence[Rank]) -> str:
    steps = [rank.pulse.step_seconds for rank in ranks if rank.pulse.step_seconds]
    return (
        f"{phrases.short_duration(statistics.median(steps))} a step after warm-up" if steps else ""
    )


def time_bar(ranks: Sequence[Rank]) -> str:
    found = shares_of(ranks)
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
