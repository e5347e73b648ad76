"""Applies each event to a live Run, and stores it. A failing disk costs a warning, not the run."""

import concurrent.futures
import shlex
import time
from collections.abc import Collection, Iterable

from xla_magic import phrases, settings
from xla_magic.protocol import events
from xla_magic.protocol.events import Logged, Notice, Pulse, Shown
from xla_magic.protocol.hosts import Environment
from xla_magic.protocol.messages import Message, to_json
from xla_magic.protocol.profiles import Profiled, TraceFile
from xla_magic.store import folders
from xla_magic.store.run import Attempt, Run
from xla_magic.store.writer import FolderWriter

_READER_WAITS_SECONDS = 1
_LEFT_OUT = {Shown.tag: "display() outputs", Logged.tag: "numbers from log()"}


class Recorder:
    """Makes a run's folder, whose record starts with the event `began`, and then fills it."""

    def __init__(self, environment: Environment, began: events.RunBegan) -> None:
        now = time.time()
        first_line = _line(now, None, began)
        self._limit = int(settings.LOG_MB.get(environment.env) * 2**20)
        self._events_size = len(first_line)
        self.ignored: Collection[str] = ()
        """The names of the warnings to leave out."""
        self._last_points: dict[Attempt, dict[tuple[int | None, str], bytes]] = {}
        """By attempt, rank and name, the line of the last number that the bound has kept out."""
        self._stores_results = bool(settings.STORE_RESULTS.get(environment.env))
        self._has_warned = False
        roots = folders.roots(environment.cwd)
        directory = roots[0] / folders.new_name()
        descriptor = None
        problems = []
        for root in roots:
            try:
                directory, descriptor = folders.create(root, first_line)
                break
            except OSError as error:
                problems.append(f"{root} is not writable ({error.strerror})")
        self.run = Run(directory, self._catch_up)
        self.run.apply(now, None, began)
        self._writer = FolderWriter(self.run, descriptor, self._limit, self._report_problem)
        self.flush = self._writer.flush
        self.disown = self._writer.disown
        if descriptor is None:
            self._warn_once(f"{problems[0]}. The run goes on without logs.")
        elif problems:
            self._warn_once(f"{problems[0]}. Logs go to {directory}.")

    def emit(
        self, event: Message, rank: int | None = None, attempt: int = -1, moment: float = 0
    ) -> None:
        """Apply an event to the run, and store it. `attempt` indexes the run's attempts."""
        now = moment or time.time()
        with self.run.lock:
            if isinstance(event, Notice) and not self._is_news(event):
                return
            self.run.apply(now, rank, event, attempt)
            self._store(now, rank, event, attempt)

    def write(self, name: str, text: str) -> None:
        self._writer.append(name, text.encode(errors="backslashreplace"))

    def write_trace(self, piece: TraceFile, attempt: int) -> None:
        name = f"trace/plugins/profile/attempt-{attempt % len(self.run.attempts) + 1}/{piece.name}"
        if folders.is_ours(name):
            self._writer.append(name, piece.data)
            where = shlex.quote(phrases.nearby(str(self.run.directory / "trace")))
            advice = f"To open the trace: pip install xprof, then xprof --logdir {where}"
            self.emit(Notice(advice, "note"))

    def debug(self, lines: Iterable[str], source: str = "kernel") -> None:
        """Add to debug.log. The lines must hold no variables and no environment values."""
        stamp = f"{self.run.elapsed:9.3f} {source}:"
        text = "".join(f"{stamp} {line}\n" for line in lines)
        if text:
            self.write(folders.DEBUG_LOG, text)

    def close(self, end: events.RunEnded | None = None) -> concurrent.futures.Future[None]:
        """Store the last event. Apply it only after this, so an ended run's logs are whole."""
        if end:
            with self.run.lock:
                self._store(time.time(), None, end)
        return self._writer.flush(close=True)

    def _is_news(self, notice: Notice) -> bool:
        said = [(earlier.name, earlier.about) for earlier in self.run.notices if earlier.about]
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
                self.emit(Notice(text))

    def _store(self, now: float, rank: int | None, event: Message, attempt: int = -1) -> None:
        match event:
            case events.Output(data) if rank is not None:
                name = self.run.attempts[attempt].ranks[rank].log_name
                self._writer.append(name, data, may_drop=True)
                return
            case Pulse() | Profiled():  # The writer has a file for these until the attempt ends.
                return
            case events.Returned() if not self._stores_results:
                return
            case events.AttemptEnded():
                self._store_final_state(now, attempt)
            case events.AttemptBegan(earlier_run=""):
                for active in self.run.attempts[-1].active:
                    self._writer.append(active.log_name, b"")
        self._record(now, rank, event, attempt)
        if isinstance(event, Logged) and event.tag in self.run.unstored:
            lines = self._last_points.setdefault(self.run.attempts[attempt], {})
            for name in event.values:
                tables = (table for table in vars(event).values() if name in table)
                last = Logged(*({name: table[name][-1:]} for table in tables))
                lines[rank, name] = _line(now, rank, last, attempt)

    def _store_final_state(self, now: float, index: int) -> None:
        """Record an attempt's last pulses, and the times by which its logs can be merged."""
        attempt = self.run.attempts[index]
        for number, pulse in attempt.pulses:
            self._record(now, number, pulse, index)
        for line in self._last_points.pop(attempt, {}).values():  # They are the scores.
            self._writer.append(folders.EVENTS, line)
        with_output = [rank for rank in attempt.ranks if rank.screen.size]
        if len(with_output) > 1 and not attempt.earlier_run:
            for rank in with_output:
                times = [round(line.time - attempt.started, 3) for line in rank.screen.lines]
                self._record(now, rank.number, events.LineTimes(times), index)

    def _record(self, now: float, rank: int | None, event: Message, attempt: int) -> None:
        """Store the event if the file then stays within the share of its bound that it may fill."""
        if event.tag in self.run.unstored:
            return
        share = _share_of_bound(event)
        # An index would go wrong for all later attempts if the line that began one were damaged.
        is_latest = attempt == len(self.run.attempts) - 1
        line = _line(now, rank, event, -1 if is_latest else attempt)
        is_over = share and 0 < self._limit * share < self._events_size + len(line)
        if not is_over:
            self._events_size += len(line)
            self._writer.append(folders.EVENTS, line, may_drop=share is not None)
        elif event.tag in _LEFT_OUT:
            self.emit(events.Unstored(event.tag))
            text = (
                f"Further {_LEFT_OUT[event.tag]} are not stored in the run's folder, to keep "
                f"{folders.EVENTS} under {phrases.size(self._limit)} ({settings.LOG_MB.name})."
            )
            self.emit(Notice(text, "note"))


def _line(now: float, rank: int | None, event: Message, attempt: int = -1) -> bytes:
    """Give an event's line in the record. An event with no `attempt` belongs to the latest."""
    entry = {"time": round(now, 3), "rank": rank, "event": event}
    if attempt >= 0:
        entry["attempt"] = attempt
    return f"{to_json(entry)}\n".encode()


def _share_of_bound(event: Message) -> float | None:
    """Images give way first, then progress. What says how the run went is always stored."""
    match event:
        case Shown():
            return 0.5
        case Logged() | Notice(level="status") | events.RankChanged("running" | "waiting"):
            return 0.9
        case Pulse() | Profiled() | events.LineTimes():
            return 1
    return None
