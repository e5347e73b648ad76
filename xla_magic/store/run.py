"""A run as users and views see it. It is built from events alone, live or from its folder."""

from __future__ import annotations

import collections
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.protocol import events
from xla_magic.protocol.events import Notice, Pulse, RankState, RunState
from xla_magic.protocol.messages import Message
from xla_magic.protocol.profiles import Profiled
from xla_magic.store import folders
from xla_magic.store.curves import Curve, Points
from xla_magic.store.profile import Finding, Reports, findings
from xla_magic.store.screen import Screen

_MOST_UNREAD = 2 << 20
_MOST_SHOWN = 24 << 20
_MOST_NOTICES = 30
_AT_WORK = (RankState.STARTING, RankState.RUNNING, RankState.WAITING, RankState.PAUSED)


class Owner(Protocol):
    """What answers for a run: its handle in the kernel that launched it, or else its folder."""

    @property
    def results(self) -> dict[str, Any]: ...

    def wait(self, timeout: float | None) -> Any: ...

    def stop(self) -> None: ...


class Rank:
    """One rank of a run.

    Attributes:
        number: Its global ordinal.
        state: starting, running, waiting, paused (at a prompt), done, failed, stopped, or idle if
            --ranks left it out.
    """

    def __init__(self, number: int, run: Run, folder: str, state: RankState) -> None:
        self.number = number
        self.state: str = state.value
        self.host = ""
        self.log_name = f"{folder}/rank-{number}.log".removeprefix("/")
        self.log = run.directory / self.log_name
        self.screen = Screen(max(min(4000 // run.world_size, 500), 20))
        self._catch_up = run.catch_up
        self.pulse = Pulse()
        self.error = ""
        self.profiled: Profiled | None = None
        self.line_times: list[float] = []
        self.points = Points(number)
        self.series = self.points.series

    @property
    def output(self) -> str:
        """All that it wrote, to stdout and stderr."""
        self._catch_up()
        with suppress(OSError):
            if data := self.log.read_bytes():
                return data.decode(errors="replace")
        return "".join(f"{line.text}\n" for line in self.screen.lines)  # The disk refused it.

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The numbers that it gave to log(), by name."""
        return {name: values.tolist() for name, values in list(self.series.items())}

    def __repr__(self) -> str:
        return f"<Rank {self.number}: {self.state}>"


@dataclass(eq=False)
class Attempt:
    """One set of ranks. --retries and --each make several."""

    item: int
    number: int
    ranks: list[Rank]
    started: float
    ended: float | None = None
    state: str = RunState.RUNNING.value
    curves: dict[str, Curve] = field(default_factory=dict)

    @property
    def active(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.state != RankState.IDLE]

    @property
    def reports(self) -> Reports:
        return [(rank.number, rank.profiled) for rank in self.ranks if rank.profiled]

    def end(self, moment: float, state: RunState) -> None:
        self.ended, self.state = moment, state.value
        for rank in self.ranks:
            if rank.state in _AT_WORK:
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

    owner: Owner

    def __init__(self, directory: Path, catch_up: Callable[[], None] = lambda: None) -> None:
        self.directory = directory
        self.catch_up = catch_up
        """Waits for a live run's files to have all that has happened."""
        self.state: str = RunState.STARTING.value
        """States are plain text here, since users print, compare and save them."""
        self.hardware = ""
        self.world_size = 0
        self.items: list[str] = []
        self.outs: list[str] = []
        self.gathers: list[str] = []
        self.stored: dict[int, events.ResultsStored] = {}
        """The results that are in its folder, by item."""
        self.cause, self.first_item = "", 0
        self.name = self.notebook = self.function = ""
        self.parameters: dict[str, str] = {}
        self.flags: dict[str, str] = {}
        self.returned: dict[int, dict[str, float]] = {}
        self.is_stopping = self.is_kept = False
        self.culprit: int | None = None
        self.attempts: list[Attempt] = []
        self.notices: list[Notice] = []
        self.status = ""
        self.report = ""
        self.started = time.time()
        self.ended: float | None = None
        self.shown: list[tuple[int, dict[str, str]]] = []
        self.unshown = 0
        """How many rich outputs were too many to hold."""
        self.unread: collections.deque[tuple[Rank, bytes]] = collections.deque()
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
        """The attempt to show: the latest that is going or has failed the run, else the last."""
        state = self.state if self.state == RunState.FAILED else RunState.RUNNING
        return next(
            (own for own in reversed(self.attempts) if own.state == state), self.attempts[-1]
        )

    @property
    def ranks(self) -> list[Rank]:
        """In rank order. With retries or --each, those of the latest attempt."""
        return self.current.ranks if self.attempts else []

    @property
    def results(self) -> dict[str, Any]:
        """The values that came back, by name, also if the run failed."""
        return self.owner.results

    @property
    def finished_items(self) -> int:
        """How many of --each in a row, counting those of the run that this one went on from."""
        done = {own.item for own in self.attempts if own.state == RunState.SUCCEEDED}
        return next(item for item in itertools.count(self.first_item) if item not in done)

    @property
    def elapsed(self) -> float:
        return (self.ended or time.time()) - self.started

    @property
    def profile(self) -> list[Finding]:
        """Where its time went, by line and cause, the costliest first."""
        with self.lock:
            return findings([attempt.reports for attempt in self.attempts])

    def history(self) -> list[dict[str, Any]]:
        """A row for each call of log() on each rank, over all items and attempts.

        A row has `item` (its label, with --each), `attempt`, `rank`, `step` and the call's values.
        """
        with self.lock:
            return [
                {
                    "item": self.items[attempt.item] if self.items else None,
                    "attempt": attempt.number,
                    "rank": rank.number,
                    **values,
                }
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
        """`attempt` is an index into `attempts`."""
        with self.lock:
            if number is not None:
                self._apply_to_rank(moment, self.attempts[attempt], number, event)
            elif isinstance(event, events.AttemptEnded):
                self._end_attempts(moment, event.state, [self.attempts[attempt]])
            else:
                self._apply_to_run(moment, event)

    def recover_attempt(self, item: int, number: int, ranks: list[int]) -> None:
        """Add an attempt of which only the logs are left."""
        self.hardware = self.hardware or "unknown hardware"
        self.world_size = max(self.world_size, max(ranks) + 1)
        self.items += [f"item {index}" for index in range(len(self.items), item + 1)]
        began = events.AttemptBegan(item, number, folders.attempt_folder(item, number), ranks)
        attempt = self._new_attempt(self.started, began)
        attempt.end(self.started, RunState.STOPPED)
        self.attempts = sorted([*self.attempts, attempt], key=lambda own: (own.item, own.number))

    def _new_attempt(self, moment: float, event: events.AttemptBegan) -> Attempt:
        active = set(event.ranks)
        if not active <= set(range(self.world_size)) or not -1 <= event.item < len(self.items):
            raise ValueError("The attempt does not fit its run.")
        states = (
            RankState.STARTING if n in active else RankState.IDLE for n in range(self.world_size)
        )
        ranks = [Rank(number, self, event.folder, state) for number, state in enumerate(states)]
        return Attempt(event.item, event.number, ranks, moment)

    def _apply_to_run(self, moment: float, event: Message) -> None:
        match event:
            case events.RunBegan():
                self.started, self.hardware = moment, event.hardware
                self.world_size, self.items = event.world_size, event.items
                self.outs, self.gathers = event.outs, event.gathers
                self.first_item, about = event.first_item, event.about
                self.name, self.notebook, self.function = about.name, about.notebook, about.function
                self.parameters, self.is_kept = about.parameters, about.keeps_ranks
                self.flags = about.flags
            case events.ResultsStored(item):
                self.stored[item] = event
            case events.AttemptBegan():
                self.attempts.append(self._new_attempt(moment, event))
            case events.StopBegan():
                self.is_stopping = True
            case events.Returned(item, numbers):
                self.returned[item] = numbers
            case events.RunEnded():
                self._end_attempts(moment, event.state, self.attempts)
                self.is_kept &= (
                    bool(event.cause or event.state is RunState.SUCCEEDED) and not event.lost_ranks
                )
                self.cause, self.culprit = event.cause, event.rank
                self.state, self.report, self.ended = event.state.value, event.report, moment
            case events.Unstored(kind):
                self.unstored.add(kind)
            case Notice(text, "status"):
                self.status = text
            case Notice():
                if event not in self.notices and len(self.notices) < _MOST_NOTICES:
                    self.notices.append(event)

    def _apply_to_rank(self, moment: float, attempt: Attempt, number: int, event: Message) -> None:
        rank = attempt.ranks[number]
        match event:
            case events.Output(data):
                rank.screen.feed(data, moment)
                self.unread.append((rank, data))
                self.unread_size += len(data)
                while self.unread_size > _MOST_UNREAD:
                    self.unread_size -= len(self.unread.popleft()[1])
                    self.has_gap = True
            case events.RankChanged(state, host, error):
                rank.error = error or rank.error
                rank.state, rank.host = state.value, host or rank.host
                if state is RankState.RUNNING and self.state == RunState.STARTING:
                    self.state = RunState.RUNNING.value
            case Pulse():
                rank.pulse = event
            case Profiled():
                rank.profiled = event
            case events.Logged():
                rank.points.add(event, attempt.curves)
            case events.LineTimes(seconds):
                rank.line_times = [attempt.started + own for own in seconds]
            case events.Shown(bundle):
                self._shown_size += 1000 + sum(map(len, bundle.values()))
                if self._shown_size <= _MOST_SHOWN:
                    self.shown.append((rank.number, bundle))
                else:
                    self.unshown += 1

    def _end_attempts(self, moment: float, state: RunState, attempts: list[Attempt]) -> None:
        self.status = ""
        for attempt in (own for own in attempts if own.ended is None):
            attempt.end(moment, state)

    def __repr__(self) -> str:
        ranks = phrases.count(self.world_size, "rank")
        return f"<Run {self.id}: {self.state}, {ranks} on {self.hardware}>"
