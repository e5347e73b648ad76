"""Collects the errors that xla_magic carries on after, for the run's debug.log.

An entry has code locations and an exception's type, and never its message, which could quote a
variable or an environment value. This is apart from `logging`, whose set-up is the user's.
Each process collects its own entries, and they travel to the controller as messages.
"""

import contextlib
import errno
import os
import traceback
from types import FrameType, TracebackType

_MOST_ENTRIES = 200
_counts: dict[str, int] = {}
"""How often each entry was noted. It has no lock, since signal handlers and forks add to it too."""


class suppress(contextlib.suppress):
    """Works as contextlib.suppress does, and notes each error that it hides."""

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
    text = f"{places[0]} went on after {type(error).__name__}"
    if isinstance(error, OSError) and isinstance(error.errno, int):
        text += f" {errno.errorcode.get(error.errno, '')}"
    if len(places) > 1:
        text += f" from {places[-1]}"
    note(text)


def note(text: str) -> None:
    if text in _counts or len(_counts) < _MOST_ENTRIES:
        _counts[text] = _counts.get(text, 0) + 1


def take() -> list[str]:
    """Remove and return the entries so far, oldest first, with repeats counted."""
    entries = []
    for text in list(_counts):
        if count := _counts.pop(text, 0):  # Another thread may have taken it.
            entries.append(f"{text} ({count} times)" if count > 1 else text)
    return entries


def _place(frame: FrameType, line: int) -> str:
    path = os.sep.join(frame.f_code.co_filename.split(os.sep)[-2:])
    return f"{path}:{line} {frame.f_code.co_name}"
