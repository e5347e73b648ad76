"""Notices a logged number that is NaN or infinite."""

import math
from collections.abc import Iterator, Mapping

from xla_magic.checks import mistakes
from xla_magic.protocol.events import Logged, Notice


def not_finite(
    logged: Logged, rank: int, places: Mapping[str, str], *, has_steps: bool
) -> Iterator[Notice]:
    """Warn of each curve's first such point. `places` says where each name was first logged."""
    for name, values in logged.values.items():
        if math.isfinite(sum(values)):
            continue
        for value, step, call in zip(values, logged.steps[name], logged.calls[name], strict=True):
            # A best score so far may well begin as infinite.
            if math.isnan(value) or (math.isinf(value) and "best" not in name):
                moment = f"step {step}" if has_steps else f"call {call} of log()"
                where = f" ({places[name]})" if name in places else ""
                yield mistakes.NOT_FINITE.warning(
                    name=name, value=value, moment=moment, rank=rank, where=where
                )
                break
