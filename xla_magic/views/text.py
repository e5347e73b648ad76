"""A run as a stream of lines, for terminals and batch runs."""

from __future__ import annotations

import sys
import time
from typing import TextIO

from xla_magic import phrases
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import WIDTH, plain_lines
from xla_magic.views import readings
from xla_magic.views.rich import RichOutputs

_MOST_BYTES = 500_000
"""Jupyter drops every message, errors too, from a kernel that streams a megabyte a second."""
_LONGEST_PARTIAL = 8 * WIDTH
_SECONDS_A_FRAME = 0.2


class QuietViewer:
    """--display none: warnings alone."""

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
        self._attempts: set[int] = set()
        self._speaker: Attempt | None = None
        self._room = _MOST_BYTES
        self._is_whole = True
        self._status = self._row = ""
        self._due = 0.0
        self._row_due = time.monotonic() + 2
        self._heading = [readings.title(run)]

    def refresh(self, *, at_once: bool = False) -> None:
        now, run = time.monotonic(), self._run
        if now < self._due and not at_once:
            return
        self._due = now + _SECONDS_A_FRAME
        lines, self._heading = [*self._heading, *self._new_lines(flush=at_once)], []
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
        ranks = run.current.active if run.attempts else []
        lines = []
        if self._room < 0 or run.has_gap:
            ends = [(rank, line) for rank in ranks for line in rank.screen.lines[-3:]]
            lines.append("The last lines:")
            lines += [f"[{rank.number}] {line.text[:200]}" for rank, line in ends][:48]
        if self._room < 0 or run.has_gap or not self._is_whole:
            lines.append(self._rest())
        lines += filter(None, [readings.fallbacks(ranks)])
        lines += [f"{name}: mean {spread}" for name, spread in readings.spreads(run).items()]
        ending = f"{run.state.capitalize()} after {phrases.duration(run.elapsed)}. Run {run.id}"
        _write(sys.stdout, [*lines, ending])

    def _new_lines(self, *, flush: bool) -> list[str]:
        run = self._run
        with run.lock:
            unread = list(run.unread)
            run.unread.clear()
            run.unread_size = 0
        lines: list[str] = []
        for rank, data in unread:
            if self._room >= 0:
                lines += self._attempt_heading(rank)
                complete, newline, rest = (self._partial.get(rank, b"") + data).rpartition(b"\n")
                self._partial[rank] = rest[max(rest.rfind(b"\r", 0, -2), 0) :][:_LONGEST_PARTIAL]
                lines += self._prefixed(rank, complete + newline)
        if flush:
            lines += self._flushed()
        return lines

    def _flushed(self) -> list[str]:
        partial, self._partial = self._partial, {}
        return [
            text_line
            for rank, rest in partial.items()
            if rest
            for text_line in self._prefixed(rank, rest + b"\n")
        ]

    def _attempt_heading(self, rank: Rank) -> list[str]:
        attempt = next(
            attempt
            for attempt in reversed(self._run.attempts)
            if attempt.ranks[rank.number] is rank
        )
        if attempt is self._speaker:
            return []
        is_new, self._speaker = id(attempt) not in self._attempts, attempt
        self._attempts.add(id(attempt))
        name = readings.attempt_name(self._run, attempt)
        return [*(self._flushed() if is_new else ()), *([f"--- {name}"] if name else [])]

    def _prefixed(self, rank: Rank, data: bytes) -> list[str]:
        lines: list[str] = []
        for text in plain_lines(data) if data and self._room >= 0 else ():
            self._is_whole &= len(text) <= WIDTH
            self._room -= 16 + (len(text) if text.isascii() else 6 * len(text))
            self._room -= (
                text.count('"') + text.count("\\") + text.count("\t")
            )  # JSON doubles them.
            if self._room < 0:
                return [*lines, self._rest()]
            lines.append(f"[{rank.number}] {text}")
        return lines

    def _progress(self) -> list[str]:
        with self._run.lock:
            moving = [rank for rank in self._run.ranks if readings.row(rank) != rank.state]
            row = f"[{moving[0].number}] {readings.row(moving[0])}" if moving else ""
        is_news, self._row = row not in ("", self._row), row
        return [row] if is_news else []

    def _rest(self) -> str:
        return f"Some text is left out. All of it is in {phrases.nearby(str(self._run.directory))}"


def _write(stream: TextIO, lines: list[str]) -> None:
    if lines:
        encoding = stream.encoding or "utf-8"
        stream.write(
            "".join(f"{text_line}\n" for text_line in lines)
            .encode(encoding, "replace")
            .decode(encoding)
        )
        stream.flush()
