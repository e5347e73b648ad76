"""A run as users and views see it. It is built from events alone, live or from its folder."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from xla_magic import phrases
from xla_magic.errors import SpawnError, UsageError
from xla_magic.protocol import events
from xla_magic.protocol.events import Notice, Pulse, RankState, RunState
from xla_magic.protocol.wire import Message
from xla_magic.store.screen import Screen

_MOST_UNREAD = 2 << 20
_MOST_SHOWN = 24 << 20
_MOST_NOTICES = 30


class Owner(Protocol):
    """The side of a run that exists only in the process that launched it."""

    @property
    def results(self) -> dict[str, Any]: ...

    def wait(self, timeout: float | None) -> Any: ...

    def stop(self) -> None: ...


class Rank:
    """One rank of a run.

    Attributes:
        number: Its global ordinal.
        state: starting, running, waiting, done, failed, stopped, or idle if --ranks left it out.
    """

    def __init__(self, number: int, log: Path, state: RankState, height: int) -> None:
        self.number = number
        self.state = state
        self.host = ""
        self.log = log
        self.screen = Screen(height)
        self.pulse = Pulse()
        self.series: dict[str, array[float]] = {}

    @property
    def output(self) -> str:
        """All that it wrote, to stdout and stderr."""
        with contextlib.suppress(OSError):
            if data := self.log.read_bytes():
                return data.decode(errors="replace")
        return "".join(f"{line.text}\n" for line in self.screen.lines)  # The disk refused it.

    @property
    def metrics(self) -> dict[str, list[float]]:
        """The numbers that it gave to log(), by name."""
        return {name: values.tolist() for name, values in list(self.series.items())}

    def __repr__(self) -> str:
        return f"<Rank {self.number}: {self.state}>"


@dataclass
class Attempt:
    """One set of ranks. --retries and --each make several."""

    item: int
    number: int
    ranks: list[Rank]
    started: float
    ended: float | None = None
    state: RunState = "running"

    @property
    def active(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.state != "idle"]


class Run:
    """One execution of a cell or function.

    Attributes:
        state: starting, running, succeeded, failed or stopped.
        directory: Its folder, with the generated module, the logs and the events.
        hardware: What it runs on.
        report: Why it failed or stopped.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.state: RunState = "starting"
        self.hardware = ""
        self.world_size = 0
        self.items: list[str] = []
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
        self.driver: Owner | None = None
        self.lock = threading.RLock()
        self._shown_size = 0

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def ranks(self) -> list[Rank]:
        """In rank order. With retries or --each, those of the latest attempt."""
        return self.attempts[-1].ranks if self.attempts else []

    @property
    def results(self) -> dict[str, Any]:
        """The values that came back, by name, also if the run failed. They are not stored."""
        return self.driver.results if self.driver else {}

    @property
    def elapsed(self) -> float:
        return (self.ended or time.time()) - self.started

    def wait(self, timeout: float | None = None) -> Any:
        """Wait for the end, deliver the results, and give them. Raises SpawnError on a failure."""
        if self.driver:
            return self.driver.wait(timeout)
        self._require_ended()
        if self.state != "succeeded":
            raise SpawnError(self.report, None, self)
        return self.results

    def stop(self) -> None:
        """Stop the ranks as an interrupt would, and wait until they have."""
        if self.driver:
            self.driver.stop()
        else:
            self._require_ended()

    def apply(self, moment: float, number: int | None, event: Message) -> None:
        with self.lock:
            if number is None:
                self._apply_to_run(moment, event)
            else:
                self._apply_to_rank(self.ranks[number], event)

    def _apply_to_run(self, moment: float, event: Message) -> None:
        match event:
            case events.RunBegan():
                self.started, self.hardware = moment, event.hardware
                self.world_size, self.items = event.world_size, event.items
            case events.AttemptBegan():
                height = max(min(4000 // self.world_size, 500), 20)
                active = set(event.ranks)
                ranks = [
                    Rank(
                        number,
                        self.directory / event.folder / f"rank-{number}.log",
                        "starting" if number in active else "idle",
                        height,
                    )
                    for number in range(self.world_size)
                ]
                self.attempts.append(Attempt(event.item, event.number, ranks, moment))
            case events.AttemptEnded():
                self._end_attempt(moment, event.state)
            case events.RunEnded():
                self._end_attempt(moment, event.state)
                self.state, self.report, self.ended = event.state, event.report, moment
            case Notice(text, "status"):
                self.status = text
            case Notice():
                if event not in self.notices and len(self.notices) < _MOST_NOTICES:
                    self.notices.append(event)

    def _apply_to_rank(self, rank: Rank, event: Message) -> None:
        match event:
            case events.Output(data):
                rank.screen.feed(data)
                self.unread.append((rank, data))
                self.unread_size += len(data)
                while self.unread_size > _MOST_UNREAD:
                    self.unread_size -= len(self.unread.popleft()[1])
                    self.has_gap = True
            case events.RankChanged(state, host):
                rank.state, rank.host = state, host or rank.host
                if state == "running" and self.state == "starting":
                    self.state = "running"
            case Pulse():
                rank.pulse = event
            case events.Logged(values):
                for name, numbers in values.items():
                    rank.series.setdefault(name, array("d")).extend(numbers)
            case events.Shown(bundle):
                self._shown_size += 1000 + sum(map(len, bundle.values()))
                if self._shown_size <= _MOST_SHOWN:
                    self.shown.append((rank.number, bundle))
                else:
                    self.unshown += 1

    def _end_attempt(self, moment: float, state: RunState) -> None:
        self.status = ""
        if self.attempts and self.attempts[-1].ended is None:
            self.attempts[-1].ended, self.attempts[-1].state = moment, state
            for rank in self.ranks:
                if rank.state in ("starting", "running", "waiting"):
                    rank.state = "stopped"

    def _require_ended(self) -> None:
        if self.ended is None:
            raise UsageError(f"Run {self.id} belongs to another kernel. Wait or stop it there.")

    def __repr__(self) -> str:
        ranks = phrases.count(self.world_size, "rank")
        return f"<Run {self.id}: {self.state}, {ranks} on {self.hardware}>"
