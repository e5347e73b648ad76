"""Takes a RunSpec through its attempts, item by item and retry by retry, on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from xla_magic import diagnostics, phrases
from xla_magic.controller import event_loop, placement
from xla_magic.controller.hosts import transfers
from xla_magic.controller.items import Items
from xla_magic.controller.launcher import Attempt, Launcher
from xla_magic.controller.outcome import Outcome, StoppableWaiter, Stopped, StopRequest
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.reports import report
from xla_magic.controller.resources import Resources
from xla_magic.controller.result_keeper import ResultKeeper
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.trackers import Trackers
from xla_magic.controller.worker_group import KEPT_STATE_GONE, KeptGroup
from xla_magic.errors import UsageError
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import (
    FORMAT_VERSION,
    AttemptBegan,
    AttemptEnded,
    Cause,
    Notice,
    Returned,
    RunBegan,
    RunEnded,
    StopBegan,
)
from xla_magic.store import folders
from xla_magic.store.recorder import AttemptRecorder, Recorder

_MOST_LEAD_SECONDS = 30


class Receiver(Protocol):
    """Unpickles what the ranks sent, which the controller never does."""

    @property
    def names(self) -> list[str]:
        """Those that have come back."""

    def receive(self, outcome: Outcome, item: int) -> Outcome:
        """Called on a thread of its own. A success turns into a failure if results are missing."""


def begin_record(spec: RunSpec, place: Placement) -> Recorder:
    """Make the run's folder, and give the recorder that writes it."""
    began = RunBegan(
        FORMAT_VERSION,
        place.layout.hardware,
        place.layout.first.world_size,
        list(spec.items),
        list(spec.outs),
        list(spec.gathers),
        spec.first_item,
        spec.about,
    )
    return Recorder(spec.placement.environment, began)


