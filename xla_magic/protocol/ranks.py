"""Messages between the controller and a rank, relayed by the rank's agent."""

from dataclasses import field

from xla_magic.protocol.events import Notice
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.messages import Message, StrEnum
from xla_magic.protocol.places import Place

CELL_HEADER = "# %%xla_spawn"
"""A cell's module begins with this in the place of the magic, unless %xla_auto has sent it."""
GIVEN_NAMES = ("rank", "local_rank", "world_size", "device")
LITERAL = "literal"
"""The key of a last expression whose repr gives the value back."""
RETURN_VALUE = "return"
"""The name under which a spawned function's result comes back."""


class Stage(StrEnum):
    OPENING = "opening"
    LOADING = "loading"
    RUNNING = "running"
    RETURNING = "returning"


class StopReason(StrEnum):
    INTERRUPT = "interrupt"
    TIME_LIMIT = "time limit"
    TERMINATED = "SIGTERM"


GRACE_SECONDS = 3.0
WRITING_SECONDS = 600.0
"""How long a checkpoint may take to write, once the ranks have agreed to stop."""


class Source(Message):
    """The text of a cell."""

    label: str
    """What other cells call this one in their tracebacks."""
    text: str
    flags: int = 0
    """The compiler's flags for the notebook's `from __future__` imports."""
    last_expression: int | None = None
    """Where in the text the expression starts whose value the cell shows."""


class PatchFailed(Message):
    text: str
    is_required: bool
    is_untested: bool = False
    """Whether the patches fit, and only the library's version is outside the tested range."""


class Opened(Message):
    """The device is open, so the rank knows its ordinal."""

    rank: int
    thread: int


class Job(Message):
    """One cell, or one function call where `cell` is None."""

    run: str
    path: str
    cell: Source | None
    payload: str
    """The path of the pickled variables. It is empty if there is nothing to load."""
    pinned_modules: str
    """The path of the user's modules as they were at the launch, if the run has them."""
    environment: Environment
    outs: tuple[str, ...]
    gathers: tuple[str, ...]
    active: list[int]
    """The ranks that run the cell. The others only take the variables."""
    keep: bool
    attempt: int
    item: int
    """Which item of --each, or -1."""
    generation: int
    """It rises when kept ranks have left a cell out of step, so that they form new groups."""
    master: str
    """HOST:PORT for torch.distributed's store, which rank 0 serves."""
    item_label: str = ""
    trace: bool = False
    data_parallel: bool = False
    verify: int = 0
    """With --verify, how many optimizer steps to record."""
    grace: float | None = None
    seconds_left: float | None = None
    """How long it is until the time limit."""

    @property
    def results(self) -> tuple[str, ...]:
        return self.outs + self.gathers


class Reached(Message):
    stage: Stage


class Raised(Message):
    """One exception of a chain."""

    type: str
    text: str
    stack: list[Place]
    caused_next: bool = False
    """Whether the next exception was raised `from` this one."""


class Failed(Message):
    chain: list[Raised]
    """The exception and those that led to it, oldest first."""
    interrupted: bool = False
    missing_name: str = ""
    is_rescuing: bool = False
    """Whether results, or the end of a checkpoint's writing, are still to come."""
    data: bytes = b""
    """The pickled exceptions."""


class Finished(Message):
    """The cell ran to its end, and the results, if any, were sent as chunks before this."""

    collectives: dict[str, int]
    """How many collectives the rank entered, by group."""
    problems: dict[str, str] = field(default_factory=dict)
    """For each result that could not be sent, the reason."""
    value: dict[str, str] = field(default_factory=dict)
    """The last expression, as a MIME bundle."""
    names: list[str] = field(default_factory=list)
    """The names of the results that were sent."""
    numbers: dict[str, float] = field(default_factory=dict)
    """With --each, the results that are single numbers, and the numbers in a result's dict."""


