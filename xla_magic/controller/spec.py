"""All that the controller knows of a run. It is frozen before the run starts, and is plain JSON."""

from dataclasses import field

from xla_magic.protocol.events import About, Notice
from xla_magic.protocol.hosts import DeviceRequest, Environment
from xla_magic.protocol.messages import Message
from xla_magic.protocol.ranks import Source


class PlacementRequest(Message):
    """Where to run, and the notebook's environment at the launch."""

    notebook: Environment
    hosts: str = "auto"
    devices: DeviceRequest = field(default_factory=DeviceRequest)
    overrides: dict[str, str] = field(default_factory=dict)
    """Variables for the ranks alone, as from --env."""
    forwarded: dict[str, str] = field(default_factory=dict)
    """Those of the notebook's variables that other hosts get too."""

    @property
    def environment(self) -> Environment:
        """The environment of ranks on the notebook's machine."""
        return self.notebook.with_variables(self.overrides)


class EarlierEvent(Message):
    event: Message
    rank: int | None = None
    moment: float = 0
    log: str = ""
    """Where the earlier run has that rank's log, if its end is to be read."""


class RunSpec(Message):
    """It names files, which stay as they are until the run has ended. It is never stored."""

    placement: PlacementRequest
    cell: Source | None
    """The cell is None for a spawned function, which is in the payload."""
    payload: str
    """The file of pickled variables."""
    pinned_modules: str = ""
    """The file of the user's modules for this machine's ranks, if they may be edited meanwhile."""
    carried_modules: str = ""
    """The tar file of the user's modules for other hosts, if they need any."""
    preloads: tuple[str, ...] = ()
    """Modules that the ranks will import."""
    sources: dict[str, Source] = field(default_factory=dict)
    """The earlier cells whose code is in the payload, by path."""
    items: tuple[str, ...] = ()
    """With --each, a label for each item."""
    outs: tuple[str, ...] = ()
    gathers: tuple[str, ...] = ()
    ranks: tuple[int, ...] | None = None
    keep: bool = False
    keep_going: bool = False
    debug: bool = False
    timeout: float | None = None
    grace: float | None = None
    retries: int = 0
    time_limit: float | None = None
    detach: bool = False
    background: bool = False
    earlier_items: tuple[int, ...] = ()
    """With --resume, the items that an earlier run has finished."""
    earlier_events: tuple[EarlierEvent, ...] = ()
    """Their record, so that this run is whole once the other is pruned. The client copies files."""
    put: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables for the ranks that only the kernel could look up."""
    warnings: tuple[Notice, ...] = ()
    about: About = field(default_factory=About)
    trace: bool = False
    data_parallel: bool = False
    verify: int = 0
    trackers: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    hints: dict[str, str] = field(default_factory=dict)
    """What to say if a rank misses one of these names."""
    unsent: tuple[str, ...] = ()
    """The notebook's other variables that are not in the payload."""

    def hint_for(self, name: str) -> str:
        hint = f"The notebook has `{name}`, but the cell seemed not to need it. Add --in {name}."
        return self.hints.get(name, hint if name in self.unsent else "")


class Detach(Message):
    """Has a process of its own take on the run. The reply is the run's folder."""

    spec: RunSpec
    hosts: dict[str, str]
    """For each host's name, the name by which other hosts know it."""
