"""A run whose controller is in this process."""

import getpass
from typing import Any

from xla_magic.client.handle import Handle
from xla_magic.client.kept import KeptRanks
from xla_magic.client.prepare import Prepared
from xla_magic.client.results import ResultLoader
from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.resources import Resources
from xla_magic.controller.run_controller import RunController, begin_record
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Cause, Notice
from xla_magic.protocol.ranks import Stage
from xla_magic.state.code.program import Program
from xla_magic.state.edits.graph import Graph
from xla_magic.state.pickle import open_files
from xla_magic.state.pickle.unpickling import Definitions, UnpickleContext
from xla_magic.views.viewers import Viewer

_FRESH_RANKS = (
    "This cell starts fresh ranks. The ranks of the earlier --keep cells have ended, and the "
    "variables that only they had are gone."
)


class OwnRun(Handle):
    """A run that this kernel controls. Making one starts the run."""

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
        spec = prepared.spec
        packed = prepared.packed
        recorder = begin_record(spec, placement)
        super().__init__(recorder.run)
        self.is_in_background = options.background
        self.display = options.display
        self.uses_tpu = placement.layout.first.device == "tpu"
        self.kept = kept
        self._loop = loop
        self._has_noted_end = False
        self._record = kept.sync_state.record if kept else None
        self.originals = packed.originals
        packed.originals = Graph()  # `prepared` lives as long as the run, and must not hold these.
        packed.draft = None
        self._files = [(file, file.tell()) for file in packed.files if open_files.is_at_end(file)]
        definitions = kept.sync_state.definitions if kept else Definitions()
        for token, definition in packed.definitions.items():
            definitions.add(token, definition)
        context = UnpickleContext(program.namespace, definitions)
        self._receiver = ResultLoader(spec.outs, spec.gathers, context, has_items=bool(spec.items))
        if prepared.earlier:
            for item, place in prepared.earlier.places.items():
                values = {name: column[place] for name, column in prepared.earlier.values.items()}
                self._receiver.take(values, item, is_whole=True)
            prepared.earlier.carry_over(self.run.directory)
        self._prompts = PromptQueue(self._wake, _why_no_prompts(options))
        holder = kept.holder if kept else None
        if holder:
            earlier = resources.last_kept
            resources.last_kept = holder
            if earlier and earlier is not holder and earlier.group and earlier.group.master:
                recorder.emit(Notice(_FRESH_RANKS, "note"))

        def on_loaded() -> None:
            if not spec.pinned_modules:  # Then there is no later attempt.
                prepared.files.close()

        self._controller = RunController(
            spec, placement, resources, recorder, self._prompts, self._receiver, holder, on_loaded
        )
        self._outcome = loop.submit(self._drive(prepared))

    @property
    def has_results(self) -> bool:
        return bool(self._receiver.names)

    @property
    def last_expression(self) -> dict[str, str]:
        return self._receiver.last_expression

    @property
    def has_kept_ranks(self) -> bool:
        holder = self.kept.holder if self.kept else None
        return bool(holder and not holder.is_gone and holder.group and holder.group.is_whole)

    def request_stop(self) -> None:
        self._controller.stop_request.add()
        self._loop.call(self._controller.wake)

    def note_end(self, *, was_followed: bool = False) -> None:
        """Note what the kept ranks now have, and how far the ranks have written."""
        if self.is_running or self._has_noted_end:
            return
        self._has_noted_end = True
        outcome = self._outcome.result()
        if self.kept:
            self.kept.note_end(outcome, was_followed=was_followed)
        while self._files:
            open_files.catch_up(*self._files.pop())
        if not self.has_results:
            self.originals = Graph()
            self._at_launch = {}

    async def _drive(self, prepared: Prepared) -> Outcome:
        try:
            with prepared.files:
                return await self._controller.run()
        finally:
            self._ended.set()
            self._wake.set()
            self._controller.resources.prune_soon(prepared.spec.placement.notebook)

    def _loader(self, namespace: dict[str, Any] | None = None) -> ResultLoader:
        return self._receiver

    def _deliver(self, namespace: dict[str, Any] | None, *, is_late: bool) -> dict[str, Any]:
        is_first = not self._is_delivered
        values = super()._deliver(namespace, is_late=is_late)
        # After a later kept cell, these are older than the ranks' own: a change like any other.
        if is_first and self.kept and self.kept.sync_state.record is self._record:
            outs = [name for name in self.run.outs if name in values]
            gathers = [name for name in self.run.gathers if name in values]
            self.kept.sync_state.returned(outs, gathers, self._receiver.merged)
        self._record = None
        return values

    def _error(self) -> Exception:
        outcome = self._outcome.result()
        has_begun = any(status.stage is not Stage.OPENING for status in outcome.statuses)
        if outcome.cause is Cause.PATCH and not has_begun:
            return UsageError(outcome.report)
        error = super()._error()
        error.__cause__ = self._receiver.exception
        return error

    def _ask(self, viewer: Viewer) -> None:
        while question := self._prompts.take():
            viewer.refresh(at_once=True)
            _put_to_user(question)


def _why_no_prompts(options: Options) -> str:
    if options.background:
        return "a background run has no input box"
    return "items that run side by side have no input box" if options.parallel else ""


def _put_to_user(question: Question) -> None:
    print(question.text, end="", flush=True)
    if question.prompt is None:
        return
    ask = getpass.getpass if question.secret else input
    try:
        question.answer(ask(f"[rank {question.rank}] {question.prompt}"), "")
    except (EOFError, NotImplementedError, OSError):  # ipykernel raises the second under papermill.
        question.answer("", "there is no front end to answer")
