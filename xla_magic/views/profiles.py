"""Where a run's time went: the card's bar, and the costliest lines for %xla_profile."""

import statistics
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.profiles import PARTS
from xla_magic.store.run import Rank, Run
from xla_magic.views import markup, readings
from xla_magic.views.markup import div, escape, span, tag

_MOST_LINES = 10
_LEAST_SHARE = 0.01
_NO_TIMES = "This run has no times by line. It was very short, or ran with --no-monitor."
_COLOURS = {
    "compiling": "#b267e6",
    "device": markup.GREEN,
    "input": "#e8772e",
    "peers": markup.AMBER,
    "fallback": markup.RED,
    "python": markup.BLUE,
}
_LEAST_SECONDS = 0.5


def bundle(run: Run) -> dict[str, str]:
    with run.lock:
        ranks = [rank for attempt in run.attempts for rank in attempt.active]
        findings = run.profile
        shares = [f"{PARTS[part]} {share:.0%}" for part, share in _shares(ranks).items()]
        facts = readings.title(run), readings.state(run), phrases.duration(run.elapsed)
        title = f"Run {run.id}: {', '.join(facts)}"
        lines = [title, phrases.joined(", ", *shares, _step_text(ranks))]
        parts = [div("head", f"<b>{escape(title)}</b>"), time_bar(ranks)]
    costly = [finding for finding in findings[:_MOST_LINES] if finding.share >= _LEAST_SHARE]
    shown = [finding for finding in findings if finding.fix or finding in costly]
    for finding in shown:
        cost = f"{phrases.short_duration(finding.seconds)} ({finding.share:.0%})"
        lines.append(f"{cost:>14}  {finding.where}: {finding.code}".rstrip(": "))
        lines.append(f"{'':16}{finding.cause}")
        html = f"<b>{cost}</b> {escape(finding.where)} {tag('code', 'code', escape(finding.code))}"
        html += div("", span("faint", escape(finding.cause)))
        if finding.fix:
            lines.append(f"{'':16}Fix: {finding.fix}")
            html += div("", f"<b>Fix:</b> {escape(finding.fix)}")
        parts.append(div("part warning" if finding.fix else "part", html))
    if not any(finding.fix for finding in shown):
        lines.append("Nothing avoidable was found." if shown else _NO_TIMES)
        parts.append(div("part", lines[-1]))
    return {"text/html": markup.card(*parts), "text/plain": phrases.joined("\n", *lines)}


def time_bar(ranks: Sequence[Rank]) -> str:
    pieces = ""
    legend = []
    for part, share in _shares(ranks).items():
        colour = _COLOURS[part]
        # Widths that were rounded up could pass 100%, and the last piece would drop out of sight.
        width = int(share * 1000) / 10
        pieces += span("", style=f"float:left;height:8px;width:{width}%;background-color:{colour}")
        legend.append(f"{span('', '■', f'color:{colour}')} {PARTS[part]} {share:.0%}")
    track = div("", pieces, "height:8px;margin:3px 0;border-radius:4px;overflow:hidden")
    words = div("small", " &nbsp; ".join(legend) + " " + span("right", _step_text(ranks)))
    return div("part times", track + words) if pieces else ""


def _shares(ranks: Sequence[Rank]) -> dict[str, float]:
    """Give each part's share of the time of all ranks together. A very short run has none."""
    seconds = {part: sum(rank.pulse.times.get(part, 0) for rank in ranks) for part in PARTS}
    whole = sum(seconds.values())
    if not ranks or whole < _LEAST_SECONDS * len(ranks):
        return {}
    return {part: spent / whole for part, spent in seconds.items() if spent >= whole / 200}


def _step_text(ranks: Sequence[Rank]) -> str:
    steps = [rank.pulse.step_seconds for rank in ranks if rank.pulse.step_seconds]
    if not steps:
        return ""
    return f"{phrases.short_duration(statistics.median(steps))} a step after warm-up"
