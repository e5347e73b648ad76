"""What is known of one rank during one attempt. Blame and hang reports are functions of these."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from xla_magic import origins
from xla_magic.protocol import places
from xla_magic.protocol.hosts import Exited
from xla_magic.protocol.places import THIS_CELL, Place
from xla_magic.protocol.ranks import Failed, Finished, Idle, Source, Stage, Waiting

_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass(eq=False)
class RankStatus:
    rank: int
    is_numbered: bool = True
    """False if its device never opened, so that `rank` only names its log."""
    host: str = ""
    is_active: bool = True
    stage: Stage = Stage.OPENING
    finished: Finished | None = None
    failed: Failed | None = None
    exit: Exited | None = None
    idle: Idle | None = None
    waiting: Waiting | None = None
    stack: list[Place] | None = None
    order: int = 0
    """Its place in the order of failures."""
    is_signalled: bool = False
    is_blameless: bool = False
    """It died because we stopped it, or with the other rank of its process."""
    has_left: bool = False
    compiled: dict[str, float] = field(default_factory=dict)
    tail: bytes = b""
    incoming: bytearray = field(default_factory=bytearray)
    results: bytearray = field(default_factory=bytearray)
    """A whole pickle."""
    result_names: list[str] = field(default_factory=list)
    has_rescued: bool = False
    is_rescuing_aside: bool | None = None
    """It is None until the rank has answered RescueAside."""
    is_compiling: bool = False
    can_save: bool = False
    doing: str = ""

    @property
    def is_idle(self) -> bool:
        return self.idle is not None or self.exit is not None

    @property
    def is_rescuing(self) -> bool:
        is_over = self.is_idle or self.has_rescued
        is_announced = self.is_rescuing_aside or (self.failed and self.failed.is_rescuing)
        return bool(is_announced and not is_over)

    @property
    def is_coming_to_rest(self) -> bool:
        """Whether it has failed and rescued its results, and now waits for its device."""
        return self.has_rescued and not self.is_idle

    def take_results(self, names: list[str]) -> None:
        self.results, self.incoming, self.result_names = self.incoming, bytearray(), names

    @property
    def is_faulty(self) -> bool:
        if self.failed:
            return not self.failed.interrupted
        return bool(self.exit and not self.finished and not self.is_blameless)


def traced_threads(
    trace: bytes, sources: Mapping[str, Source], running: str
) -> dict[int | None, list[Place]]:
    """The stacks in faulthandler's text, by thread. None also gives the one that was running."""
    cells = {path.encode("ascii", "backslashreplace").decode(): path for path in sources}
    found: dict[int | None, list[Place]] = {}
    for kind, thread, frames in _THREAD.findall(trace.decode(errors="replace")):
        stack = []
        for path, line, function in reversed(_FRAME.findall(frames)):
            if path in cells:
                source = sources[cells[path]]
                code = "".join(source.text.split("\n")[int(line) - 1 : int(line)]).strip()
                label = THIS_CELL if cells[path] == running else source.label
                stack.append(Place(label, int(line), function, code, "cell"))
            elif not origins.is_ours(path) and not path.startswith("<"):
                stack.append(places.outside_cells(path, int(line), function, ""))
        found[int(thread, 16)] = places.from_first_own(stack)
        if kind == "Current thread":
            found[None] = found[int(thread, 16)]
    return found
