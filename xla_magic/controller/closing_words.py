"""What a run that did not succeed says last: what is left of it, and how to go on."""

from __future__ import annotations

from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.store.run import Run


def at_time_limit(outcome: Outcome, spec: RunSpec, run: Run) -> str:
    """One line."""
    ways = [outcome.how_to_go_on, _next_item(spec, run)]
    if not any(ways):
        ways = ["To go on from here another time, save the training with xla_magic.Checkpoint."]
    limit = phrases.duration(spec.time_limit or 0)
    return " ".join([f"Stopped for the time limit of {limit}.", *filter(None, ways)])


def after_failure(outcome: Outcome, spec: RunSpec, run: Run, names: Sequence[str]) -> list[str]:
    """`names` are those of the results that have come back."""
    lines = [outcome.how_to_go_on, _next_item(spec, run)]
    if variables := [
        f"`{name}`"
        for name in names
        if not name.startswith(RETURN_VALUE + "_") and name != RETURN_VALUE
    ]:
        line = f"%xla_recover {run.id} will bring {phrases.listed(variables)} into the notebook."
        active = [status for status in outcome.statuses if status.is_active]
        for name in (name for name in spec.gathers if name in names and not spec.items):
            if lacking := [status.rank for status in active if name not in status.result_names]:
                line += f" `{name}` has None for {phrases.ranks(lacking)}."
        lines.append(line)
    if RETURN_VALUE in names:
        lines.append(f"xla_magic.last_run().results still has `{RETURN_VALUE}`.")
    return list(filter(None, lines))


def _next_item(spec: RunSpec, run: Run) -> str:
    if not 0 < run.finished_items < len(spec.items):
        return ""
    return f"To go on from {spec.items[run.finished_items]}, add --resume {run.id}."
