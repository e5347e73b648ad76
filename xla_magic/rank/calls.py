"""The functions of xla_magic that a cell calls."""

from __future__ import annotations

from typing import SupportsFloat

from xla_magic.rank import context
from xla_magic.rank.metrics import as_number


def log(**metrics: SupportsFloat) -> None:
    """Add a point to each of these curves, as in `log(loss=loss)`.

    An XLA scalar is read after the step that computes it, so no graph runs early. Outside a rank
    the numbers are checked and dropped, so that the same code runs in an ordinary cell.
    """
    rank = context.find()
    for name, value in metrics.items():
        if rank and rank.channel.is_open:
            rank.progress.metrics.add(name, value)
        else:
            as_number(name, value)


def attempt() -> int:
    """Which attempt this is under --retries, counting from 1."""
    rank = context.find()
    return rank.job.attempt if rank else 1
