"""The controller's side of --keep: a group of ranks that outlasts its run."""

from __future__ import annotations

from dataclasses import dataclass

from xla_magic.controller.outcome import Outcome
from xla_magic.controller.worker_group import WorkerGroup

KEPT_STATE_GONE = "The kept ranks' state is gone. The next --keep cell starts fresh ranks."
_LEAVE_SECONDS = 4.0


@dataclass
class KeptGroup:
    """Holds the ranks from one run to the next."""

    group: WorkerGroup | None = None
    is_gone: bool = False

    async def settle(self, outcome: Outcome, *, was_used: bool) -> list[str]:
        """After a run, end the ranks if they are of no more use. Gives what to tell the user."""
        is_untouched = not outcome.statuses and not was_used
        if outcome.is_kept or (is_untouched and self.group and self.group.is_whole):
            return ["The kept ranks still have their variables."] if outcome.cause else []
        self.is_gone = True
        await self.dismiss()
        return [KEPT_STATE_GONE] if self.group and self.group.master else []

    async def dismiss(self) -> None:
        if self.group:
            await self.group.dismiss(_LEAVE_SECONDS)
