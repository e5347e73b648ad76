"""A launched run, as the kernel holds it: to follow it, to stop it, and to take its results."""

from __future__ import annotations

import getpass
import threading
from collections.abc import Callable
from typing import Any

from xla_magic.client.kept import KeptRanks
from xla_magic.client.prepare import Prepared
from xla_magic.client.program import Program
from xla_magic.client.results import ResultLoader
from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.resources import Resources
from xla_magic.controller.run_controller import RunController
from xla_magic.errors import SpawnError, UsageError, interruption
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Cause
from xla_magic.protocol.ranks import RETURN_VALUE, Stage
from xla_magic.serialization import open_files
from xla_magic.serialization.graph.tracking import Graph
from xla_magic.serialization.unpickling import Definitions, UnpickleContext
from xla_magic.store.recorder import Recorder
from xla_magic.views.viewers import Viewer

_REFRESH_SECONDS = 0.1
_IN_BACKGROUND = "a background run has no input box"


class RunHandle:
    """Making one starts the run."""

    def __init__(
        self,
        loop: EventLoop,
        resources: Resources,
        program: Program,
        options: Options,
        prepared: Prepared,
        placement: Placement,
        kept: KeptRanks | None,
    ) -> None:
        self.program, self.options, self.layout = program, options, placement.layout
        self.is_joined = False
        """Whether someone has waited for its end."""
        self._loop, self._kept = loop, kept
        spec, packed, namespace = prepared.spec, prepared.packed, program.namespace
        self._originals, packed.originals, packed.draft = packed.originals, Graph(), None
        self._files = [(file, file.tell()) for file in packed.files if open_files.is_at_end(file)]
        self._is_delivered = self._has_noted_end = False
        definitions = kept.sync_state.definitions if kept else Definitions()
        for token, definition in packed.definitions.items():
            definitions.add(token, definition)
        self._loader = ResultLoader(spec, UnpickleContext(namespace, definitions))
        self._wake, self._ended = threading.Event(), threading.Event()
        self._prompts = PromptQueue(self._wake, _IN_BACKGROUND if options.background else "")
        recorder = Recorder(spec.placement.environment)
        self.run = recorder.run
        self.run.owner = self
        holder = kept.holder if kept else None
        self._controller = RunController(
            spec, placement, resources, recorder, self._prompts, self._loader, holder
        )
        self._outcome = loop.submit(self._drive(prepared))

    @property
    def results(self) -> dict[str, Any]:
        return self._loader.values

    @property
    def last_expression(self) -> dict[str, str]:
        return self._loader.last_expression

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    def wait(self, timeout: float | None) -> Any:
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The run is still going after {timeout:g} s.")
        return self._finish()

    def stop(self) -> None:
        self.request_stop()
        self.wait_until_ended()

    def request_stop(self) -> None:
        """Asking twice skips the ranks' grace."""
        self._controller.stop_request.count += 1
        self._loop.call(self._controller.wake)

    def wait_until_ended(self) -> None:
        try:
            self._ended.wait()
        except KeyboardInterrupt:
            self.request_stop()
            raise

    def follow(self, make_viewer: Callable[[], Viewer]) -> Any:
        """Show the run until it ends, and then give its results."""
        is_interrupted, viewer = False, None
        while True:
            try:
                viewer = viewer or make_viewer()
                while self.is_running:
                    self._wake.wait(_REFRESH_SECONDS)
                    self._wake.clear()
                    while not is_interrupted and (question := self._prompts.take()):
                        viewer.refresh(at_once=True)
                        _put_to_user(question)
                    if self.is_running:
                        viewer.refresh()
                break
            except KeyboardInterrupt:
                if self.options.background:
                    raise interruption("the run goes on in the background.") from None
                is_interrupted = True
                self.request_stop()
            except BaseException:
                self.request_stop()
                raise
        viewer.close()
        self.update_kept(was_followed=not self.options.background)
        if not is_interrupted:
            return self._finish()
        self.is_joined = True
        if not self._outcome.result().cause:
            self._finish()
        raise interruption(self.run.report or "the run had just finished.") from None

    def update_kept(self, *, was_followed: bool = False) -> None:
        """Once the run has ended, note what the kept ranks now have. Reads the notebook."""
        if self._kept and not self.is_running and not self._has_noted_end:
            self._has_noted_end = True
            self._kept.note_end(self._outcome.result(), was_followed=was_followed)

    async def _drive(self, prepared: Prepared) -> Outcome:
        try:
            with prepared.files:
                outcome = await self._controller.run()
            if outcome.cause:
                self._originals = Graph()
            return outcome
        finally:
            self._ended.set()
            self._wake.set()

    def _finish(self) -> Any:
        """Deliver the results, all or none and only once, or raise the run's error."""
        self.is_joined = True
        self.update_kept()
        while self._files:
            open_files.catch_up(*self._files.pop())
        outcome = self._outcome.result()
        has_begun = any(status.stage is not Stage.OPENING for status in outcome.statuses)
        if outcome.cause is Cause.PATCH and not has_begun:
            raise UsageError(outcome.report)
        if outcome.cause:
            raise SpawnError(outcome.report, outcome.rank, self.run) from self._loader.exception
        if not self._is_delivered:
            self._is_delivered = True
            originals, self._originals = self._originals, Graph()
            if self.options.background and originals.changes():
                originals = Graph()  # What the notebook did to them meanwhile is not to be lost.
            self._loader.deliver(originals, self._kept.sync_state if self._kept else None)
        return self.results[RETURN_VALUE] if self.program.call else self.results


def _put_to_user(question: Question) -> None:
    print(question.text, end="", flush=True)
    if question.prompt is None:
        return
    ask = getpass.getpass if question.secret else input
    try:
        question.answer(ask(f"[rank {question.rank}] {question.prompt}"), "")
    except (EOFError, NotImplementedError, OSError):  # ipykernel raises the second under papermill.
        question.answer("", "there is no front end to answer")
