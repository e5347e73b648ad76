"""--trace: records a few steps after warm-up for XProf, and sends the files to the controller."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from xla_magic.protocol.profiles import TraceFile
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing.clock import Clock

_WARM_STEPS = 2
_TRACED_STEPS = 4


class Traces(Hook):
    """A profiler covers a whole process, so only the first rank of each host runs one."""

    def cell_started(self, *_: object) -> None:
        self._stop: Callable[[], object] | None = None
        is_first = self._rank.rank_device.local_rank == 0
        self._steps_left = _TRACED_STEPS if self._rank.job.trace and is_first else 0

    def stepped(self) -> None:
        if self._stop:
            self._steps_left -= 1
            if not self._steps_left:
                self._finish(self._stop)
        elif self._steps_left and len(self._rank.hooks.find(Clock).step_times.warm) >= _WARM_STEPS:
            self._folder = tempfile.TemporaryDirectory()
            self._stop = self._rank.runtime.start_trace(self._folder.name)

    def cell_ended(self) -> None:
        if self._stop:
            self._finish(self._stop)
        elif self._steps_left:
            self._rank.warn(
                "--trace recorded nothing, since the cell took too few steps without compiling."
            )

    def _finish(self, stop: Callable[[], object]) -> None:
        self._stop = None
        self._steps_left = 0
        with self._folder as folder:
            stop()
            for number, path in enumerate(Path(folder).rglob("*.xplane.pb")):
                name = f"host-{self._rank.plan.host}-{number}.xplane.pb"
                with path.open("rb") as file:
                    while data := file.read(CHUNK_BYTES):
                        self._rank.channel.send(TraceFile(name, data))
