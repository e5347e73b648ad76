"""The controller's one thread, whose event loop serves every host and every run.

Its coroutines wait `until` a condition over plain attributes holds. Whatever changes such an
attribute calls `wake`, and they all look again. The user's `StopRequest` cuts waits short.
"""

import asyncio
import concurrent.futures
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
DOUBLE_CLICK_SECONDS = 1.5
_LAST_CALL_SECONDS = 1.0


class EventLoop:
    """Its thread never ends, since the system kills an agent when the thread that made it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started: asyncio.AbstractEventLoop | None = None
        self._running: set[concurrent.futures.Future[Any]] = set()
        """A loop holds its tasks only weakly."""

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._started is None:
                self._started = loop = asyncio.SelectorEventLoop()
                threading.Thread(target=loop.run_forever, name="xla_magic", daemon=True).start()
            return self._started

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the loop, and wait for it on this thread. An interrupt cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    def call(self, function: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(function)


@functools.cache
def _change(loop: asyncio.AbstractEventLoop) -> asyncio.Event:
    return asyncio.Event()


def wake() -> None:
    _change(asyncio.get_running_loop()).set()


async def until(condition: Callable[[], object], seconds: float | None = None) -> bool:
    """Wait until `condition` holds, or for `seconds`. Say whether it holds."""
    loop = asyncio.get_running_loop()
    is_late = False

    def expire() -> None:
        nonlocal is_late
        is_late = True
        wake()

    timer = None if seconds is None else loop.call_later(seconds, expire)
    try:
        while not condition() and not is_late:
            _change(loop).clear()
            await _change(loop).wait()
    finally:
        if timer:
            timer.cancel()
    return bool(condition())


def now() -> float:
    """The controller's only clock, so that tests can replace it with the loop."""
    return asyncio.get_running_loop().time()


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
