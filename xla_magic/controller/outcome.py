"""How an attempt ended, the request to stop it, and the waits that such a request cuts short."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from xla_magic import phrases
from xla_magic.controller.event_loop import Waiter
from xla_magic.controller.rank_status import RankStatus
from xla_magic.protocol.events import Cause, RunState

DOUBLE_CLICK_SECONDS = 1.5
T = TypeVar("T")
_LAST_CALL_SECONDS = 1.0


@dataclass
class StopRequest:
    """Counts the user's requests. Any thread may add one, and must then wake the controller."""

    count: int = 0
    is_late: bool = False
    """Whether the time limit has come."""
    is_doubled: bool = False
    """Whether a request followed the first at once."""
    _first: float = 0

    def add(self) -> None:
        """A request that follows the first at once is a double click, and does not count."""
        if not self.count:
            self.count, self._first = 1, time.monotonic()
        elif time.monotonic() - self._first > DOUBLE_CLICK_SECONDS:
            self.count += 1
        else:
            self.is_doubled = True

    @property
    def is_set(self) -> bool:
        return self.count > 0 or self.is_late

    @property
    def is_urgent(self) -> bool:
        """A second request skips the ranks' grace."""
        return self.count > 1


@dataclass(frozen=True)
class Outcome:
    cause: Cause | None = None
    """None after a success."""
    report: str = ""
    rank: int | None = None
    """The one to blame."""
    statuses: list[RankStatus] = field(default_factory=list)
    """Empty if no rank was started."""
    culprits: list[RankStatus] = field(default_factory=list)
    """Those that failed by themselves, the first cause first."""
    is_kept: bool = False
    how_to_go_on: str = ""
    """If the ranks saved their state as they stopped."""

    @property
    def is_worth_a_retry(self) -> bool:
        """A name that is missing will be missing again."""
        failed = self.culprits[0].failed if self.culprits else None
        is_typo = failed and failed.chain[-1].type in ("NameError", "UnboundLocalError")
        final = (None, Cause.STOP, Cause.TIME_LIMIT, Cause.PATCH, Cause.RESULTS)
        return self.cause not in final and not is_typo

    @property
    def numbers(self) -> dict[str, float]:
        """The results that are single numbers. A gathered one is the mean over the ranks."""
        every = [status.finished.numbers for status in self.statuses if status.finished]
        names = dict.fromkeys(name for own in every for name in own)
        columns = {name: [own[name] for own in every if name in own] for name in names}
        return {name: sum(own) / len(own) for name, own in columns.items()}

    @property
    def state(self) -> RunState:
        if self.cause is None:
            return RunState.SUCCEEDED
        is_stopped = self.cause in (Cause.STOP, Cause.TIME_LIMIT, Cause.TERMINATED)
        return RunState.STOPPED if is_stopped else RunState.FAILED


def with_problems(outcome: Outcome, problems: dict[str, list[int]]) -> Outcome:
    """A success is none if results are missing. `problems` has the ranks that have each."""
    if not problems or outcome.cause:
        return outcome
    lines = [f"  {phrases.ranks(ranks)}: {text}" for text, ranks in problems.items()]
    heading = "the cell ran, but not every result came back, so no variable was changed."
    report, rank = "\n".join([heading, *lines[:10]]), next(iter(problems.values()))[0]
    return replace(outcome, cause=Cause.RESULTS, report=report, rank=rank)


class Stopped(Exception):
    """The user did not want to wait for a step."""


class StoppableWaiter(Waiter):
    """Wake it after each change to the request."""

    def __init__(self, request: StopRequest) -> None:
        super().__init__()
        self.request = request

    async def unless_stopped(
        self, work: Awaitable[T], *, ignoring: int = 0, last_call: float = 0
    ) -> T:
        """Give up on `work` once there are more requests to stop than `ignoring`."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self.wake())
        await self.until(lambda: task.done() or self.request.count > ignoring)
        if not await self.until(task.done, last_call):
            task.cancel()
            await asyncio.wait([task])
            raise Stopped
        return task.result()

    async def finish_unless_stopped(self, work: Awaitable[T]) -> T:
        """For steps that save work. The request that stopped the ranks does not count for them."""
        ignoring = min(self.request.count, 1)
        return await self.unless_stopped(work, ignoring=ignoring, last_call=_LAST_CALL_SECONDS)
