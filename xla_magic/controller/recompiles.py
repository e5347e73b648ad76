"""Notices a run that spends long on compiling what the run before it had compiled."""

from __future__ import annotations

from collections.abc import Mapping

from xla_magic import phrases

WORTH_SECONDS = 10.0


class RepeatedCompilation:
    def __init__(self) -> None:
        self._last: set[str] = set()
        self._has_told = False

    def note_run(self, graphs: Mapping[str, float], *, could_keep: bool) -> str | None:
        """`graphs` has the seconds by hash. Gives a note, at most once in a session."""
        seconds = sum(graphs[name] for name in graphs.keys() & self._last)
        self._last = set(graphs) or self._last
        if seconds <= WORTH_SECONDS or self._has_told or not could_keep:
            return None
        self._has_told = True
        return (
            f"This run spent {phrases.duration(seconds)} compiling graphs that the last run had "
            "compiled, since fresh ranks start with none. --keep avoids that."
        )