class Rescued(Message):
    """The chunks before this hold these results of a cell that failed. More may replace them."""

    names: list[str]


class RescueAside(Message):
    """Asks a rank that is stuck in native code to send its host values from another thread."""


class RescuingAside(Message):
    """Says that the answer to RescueAside has begun, or has ended."""

    is_true: bool


class RescueEnded(Message):
    """A rank that failed has sent all the results that it can."""


class Compiling(Message):
    """Whether a kept rank that failed is compiling its last work, which is slow but will end."""

    is_true: bool


class CanSave(Message):
    """Whether the rank is in a loop that would obey SaveAndStop."""

    is_true: bool


class SaveAndStop(Message):
    reason: StopReason


class Stopping(Message):
    """The ranks have agreed to stop, and are saving."""

    reason: StopReason


class Stopped(Message):
    text: str
    """What was saved, and how to go on."""


class Idle(Message):
    """The rank is ready for another cell, however this one ended."""

    rebound: list[str]
    released: list[int] = field(default_factory=list)
    """The ids of the notebook's objects whose counterparts it has let go of."""
    modules: list[str] = field(default_factory=list)
    """The names of the user's modules that the rank has imported."""


class Waiting(Message):
    """The rank is inside a collective, or has left it if `group` is empty."""

    group: str = ""
    members: list[int] = field(default_factory=list)
    operation: str = ""
    """It is empty if only the count is known. The rank may then have left the collective again."""
    collectives: dict[str, int] = field(default_factory=dict)
    stack: list[Place] = field(default_factory=list)


class Suspicion(Message):
    """A warning that holds only if every rank sends it, and their digests are not all equal."""

    warning: Notice
    digest: str
    group: str = ""
    """With this, any two ranks that name the same group are enough."""
    if_equal: bool = False
    """With this, it holds if the digests are all equal instead."""


class Saved(Message):
    """What a rank has saved so far. Each dict maps a path to the line that saved it."""

    files: dict[str, str] = field(default_factory=dict)
    unwritten: dict[str, str] = field(default_factory=dict)
    """The files that xm.save has written, and those that it left to the master."""
    weights: dict[str, str] = field(default_factory=dict)
    shards: list[str] = field(default_factory=list)
    """The last line that saved a rank's part of an FSDP model, if any."""


class Observed(Message):
    """A rank's weights, files and results at one step, which the controller compares."""

    step: int | None
    """The optimizer's step, or None at the end of the cell."""
    weights: str
    """The step at which a few weights were read, a space, and their digest. It may be empty."""
    rates: list[float]
    reduces: bool
    reads: dict[str, int]
    """By line, how often it has read a value that waited on a collective."""
    saved: Saved
    gathers_weights: bool
    models: dict[str, str] = field(default_factory=dict)
    results: dict[str, str] = field(default_factory=dict)
    """Digests of the --out values that are models, and of the others."""


class Compiled(Message):
    seconds: dict[str, float]
    """How long each graph took, by its hash. Only those that fresh ranks would compile again."""


class Where(Message):
    """Asks for a Stack."""


class Stack(Message):
    places: list[Place]


class Put(Message):
    """Sets a key in the small store that the controller keeps for the ranks."""

    key: str
    data: bytes = b""


class Get(Message):
    """Asks for a key, to be answered once it is set."""

    ticket: int
    key: str
    removes: bool = False


class Prompt(Message):
    """Asks the user for a line. The rank has the input box until it sends YieldInput."""

    ticket: int
    text: str
    prompt: str
    secret: bool = False


class YieldInput(Message):
    text: str = ""


class Answer(Message):
    ticket: int
    refusal: str = ""
    data: bytes = b""


class PostMortem(Message):
    """Has a rank debug the exception that it failed with, and then rest again."""


class Release(Message):
    """Opens the exit barrier."""


class Leaving(Message):
    """Exit hooks have run; only the end of the process is left."""
