"""Takes a RunSpec through its attempts, item by item and retry by retry, on the event loop."""

import asyncio
import contextlib
import time
import traceback
from dataclasses import replace

from xla_magic import diagnostics, phrases
from xla_magic.controller import placement, resources
from xla_magic.controller.event_loop import Abandoned, now, until, wake
from xla_magic.controller.hosts import transfers
from xla_magic.controller.launcher import Launcher
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.reports import report
from xla_magic.controller.result_keeper import ResultKeeper
from xla_magic.controller.spec import RunSpec
from xla_magic.controller.trackers import Trackers
from xla_magic.controller.worker_group import KEPT_STATE_GONE
from xla_magic.errors import UsageError
from xla_magic.protocol import events
from xla_magic.protocol.events import Cause, Notice, RunState
from xla_magic.protocol.ranks import Compiled
from xla_magic.store import folders, history
from xla_magic.store.recorder import Recorder

_MOST_LEAD_SECONDS = 30
_HIT_ALL_ITEMS = (Cause.HOST, Cause.PATCH)


def begin_record(spec: RunSpec, place: placement.Placement) -> Recorder:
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
    for warning in spec.warnings:
        recorder.emit(warning)
    if spec.cell:
        recorder.write(folders.MODULE, spec.cell.text)
    for earlier in spec.earlier_events:
        recorder.emit(earlier.event, earlier.rank, moment=earlier.moment)
        if earlier.log:
            history.read_end_of_log(recorder.run.attempts[-1].ranks[earlier.rank or 0], earlier.log)
    return recorder


