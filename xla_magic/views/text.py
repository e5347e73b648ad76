"""A run as a stream of lines, for terminals and batch runs."""

import json
import sys
import time
from collections.abc import Iterator
from typing import TextIO

from xla_magic import phrases
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import WIDTH, plain_lines
from xla_magic.views import dashboard, readings
from xla_magic.views.rich import RichOutputs

_MOST_BYTES = 500_000
"""Jupyter drops every message, errors too, from a kernel that streams a megabyte a second."""
_LONGEST_PARTIAL = 8 * WIDTH
_SECONDS_A_FRAME = 0.2


class QuietViewer:
    """Prints only the warnings, for --display none."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._notices = 0

    def refresh(self, *, at_once: bool = False) -> None:
        for notice in self._run.notices[self._notices :]:
            self._notices += 1
            _write(sys.stderr, [f"{notice.level.capitalize()}: {notice.text}"])

    def close(self) -> None:
        self.refresh()


class TextViewer(QuietViewer):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rich = RichOutputs(run)
        self._partial: dict[Rank, bytes] = {}
        """The start of each rank's line that has not ended yet."""
        self._seen: set[Attempt] = set()
        self._speaker: Attempt | None = None
        self._room = _MOST_BYTES
        self._has_cut_line = False
        self._status = self._row = ""
        self._due = 0.0
        self._row_due = time.monotonic() + 2

    def refresh(self, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if now < self._due and not at_once:
            return
        run = self._run
        lines = [] if self._due else [readings.title(run)]
        self._due = now + _SECONDS_A_FRAME
        lines += self._new_lines()
        if at_once:
            lines += self._flushed()
        if run.status not in ("", self._status):
            lines.append(run.status)
        self._status = run.status
        if now >= self._row_due and run.ended is None:
            # Often at first, and rarely in a run of hours.
            self._row_due = now + min(max(run.elapsed / 5, 5), 300)
            lines += self._progress()
        _write(sys.stdout, lines)
        super().refresh()
        self._rich.publish(2)

    def close(self) -> None:
        run = self._run
        self.refresh(at_once=True)
        self._rich.close()
        ranks = run.active_ranks
        lines = []
        has_gap = self._room < 0 or run.has_gap
        if has_gap:
            ends = [(rank, line) for rank in ranks for line in rank.screen.lines[-3:]]
            lines.append("The last lines:")
            lines += [f"[{rank.number}] {line.text[:200]}" for rank, line in ends[:48]]
        if has_gap or self._has_cut_line:
            lines.append(readings.left_out(run.directory))
        lines += filter(None, [readings.fallbacks(ranks)])
        lines += dashboard.score_lines(run)
        ending = f"{run.state.capitalize()} after {phrases.duration(run.elapsed)}. Run {run.id}"
        _write(sys.stdout, [*lines, ending])

    def _new_lines(self) -> Iterator[str]:
        run = self._run
        with run.lock:
            unread = list(run.unread)
            run.unread.clear()
            run.unread_size = 0
        for attempt, rank, data in unread:
            if self._room < 0:
                return
            if attempt.earlier_run:
                continue
            if attempt not in self._seen:
                self._seen.add(attempt)
                yield from self._flushed()
            if attempt is not self._speaker:
                self._speaker = attempt
                if attempt.name:
                    yield f"--- {attempt.name}"
            complete, newline, rest = (self._partial.get(rank, b"") + data).rpartition(b"\n")
            # A bar rewrites its line after each carriage return, so only its last state is held.
            self._partial[rank] = rest[max(rest.rfind(b"\r", 0, -2), 0) :][:_LONGEST_PARTIAL]
            yield from self._prefixed(rank, complete + newline)

    def _flushed(self) -> Iterator[str]:
        for rank in list(self._partial):
            if rest := self._partial.pop(rank):
                yield from self._prefixed(rank, rest + b"\n")

    def _prefixed(self, rank: Rank, data: bytes) -> Iterator[str]:
        if not data or self._room < 0:
            return
        for text in plain_lines(data):
            self._has_cut_line |= len(text) > WIDTH
            self._room -= 16 + len(json.dumps(text))
            if self._room < 0:
                yield readings.left_out(self._run.directory)
                return
            yield f"[{rank.number}] {text}"

    def _progress(self) -> list[str]:
        """Give the row of the first rank that has any progress, if it has changed."""
        before = self._row
        with self._run.lock:
            moving = [rank for rank in self._run.ranks if readings.row(rank) != rank.state]
            self._row = f"[{moving[0].number}] {readings.row(moving[0])}" if moving else ""
        return [] if self._row in ("", before) else [self._row]


def _write(stream: TextIO, lines: list[str]) -> None:
    if lines:
        encoding = stream.encoding or "utf-8"
        text = "".join(f"{line}\n" for line in lines)
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
