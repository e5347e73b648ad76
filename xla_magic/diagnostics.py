"""Collects the errors that xla_magic carries on after, for the run's debug.log.

An entry has code locations and an exception's type, and never its message, which could quote a
variable or an environment value. This is apart from `logging`, whose set-up is the user's.
Each process collects its own entries, and they travel to the controller as messages.
"""

from __future__ import annotations

import contextlib
import errno
import os
import traceback
from types import FrameType, TracebackType

_MOST_ENTRIES = 200
_counts: dict[str, int] = {}
"""It takes no lock, since signal handlers and forks add to it too."""


class suppress(contextlib.suppress):
    """As contextlib's, and notes what it hid."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        is_hidden = bool(super().__exit__(kind, error, trace))
        if is_hidden and error is not None:
            note_error(error)
        return is_hidden


def note_error(error: BaseException) -> None:
    places = [_place(*entry) for entry in traceback.walk_tb(error.__traceback__)] or ["?"]
    number = error.errno if isinstance(error, OSError) else None
    code = f" {errno.errorcode.get(number, '')}" if isinstance(number, int) else ""
    origin = f" from {places[-1]}" if len(places) > 1 else ""
    note(f"{places[0]} went on after {type(error).__name__}{code}{origin}")


def note(text: str) -> None:
    if text in _counts or len(_counts) < _MOST_ENTRIES:
        _counts[text] = _counts.get(text, 0) + 1


def take() -> list[str]:
    """The entries since the last call, oldest first, with repeats counted."""
    counts = [(text, _counts.pop(text, 0)) for text in list(_counts)]
    return [f"{text} ({count} times)" if count > 1 else text for text, count in counts if count]


def _place(frame: FrameType, line: int) -> str:
    path = os.sep.join(frame.f_code.co_filename.split(os.sep)[-2:])
    return f"{path}:{line} {frame.f_code.co_name}"