class RunController(resources.RunContext):
    def wake(self) -> None:
        """Call this on the event loop after a change to `stop_request`."""
        run = self.recorder.run
        if self.stop_request.count and not run.is_stopping and run.ended is None:
            self.recorder.emit(events.StopBegan())
        wake()

    async def run(self) -> Outcome:
        self.resources.recorders[self.recorder.run.directory] = self.recorder
        self._launcher = Launcher(self)
        self._keeper = ResultKeeper(self)
        self._trackers: Trackers | None = None
        with contextlib.ExitStack() as self._held:
            try:
                outcome = await self._run_items()
            except Abandoned:
                text = "the run was stopped while it was sending to the hosts."
                outcome = Outcome(Cause.STOP, text)
            except OSError as error:
                outcome = Outcome(Cause.TRANSFER, str(error))
            except Exception as error:  # Our own fault must not leave a waiting cell behind.
                diagnostics.note_error(error)
                text = f"xla_magic itself failed. Please report this:\n{traceback.format_exc()}"
                outcome = Outcome(Cause.INTERNAL, text)
            return await self._close(outcome)

    async def _run_items(self) -> Outcome:
        stop = self.stop_request
        if limit := self.spec.time_limit:
            # Stopping takes time too, and must be over by the limit.
            stop.deadline = now() + limit - min(limit / 50, _MOST_LEAD_SECONDS)
            timer = asyncio.get_running_loop().call_at(stop.deadline, stop.expire)
            self._held.callback(timer.cancel)
        if self.spec.trackers:
            await asyncio.wrap_future(self.recorder.flush())
            self._trackers = Trackers(self.spec, self.recorder)
        await stop.wait_for(self._launcher.send_inputs(self._held))
        at_once = 1
        if self.spec.placement.devices.parallel:
            at_once = len(self.placement.slots)
            await self._put()
        # A run without --each has the single item -1.
        waiting = sorted({*range(len(self.spec.items))} - {*self.spec.earlier_items}) or [-1]
        outcomes: dict[int, Outcome] = {}
        lanes = (self._take_items(waiting, outcomes) for _ in range(at_once))
        errors = list(filter(None, await asyncio.gather(*lanes, return_exceptions=True)))
        if errors and not any(outcome.state is RunState.FAILED for outcome in outcomes.values()):
            raise errors[0]
        return report.sum_up(outcomes, self.spec.items)

    async def _take_items(self, waiting: list[int], outcomes: dict[int, Outcome]) -> None:
        """Run one waiting item after another. One that ends the run stops those beside it."""
        stop = self.stop_request
        while waiting:
            item = waiting.pop(0)
            if stop.is_late and item > 0:
                outcomes[item] = Outcome(Cause.TIME_LIMIT)
                return
            may_go_on = False
            try:
                outcome = outcomes[item] = await self._run_in_a_slot(item)
                is_alone = outcome.state is RunState.FAILED and outcome.cause not in _HIT_ALL_ITEMS
                may_go_on = not outcome.cause or (self.spec.keep_going and is_alone)
            finally:
                if not may_go_on:
                    waiting.clear()
                    if self.spec.placement.devices.parallel and not stop.is_set:
                        stop.add()
                        wake()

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
            self.recorder.emit(Notice(text, "status"))
            await until(lambda: stop.is_set or not all(map(pool.users, choices)))
            self.recorder.emit(Notice("", "status"))
            if stop.is_set:
                why = "the run was stopped while it was waiting for devices."
                return Outcome(Cause.STOP if stop.count else Cause.TIME_LIMIT, why)
        loads = [len(pool.users(devices)) for devices in choices]
        slot = loads.index(min(loads))
        with pool.hold(self.recorder.run.id, choices[slot]):
            return await self._run_with_retries(item, slot)

    async def _run_with_retries(self, item: int, slot: int) -> Outcome:
        spec = self.spec
        ranks = list(spec.ranks or range(self.placement.layout.first.world_size))
        for number in range(1, spec.retries + 2):
            index = len(self.recorder.run.attempts)
            attempt = events.AttemptBegan(item, number, folders.attempt_folder(item, number), ranks)
            self.recorder.emit(attempt)
            if not spec.placement.devices.parallel:  # Else the others may be reading the files.
                await self._put()
            outcome = await self._launcher.run(attempt, self.placement.slots[slot], index)
            outcome = await self._keeper.secure(outcome, item, number)
            self.recorder.emit(events.AttemptEnded(outcome.state), attempt=index)
            ending = f"attempt {number} ended: {outcome.cause or outcome.state}"
            self.recorder.debug([*diagnostics.take(), ending])
            is_last = not outcome.is_worth_a_retry or number > spec.retries
            if is_last or self.stop_request.is_set or not await self._reconnect():
                break
            first_line = outcome.report.partition("\n")[0]
            self.recorder.emit(Notice(f"Attempt {number} failed: {first_line}", "note"))
            self.recorder.write(folders.REPORT, f"Attempt {number}: {outcome.report}\n\n")
        return outcome

    async def _reconnect(self) -> bool:
        """Reach any lost host again before a retry. Say whether all hosts are there."""
        if any(host.link.lost for host in self.placement.hosts):
            shared = self.resources
            placing = placement.place(shared.connections, shared.devices, self.spec.placement)
            try:
                self.placement = await self.stop_request.wait_for(placing)
            except UsageError as error:
                self.recorder.emit(Notice(f"No retry is possible. {error}"))
                return False
            await self.stop_request.wait_for(self._launcher.send_inputs(self._held))
        return True

    async def _close(self, outcome: Outcome) -> Outcome:
        about_kept = await self._settle_kept(outcome)
        self._suggest_keep(outcome)
        outcome = replace(outcome, report=self._final_report(outcome, about_kept))
        if self._trackers:
            await asyncio.wrap_future(self.recorder.flush())
            with contextlib.suppress(Abandoned):
                await self.stop_request.wait_for(self._trackers.finish(), saves_work=True)
        self.recorder.debug(diagnostics.take())
        is_lost = bool(self.kept and self.kept.is_gone)
        cause = outcome.cause or ""
        end = events.RunEnded(outcome.state, outcome.report, cause, outcome.rank, is_lost)
        with contextlib.suppress(Abandoned):
            writing = asyncio.wrap_future(self.recorder.close(end))
            await self.stop_request.wait_for(writing, saves_work=True)
        self.recorder.run.apply(time.time(), None, end)
        del self.resources.recorders[self.recorder.run.directory]
        return outcome

    async def _settle_kept(self, outcome: Outcome) -> str:
        """End the kept ranks if they are of no more use. Return what to tell the user."""
        if not self.kept:
            return ""
        group = self.kept.group
        if outcome.is_kept or (not self._launcher.has_used_ranks and group and group.is_whole):
            return "The kept ranks still have their variables." if outcome.cause else ""
        self.kept.is_gone = True
        await self.kept.dismiss()
        return KEPT_STATE_GONE if group and group.master else ""

    def _final_report(self, outcome: Outcome, about_kept: str) -> str:
        """Add what is left of the run. If the cell will raise no error, give notices instead."""
        run = self.recorder.run
        if outcome.cause is Cause.TIME_LIMIT:
            text = report.at_time_limit(outcome, self.spec, run)
            self.recorder.emit(Notice(text, "note"))
            for warning in report.unset_results(outcome, self.spec, self.receiver.names):
                self.recorder.emit(Notice(warning))
            if about_kept == KEPT_STATE_GONE:
                self.recorder.emit(Notice(about_kept, "note"))
            return text
        if outcome.cause:
            whole = report.in_full(outcome.culprits) or outcome.report
            self.recorder.write(folders.REPORT, f"{whole}\n")
            footer = report.after_failure(outcome, self.spec, run, self.receiver.names)
            return "\n".join([outcome.report, *filter(None, [about_kept, *footer])])
        if about_kept:
            self.recorder.emit(Notice(about_kept))
        return ""

    def _suggest_keep(self, outcome: Outcome) -> None:
        """Say once in a session that fresh ranks have compiled the last run's graphs again."""
        shared = self.resources
        graphs: dict[str, float] = {}
        for status in outcome.statuses:
            graphs |= status.said.get(Compiled, Compiled({})).seconds
        seconds = sum(graphs[name] for name in graphs.keys() & shared.last_graphs)
        shared.last_graphs = set(graphs) or shared.last_graphs
        could_keep = not (self.spec.keep or self.spec.items or self.spec.retries)
        if seconds > resources.WORTH_SECONDS and could_keep and not shared.has_suggested_keep:
            shared.has_suggested_keep = True
            text = (
                f"This run spent {phrases.duration(seconds)} compiling graphs that the last run "
                "had compiled, since fresh ranks start with none. --keep avoids that."
            )
            self.recorder.emit(Notice(text, "note"))
