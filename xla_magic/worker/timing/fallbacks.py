"""Finds where operations fall back to the CPU, by tracing for a moment after one has."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_SECONDS, _MOST_LINES = 3.0, 50_000
_COMPILER = "_dynamo/convert_frame.py"


class FallbackFinder:
    """`counts` gives how often each operation has fallen back."""

    def __init__(self, counts: Callable[[], dict[str, int]]) -> None:
        self._counts = counts
        self.places: dict[tuple[CodeType, int], str] = {}
        """The operation, by the innermost line of Python, which may be a library's."""
        self._seen = counts()
        self._due, self._pause, self._left = 0.0, 5.0, 0
        self._last: tuple[CodeType, int] | None = None
        self.is_wanted = False

    def look(self) -> bool:
        """From another thread. Says whether the rank's should now call `start`."""
        if self._left or self.is_wanted:
            return False
        before, self._seen = self._seen, self._counts()
        grown = {name for name, count in self._seen.items() if count != before.get(name)}
        is_due = bool(grown) and (time.monotonic() > self._due or not grown <= before.keys())
        self.is_wanted = is_due
        return is_due

    def start(self, frame: FrameType | None) -> None:
        if not self.is_wanted or sys.gettrace():  # A debugger has the right of way.
            return
        self.is_wanted, self._left, self._last = False, _MOST_LINES, None
        self._seen, self._end, self._pause = (
            self._counts(),
            time.monotonic() + _SECONDS,
            self._pause * 4,
        )
        self._due = self._end + self._pause
        sys.settrace(self._trace)
        while frame:
            frame.f_trace, frame = frame.f_trace or self._trace, frame.f_back

    def stop(self) -> None:
        self._left = 0
        if sys.gettrace() == self._trace:
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename.endswith(_COMPILER) or self._left <= 1:
            self.stop()
            return None
        self._left -= 1
        if (counts := self._counts()) != self._seen:
            grown = [name for name in counts if counts[name] != self._seen.get(name)]
            is_known, self._seen = self._last in self.places, counts
            if self._last:
                self.places[self._last] = ", ".join(grown)
            if is_known or time.monotonic() > self._end:  # The loop has come round.
                self._left = 1
        running = frame.f_back if event == "return" else frame
        self._last = (running.f_code, running.f_lineno) if running else None
        return self._trace
