"""The kernel's one background thread, whose event loop serves every host and every run.

It never ends, because the system kills an agent when the thread that started it does.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_running: set[concurrent.futures.Future[Any]] = set()
"""A loop holds its tasks only weakly."""


def submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    future = asyncio.run_coroutine_threadsafe(work, _started())
    _running.add(future)
    future.add_done_callback(_running.discard)
    return future


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` there and wait for it here. An interrupt cancels it."""
    future = submit(work)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        raise


def call(function: Callable[[], object]) -> None:
    _started().call_soon_threadsafe(function)


def _started() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.SelectorEventLoop()
            threading.Thread(target=_loop.run_forever, name="xla_magic", daemon=True).start()
        return _loop


def _forget() -> None:
    global _loop, _lock
    _loop, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
