"""The ranks that --keep leaves alive between cells."""

from __future__ import annotations

from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.backends.layout import Layout
from xla_magic.controller import event_loop, report
from xla_magic.controller.rank_status import RankStatus
from xla_magic.controller.worker_group import WorkerGroup
from xla_magic.errors import UsageError
from xla_magic.options import Options
from xla_magic.protocol.ranks import Release
from xla_magic.serialization.sync_state import SyncState

_LEAVE_SECONDS = 4.0
GONE = "The kept ranks' state is gone. The next --keep cell starts fresh ranks."


@dataclass
class KeptRanks:
    options: Options
    layout: Layout
    sync_state: SyncState
    env: dict[str, str]
    group: WorkerGroup | None = None

    def describe(self) -> str:
        ranks = phrases.count(self.layout.first.world_size, "rank")
        return f"{ranks} kept on {self.layout.hardware}"

    def check(self, options: Options) -> None:
        """Refuse a cell that asks for other ranks than these."""
        plan = self.layout.first
        for flag, asked, has in (
            ("--nprocs", options.nprocs, self.layout.devices),
            ("--device", options.device, plan.device),
            ("--backend", options.backend, plan.backend),
            ("--hosts", None if options.hosts == "auto" else options.hosts, self.options.hosts),
            ("--spmd", options.spmd or None, plan.spmd),
        ):
            if asked not in (None, has):
                wish = flag if asked is True else f"{flag} {asked}"
                raise UsageError(
                    f"There are {self.describe()}, and this cell asks for {wish}. Drop {flag} to "
                    "continue in them, or free them first with %xla_stop."
                )

    def loss(self) -> str:
        """How the ranks were lost while they were idle, if they were."""
        if self.group is None or self.group.is_whole:
            return ""
        dead = next((one for one in self.group.workers if one.exit), None)
        if self.group.host_failure or dead is None:
            return self.group.host_failure
        return f"Kept rank {dead.rank} {report.death(RankStatus(0, exit=dead.exit))} while idle."


current: KeptRanks | None = None


def free() -> KeptRanks | None:
    """End the kept ranks, and give what they were."""
    global current
    kept, current = current, None
    if kept and kept.group:
        event_loop.wait(_dismiss(kept.group))
    return kept


async def _dismiss(group: WorkerGroup) -> None:
    for worker in group.workers:
        worker.send(Release())
    await group.until(lambda: all(one.exit for one in group.workers), _LEAVE_SECONDS)
    await group.kill(_LEAVE_SECONDS)
