"""What is known of an attempt: each rank's status, and how the whole has ended."""

from dataclasses import dataclass, field, replace
from typing import Any

from xla_magic import phrases
from xla_magic.controller.worker_group import Worker
from xla_magic.protocol import ranks
from xla_magic.protocol.events import Cause, Pulse, RunState
from xla_magic.protocol.hosts import Exited, Traced
from xla_magic.protocol.messages import Message
from xla_magic.protocol.places import Place

_TRACE_BYTES = 1 << 18


@dataclass(eq=False)
class RankStatus:
    worker: Worker
    rank: int = -1
    host: str = ""
    is_active: bool = True
    stage: ranks.Stage = ranks.Stage.OPENING
    finished: ranks.Finished | None = None
    failed: ranks.Failed | None = None
    idle: ranks.Idle | None = None
    waiting: ranks.Waiting | None = None
    pulse: Pulse = field(default_factory=Pulse)
    stack: list[Place] | None = None
    trace: bytes = b""
    """The text of faulthandler. Only the first rank of a process has it."""
    fault_time: float | None = None
    """When we heard that it had failed by itself."""
    is_signalled: bool = False
    is_blameless: bool = False
    """It died because we stopped it, or with the other rank of its process."""
    tail: bytes = b""
    incoming: bytearray = field(default_factory=bytearray)
    results: bytearray = field(default_factory=bytearray)
    """The latest pickle that has arrived whole. `incoming` holds the start of the next."""
    result_names: list[str] = field(default_factory=list)
    said: dict[type[Message], Any] = field(default_factory=dict)
    """Its latest message of each other kind."""

    @property
    def exit(self) -> Exited | None:
        return self.worker.exit

    @property
    def is_numbered(self) -> bool:
        """False if its device never opened, so that `rank` only names its log."""
        return self.rank == self.worker.rank

    @property
    def is_idle(self) -> bool:
        return self.idle is not None or self.exit is not None

    @property
    def collective(self) -> str:
        """The name of the collective in which it is known to wait, if any."""
        return self.waiting.operation if self.waiting else ""

    @property
    def is_rescuing(self) -> bool:
        is_over = self.is_idle or ranks.RescueEnded in self.said
        is_announced = self.failed and self.failed.is_rescuing
        return bool(is_announced or self.says(ranks.RescuingAside(True))) and not is_over

    @property
    def is_faulty(self) -> bool:
        if self.failed:
            return not self.failed.interrupted
        return bool(self.exit and not (self.finished or self.is_blameless))

    def says(self, message: Message) -> bool:
        """Whether this is its latest message of that kind."""
        return self.said.get(type(message)) == message

    def update(self, message: Message) -> None:
        """Take in what a message says about the rank."""
        match message:
            case ranks.Reached(stage):
                self.stage = stage
            case ranks.Waiting(group):
                self.waiting = message if group else None
            case ranks.Finished():
                self.finished = message
            case ranks.Failed():
                self.failed = message
                self.incoming = bytearray()
            case ranks.Idle():
                self.idle = message
            case ranks.Stack(stack):
                self.stack = stack
            case Traced(data):
                self.trace = self.trace[-_TRACE_BYTES:] + data
            case _:
                self.said[type(message)] = message
        if isinstance(message, ranks.Finished | ranks.Rescued):
            self.results = self.incoming
            self.result_names = message.names
            self.incoming = bytearray()


@dataclass(frozen=True)
class Outcome:
    cause: Cause | None = None
    """Why the attempt did not succeed, or None if it did."""
    report: str = ""
    rank: int | None = None
    """The rank to blame."""
    statuses: list[RankStatus] = field(default_factory=list)
    """The list is empty if no rank was started."""
    culprits: list[RankStatus] = field(default_factory=list)
    """The ranks that failed by themselves, the first cause first."""
    is_kept: bool = False

    @property
    def active(self) -> list[RankStatus]:
        return [status for status in self.statuses if status.is_active]

    @property
    def last_expression(self) -> dict[str, str]:
        """The value of the cell's last expression on the first rank, as a MIME bundle."""
        active = self.active
        return active[0].finished.value if active and active[0].finished else {}

    @property
    def is_worth_a_retry(self) -> bool:
        failed = self.culprits[0].failed if self.culprits else None
        if failed and failed.chain[-1].type in ("NameError", "UnboundLocalError"):
            return False  # A name that is missing will be missing again.
        return self.cause not in (None, Cause.STOP, Cause.TIME_LIMIT, Cause.PATCH, Cause.RESULTS)

    @property
    def numbers(self) -> dict[str, float]:
        """The results that are single numbers. A gathered one is the mean over the ranks."""
        columns: dict[str, list[float]] = {}
        for status in self.statuses:
            if status.finished:
                for name, number in status.finished.numbers.items():
                    columns.setdefault(name, []).append(number)
        return {name: sum(column) / len(column) for name, column in columns.items()}

    @property
    def state(self) -> RunState:
        if self.cause is None:
            return RunState.SUCCEEDED
        is_stopped = self.cause in (Cause.STOP, Cause.TIME_LIMIT, Cause.TERMINATED)
        return RunState.STOPPED if is_stopped else RunState.FAILED


def with_problems(outcome: Outcome, problems: dict[str, list[int]]) -> Outcome:
    """Turn a success into a failure if a result is missing.

    `problems` maps each error in loading to its ranks. The errors in sending are added to it.
    """
    for status in outcome.active:
        if status.finished:
            for text in status.finished.problems.values():
                problems.setdefault(text, []).append(status.rank)
    if not problems or outcome.cause:
        return outcome
    lines = [f"  {phrases.ranks(numbers)}: {text}" for text, numbers in problems.items()]
    heading = "the cell ran, but not every result came back, so no variable was changed."
    report = "\n".join([heading, *lines[:10]])
    rank = next(iter(problems.values()))[0]
    return replace(outcome, cause=Cause.RESULTS, report=report, rank=rank)
