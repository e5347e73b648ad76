"""The ranks that --keep leaves alive between cells, and what they have of the notebook."""

from __future__ import annotations

from dataclasses import dataclass, field

from xla_magic import phrases
from xla_magic.backends.layout import Layout
from xla_magic.client.program import Program
from xla_magic.controller import report
from xla_magic.controller.kept_group import KeptGroup
from xla_magic.controller.outcome import Outcome
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.ranks import Stage
from xla_magic.serialization import process_state
from xla_magic.serialization.pack_request import PackedVariables
from xla_magic.serialization.sync_state import SyncState


@dataclass
class _Launch:
    """The notebook at the launch of a cell whose end has yet to be noted."""

    identities: dict[str, int]
    sure: set[str]
    """The names that the cell sets if it succeeds, perhaps to the objects that they had."""


@dataclass
class KeptRanks:
    options: Options
    """Those of the first cell."""
    layout: Layout
    sync_state: SyncState
    env: dict[str, str]
    has_monitor: bool
    holder: KeptGroup = field(default_factory=KeptGroup)
    runs: list[str] = field(default_factory=list)
    """The ids of those that have used them."""
    _launch: _Launch | None = None

    @property
    def pids(self) -> set[int | None]:
        return {worker.pid for worker in self.holder.group.workers} if self.holder.group else set()

    @property
    def stop_command(self) -> str:
        return " ".join(["%xla_stop", *self.runs[-1:]])

    def describe(self) -> str:
        ranks = phrases.count(self.layout.first.world_size, "rank")
        return f"{ranks} kept on {self.layout.hardware}"

    def check(self, options: Options) -> None:
        """Refuse a cell that asks for other ranks than these."""
        plan = self.layout.first
        for flag, asked, has in (
            ("--nprocs", options.nprocs, self.layout.devices),
            ("--device", options.device, plan.device),
            ("--backend", options.backend, self.layout.backend.flag_value),
            ("--hosts", None if options.hosts == "auto" else options.hosts, self.options.hosts),
            ("--spmd", options.spmd or None, plan.spmd),
            ("--no-monitor", options.no_monitor or None, not self.has_monitor),
        ):
            if asked not in (None, has):
                wish = flag if asked is True else f"{flag} {asked}"
                raise UsageError(
                    f"There are {self.describe()}, and this cell asks for {wish}. Drop {flag} to "
                    f"continue in them, or free them first with {self.stop_command}."
                )

    def loss(self) -> str:
        """How the ranks were lost while they were idle, if they were."""
        group = self.holder.group
        if group is None or group.is_whole:
            return ""
        dead = next((worker for worker in group.workers if worker.exit), None)
        if group.host_failure or dead is None:
            return group.host_failure
        return f"Kept rank {dead.rank} {report.death(dead.exit)} while idle."

    def note_launch(self, program: Program, options: Options, packed: PackedVariables) -> None:
        sync = self.sync_state
        assert packed.draft
        sync.commit(packed.draft, packed.definitions)
        sync.watched |= packed.helper_reads | program.names.deferred
        identities = {name: id(value) for name, value in list(program.namespace.items())}
        self._launch = _Launch(identities, program.names.sure)
        self.env |= options.overrides

    def note_end(self, outcome: Outcome, *, was_followed: bool) -> None:
        """What the notebook changed during the cell is newer than what the ranks set in it.

        `was_followed` says that the notebook has run nothing since the launch.
        """
        launch, self._launch, sync = self._launch, None, self.sync_state
        if launch is None or self.holder.is_gone:
            return
        statuses = outcome.statuses
        if not statuses or any(own.stage is Stage.LOADING and own.failed for own in statuses):
            sync.roll_back()
            return
        sync.confirm()
        if was_followed:  # Loading results may have imported a library that has settings.
            sync.note_process_state(process_state.capture())
        reports = [status.idle for status in statuses if status.idle]
        rebound = {name for idle in reports for name in idle.rebound}
        rebound |= set() if outcome.cause else launch.sure
        sync.in_ranks |= rebound
        same = (n for n in rebound if launch.identities.get(n) == id(sync.namespace.get(n)))
        sync.set_by_ranks(set(same) - sync.writes.names)
        sync.released(key for idle in reports for key in idle.released)
        sync.imported_by_ranks(name for idle in reports for name in idle.modules)
