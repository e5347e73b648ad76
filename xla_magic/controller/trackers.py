"""Starts and ends the process that forwards a run's curves to TensorBoard or W&B."""

import asyncio
import contextlib
import subprocess
import tempfile

from xla_magic import phrases
from xla_magic.controller.spec import RunSpec
from xla_magic.machine import boot
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import Notice
from xla_magic.protocol.messages import from_json
from xla_magic.store.recorder import Recorder

_CLOSING_SECONDS = 120


class Trackers:
    def __init__(self, spec: RunSpec, recorder: Recorder) -> None:
        environment = spec.placement.environment
        self._recorder = recorder
        self._said = tempfile.TemporaryFile()  # noqa: SIM115
        path = boot.without_folder(environment.path, environment.cwd)
        self._process = subprocess.Popen(
            boot.command("xla_magic.tracking", path, str(recorder.run.directory), *spec.trackers),
            cwd=environment.cwd,
            env={**environment.env, **spec.secrets},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._said,
            start_new_session=True,
        )
        self._listening = asyncio.create_task(self._pass_on_notices())

    async def _pass_on_notices(self) -> None:
        assert self._process.stdout
        with self._process.stdout as notices:
            while (line := await in_thread(notices.readline)).endswith(b"\n"):
                self._recorder.emit(from_json(line))

    async def finish(self) -> None:
        """Call it once the run's folder has every point."""
        process = self._process
        assert process.stdin
        process.stdin.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await in_thread(lambda: process.wait(_CLOSING_SECONDS))
                await asyncio.shield(self._listening)
        finally:
            process.kill()
            last = boot.last_words(self._said).rpartition("\n")[2]
            if process.wait():
                why = phrases.shortened(last, 300) if process.returncode > 0 else "it took too long"
                text = f"--track did not forward every point: {why}. Run.history() has them all."
                self._recorder.emit(Notice(text))
