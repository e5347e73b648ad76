"""Waits that a request to stop can cut short."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from xla_magic.controller.event_loop import Waiter
from xla_magic.controller.outcome import StopRequest

T = TypeVar("T")
_LAST_CALL_SECONDS = 1.0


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
