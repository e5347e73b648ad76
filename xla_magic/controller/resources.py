"""What the runs of one process share. Apart from `disown`, it is used on the event loop."""

import asyncio
import threading
from collections.abc import Mapping
from pathlib import Path

from xla_magic import phrases
from xla_magic.controller.hosts.connections import Connections
from xla_magic.controller.placement import DevicePool
from xla_magic.controller.worker_group import KeptGroup
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.ranks import PatchFailed
from xla_magic.store import history
from xla_magic.store.recorder import Recorder

_PRUNE_AFTER_SECONDS = 0.5
WORTH_SECONDS = 10.0


class RepeatedCompilation:
    def __init__(self) -> None:
        self._last: set[str] = set()
        self._has_told = False

    def note_run(self, graphs: Mapping[str, float], *, could_keep: bool) -> str | None:
        """Suggest --keep, at most once in a session. `graphs` has compile times by hash."""
        seconds = sum(graphs[name] for name in graphs.keys() & self._last)
        self._last = set(graphs) or self._last
        if seconds <= WORTH_SECONDS or self._has_told or not could_keep:
            return None
        self._has_told = True
        return (
            f"This run spent {phrases.duration(seconds)} compiling graphs that the last run had "
            "compiled, since fresh ranks start with none. --keep avoids that."
        )


class Resources:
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
        self.recompiles = RepeatedCompilation()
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
