"""Takes a RunSpec through its attempts, item by item and retry by retry, on the event loop."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Protocol

from xla_magic import diagnostics, phrases
from xla_magic.controller import event_loop, placement
from xla_magic.controller.hosts import transfers
from xla_magic.controller.items import ItemQueue
from xla_magic.controller.launcher import AttemptPlan, Launcher
from xla_magic.controller.outcome import Abandoned, Outcome, StopRequest
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.reports import report
from xla_magic.controller.resources import Resources
from xla_magic.controller.result_keeper import ResultKeeper
from xla_magic.controller.spec import EarlierAttempt, RunSpec
from xla_magic.controller.trackers import Trackers
from xla_magic.controller.worker_group import KEPT_STATE_GONE, KeptGroup
from xla_magic.errors import UsageError
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol import events
from xla_magic.protocol.events import Cause, Notice, RankState, RunState
from xla_magic.store import folders, history
from xla_magic.store.recorder import AttemptRecorder, Recorder

_MOST_LEAD_SECONDS = 30


class Receiver(Protocol):
    """Unpickles what the ranks sent, which the controller never does."""

    @property
    def names(self) -> list[str]:
        """The names of the results that have come back."""

    def receive(self, outcome: Outcome, item: int) -> Outcome:
        """Load the results, off the event loop. A success becomes a failure if any is missing."""


def begin_record(spec: RunSpec, place: Placement) -> Recorder:
    """Make the run's folder, and give the recorder that writes it."""
    began = events.RunBegan(
        events.FORMAT_VERSION,
        place.layout.hardware,
        place.layout.first.world_size,
        list(spec.items),
        list(spec.outs),
        list(spec.gathers),
        about=spec.about,
        earlier_items=list(spec.earlier_items),
    )
    recorder = Recorder(spec.placement.environment, began)
    recorder.ignored = spec.ignored
    for event in (*spec.earlier_results, *spec.warnings):
        recorder.emit(event)
    if spec.cell:
        recorder.write(folders.MODULE, spec.cell.text)
    for attempt in spec.earlier_attempts:
        _copy_into(recorder, attempt)
    return recorder


def _copy_into(recorder: Recorder, attempt: EarlierAttempt) -> None:
    """Record an earlier attempt anew, so that this run is whole once the other has been pruned."""
    recorder.emit(attempt.began, moment=attempt.started)
    for rank in recorder.run.attempts[-1].ranks:
        recorder.emit(attempt.logged[rank.number], rank.number)
        recorder.emit(attempt.pulses[rank.number], rank.number)
        recorder.emit(events.RankChanged(RankState.DONE), rank.number)
        history.read_end_of_log(rank, attempt.logs[rank.number])
    if attempt.numbers:
        recorder.emit(events.Returned(attempt.began.item, attempt.numbers))
    recorder.emit(events.AttemptEnded(RunState.SUCCEEDED), moment=attempt.ended)


