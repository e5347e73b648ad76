"""The ranks that --keep leaves alive between cells, and what they have of the notebook."""

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from xla_magic import phrases
from xla_magic.backends.layout import Layout
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.reports import report
from xla_magic.controller.worker_group import KeptGroup
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.ranks import Stage
from xla_magic.state.code.program import Program
from xla_magic.state.kept import SyncState
from xla_magic.state.planning import PackedVariables
from xla_magic.state.resets import reader
from xla_magic.state.resets.effects import Reading


@dataclass
class KeptRanks:
    options: Options
    """The options of the cell that started them."""
    layout: Layout
    sync_state: SyncState
    env: dict[str, str]
    has_monitor: bool
    holder: KeptGroup = field(default_factory=KeptGroup)
    runs: list[str] = field(default_factory=list)
    """The ids of the runs that have used them."""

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
            ("--data-parallel", options.data_parallel or None, self.options.data_parallel),
            ("--no-monitor", options.no_monitor or None, not self.has_monitor),
        ):
            if asked not in (None, has):
                wish = flag if asked is True else f"{flag} {asked}"
                raise UsageError(
                    f"There are {self.describe()}, and this cell asks for {wish}. Drop {flag} to "
                    f"continue in them, or free them first with {self.stop_command}."
                )

    def loss(self) -> str:
        """Say how the ranks were lost while they were idle, if they were."""
        group = self.holder.group
        if group is None or group.is_whole:
            return ""
        dead = next((worker for worker in group.workers if worker.exit), None)
        if group.host_failure or dead is None:
            return group.host_failure
        return f"Kept rank {dead.rank} {report.death(dead.exit)} while idle."

    def note_launch(self, program: Program, options: Options, packed: PackedVariables) -> None:
        assert packed.draft
        self.sync_state.commit(packed.draft, packed.definitions, program.names.sure)
        self.sync_state.watched |= packed.helper_reads | program.names.deferred
        self.env |= options.overrides

    def note_end(self, outcome: Outcome, *, was_followed: bool) -> None:
        """`was_followed` says that the notebook has run nothing since the launch."""
        statuses = outcome.statuses
        if not statuses or any(rank.failed and rank.stage == Stage.LOADING for rank in statuses):
            self.sync_state.roll_back()
        elif not self.holder.is_gone:
            reports = [status.idle for status in statuses if status.idle]
            self.sync_state.confirm(
                reports, has_succeeded=not outcome.cause, was_followed=was_followed
            )


@dataclass(eq=False)
class RunningStatement:
    source: ast.stmt | FunctionType
    code: CodeType
    reading: Reading | None = None
    launches: int = 0
    """How many runs it has started so far."""
    has_failed: bool = False

    def read(self, state: SyncState) -> Reading:
        return reader.read(self.source, self.code, state.namespace, state.tracked)


class Statements:
    """Notes what the notebook's statements write, so that kept ranks get those writes too.

    `kept` gives the state of the kept ranks. With no such ranks, nothing is read.

    A statement may itself start runs, as a loop around `spawn()` does. Each run then gets the
    writes that come before it.
    """

    def __init__(self, kept: Callable[[], SyncState | None]) -> None:
        self.kept = kept
        self._running: list[RunningStatement] = []

    @contextlib.contextmanager
    def running(
        self, source: ast.stmt | FunctionType, code: CodeType
    ) -> Iterator[RunningStatement]:
        statement = RunningStatement(source, code)
        if state := self.kept():
            statement.reading = statement.read(state)
        self._running.append(statement)
        try:
            yield statement
        except BaseException:
            statement.has_failed = True
            raise
        finally:
            self._running.remove(statement)
            if statement.reading:
                self._record(statement, has_ended=True)

    def launching(self) -> None:
        """Call this before a run takes its look at the notebook."""
        for statement in self._running:
            self._record(statement, has_ended=False)
            statement.launches += 1

    def _record(self, statement: RunningStatement, *, has_ended: bool) -> None:
        """Note the latest writes. If we cannot tell how far the statement is, all are doubts."""
        if not (state := self.kept()):
            return
        if not statement.reading:  # It has started the kept ranks itself, and is halfway through.
            statement.reading = statement.read(state)
            statement.reading.has_unsure_launch = True
        reading = statement.reading
        state.writes.mentioned |= reading.mentioned
        ahead = reading.stretches[statement.launches :]
        is_in_step = len(ahead) == 1 if has_ended else len(ahead) > 1
        is_placed = is_in_step and not reading.has_unsure_launch
        stretches = ahead[:1] if is_placed else reading.stretches
        for write in itertools.chain(*stretches):
            is_part = write.step.how in ("attribute", "item")
            if not is_part or state.record.graph.nodes.keys() & {write.owner, *write.within}:
                is_sure = write.is_sure and is_placed and not statement.has_failed
                state.writes.note(write._replace(is_sure=is_sure))
