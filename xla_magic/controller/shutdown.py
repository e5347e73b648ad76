"""Ends a cell on the ranks, and then the ranks: asking first, and killing within a deadline."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.controller.outcome import StopRequest
from xla_magic.controller.rank_tracker import RankTracker
from xla_magic.controller.worker_group import Worker, WorkerGroup
from xla_magic.protocol.ranks import Release, Stage

_LAST_CALL_SECONDS = 1.5
_KILL_SECONDS = 5.0


@dataclass
class Shutdown:
    group: WorkerGroup
    tracker: RankTracker
    stop_request: StopRequest

    async def interrupt(self, grace: float) -> None:
        """Raise KeyboardInterrupt in the ranks that are still at work, and wait for them."""
        statuses = self.tracker.of
        # A rank that has yet to take the job would miss the signal.
        self.tracker.on_loading = lambda worker: self._signal([worker], "SIGINT")
        at_work = [
            worker
            for worker, status in statuses.items()
            if status.stage is not Stage.OPENING
            and not (status.is_idle or status.failed or status.finished)
        ]
        self._signal(at_work, "SIGINT")

        def are_idle() -> bool:
            return all(worker.exit or status.is_idle for worker, status in statuses.items())

        await self.group.until(lambda: self.stop_request.is_urgent or are_idle(), grace)

    async def dismiss(self, seconds: float) -> None:
        """Open the exit barrier. Whatever has not left in time is killed."""
        statuses, group, stop = self.tracker.of, self.group, self.stop_request
        busy = {worker.process for worker, status in statuses.items() if status.idle is None}
        stuck = [worker for worker in statuses if worker.process in busy]
        self._signal(stuck, "SIGKILL")
        for worker in statuses.keys() - set(stuck):
            worker.send(Release())
        holds_chips = group.workers[0].plan.device != "cpu"
        was_stopped = stop.is_set

        def remaining() -> list[Worker]:
            alive = [worker for worker in statuses if worker.pid and not worker.exit]
            return [worker for worker in alive if holds_chips or not statuses[worker].has_left]

        def is_over() -> bool:
            return not remaining() or stop.is_urgent

        await group.until(lambda: is_over() or stop.is_set != was_stopped, seconds)
        if stop.is_set != was_stopped:  # Those that are on their way out are not to blame.
            await group.until(is_over, _LAST_CALL_SECONDS)
        if remaining():
            self._signal(remaining(), "SIGKILL")
            await group.kill(_KILL_SECONDS)
        else:  # On CPU nothing is at stake, so the cell need not wait for the processes to end.
            asyncio.get_running_loop().call_later(0 if holds_chips or stuck else 0.5, group.close)

    def _signal(self, workers: list[Worker], name: str) -> None:
        statuses = [self.tracker.of[worker] for worker in workers]
        for status in statuses:
            status.is_signalled = True
        if statuses:
            ranks = phrases.ranks(status.rank for status in statuses)
            self.tracker.recorder.debug([f"{name} to {ranks}"])
        self.group.signal(workers, name)
