"""How an attempt ended, and the request that may have ended it."""

from __future__ import annotations

from dataclasses import dataclass, field

from xla_magic.controller.rank_status import RankStatus
from xla_magic.protocol.events import Cause, RunState


@dataclass
class StopRequest:
    """Counts the user's requests. Any thread may add one, and must then wake the controller."""

    count: int = 0

    @property
    def is_set(self) -> bool:
        return self.count > 0

    @property
    def is_urgent(self) -> bool:
        """A second request skips the ranks' grace."""
        return self.count > 1


@dataclass(frozen=True)
class Outcome:
    cause: Cause | None = None
    """None after a success."""
    report: str = ""
    rank: int | None = None
    """The one to blame."""
    statuses: list[RankStatus] = field(default_factory=list)
    """Empty if no rank was started."""
    culprits: list[RankStatus] = field(default_factory=list)
    """Those that failed by themselves, the first cause first."""
    is_kept: bool = False

    @property
    def state(self) -> RunState:
        if self.cause is None:
            return RunState.SUCCEEDED
        return RunState.STOPPED if self.cause is Cause.STOP else RunState.FAILED