@dataclass
class RunController:
    spec: RunSpec
    placement: Placement
    resources: Resources
    recorder: Recorder
    prompts: PromptQueue
    receiver: Receiver
    kept: KeptGroup | None = None

    def __post_init__(self) -> None:
        spec = self.spec
        self.stop_request = StopRequest()
        self._environment = spec.placement.environment
        self.on_loaded: Callable[[], None] = lambda: None
        """Is called once no rank will open the spec's files again."""
        self._waiter = StoppableWaiter(self.stop_request)
        self._launcher = Launcher(
            spec,
            self.placement,
            self.resources,
            self.recorder,
            self.prompts,
            self._waiter,
            self.kept,
            lambda: self.on_loaded(),
        )
        self._ending = asyncio.Lock()
        """One attempt at a time stores, loads and fetches its results."""
        self._held = contextlib.ExitStack()
        self.resources.recorders[self.recorder.run.directory] = self.recorder
        self._emit = self.recorder.emit
        self._keeper = ResultKeeper(spec, self.recorder)
        self._trackers: Trackers | None = None
        for stored in spec.earlier_results:
            self._emit(stored)
        for text in spec.notes:
            self._emit(Notice(text, "note"))
        self.recorder.ignored = spec.ignored
        for warning in spec.warnings:
            self._emit(warning)
        if spec.cell:
            self.recorder.write(folders.MODULE, spec.cell.text)

    def wake(self) -> None:
        """Call it on the event loop after a change to `stop_request`."""
        if (
            self.stop_request.count
            and not self.recorder.run.is_stopping
            and self.recorder.run.ended is None
        ):
            self._emit(StopBegan())
        self._wake_attempts()

    def _wake_attempts(self) -> None:
        self._waiter.wake()
        for group in self._launcher.live:
            group.wake()

    async def run(self) -> Outcome:
        self._began = event_loop.now()
        if limit := self.spec.time_limit:
            # Stopping takes time too, and must be over by the limit.
            deadline = self._began + limit - min(limit / 50, _MOST_LEAD_SECONDS)
            self._launcher.deadline = deadline
            timer = asyncio.get_running_loop().call_at(deadline, self._expire)
            self._held.callback(timer.cancel)
        self.resources.devices.listeners.add(self._waiter.wake)
        self._held.callback(self.resources.devices.listeners.remove, self._waiter.wake)
        try:
            if self.spec.trackers:
                await asyncio.wrap_future(self.recorder.flush())
                self._trackers = Trackers(self.spec, self.recorder)
            outcome = await self._run_items()
        except Stopped:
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
        if is_parallel := self.spec.placement.devices.parallel:
            await self._put()
        items = Items(self.spec, self.stop_request, self._run_in_a_slot, self._wake_attempts)
        return await items.run(len(self.placement.slots) if is_parallel else 1)

    async def _put(self) -> None:
        if self.spec.put:
            cwd = self._environment.cwd
            await self._waiter.unless_stopped(
                transfers.put(self.placement.hosts, cwd, self.spec.put)
            )

    async def _run_in_a_slot(self, item: int) -> Outcome:
        """A chip has one owner. GPUs can be shared, so a run waits for one only if asked to."""
        pool, slots, stop = self.resources.devices, self.placement.slots, self.stop_request
        devices = [self.placement.devices(slot) for slot in slots]
        is_tpu = self.placement.layout.first.device == "tpu"

        def must_wait() -> bool:
            return (is_tpu or self.spec.placement.devices.parallel) and all(
                map(pool.users, devices)
            )

        if must_wait():
            others = {run for own in devices for run in pool.users(own)} - {self.recorder.run.id}
            text = f"Waiting for the devices of run {phrases.listed(sorted(others))}."
            self._emit(Notice(text, "status"))
            await self._waiter.until(lambda: stop.is_set or not must_wait())
            self._emit(Notice("", "status"))
            if stop.is_set:
                why = "the run was stopped while it was waiting for devices."
                return Outcome(Cause.STOP if stop.count else Cause.TIME_LIMIT, why)
        number = min(range(len(slots)), key=lambda own: len(pool.users(devices[own])))
        with pool.hold(self.recorder.run.id, devices[number]):
            return await self._run_with_retries(item, number)

    async def _send_inputs(self) -> None:
        await self._waiter.unless_stopped(self._launcher.send_inputs(self.placement, self._held))

    async def _run_with_retries(self, item: int, slot: int) -> Outcome:
        spec = self.spec
        for number in range(1, spec.retries + 2):
            recorder = AttemptRecorder(self.recorder, len(self.recorder.run.attempts))
            self._emit(
                AttemptBegan(
                    item, number, folders.attempt_folder(item, number), self._launcher.ranks
                )
            )
            if not spec.placement.devices.parallel:  # Else the others may be reading the files.
                await self._put()
            attempt = Attempt(item, number, self.placement.slots[slot], recorder)
            outcome = await self._launcher.run(attempt)
            async with self._ending:
                with contextlib.suppress(Stopped):
                    seconds = event_loop.now() - self._began
                    storing = self._keeper.store(outcome, item, number, seconds)
                    await self._waiter.finish_unless_stopped(storing)
                outcome = await self._receive(outcome, item)
                if not outcome.cause and (numbers := outcome.numbers):
                    self._emit(Returned(item, numbers))
                await self._fetch()
            recorder.emit(AttemptEnded(outcome.state))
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
        """Before a retry: a lost host may be back. Says whether all of them are."""
        if not any(host.link.lost for host in self.placement.hosts):
            return True
        try:
            placing = placement.place(
                self.resources.connections, self.spec.placement, pool=self.resources.devices
            )
            self.placement = await self._waiter.unless_stopped(placing)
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
            return await self._waiter.finish_unless_stopped(
                in_thread(lambda: self.receiver.receive(outcome, item))
            )
        except Stopped:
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
            fetching = transfers.fetch(hosts, self._environment.cwd, self.spec.fetch)
            if not await self._waiter.finish_unless_stopped(fetching):
                self._emit(Notice(f"--fetch: no host has {phrases.listed(self.spec.fetch)}."))
        except Stopped:
            self._emit(Notice("--fetch was interrupted. %xla_fetch can still bring the files."))
        except (transfers.TransferFailed, OSError) as error:
            self._emit(Notice(f"--fetch failed. {error}"))

    async def _close(self, outcome: Outcome) -> Outcome:
        run = self.recorder.run
        was_used = self._launcher.has_used_ranks
        footer = await self.kept.settle(outcome, was_used=was_used) if self.kept else []
        self._note_compilations(outcome)
        if outcome.cause is Cause.TIME_LIMIT:
            outcome = replace(outcome, report=report.at_time_limit(outcome, self.spec, run))
            for text in (outcome.report, *(own for own in footer if own == KEPT_STATE_GONE)):
                self._emit(Notice(text, "note"))
        elif outcome.cause:
            footer += report.after_failure(outcome, self.spec, run, self.receiver.names)
            rank = "" if outcome.rank is None else f" --rank {outcome.rank}"
            where = str(run.directory).removeprefix(f"{self._environment.cwd}/")
            footer.append(f"Logs: %xla_logs {run.id}{rank}, or {where}")
            whole = report.in_full(outcome.culprits) or outcome.report
            self.recorder.write(folders.REPORT, f"{whole}\n")
            outcome = replace(outcome, report="\n".join([outcome.report, *footer]))
        elif footer:
            self._emit(Notice(footer[0]))
        if self._trackers:
            await asyncio.wrap_future(self.recorder.flush())
            with contextlib.suppress(Stopped):
                await self._waiter.finish_unless_stopped(self._trackers.finish())
        self.recorder.debug(diagnostics.take())
        is_lost = bool(self.kept and self.kept.is_gone)
        end = RunEnded(outcome.state, outcome.report, outcome.cause or "", outcome.rank, is_lost)
        with contextlib.suppress(Stopped):
            await self._waiter.finish_unless_stopped(asyncio.wrap_future(self.recorder.close(end)))
        run.apply(time.time(), None, end)
        self._release()
        return outcome

    def _note_compilations(self, outcome: Outcome) -> None:
        graphs = {name: own.compiled[name] for own in outcome.statuses for name in own.compiled}
        could_keep = not (self.spec.keep or self.spec.items or self.spec.retries)
        if note := self.resources.recompiles.note_run(graphs, could_keep=could_keep):
            self._emit(Notice(note, "note"))

    def _release(self) -> None:
        del self.resources.recorders[self.recorder.run.directory]
        self._held.close()
        if not self.resources.is_single_use:
            self.resources.prune_soon(self.spec.placement.notebook)
