"""What the parts of the controller share: among all runs of a process, and within one run."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from xla_magic.controller.event_loop import StopRequest
from xla_magic.controller.hosts.connections import Connections
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.placement import DevicePool, Placement
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.worker_group import KeptGroup
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.ranks import PatchFailed
from xla_magic.store import history
from xla_magic.store.recorder import Recorder

_PRUNE_AFTER_SECONDS = 0.5
WORTH_SECONDS = 10.0
"""--keep is suggested once it would have saved this much compiling."""


class Resources:
    """Apart from `disown`, this is used on the event loop."""

    def __init__(self) -> None:
        self.connections = Connections()
        self.devices = DevicePool()
        self.recorders: dict[Path, Recorder] = {}
        """The recorders of the live runs, by folder."""
        self.failed_patches: list[PatchFailed] = []
        """The notices given so far, since each is given once."""
        self.turns_chips = False
        """Whether libtpu last accepted two chips in their other orientation."""
        self.last_kept: KeptGroup | None = None
        """The ranks of the latest --keep cell, also if they have been freed since."""
        self.last_graphs: set[str] = set()
        """The hashes of the graphs of the latest run that compiled any."""
        self.has_suggested_keep = False
        self._to_prune: dict[str, Environment] = {}

    def prune_soon(self, environment: Environment) -> None:
        """Prune old run folders once the cell has returned. A burst of runs is pruned once."""
        if environment.cwd not in self._to_prune:
            loop = asyncio.get_running_loop()
            loop.call_later(_PRUNE_AFTER_SECONDS, self._prune, environment.cwd)
        self._to_prune[environment.cwd] = environment

    def disown(self) -> None:
        """In a fork of this process: let go, so that others still see the parent's end."""
        self.connections.disown()
        for recorder in list(self.recorders.values()):
            recorder.disown()

    def _prune(self, cwd: str) -> None:
        arguments = self._to_prune.pop(cwd), self.recorders
        threading.Thread(None, history.prune, "xla_magic pruning", arguments, daemon=True).start()


class Receiver(Protocol):
    """Unpickles what the ranks sent, which the controller never does."""

    @property
    def names(self) -> list[str]:
        """The names of the results that have come back."""

    def receive(self, outcome: Outcome, item: int) -> Outcome:
        """Load the results, off the event loop. A success becomes a failure if any is missing."""


@dataclass
class RunContext:
    spec: RunSpec
    placement: Placement
    resources: Resources
    recorder: Recorder
    prompts: PromptQueue
    receiver: Receiver
    kept: KeptGroup | None = None
    on_loaded: Callable[[], None] = lambda: None
    """This is called whenever all ranks of an attempt have loaded the spec's files."""
    stop_request: StopRequest = field(default_factory=StopRequest)
