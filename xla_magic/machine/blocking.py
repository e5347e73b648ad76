"""Keeps calls that may block, on a disk or in the user's code, off an event loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
THREAD_NAME = "xla_magic blocking call"


async def in_thread(function: Callable[[], T]) -> T:
    """Work as asyncio.to_thread does, but let no abandoned call delay others or the exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    waiting = asyncio.wrap_future(result)
    threading.Thread(target=call, name=THREAD_NAME, daemon=True).start()
    return await waiting
