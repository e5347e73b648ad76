"""The viewers that print lines, and the choice of the viewer that this front end can show."""

import functools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from xla_magic import phrases, system
from xla_magic.options.flags import DisplayName
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import WIDTH, plain_lines
from xla_magic.views import dashboard, markup, readings, rich
from xla_magic.views.live import LiveViewer, WidgetViewer, start_thread

_BLINK_SECONDS = 0.3
"""A run that ends sooner shows only its result."""
_QUICK_SECONDS = 3
_QUICK_BYTES = 50_000
_MOST_BYTES = 500_000
"""Jupyter drops every message, errors too, from a kernel that streams a megabyte a second."""
_LONGEST_PARTIAL = 8 * WIDTH
_SECONDS_A_FRAME = 0.2
_LIVE_VIEWERS = {"widget": WidgetViewer, "html": LiveViewer}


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
    """Shows a run as a stream of lines, for terminals and batch runs."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rich = rich.RichOutputs(run)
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
        for attempt, rank, data in run.take_unread():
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


class BriefViewer:
    """Shows only the output of a quick run. One that goes on, or prompts, gets the usual viewer."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._usual: Viewer | None = None

    def refresh(self, *, at_once: bool = False) -> None:
        if at_once or self._usual or self._run.elapsed > _QUICK_SECONDS:
            self._usual = self._usual or choose(self._run, "auto")
            self._usual.refresh(at_once=at_once)

    def close(self) -> None:
        run = self._run
        if self._usual or run.has_gap or run.unread_size > _QUICK_BYTES:
            (self._usual or choose(run, "auto")).close()
            return
        outputs = {rank.number: rank.output for rank in run.active_ranks}
        are_alike = len(set(outputs.values())) == 1
        for number, output in outputs.items():
            for line in plain_lines(output.encode()):
                print(line if are_alike else f"[{number}] {line}")
            if are_alike:
                break
        rich.RichOutputs(run).close()
        QuietViewer(run).close()


Viewer = QuietViewer | LiveViewer | BriefViewer
"""Each has `refresh`, which is called often while the run goes on, and `close`."""


def choose(run: Run, display: DisplayName) -> Viewer:
    mode = _mode(display)
    if mode == "none":
        return QuietViewer(run)
    if mode == "text":
        return TextViewer(run)
    viewer = _LIVE_VIEWERS[mode](run, delay=_BLINK_SECONDS if display == "auto" else 0)
    if run.ended is None:
        viewer.refresh()
    return viewer


def show_in_background(
    run: Run, display: DisplayName, on_stop: Callable[[], None], is_detached: bool = False
) -> None:
    mode = _mode(display)
    if mode in _LIVE_VIEWERS:
        viewer = _LIVE_VIEWERS[mode](run, on_stop=on_stop)
        viewer.refresh()
        start_thread(_keep_fresh, viewer, run)
    if mode != "none":
        where = "detached" if is_detached else "in the background"
        hints = f"%xla_wait {run.id} joins it, %xla_stop {run.id} ends it"
        print(f"{readings.title(run)}, {where}. {hints}.")


def publish(bundle: dict[str, str]) -> None:
    if _mode("auto") == "text":
        print(bundle["text/plain"])
    else:
        for output in markup.with_script(bundle):
            rich.show(output)


def _keep_fresh(viewer: LiveViewer, run: Run) -> None:
    while run.ended is None:
        viewer.refresh()
        time.sleep(0.25)
    viewer.close()


def _mode(display: DisplayName) -> str:
    if not hasattr(rich.shell(), "kernel"):
        return "none" if display == "none" else "text"
    if display != "auto":
        return display
    is_batch = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"
    return "text" if is_batch or _is_driven_by_text_client() else "widget"


@functools.cache
def _is_driven_by_text_client() -> bool:
    return bool(re.search(r"papermill|jupyter[- _](qt)?console", system.command_line(os.getppid())))


def _write(stream: TextIO, lines: list[str]) -> None:
    if lines:
        encoding = stream.encoding or "utf-8"
        text = "".join(f"{line}\n" for line in lines)
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
