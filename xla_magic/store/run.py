"""A run as users and views see it. It is built from events alone, live or from its folder."""

from __future__ import annotations

import ast
import collections
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.protocol import events
from xla_magic.protocol.events import Notice, Pulse, RankState, RunState
from xla_magic.protocol.messages import Message
from xla_magic.protocol.profiles import Profiled
from xla_magic.store.curves import Curve, Points
from xla_magic.store.profile import Finding, Reports, findings
from xla_magic.store.screen import Screen

if TYPE_CHECKING:
    from xla_magic.client.handle import Handle

_MOST_UNREAD = 2 << 20
_MOST_SHOWN = 100
_MOST_SHOWN_BYTES = 24 << 20
_MOST_NOTICES = 30
_NO_PULSE = Pulse()
AT_WORK = (RankState.STARTING, RankState.RUNNING, RankState.WAITING, RankState.PAUSED)


class Rank:
    """One rank of a run.

    Attributes:
        number: Its global ordinal.
        state: starting, running, waiting, paused (at a prompt), done, failed, stopped, or idle if
            --ranks left it out.
    """

    def __init__(self, number: int, run: Run, attempt: events.AttemptBegan) -> None:
        self.number = number
        self.state: str = (RankState.STARTING if number in attempt.ranks else RankState.IDLE).value
        self.host = ""
        self.log_name = f"{attempt.folder}/rank-{number}.log".removeprefix("/")
        self.log = run.directory / self.log_name
        self.screen = Screen(max(min(4000 // run.world_size, 500), 20))
        self._catch_up = run.catch_up
        self.pulse = _NO_PULSE
        self.error = ""
        self.profiled: Profiled | None = None
        self.line_times: list[float] = []
        self.points = Points(number)

    @property
    def output(self) -> str:
        """All that the rank wrote to stdout and stderr."""
        self._catch_up()
        with suppress(OSError):
            if data := self.log.read_bytes():
                return data.decode(errors="replace")
        return "".join(f"{line.text}\n" for line in self.screen.lines)  # The disk refused it.

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The numbers that the rank gave to log(), by name."""
        return {name: values.tolist() for name, values in list(self.points.series.items())}

    def __repr__(self) -> str:
        return f"<Rank {self.number}: {self.state}>"


@dataclass(eq=False)
class Attempt:
    """One execution on one set of ranks. With --retries or --each, a run has several."""

    item: int
    number: int
    ranks: list[Rank]
    started: float
    ended: float | None = None
    state: str = RunState.RUNNING.value
    label: str = ""
    """Its item's label, with --each."""
    curves: dict[str, Curve] = field(default_factory=dict)
    earlier_run: str = ""
    """The run that made it, if --resume has only copied it into this one."""

    @property
    def name(self) -> str:
        """What tells it from the run's others, as in "fold=1, attempt 2". It may be empty."""
        return phrases.joined(", ", self.label, f"attempt {self.number}" if self.number > 1 else "")

    @property
    def active(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.state != RankState.IDLE]

    @property
    def reports(self) -> Reports:
        return {rank.number: rank.profiled for rank in self.ranks if rank.profiled}

    @property
    def pulses(self) -> list[tuple[int, Message]]:
        """The latest progress and profile that each rank has sent, with its number."""
        sent = [(rank.number, rank.pulse) for rank in self.ranks if rank.pulse is not _NO_PULSE]
        return [*sent, *self.reports.items()]

    def settled(self, curve: Curve) -> int:
        """Count the curve's points that lack no rank which has failed, or is yet to come."""
        if self.state == RunState.SUCCEEDED:
            return len(curve.means)
        return curve.settled({rank.number for rank in self.ranks if rank.state == RankState.DONE})

    def end(self, moment: float, state: RunState) -> None:
        if self.ended is not None:
            return
        self.ended = moment
        self.state = state.value
        for rank in self.ranks:
            if rank.state in AT_WORK:
                rank.state = RankState.STOPPED.value


class Run:
    """One execution of a cell or function.

    Attributes:
        state: starting, running, succeeded, failed or stopped.
        directory: Its folder, with the generated module, the logs and the events.
        name: From --name.
        parameters: The small values that it took from the notebook, as text.
        hardware: What it runs on.
        report: Why it failed or stopped.
    """

    owner: Handle

    def __init__(self, directory: Path, catch_up: Callable[[], None] = lambda: None) -> None:
        self.directory = directory
        self.catch_up = catch_up
        """Waits until a live run's files hold all that has happened so far."""
        # States are plain text here, since users print, compare and save them.
        self.state: str = RunState.STARTING.value
        self._begin(time.time(), events.RunBegan(events.FORMAT_VERSION, "", 0))
        self.stored: dict[int, list[events.ResultsStored]] = {}
        """The results in its folder, by item: those of its success, or else of all its attempts."""
        self.returned: dict[int, dict[str, float]] = {}
        self.is_stopping = False
        self.cause = ""
        self.culprit: int | None = None
        self.attempts: list[Attempt] = []
        self.notices: list[Notice] = []
        self.status = ""
        self.report = ""
        self.ended: float | None = None
        self.shown: list[tuple[list[int], dict[str, str]]] = []
        """The rich outputs. What several ranks display alike is there once, with their numbers."""
        self.unshown = 0
        """How many rich outputs were too many to hold."""
        self.unread: collections.deque[tuple[Attempt, Rank, bytes]] = collections.deque()
        """Output that no view has streamed yet. Beyond a bound, the oldest is dropped."""
        self.unread_size = 0
        self.has_gap = False
        self.unstored: set[str] = set()
        """The tags of the events that the folder no longer takes."""
        self.lock = threading.RLock()
        self._shown_size = 0

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def current(self) -> Attempt:
        """The attempt to show: the latest that is running or has failed the run, else the last."""
        wanted = RunState.FAILED if self.state == RunState.FAILED else RunState.RUNNING
        matching = (attempt for attempt in reversed(self.attempts) if attempt.state == wanted)
        return next(matching, self.attempts[-1])

    @property
    def ranks(self) -> list[Rank]:
        """The ranks in order. With retries or --each, they are those of the latest attempt."""
        return self.current.ranks if self.attempts else []

    @property
    def active_ranks(self) -> list[Rank]:
        return self.current.active if self.attempts else []

    @property
    def results(self) -> dict[str, Any]:
        """The values that came back, by name, also if the run failed."""
        return self.owner.results

    @property
    def finished_items(self) -> set[int]:
        """The items of --each that have succeeded, including those before --resume."""
        done = {attempt.item for attempt in self.attempts if attempt.state == RunState.SUCCEEDED}
        return done | self.earlier_items

    @property
    def stored_items(self) -> set[int]:
        """The items whose whole results are in the folder."""
        return {item for item, stored in self.stored.items() if stored[-1].is_whole}

    @property
    def elapsed(self) -> float:
        return (self.ended or time.time()) - self.started

    @property
    def profile(self) -> list[Finding]:
        """Where its time went, by line and cause, the costliest first."""
        with self.lock:
            return findings([attempt.reports for attempt in self.attempts])

    def restored(self) -> dict[int, events.Restored]:
        """Say how much of each item a checkpoint held from before this run's first attempt."""
        return {
            attempt.item: max((rank.pulse.restored for rank in attempt.ranks), default="")
            for attempt in reversed(self.attempts)
        }

    def take_unread(self) -> list[tuple[Attempt, Rank, bytes]]:
        with self.lock:
            unread = list(self.unread)
            self.unread.clear()
            self.unread_size = 0
        return unread

    def history(self) -> list[dict[str, Any]]:
        """A row for each call of log() on each rank, over all items and attempts.

        A row has `item` (its label, with --each), `attempt`, `rank`, `step` and the call's values.
        """
        with self.lock:
            return [
                {"item": attempt.label or None, "attempt": attempt.number, "rank": rank.number}
                | values
                for attempt in self.attempts
                for rank in attempt.ranks
                for values in rank.points.calls()
            ]

    def wait(self, timeout: float | None = None) -> Any:
        """Wait for the end, deliver the results, and give them. Raises SpawnError on a failure."""
        return self.owner.wait(timeout)

    def stop(self) -> None:
        """Stop the ranks as an interrupt would, and wait until they have."""
        self.owner.stop()

    def apply(self, moment: float, number: int | None, event: Message, attempt: int = -1) -> None:
        """Take in an event of the rank `number`, or of the run. `attempt` indexes `attempts`."""
        with self.lock:
            if number is None:
                self._apply_to_run(moment, event, attempt)
            else:
                self._apply_to_rank(moment, self.attempts[attempt], number, event)

    def _apply_to_run(self, moment: float, event: Message, attempt: int) -> None:
        match event:
            case events.RunBegan():
                self._begin(moment, event)
            case events.RunEnded():
                self._end(moment, event)
            case events.AttemptBegan():
                self._add_attempt(moment, event)
            case events.AttemptEnded(state):
                self.attempts[attempt].end(moment, state)
                self.status = ""
            case events.ResultsStored(item):
                earlier = [] if event.is_whole else self.stored.get(item, [])
                self.stored[item] = [*earlier, event]
            case events.StopBegan():
                self.is_stopping = True
            case events.Returned(item, numbers):
                self.returned[item] = numbers
            case events.Unstored(kind):
                self.unstored.add(kind)
            case Notice(text, "status"):
                self.status = text
            case Notice() if len(self.notices) < _MOST_NOTICES and event not in self.notices:
                self.notices.append(event)

    def _begin(self, moment: float, event: events.RunBegan) -> None:
        self.started = moment
        self.hardware = event.hardware
        self.world_size = event.world_size
        self.items = event.items
        self.earlier_items = {*range(len(self.items))[: event.first_item], *event.earlier_items}
        self.about = event.about
        self.outs = event.outs
        self.gathers = event.gathers
        self.name = event.about.name
        self.notebook = event.about.notebook
        self.parameters = event.about.parameters
        self.flags = event.about.flags
        self.is_kept = event.about.keeps_ranks
        self.axes: dict[str, list[object] | int] = {}
        """For each name of --each, its values if they are numbers, or else their count."""
        with suppress(SyntaxError, ValueError):  # The record may be damaged.
            self.axes = ast.literal_eval(self.flags.get("each", "{}"))

    def _end(self, moment: float, event: events.RunEnded) -> None:
        for attempt in self.attempts:
            attempt.end(moment, event.state)
        was_cut_short = event.state is not RunState.SUCCEEDED and not event.cause
        if was_cut_short or event.lost_ranks:
            self.is_kept = False
        self.status = ""
        self.cause = event.cause
        self.culprit = event.rank
        self.state = event.state.value
        self.report = event.report
        self.ended = moment  # Other threads watch this, so it is set last.

    def _add_attempt(self, moment: float, event: events.AttemptBegan) -> None:
        numbers = range(self.world_size)
        if event.earlier_run:  # It may have had more ranks, or fewer.
            numbers = range(len(event.ranks))
        if not set(event.ranks) <= set(numbers) or not -1 <= event.item < len(self.items):
            raise ValueError("The attempt does not fit its run.")
        ranks = [Rank(number, self, event) for number in numbers]
        attempt = Attempt(event.item, event.number, ranks, moment, earlier_run=event.earlier_run)
        attempt.label = self.items[event.item] if self.items else ""
        self.attempts.append(attempt)

    def _apply_to_rank(self, moment: float, attempt: Attempt, number: int, event: Message) -> None:
        rank = attempt.ranks[number]
        match event:
            case events.Output(data):
                rank.screen.feed(data, moment)
                self.unread.append((attempt, rank, data))
                self.unread_size += len(data)
                while self.unread_size > _MOST_UNREAD:
                    self.unread_size -= len(self.unread.popleft()[-1])
                    self.has_gap = True
            case events.RankChanged(state, host, error):
                rank.error = error or rank.error
                rank.host = host or rank.host
                rank.state = state.value
                if state is RankState.RUNNING and self.state == RunState.STARTING:
                    self.state = RunState.RUNNING.value
            case Pulse():
                rank.pulse = event
            case Profiled():
                rank.profiled = event
            case events.Logged():
                rank.points.add(event, attempt.curves)
            case events.LineTimes(seconds):
                rank.line_times = [attempt.started + offset for offset in seconds]
            case events.Shown(bundle):
                self._add_shown(number, bundle)

    def _add_shown(self, number: int, bundle: dict[str, str]) -> None:
        for numbers, earlier in self.shown:
            if number not in numbers and earlier == bundle:
                numbers.append(number)
                return
        self._shown_size += sum(map(len, bundle.values()))
        if len(self.shown) < _MOST_SHOWN and self._shown_size <= _MOST_SHOWN_BYTES:
            self.shown.append(([number], bundle))
        else:
            self.unshown += 1

    def __repr__(self) -> str:
        ranks = phrases.count(self.world_size, "rank")
        return f"<Run {self.id}: {self.state}, {ranks} on {self.hardware}>"
