"""The events that build a Run. All but Output are stored in its folder, so they are a format:
never change a tag or a field's name, and give new fields defaults.
See docs/reference/run-folders.md."""

from dataclasses import field
from typing import Literal

from xla_magic.protocol.messages import Message, StrEnum

FORMAT_VERSION = 1
Restored = Literal["", "all", "some"]
"""How much of a cell's work a Checkpoint had done already."""


class RunState(StrEnum):
    """The state of a run, or of one attempt."""

    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"


class RankState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"
    IDLE = "idle"


class Cause(StrEnum):
    """Why an attempt did not succeed."""

    EXCEPTION = "exception"
    DEATH = "death"
    HANG = "hang"
    TIMEOUT = "timeout"
    CHIPS_BUSY = "chips busy"
    MESH = "mesh"
    HOST = "host"
    PATCH = "patch"
    RESULTS = "results"
    TRANSFER = "transfer"
    STOP = "stop"
    TIME_LIMIT = "time limit"
    TERMINATED = "terminated"
    INTERNAL = "internal"


class About(Message, tag="About"):
    """The facts by which a run is found, and compared with others."""

    name: str = ""
    notebook: str = ""
    function: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    keeps_ranks: bool = False
    flags: dict[str, str] = field(default_factory=dict)
    """Options of spawn(), as literals. Of --env there are only the names."""
    item_fields: list[dict[str, str]] = field(default_factory=list)
    """With --each, the value of each item, as numbers and digests by field."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The same for all else that the run is made from. See store/provenance."""
    earlier_inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    """With --resume, those of each run that finished some of the items, by its id."""


class RunBegan(Message, tag="RunBegan"):
    format: int
    hardware: str
    world_size: int
    items: list[str] = field(default_factory=list)
    """With --each, a label for each item."""
    outs: list[str] = field(default_factory=list)
    gathers: list[str] = field(default_factory=list)
    first_item: int = 0
    """Earlier releases wrote this in place of `earlier_items`, for all items before this one."""
    about: About = field(default_factory=About)
    earlier_items: list[int] = field(default_factory=list)
    """With --resume, the items that an earlier run has finished."""


class AttemptBegan(Message, tag="AttemptBegan"):
    item: int
    number: int
    folder: str
    """Where its logs are, relative to the run's folder."""
    ranks: list[int]
    earlier_run: str = ""
    """The run that made the attempt, if --resume has only copied it into this one."""


class AttemptEnded(Message, tag="AttemptEnded"):
    state: RunState


class ResultsStored(Message, tag="ResultsStored"):
    item: int
    attempt: int
    ranks: list[int]
    """The ranks that ran the cell."""
    senders: list[int]
    """The ranks whose results have a file."""
    is_whole: bool
    """Whether the attempt succeeded."""


class RunEnded(Message, tag="RunEnded"):
    state: RunState
    report: str = ""
    cause: str = ""
    """A value of Cause. It is stored as text, since later versions may know more causes."""
    rank: int | None = None
    """The rank to blame."""
    lost_ranks: bool = False
    """Whether ranks that were to be kept are gone."""


class StopBegan(Message, tag="StopBegan"):
    pass


class Returned(Message, tag="Returned"):
    """The results that are single numbers. A run without --each has the item -1."""

    item: int
    numbers: dict[str, float]


class LineTimes(Message, tag="LineTimes"):
    """When each of the last lines of a rank's log began, in seconds from the attempt's start."""

    seconds: list[float]


class Unstored(Message, tag="Unstored"):
    """From here on, some events with this tag were left out, to keep the file within its bound."""

    kind: str


class Notice(Message, tag="Notice"):
    text: str
    level: Literal["status", "note", "warning"] = "warning"
    """A status holds only until the next one, which may be empty."""
    name: str = ""
    """One of `mistakes.NAMES`, if it is a named warning."""
    about: str = ""


class RankChanged(Message, tag="RankChanged"):
    state: RankState
    host: str = ""
    error: str = ""


class Output(Message):
    data: bytes = b""


class Shown(Message, tag="Shown"):
    """Rich output from display(): MIME types to text, or to base64 for images."""

    bundle: dict[str, str]


class Logged(Message, tag="Logged"):
    values: dict[str, list[float]]
    calls: dict[str, list[int]] = field(default_factory=dict)
    """For each value, the number of the call that logged it."""
    steps: dict[str, list[int]] = field(default_factory=dict)
    """For each value, how many steps the optimizer had taken."""


class Bar(Message, tag="Bar"):
    label: str
    done: float
    total: float | None
    rate: float | None
    unit: str = "it"
    postfix: str = ""


class Health(Message, tag="Health"):
    steps: int = 0
    compilations: int = 0
    compile_seconds: float = 0
    fallbacks: list[str] = field(default_factory=list)
    device_memory: int | None = None
    device_memory_limit: int | None = None


class Pulse(Message, tag="Pulse"):
    """A rank's progress, sent a few times a second while it changes."""

    bars: list[Bar] = field(default_factory=list)
    health: Health = Health()
    memory: int = 0
    times: dict[str, float] = field(default_factory=dict)
    """The cell's seconds so far, by the keys of PARTS."""
    step_seconds: float = 0
    doing: str = ""
    """A long wait that is going on, such as a compilation."""
    restored: Restored = ""
