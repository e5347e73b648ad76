"""The controller's one thread, whose event loop serves every host and every run.

Its coroutines wait `until` a condition over plain attributes holds. Whatever changes such an
attribute calls `wake`, and they all look again.
"""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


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
