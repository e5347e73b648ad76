"""Takes the items of --each in order, one or several at a time, and sums up how they ended."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.controller.outcome import Outcome, StopRequest
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.events import Cause, RunState

_MOST_REPORTS = 5
_CAUSES_THAT_HIT_EVERY_ITEM = (Cause.HOST, Cause.PATCH)


@dataclass
class ItemQueue:
    spec: RunSpec
    stop_request: StopRequest
    run_item: Callable[[int], Awaitable[Outcome]]
    wake: Callable[[], None]

    def __post_init__(self) -> None:
        # A run without --each has the single item -1.
        self._waiting = sorted({*range(len(self.spec.items))} - {*self.spec.earlier_items}) or [-1]
        self._running: set[int] = set()
        self._unfinished: dict[int, Outcome] = {}
        self._latest = Outcome()

    async def run(self, at_once: int) -> Outcome:
        lanes = (self._take_items() for _ in range(at_once))
        errors = list(filter(None, await asyncio.gather(*lanes, return_exceptions=True)))
        failed = {
            item: outcome
            for item, outcome in self._unfinished.items()
            if outcome.state is RunState.FAILED
        }
        if errors and not failed:
            raise errors[0]
        if len(failed) > 1:
            return self._summed_up(failed)
        if not self._unfinished:
            return self._latest
        item, outcome = next(iter((failed or self._unfinished).items()))
        label = f"{self.spec.items[item]}: " if self.spec.items and outcome.report else ""
        return replace(outcome, report=label + outcome.report)

    async def _take_items(self) -> None:
        while self._waiting:
            item = self._waiting.pop(0)
            if self.stop_request.is_late and item > 0:
                self._unfinished[item] = Outcome(Cause.TIME_LIMIT)
                return
            self._running.add(item)
            may_go_on = False
            try:
                self._latest = outcome = await self.run_item(item)
                if outcome.cause:
                    self._unfinished[item] = outcome
                if outcome.state is RunState.FAILED and self.spec.keep_going:
                    may_go_on = outcome.cause not in _CAUSES_THAT_HIT_EVERY_ITEM
                else:
                    may_go_on = not outcome.cause
            finally:
                self._running.remove(item)
                if not may_go_on:
                    self._halt()

    def _halt(self) -> None:
        self._waiting.clear()
        if self._running and not self.stop_request.is_set:
            self.stop_request.add()
            self.wake()

    def _summed_up(self, failed: dict[int, Outcome]) -> Outcome:
        alike: dict[str, list[str]] = {}
        for item in sorted(failed):
            alike.setdefault(failed[item].report, []).append(self.spec.items[item])
        lines = [f"{len(failed)} of {len(self.spec.items)} items failed."]
        for number, (report, labels) in enumerate(alike.items()):
            text = report if number < _MOST_REPORTS else report.rpartition("\n")[2]
            lines.append(f"{phrases.shortened('; '.join(labels), 200)}: {text}")
        return replace(failed[min(failed)], report="\n".join(lines[: 10 * _MOST_REPORTS]))
