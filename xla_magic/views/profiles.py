"""Where a run's time went: the card's bar, and the costliest lines for %xla_profile."""

import collections
import statistics
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.protocol.profiles import IN_TRAINING, PARTS
from xla_magic.store import profile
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
        attempts = [attempt.active for attempt in run.attempts]
        findings = run.profile
        shares = [f"{PARTS[part]} {share:.0%}" for part, share in _shares(attempts).items()]
        facts = readings.title(run), readings.state(run), phrases.duration(run.elapsed)
        title = f"Run {run.id}: {', '.join(facts)}"
        heading = div("head", f"<b>{escape(title)}</b>")
        summary = phrases.joined(", ", *shares, _step_text(attempts))
        blocks = [(title, heading), (summary, time_bar(*attempts))]
        if scope := _scope(run):
            blocks.append((scope, div("part", span("faint", escape(scope)))))
    costly = [finding for finding in findings[:_MOST_LINES] if finding.share >= _LEAST_SHARE]
    shown = [finding for finding in findings if finding.fix or finding in costly]
    by_line: dict[str, list[profile.Finding]] = {}
    for finding in shown:
        by_line.setdefault(finding.where, []).append(finding)
    blocks += map(_line, sorted(by_line.values(), key=_share, reverse=True))
    if verdict := _verdict(shown):
        blocks.append((verdict, div("part", escape(verdict))))
    lines, parts = zip(*blocks, strict=True)
    return {"text/html": markup.card(*parts), "text/plain": phrases.joined("\n", *lines)}


def _line(causes: Sequence[profile.Finding]) -> tuple[str, str]:
    """Show one of the user's lines with all its causes, as text and as HTML."""
    first = causes[0]
    lines = [f"{_cost(causes):>14}  {first.where}: {first.code}".rstrip(": ")]
    html = f"<b>{_cost(causes)}</b> {escape(first.where)} {tag('code', 'code', escape(first.code))}"
    for finding in causes:
        cause = f"{_cost([finding])} {finding.cause}" if len(causes) > 1 else finding.cause
        lines.append(f"{'':16}{cause}")
        html += div("", span("faint", escape(cause)))
        if finding.fix:
            lines.append(f"{'':16}Fix: {finding.fix}")
            html += div("", f"<b>Fix:</b> {escape(finding.fix)}")
    has_fix = any(finding.fix for finding in causes)
    return "\n".join(lines), div("part warning" if has_fix else "part", html)


def _cost(findings: Sequence[profile.Finding]) -> str:
    seconds = sum(finding.seconds for finding in findings)
    return f"{phrases.short_duration(seconds)} ({_share(findings):.0%})"


def _share(findings: Sequence[profile.Finding]) -> float:
    return sum(finding.share for finding in findings)


def _scope(run: Run) -> str:
    """Say what the seconds cover, where that is not simply the run's own time."""
    timed = [attempt for attempt in run.attempts if attempt.reports]
    sentences = []
    if len(timed) > 1:
        items = {attempt.item for attempt in timed}
        noun = "item" if len(items) == len(timed) else "attempt"
        sentences.append(f"The seconds are added up over {phrases.count(len(timed), noun)}.")
        if "parallel" in run.flags:
            sentences.append("These ran side by side, so the sum can pass the run's own time.")
    elif timed and (findings := run.profile) and findings[0].share:
        whole = findings[0].seconds / findings[0].share
        if run.elapsed - whole > max(1, run.elapsed / 10):
            in_cell = phrases.short_duration(whole)
            sentences.append(f"The shares are of the {in_cell} that the ranks spent in the cell.")
    if any(report.prompt_seconds for attempt in timed for report in attempt.reports.values()):
        sentences.append("Time at a prompt is left out.")
    return " ".join(sentences)


def _verdict(shown: Sequence[profile.Finding]) -> str:
    """Plain Python gets no fix, since only the user can tell whether its work is needed."""
    plain = [finding for finding in shown if finding.kind in profile.PLAIN and not finding.fix]
    unknown = [finding for finding in plain if finding.cause != IN_TRAINING]
    lines = [finding for finding in unknown if finding.code and finding.share >= 0.2]
    if _share(lines) > 0.5 and sum(finding.seconds for finding in lines) >= 1:
        places = phrases.listed(finding.where for finding in lines)
        return (
            f"{_share(lines):.0%} of the time is Python, at {places}. If that loads or prepares "
            "data, do it once in an ordinary cell, or in a DataLoader with num_workers."
        )
    if any(finding.fix for finding in shown):
        return ""
    return "Nothing avoidable was found." if shown else _NO_TIMES


def time_bar(*attempts: Sequence[Rank]) -> str:
    """Draw one bar for the ranks of all these attempts."""
    pieces = ""
    legend = []
    for part, share in _shares(attempts).items():
        colour = _COLOURS[part]
        # Widths that were rounded up could pass 100%, and the last piece would drop out of sight.
        width = int(share * 1000) / 10
        pieces += span("", style=f"float:left;height:6px;width:{width}%;background-color:{colour}")
        legend.append(span("", f"{span('', '●', f'color:{colour}')} {PARTS[part]} {share:.0%}"))
    track = div("", pieces, "height:6px;margin:2px 0 6px;border-radius:3px;overflow:hidden")
    words = div("line small", " ".join([*legend, span("right", _step_text(attempts))]))
    return div("part times", track + words) if pieces else ""


def _shares(attempts: Sequence[Sequence[Rank]]) -> dict[str, float]:
    """Give each part's share of the time of all ranks together. A very short run has none."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for ranks in attempts:
        for rank, unwanted in _waits_for_prompts(ranks).items():
            for part, spent in sorted(rank.pulse.times.items(), key=lambda part: -part[1]):
                taken = min(unwanted, spent) if part in ("peers", "device") else 0
                unwanted -= taken
                seconds[part] += spent - taken
    whole = sum(seconds[part] for part in PARTS)
    if not whole or whole < _LEAST_SECONDS * sum(map(len, attempts)):
        return {}
    return {part: seconds[part] / whole for part in PARTS if seconds[part] >= whole / 200}


def _waits_for_prompts(ranks: Sequence[Rank]) -> dict[Rank, float]:
    """Give the time that each rank may have spent waiting for another, which was at a prompt."""
    prompted = {rank: rank.profiled.prompt_seconds if rank.profiled else 0 for rank in ranks}
    longest = max(prompted.values(), default=0)
    return {rank: longest - seconds for rank, seconds in prompted.items()}


def _step_text(attempts: Sequence[Sequence[Rank]]) -> str:
    """The slowest rank sets the pace of an attempt. Items whose paces differ get a range."""
    slowest = []
    for ranks in attempts:
        undisturbed = [rank for rank, waited in _waits_for_prompts(ranks).items() if not waited]
        slowest.append(max((rank.pulse.step_seconds for rank in undisturbed), default=0))
    steps = sorted(filter(None, slowest))
    if not steps:
        return ""
    text = phrases.short_duration(statistics.fmean(steps))
    if steps[-1] > 1.5 * steps[0]:
        text = f"{phrases.short_duration(steps[0])} to {phrases.short_duration(steps[-1])}"
    return f"{text} a step after warm-up"