@dataclass
class RunController:
    spec: RunSpec
    placement: Placement
    resources: Resources
    recorder: Recorder
    prompts: PromptQueue
    receiver: Receiver
    kept: KeptGroup | None = None
    on_loaded: Callable[[], None] = lambda: None
    """This is called whenever all ranks of an attempt have loaded the spec's files."""

    def __post_init__(self) -> None:
        self.stop_request = StopRequest()
        self._launcher = Launcher(
            self.spec,
            self.placement,
            self.resources,
            self.recorder,
            self.prompts,
            self.stop_request,
            self.kept,
            self.on_loaded,
        )
        self._ending = asyncio.Lock()
        """One attempt at a time stores, loads and fetches its results."""
        self._held = contextlib.ExitStack()
        self.resources.recorders[self.recorder.run.directory] = self.recorder
        self._emit = self.recorder.emit
        self._keeper = ResultKeeper(self.spec, self.recorder)
        self._trackers: Trackers | None = None

    def wake(self) -> None:
        """Call this on the event loop after a change to `stop_request`."""
        run = self.recorder.run
        if self.stop_request.count and not run.is_stopping and run.ended is None:
            self._emit(events.StopBegan())
        self._wake_attempts()

    def _wake_attempts(self) -> None:
        self.stop_request.wake()
        self.resources.devices.wake()
        for group in self._launcher.live:
            group.wake()

    async def run(self) -> Outcome:
        self._began = event_loop.now()
        if limit := self.spec.time_limit:
            # Stopping takes time too, and must be over by the limit.
            deadline = self._began + limit - min(limit / 50, _MOST_LEAD_SECONDS)
            self.stop_request.deadline = deadline
            timer = asyncio.get_running_loop().call_at(deadline, self._expire)
            self._held.callback(timer.cancel)
        try:
            if self.spec.trackers:
                await asyncio.wrap_future(self.recorder.flush())
                self._trackers = Trackers(self.spec, self.recorder)
            outcome = await self._run_items()
        except Abandoned:
            outcome = Outcome(Cause.STOP, "the run was stopped while it was sending to the hosts.")
        except (transfers.TransferFailed, OSError) as error:
            outcome = Outcome(Cause.TRANSFER, str(error))
        except Exception as error:  # Our own fault must not leave ranks, or a waiting cell, behind.
            diagnostics.note_error(error)
            text = f"xla_magic itself failed. Please report this:\n{traceback.format_exc()}"
            outcome = Outcome(Cause.INTERNAL, text)
        for group in self._launcher.live:  # Only an error leaves one here.
            group.close()
        return await self._close(outcome)

    def _expire(self) -> None:
        self.stop_request.is_late = True
        self.wake()

    async def _run_items(self) -> Outcome:
        await self._send_inputs()
        at_once = 1
        if self.spec.placement.devices.parallel:
            at_once = len(self.placement.slots)
            await self._put()
        items = ItemQueue(self.spec, self.stop_request, self._run_in_a_slot, self._wake_attempts)
        return await items.run(at_once)

    async def _put(self) -> None:
        if self.spec.put:
            cwd = self.spec.placement.notebook.cwd
            putting = transfers.put(self.placement.hosts, cwd, self.spec.put)
            await self.stop_request.wait_for(putting)

    async def _run_in_a_slot(self, item: int) -> Outcome:
        """Run the item on the devices that are least in use.

        A TPU chip has one owner. GPUs can be shared, so a run waits for them only with --parallel.
        """
        pool = self.resources.devices
        stop = self.stop_request
        choices = [self.placement.devices(slot) for slot in self.placement.slots]
        is_tpu = self.placement.layout.first.device == "tpu"
        if (is_tpu or self.spec.placement.devices.parallel) and all(map(pool.users, choices)):
            others = set(pool.users(set().union(*choices))) - {self.recorder.run.id}
            text = f"Waiting for the devices of run {phrases.listed(sorted(others))}."
            self._emit(Notice(text, "status"))
            await pool.until(lambda: stop.is_set or not all(map(pool.users, choices)))
            self._emit(Notice("", "status"))
            if stop.is_set:
                why = "the run was stopped while it was waiting for devices."
                return Outcome(Cause.STOP if stop.count else Cause.TIME_LIMIT, why)
        loads = [len(pool.users(devices)) for devices in choices]
        slot = loads.index(min(loads))
        with pool.hold(self.recorder.run.id, choices[slot]):
            return await self._run_with_retries(item, slot)

    async def _finish(self, work: Awaitable[object]) -> None:
        """Wait for a step that saves work, unless the user insists on stopping."""
        with contextlib.suppress(Abandoned):
            await self.stop_request.wait_for(work, saves_work=True)

    async def _send_inputs(self) -> None:
        await self.stop_request.wait_for(self._launcher.send_inputs(self.placement, self._held))

    async def _run_with_retries(self, item: int, slot: int) -> Outcome:
        spec = self.spec
        for number in range(1, spec.retries + 2):
            recorder = AttemptRecorder(self.recorder, len(self.recorder.run.attempts))
            folder = folders.attempt_folder(item, number)
            self._emit(events.AttemptBegan(item, number, folder, self._launcher.ranks))
            if not spec.placement.devices.parallel:  # Else the others may be reading the files.
                await self._put()
            attempt = AttemptPlan(item, number, self.placement.slots[slot], recorder)
            outcome = await self._launcher.run(attempt)
            async with self._ending:
                seconds = event_loop.now() - self._began
                await self._finish(self._keeper.store(outcome, item, number, seconds))
                outcome = await self._receive(outcome, item)
                if not outcome.cause and outcome.numbers:
                    self._emit(events.Returned(item, outcome.numbers))
                await self._fetch()
            recorder.emit(events.AttemptEnded(outcome.state))
            ending = f"attempt {number} ended: {outcome.cause or outcome.state}"
            self.recorder.debug([*diagnostics.take(), ending])
            is_last = not outcome.is_worth_a_retry or number > spec.retries
            if is_last or self.stop_request.is_set or not await self._reconnect():
                break
            first_line = outcome.report.partition("\n")[0]
            self._emit(Notice(f"Attempt {number} failed: {first_line}", "note"))
            self.recorder.write(folders.REPORT, f"Attempt {number}: {outcome.report}\n\n")
        return outcome

    async def _reconnect(self) -> bool:
        """Reach any lost host again before a retry. Say whether all hosts are there."""
        if not any(host.link.lost for host in self.placement.hosts):
            return True
        try:
            resources = self.resources
            placing = placement.place(resources.connections, resources.devices, self.spec.placement)
            self.placement = await self.stop_request.wait_for(placing)
        except UsageError as error:
            self._emit(Notice(f"No retry is possible. {error}"))
            return False
        await self._send_inputs()
        return True

    async def _receive(self, outcome: Outcome, item: int) -> Outcome:
        if not any(status.results or status.failed for status in outcome.statuses):
            # With nothing to unpickle, it cannot block.
            return self.receiver.receive(outcome, item)
        try:
            loading = in_thread(lambda: self.receiver.receive(outcome, item))
            return await self.stop_request.wait_for(loading, saves_work=True)
        except Abandoned:
            text = (
                "the run was stopped while its results were loading, so no variable was changed. "
                "They will be in xla_magic.last_run().results once they have loaded."
            )
            return outcome if outcome.cause else replace(outcome, cause=Cause.STOP, report=text)

    async def _fetch(self) -> None:
        if not self.spec.fetch:
            return
        hosts = [host for host in self.placement.hosts if not host.link.lost]
        try:
            fetching = transfers.fetch(hosts, self.spec.placement.notebook.cwd, self.spec.fetch)
            if not await self.stop_request.wait_for(fetching, saves_work=True):
                self._emit(Notice(f"--fetch: no host has {phrases.listed(self.spec.fetch)}."))
        except Abandoned:
            self._emit(Notice("--fetch was interrupted. %xla_fetch can still bring the files."))
        except (transfers.TransferFailed, OSError) as error:
            self._emit(Notice(f"--fetch failed. {error}"))

    async def _close(self, outcome: Outcome) -> Outcome:
        run = self.recorder.run
        about_kept = ""
        if self.kept:
            about_kept = await self.kept.settle(outcome, was_used=self._launcher.has_used_ranks)
        self._note_compilations(outcome)
        outcome = replace(outcome, report=self._final_report(outcome, about_kept))
        if self._trackers:
            await asyncio.wrap_future(self.recorder.flush())
            await self._finish(self._trackers.finish())
        self.recorder.debug(diagnostics.take())
        is_lost = bool(self.kept and self.kept.is_gone)
        cause = outcome.cause or ""
        end = events.RunEnded(outcome.state, outcome.report, cause, outcome.rank, is_lost)
        await self._finish(asyncio.wrap_future(self.recorder.close(end)))
        run.apply(time.time(), None, end)
        del self.resources.recorders[run.directory]
        self._held.close()
        return outcome

    def _final_report(self, outcome: Outcome, about_kept: str) -> str:
        """Add what is left of the run. If the cell will raise no error, give notices instead."""
        run = self.recorder.run
        if outcome.cause is Cause.TIME_LIMIT:
            text = report.at_time_limit(outcome, self.spec, run)
            self._emit(Notice(text, "note"))
            for warning in report.unset_results(outcome, self.spec, self.receiver.names):
                self._emit(Notice(warning))
            if about_kept == KEPT_STATE_GONE:
                self._emit(Notice(about_kept, "note"))
            return text
        if outcome.cause:
            whole = report.in_full(outcome.culprits) or outcome.report
            self.recorder.write(folders.REPORT, f"{whole}\n")
            footer = report.after_failure(outcome, self.spec, run, self.receiver.names)
            return "\n".join([outcome.report, *filter(None, [about_kept, *footer])])
        if about_kept:
            self._emit(Notice(about_kept))
        return ""

    def _note_compilations(self, outcome: Outcome) -> None:
        graphs: dict[str, float] = {}
        for status in outcome.statuses:
            graphs |= status.compiled
        could_keep = not (self.spec.keep or self.spec.items or self.spec.retries)
        if note := self.resources.recompiles.note_run(graphs, could_keep=could_keep):
            self._emit(Notice(note, "note"))
