"""How ranks agree to stop at one and the same step, though clocks and signals differ."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from xla_magic.protocol.ranks import StopReason
from xla_magic.worker import context
from xla_magic.worker.orderly_stop import OrderlyStop

_SECONDS_APART = 0.1
_MOST_STEPS_APART = 32


class Vote(NamedTuple):
    reason: str
    """Why this rank wants to stop, if it does."""
    step_seconds: float


class StopVotes:
    """Ranks vote after every step, or after a few if steps are short."""

    def __init__(self, voters: int) -> None:
        self._is_alone = voters == 1
        self.save_seconds = 0.0
        """How long before the time limit a save must begin."""
        self.restart()

    def restart(self) -> None:
        """The next steps may be of another length."""
        self.steps_left, self._steps, self._since = 1, 0, time.monotonic()
        self._earlier_seconds = 0.0

    def stepped(self) -> bool:
        """Says whether a vote is due."""
        self._steps += 1
        self.steps_left -= 1
        return self.steps_left <= 0

    def own(self) -> Vote:
        now, stop = time.monotonic(), context.hook(OrderlyStop)
        seconds = (now - self._since) / max(self._steps, 1)
        # The shorter of two steps, since a first one may have compiled.
        lead = min(seconds, self._earlier_seconds) + self.save_seconds
        if stop is None:
            return Vote("", seconds)
        is_late = now + lead > stop.deadline
        return Vote(str(stop.wanted or (StopReason.TIME_LIMIT if is_late else "")), seconds)

    def count(self, votes: Iterable[Vote]) -> StopReason | None:
        reasons, seconds = zip(*votes, strict=True)
        fitting = int(_SECONDS_APART / max(*seconds, 1e-6))
        self.steps_left = 1 if self._is_alone else max(min(fitting, _MOST_STEPS_APART), 1)
        self._steps, self._since, self._earlier_seconds = 0, time.monotonic(), max(seconds)
        return next((reason for reason in StopReason if reason.value in reasons), None)
