"""%xla_profile: a run's costliest lines, as a MIME bundle."""

from __future__ import annotations

from xla_magic import phrases
from xla_magic.protocol.profiles import PARTS
from xla_magic.store.run import Run
from xla_magic.views import readings, styles, times
from xla_magic.views.markup import escape
from xla_magic.views.styles import div, span, tag

_MOST_LINES = 10
_LEAST_SHARE = 0.01
_NO_TIMES = "This run has no times by line. It was very short, or ran with --no-monitor."


def bundle(run: Run) -> dict[str, str]:
    with run.lock:
        ranks = [rank for attempt in run.attempts for rank in attempt.active]
        found = [
            own
            for n, own in enumerate(run.profile)
            if own.fix or (n < _MOST_LINES and own.share >= _LEAST_SHARE)
        ]
        shares, bar, step = times.shares(ranks), times.bar(ranks), times.step_text(ranks)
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
