"""The logs in a run's folder, as text of a size that a notebook can take."""

from __future__ import annotations

import os
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.store.run import Rank, Run
from xla_magic.store.screen import plain_lines
from xla_magic.views import readings

_MOST_BYTES = 300_000


def text(run: Run, numbers: Sequence[int] | None) -> str:
    if not run.world_size:  # Its format is a later one.
        raise UsageError(run.report)
    run.catch_up()
    if numbers and max(numbers) >= run.world_size:
        raise UsageError(f"Run {run.id} has ranks 0 to {run.world_size - 1}, not {max(numbers)}.")
    chosen = [
        (attempt, rank)
        for attempt in run.attempts
        for rank in attempt.active
        if rank.screen.size and (numbers is None or rank.number in numbers)
    ]
    lines = [f"Run {run.id}: {readings.title(run)}, {run.state}"]
    for attempt, rank in chosen:
        name = ", ".join(filter(None, [readings.attempt_name(run, attempt), f"rank {rank.number}"]))
        lines += [f"--- {name}", *_end(rank, _MOST_BYTES // len(chosen))]
    if not chosen:
        lines.append("Nothing was printed.")
    if run.report:
        lines += ["---", run.report]
    return "".join(f"{line}\n" for line in lines)


def _end(rank: Rank, budget: int) -> list[str]:
    try:
        with open(rank.log, "rb") as file:
            skipped = file.seek(max(os.fstat(file.fileno()).st_size - budget, 0))
            data = file.read(budget)
    except OSError:
        return [line.text for line in rank.screen.lines]
    where = phrases.nearby(str(rank.log))
    note = [f"({phrases.size(skipped)} more before this, in {where})"] if skipped else []
    return note + plain_lines(data, data.count(b"\n") + 1)
