"""Reads the frames of running threads. Use this, never sys._current_frames().

Python 3.11 makes a frame's object when it is first asked for, and may collect garbage in the
middle of that. Freeing a tensor lets the frame's thread run on and leave the frame, and the
interpreter then writes to freed memory. So collecting is paused while frames are read.
"""

import gc
import os
import sys
import threading
import traceback
from types import FrameType

Frames = list[tuple[FrameType, int]]
"""A thread's frames, each with its line's number, the innermost first."""

_NEEDS_PAUSE = sys.version_info[:2] == (3, 11)
_pause = threading.RLock()
# A child that was forked during the pause would never collect.
os.register_at_fork(
    before=_pause.acquire, after_in_parent=_pause.release, after_in_child=_pause.release
)


def by_thread(only: int | None = None) -> dict[int, Frames]:
    """Give each thread's frames. Do not store them: a frame keeps its tensors alive."""
    with _pause:
        is_paused = _NEEDS_PAUSE and gc.isenabled()
        try:
            if is_paused:
                gc.disable()
            return {
                thread: list(traceback.walk_stack(frame))
                for thread, frame in sys._current_frames().items()
                if only in (None, thread)
            }
        finally:
            if is_paused:
                gc.enable()


def of(thread: int | None) -> Frames:
    """Give one thread's frames. It has none before it begins, or after it ends."""
    return by_thread(thread).get(thread, []) if thread else []
