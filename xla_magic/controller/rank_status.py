"""What is known of one rank during one attempt. Blame and hang reports are functions of these."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from xla_magic import origins
from xla_magic.controller.worker_group import Worker
from xla_magic.protocol import places, ranks
from xla_magic.protocol.events import Pulse
from xla_magic.protocol.hosts import Exited, Traced
from xla_magic.protocol.messages import Message
from xla_magic.protocol.places import THIS_CELL, Place

_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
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
    stop_reason: ranks.StopReason | None = None
    """Why the ranks have agreed to save and stop."""
    how_to_go_on: str = ""
    is_signalled: bool = False
    is_blameless: bool = False
    """It died because we stopped it, or with the other rank of its process."""
    has_left: bool = False
    compiled: dict[str, float] = field(default_factory=dict)
    tail: bytes = b""
    incoming: bytearray = field(default_factory=bytearray)
    results: bytearray = field(default_factory=bytearray)
    """The latest pickle that has arrived whole. `incoming` holds the start of the next."""
    result_names: list[str] = field(default_factory=list)
    has_rescued: bool = False
    is_rescuing_aside: bool | None = None
    """It is None until the rank has answered RescueAside."""
    is_compiling: bool = False
    can_save: bool = False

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
        is_over = self.is_idle or self.has_rescued
        is_announced = self.is_rescuing_aside or (self.failed and self.failed.is_rescuing)
        return bool(is_announced and not is_over)

    @property
    def is_faulty(self) -> bool:
        if self.failed:
            return not self.failed.interrupted
        return bool(self.exit and not self.finished and not self.is_blameless)

    def update(self, message: Message) -> None:
        """Take in what a message says about the rank."""
        match message:
            case ranks.Reached(stage):
                self.stage = stage
            case ranks.Waiting(group):
                self.waiting = message if group else None
            case ranks.Finished(names=names):
                self.finished = message
                self._take_results(names)
            case ranks.Rescued(names):
                self._take_results(names)
            case ranks.Failed():
                self.failed = message
                self.incoming = bytearray()
            case ranks.Idle():
                self.idle = message
            case ranks.Compiled(seconds):
                self.compiled = seconds
            case ranks.Leaving():
                self.has_left = True
            case ranks.Stack(stack):
                self.stack = stack
            case Traced(data):
                self.trace = self.trace[-_TRACE_BYTES:] + data
            case _:
                self._update_shutdown(message)

    def _take_results(self, names: list[str]) -> None:
        self.results = self.incoming
        self.result_names = names
        self.incoming = bytearray()

    def _update_shutdown(self, message: Message) -> None:
        match message:
            case ranks.RescuingAside(is_true):
                self.is_rescuing_aside = is_true
            case ranks.RescueEnded():
                self.has_rescued = True
            case ranks.Compiling(is_true):
                self.is_compiling = is_true
            case ranks.CanSave(is_true):
                self.can_save = is_true
            case ranks.Stopping(reason):
                self.stop_reason = self.stop_reason or reason
            case ranks.Stopped(text):
                self.can_save = False
                self.how_to_go_on = self.how_to_go_on or text


def traced_threads(
    trace: bytes, sources: Mapping[str, ranks.Source], this_cell: str
) -> tuple[dict[int | None, list[Place]], int | None]:
    """Read faulthandler's text. Return each thread's stack, and the thread that was running."""
    cells = {path.encode("ascii", "backslashreplace").decode(): path for path in sources}
    stacks: dict[int | None, list[Place]] = {}
    current = None
    for kind, thread, frames in _THREAD.findall(trace.decode(errors="replace")):
        stack = []
        for path, line, function in reversed(_FRAME.findall(frames)):
            if path in cells:
                source = sources[cells[path]]
                code = "".join(source.text.split("\n")[int(line) - 1 : int(line)]).strip()
                label = THIS_CELL if cells[path] == this_cell else source.label
                stack.append(Place(label, int(line), function, code, "cell"))
            elif not origins.is_ours(path) and not path.startswith("<"):
                stack.append(places.outside_cells(path, int(line), function, ""))
        stacks[int(thread, 16)] = places.from_first_own(stack)
        if kind == "Current thread":
            current = int(thread, 16)
    return stacks, current
