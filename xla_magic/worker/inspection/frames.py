"""Reads the stacks of running threads. Use this, never sys._current_frames().

A frame that we hold keeps its variables alive after its function has returned. A sync computes
every live tensor, so one more of them gives another graph, which may round differently. The rank's
thread must therefore never run while we hold its frames. Python changes threads only between
bytecodes, so a stack is read by one chain of built-in iterators, which runs none.

Before Python 3.12, any allocation may collect garbage, and freeing a tensor also lets another
thread run. On 3.11 the interpreter then writes to freed memory. So collecting is paused too.
"""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType

CodeStack = list[tuple[CodeType, int]]
"""The code and line number of each frame, the innermost first."""

_NEEDS_PAUSE = sys.version_info < (3, 12)
_pause = threading.RLock()
# A child that was forked during the pause would never collect.
os.register_at_fork(
    before=_pause.acquire, after_in_parent=_pause.release, after_in_child=_pause.release
)


def of(thread: int | None) -> CodeStack:
    """Give one thread's stack. It has none before it begins, or after it ends."""
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    callers = accumulate(chain(innermost, repeat("f_back")), getattr)
    with _pause:
        is_paused = _NEEDS_PAUSE and gc.isenabled()
        try:
            if is_paused:
                gc.disable()
            return list(map(attrgetter("f_code", "f_lineno"), takewhile(bool, callers)))
        finally:
            if is_paused:
                gc.enable()


def of_all_threads() -> list[CodeStack]:
    return [of(thread.ident) for thread in threading.enumerate()]


def up_from(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    """Give the calling thread's own stack. That is quicker, if only its start is needed."""
    while frame:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back
