"""The ranks that --keep leaves alive between cells, and what they have of the notebook."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from xla_magic import phrases
from xla_magic.backends.layout import Layout
from xla_magic.client.program import Program
from xla_magic.controller import report
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.run_controller import KeptGroup
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.ranks import Stage
from xla_magic.serialization import process_state
from xla_magic.serialization.sync_state import Snapshot, SyncState
from xla_magic.serialization.variables import PackedVariables


@dataclass
class _Launch:
    """The notebook at the launch of a cell whose end has yet to be noted."""

    sent: list[str]
    new_tokens: set[str]
    identities: dict[str, int]
    settable: dict[str, Snapshot]
    """The variables that a background cell may set."""


@dataclass
class KeptRanks:
    options: Options
    """Those of the first cell."""
    layout: Layout
    sync_state: SyncState
    env: dict[str, str]
    holder: KeptGroup = field(default_factory=KeptGroup)
    _launch: _Launch | None = None

    @property
    def pids(self) -> set[int | None]:
        return {worker.pid for worker in self.holder.group.workers} if self.holder.group else set()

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
        ):
            if asked not in (None, has):
                wish = flag if asked is True else f"{flag} {asked}"
                raise UsageError(
                    f"There are {self.describe()}, and this cell asks for {wish}. Drop {flag} to "
                    "continue in them, or free them first with %xla_stop."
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
        settable = (program.names.binds | packed.helper_writes) - packed.sizes.keys()
        self._launch = _Launch(
            list(packed.sizes),
            packed.definitions.keys() - sync.definitions.by_token.keys(),
            {name: id(value) for name, value in list(program.namespace.items())},
            sync.snapshot(settable) if options.background else {},
        )
        sync.settle(sync.snapshot(packed.sizes))
        sync.settle_definitions(packed.definitions)
        sync.settle_process_state(process_state.capture())
        sync.sent |= packed.sizes.keys()
        sync.watched |= packed.helper_reads | program.names.deferred
        self.env |= options.env

    def note_assigned(self, names: Collection[str]) -> None:
        """An ordinary cell set these, perhaps to the same objects."""
        self.sync_state.rebound(names)
        if self._launch:
            for name in names:
                self._launch.identities.pop(name, None)
                self._launch.settable.pop(name, None)

    def note_end(self, outcome: Outcome, *, was_followed: bool) -> None:
        """What the notebook changed during the cell is newer than what the ranks set in it.

        `was_followed` says that the notebook has run nothing since the launch.
        """
        launch, self._launch, sync = self._launch, None, self.sync_state
        if launch is None or self.holder.is_gone:
            return
        statuses = outcome.statuses
        if was_followed:  # Loading results may have imported a library that has settings.
            sync.settle_process_state(process_state.capture())
        if not statuses or any(own.stage is Stage.LOADING and own.failed for own in statuses):
            sync.unsettle(launch.sent, launch.new_tokens)
        rebound = {name for status in statuses for name in status.rebound or ()}
        sync.in_ranks |= rebound
        sync.settle({name: launch.settable[name] for name in rebound & launch.settable.keys()})
        unforeseen = rebound - launch.settable.keys() - set(() if was_followed else launch.sent)
        same = (n for n in unforeseen if launch.identities.get(n) == id(sync.namespace.get(n)))
        sync.settle(sync.snapshot(same))
