"""Applies each event to a live Run, and stores it. A failing disk costs a warning, not the run."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Collection, Iterable

from xla_magic import phrases, settings
from xla_magic.protocol.events import (
    AttemptBegan,
    AttemptEnded,
    Logged,
    Notice,
    Output,
    Pulse,
    RankChanged,
    RankState,
    RunEnded,
    Shown,
    Unstored,
)
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.messages import Message, to_json
from xla_magic.store import folders
from xla_magic.store.run import Run
from xla_magic.store.writer import FolderWriter

_PULSE_EVERY_SECONDS = 30
_READER_WAITS_SECONDS = 1
_LEFT_OUT = {Shown.tag: "display() outputs", Logged.tag: "numbers from log()"}


class Recorder:
    def __init__(self, environment: Environment) -> None:
        self._limit = int(settings.LOG_MB.get(environment.env) * 2**20)
        self._events_size = 0
        self.ignored: Collection[str] = ()
        """The names of the warnings to leave out."""
        self._pulses: dict[int, tuple[float, Pulse | None]] = {}
        self._has_warned = False
        self._first_warning = ""
        roots, events = folders.roots(environment.cwd), None
        directory, problem = roots[0] / folders.new_name(), ""
        for root in roots:
            try:
                directory, events = folders.create(root)
                break
            except OSError as error:
                problem = problem or f"{root} is not writable ({error.strerror})"
        if problem:
            where = "The run goes on without logs" if events is None else f"Logs go to {directory}"
            self._first_warning = f"{problem}. {where}."
        self.run = Run(directory, self._catch_up)
        self._writer = FolderWriter(directory, events, self._limit, self._report_problem)

    def emit(self, event: Message, rank: int | None = None) -> None:
        now = time.time()
        with self.run.lock:
            if isinstance(event, Notice) and not self._is_news(event):
                return
            self.run.apply(now, rank, event)
            self._store(now, rank, event)
            if self._first_warning:
                self._warn_once(self._first_warning)

    def write(self, name: str, text: str) -> None:
        self._writer.append(name, text.encode(errors="backslashreplace"))

    def debug(self, lines: Iterable[str], source: str = "kernel") -> None:
        """Add to debug.log. The lines must hold no variables and no environment values."""
        stamp = f"{self.run.elapsed:9.3f} {source}:"
        if text := "".join(f"{stamp} {line}\n" for line in lines):
            self.write(folders.DEBUG_LOG, text)

    def close(self, end: RunEnded | None = None) -> concurrent.futures.Future[None]:
        """Store the last event. Apply it only after this, so an ended run's logs are whole."""
        if end:
            with self.run.lock:
                self._store(time.time(), None, end)
        return self._writer.flush(close=True)

    def disown(self) -> None:
        self._writer.disown()

    def _is_news(self, notice: Notice) -> bool:
        said = [(own.name, own.about) for own in self.run.notices if own.about]
        is_repeat = notice in self.run.notices or (notice.name, notice.about) in said
        return not is_repeat and notice.name not in self.ignored

    def _catch_up(self) -> None:
        concurrent.futures.wait([self._writer.flush()], _READER_WAITS_SECONDS)

    def _report_problem(self, reason: str) -> None:
        where = self.run.directory
        self._warn_once(f"The run's logs in {where} are incomplete ({reason}). The run goes on.")

    def _warn_once(self, text: str) -> None:
        with self.run.lock:
            if not self._has_warned:
                self._has_warned = True
                self.emit(Notice(self._first_warning or text))

    def _store(self, now: float, rank: int | None, event: Message) -> None:
        match event:
            case Output(data) if rank is not None:
                self._writer.append(self.run.ranks[rank].log_name, data, may_drop=True)
                return
            case Pulse() if rank is not None:
                stored_at, _ = self._pulses.get(rank, (0, None))
                is_due = now - stored_at > _PULSE_EVERY_SECONDS
                self._pulses[rank] = (now, None) if is_due else (stored_at, event)
                if not is_due:
                    return
            case AttemptEnded():
                while self._pulses:
                    number, (_, pulse) = self._pulses.popitem()
                    if pulse:
                        self._record(now, number, pulse, share=1)
            case AttemptBegan():
                for active in self.run.attempts[-1].active:
                    self._writer.append(active.log_name, b"")
        self._record(now, rank, event, _share_of_bound(event))

    def _record(self, now: float, rank: int | None, event: Message, share: float | None) -> None:
        """Store the event if the file then stays within this share of its bound."""
        line = f"{to_json({'time': round(now, 3), 'rank': rank, 'event': event})}\n".encode()
        is_over = share and 0 < self._limit * share < self._events_size + len(line)
        if not is_over and event.tag not in self.run.unstored:
            self._events_size += len(line)
            self._writer.append(folders.EVENTS, line, may_drop=share is not None)
        elif event.tag in _LEFT_OUT and event.tag not in self.run.unstored:
            self.emit(Unstored(event.tag))
            text = (
                f"Further {_LEFT_OUT[event.tag]} are not stored in the run's folder, to keep "
                f"{folders.EVENTS} under {phrases.size(self._limit)} ({settings.LOG_MB.name})."
            )
            self.emit(Notice(text, "note"))


def _share_of_bound(event: Message) -> float | None:
    """Images give way first, then progress. What says how the run went is always stored."""
    match event:
        case Shown():
            return 0.5
        case Logged() | Pulse() | Notice(level="status"):
            return 0.9
        case RankChanged(RankState.RUNNING | RankState.WAITING):
            return 0.9
    return None
