"""How an attempt ended, the request to stop it, and the waits that such a request cuts short."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from xla_magic import phrases
from xla_magic.controller.event_loop import now, until, wake
from xla_magic.controller.rank_status import RankStatus
from xla_magic.protocol.events import Cause, RunState

DOUBLE_CLICK_SECONDS = 1.5
T = TypeVar("T")
_LAST_CALL_SECONDS = 1.0


class Abandoned(Exception):
    """The user did not want to wait for a step."""


@dataclass
class StopRequest:
    """Counts the user's requests. Any thread may add one, and must then wake the controller."""

    count: int = 0
    is_doubled: bool = False
    """Whether a request followed the first at once."""
    deadline: float | None = None
    """When the ranks must begin to stop for --time-limit, by the event loop's clock."""
    is_late: bool = False
    """Whether that deadline has come."""
    _first_time: float = 0

    def add(self) -> None:
        """A request that follows the first at once is a double click, and does not count."""
        if not self.count:
            self._first_time = time.monotonic()
            self.count = 1
        elif time.monotonic() - self._first_time > DOUBLE_CLICK_SECONDS:
            self.count += 1
        else:
            self.is_doubled = True

    def expire(self) -> None:
        self.is_late = True
        wake()

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - now()

    @property
    def is_set(self) -> bool:
        return self.count > 0 or self.is_late

    @property
    def is_urgent(self) -> bool:
        """A second request skips the ranks' grace."""
        return self.count > 1

    async def wait_for(self, work: Awaitable[T], *, saves_work: bool = False) -> T:
        """Wait for `work`, or cancel it and raise Abandoned if the user asks to stop.

        A step that saves work ignores the request that stopped the ranks, and gets a last moment.
        """
        ignored = min(self.count, 1) if saves_work else 0
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: wake())
        await until(lambda: task.done() or self.count > ignored)
        if not await until(task.done, _LAST_CALL_SECONDS if saves_work else 0):
            task.cancel()
            await asyncio.wait([task])
            raise Abandoned
        return task.result()


@dataclass(frozen=True)
class Outcome:
    cause: Cause | None = None
    """Why the attempt did not succeed, or None if it did."""
    report: str = ""
    rank: int | None = None
    """The rank to blame."""
    statuses: list[RankStatus] = field(default_factory=list)
    """The list is empty if no rank was started."""
    culprits: list[RankStatus] = field(default_factory=list)
    """The ranks that failed by themselves, the first cause first."""
    is_kept: bool = False

    @property
    def active(self) -> list[RankStatus]:
        return [status for status in self.statuses if status.is_active]

    @property
    def last_expression(self) -> dict[str, str]:
        """The value of the cell's last expression on the first rank, as a MIME bundle."""
        active = self.active
        return active[0].finished.value if active and active[0].finished else {}

    @property
    def is_worth_a_retry(self) -> bool:
        failed = self.culprits[0].failed if self.culprits else None
        if failed and failed.chain[-1].type in ("NameError", "UnboundLocalError"):
            return False  # A name that is missing will be missing again.
        return self.cause not in (None, Cause.STOP, Cause.TIME_LIMIT, Cause.PATCH, Cause.RESULTS)

    @property
    def numbers(self) -> dict[str, float]:
        """The results that are single numbers. A gathered one is the mean over the ranks."""
        columns: dict[str, list[float]] = {}
        for status in self.statuses:
            if status.finished:
                for name, number in status.finished.numbers.items():
                    columns.setdefault(name, []).append(number)
        return {name: sum(column) / len(column) for name, column in columns.items()}

    @property
    def state(self) -> RunState:
        if self.cause is None:
            return RunState.SUCCEEDED
        is_stopped = self.cause in (Cause.STOP, Cause.TIME_LIMIT, Cause.TERMINATED)
        return RunState.STOPPED if is_stopped else RunState.FAILED


def with_problems(outcome: Outcome, problems: dict[str, list[int]]) -> Outcome:
    """Turn a success into a failure if a result is missing.

    `problems` maps each error in loading to its ranks. The errors in sending are added to it.
    """
    for status in outcome.active:
        if status.finished:
            for text in status.finished.problems.values():
                problems.setdefault(text, []).append(status.rank)
    if not problems or outcome.cause:
        return outcome
    lines = [f"  {phrases.ranks(ranks)}: {text}" for text, ranks in problems.items()]
    heading = "the cell ran, but not every result came back, so no variable was changed."
    report = "\n".join([heading, *lines[:10]])
    rank = next(iter(problems.values()))[0]
    return replace(outcome, cause=Cause.RESULTS, report=report, rank=rank)
