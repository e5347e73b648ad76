"""A set of rank processes over all hosts. It may serve one cell or many."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from xla_magic import system
from xla_magic.controller.event_loop import Waiter
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.outcome import Outcome
from xla_magic.protocol.events import Output
from xla_magic.protocol.hosts import (
    Exited,
    ProcessPlan,
    Signal,
    Start,
    Started,
    StartFailed,
)
from xla_magic.protocol.messages import Message
from xla_magic.protocol.ranks import Answer, Get, Opened, Put, Release, Source
from xla_magic.protocol.wire import AGENT

_MOST_UNHEARD_OUTPUTS = 200
KEPT_STATE_GONE = "The kept ranks' state is gone. The next --keep cell starts fresh ranks."
_LEAVE_SECONDS = 4.0


@dataclass(eq=False)
class Worker:
    """A place for one rank. On a TPU, which rank is known only once its device is open."""

    link: Link
    topic: int
    slot: int
    plan: ProcessPlan
    rank: int | None
    pid: int | None = None
    thread: int | None = None
    exit: Exited | None = None

    @property
    def is_open(self) -> bool:
        return self.thread is not None

    @property
    def process(self) -> tuple[Link, int, int]:
        """The same for two ranks that share a process."""
        return self.link, self.topic, self.plan.index

    def send(self, message: Message) -> None:
        self.link.send(message, self.topic, self.slot)


class WorkerGroup(Waiter):
    def __init__(self, links: Sequence[Link], starts: Sequence[Start]) -> None:
        super().__init__()
        self.links = list(links)
        self.workers: list[Worker] = []
        self.host_failure = ""
        """What went wrong with a whole host."""
        self.sources: dict[str, Source] = {}
        """The cells whose code the ranks have, by path."""
        self.generation = 0
        self.master = ""
        self._topics: list[int] = []
        self._listener: Callable[[Worker, Message], None] | None = None
        self._unheard: collections.deque[tuple[Worker, Message]] = collections.deque()
        self._store: dict[str, bytes] = {}
        self._getting: dict[str, list[tuple[Worker, Get]]] = {}
        for link, start in zip(links, starts, strict=True):
            self._start(link, start)

    @property
    def is_whole(self) -> bool:
        return not self.host_failure and not any(worker.exit for worker in self.workers)

    def listen(self, listener: Callable[[Worker, Message], None] | None) -> None:
        self._listener = listener
        while listener and self._unheard:
            listener(*self._unheard.popleft())

    def signal(self, workers: Iterable[Worker], name: str) -> None:
        processes = {worker.process for worker in workers if not worker.exit}
        for link, topic, process in processes:
            link.send(Signal(name, process), topic)

    async def dismiss(self, seconds: float) -> None:
        """Let idle ranks exit in good order, and kill those that take too long."""
        for worker in self.workers:
            worker.send(Release())
        await self.until(lambda: all(worker.exit for worker in self.workers), seconds)
        await self.kill(seconds)

    async def kill(self, seconds: float) -> None:
        """Kill every process, and wait until they are gone and their chips are free."""
        self.signal(self.workers, "SIGKILL")
        await self.until(
            lambda: all(worker.exit or not worker.pid for worker in self.workers), seconds
        )
        self.close()

    def close(self) -> None:
        """Have the agents kill whatever is left, without waiting."""
        for link, topic in zip(self.links, self._topics, strict=True):
            link.forget(topic)

    def _start(self, link: Link, start: Start) -> None:
        own: list[Worker] = []
        topic = link.open_topic(lambda slot, message: self._hear(link, own, slot, message))
        for plan in start.processes:
            own += [Worker(link, topic, len(own) + n, plan, plan.rank) for n in range(plan.threads)]
        self.workers += own
        self._topics.append(topic)
        link.send(start, topic)

    def _hear(self, link: Link, own: list[Worker], slot: int, message: Message | None) -> None:
        if message is None or slot == AGENT:
            self._lose(link, own, message)
            return
        worker = own[slot]
        match message:
            case Put(key, data):
                self._store[key] = data
                self._answer(key)
                return
            case Get(_, key):
                self._getting.setdefault(key, []).append((worker, message))
                self._answer(key)
                return
            case Started(pid):
                worker.pid = pid
            case Opened(rank, thread):
                worker.rank, worker.thread = rank, thread
            case Exited():
                worker.exit = message
        if self._listener:
            self._listener(worker, message)
        elif not isinstance(message, Output) or len(self._unheard) < _MOST_UNHEARD_OUTPUTS:
            self._unheard.append((worker, message))
        if isinstance(message, Started | Opened | Exited):
            self.wake()

    def _answer(self, key: str) -> None:
        while key in self._store and (askers := self._getting.pop(key, None)):
            (worker, question), *rest = askers
            data = self._store.pop(key) if question.removes else self._store[key]
            worker.send(Answer(question.ticket, data=data))
            self._getting |= {key: rest} if rest else {}

    def _lose(self, link: Link, own: list[Worker], message: Message | None) -> None:
        name = f"Host {link.transport.name}"
        if isinstance(message, StartFailed):
            text = message.text if link.transport.is_local else f"{name}: {message.text}"
        elif link.transport.is_local:
            text = f"The ranks were lost: {link.lost}."
        else:
            text = f"{name} was lost: {link.lost}."
        last_words = link.said.splitlines()[-1:] if link.transport.is_local else []
        self.host_failure = self.host_failure or "\n".join([text, *last_words])
        for worker in own if message is None else ():
            if worker.pid and not worker.exit and link.transport.is_local:
                system.kill_group(worker.pid)  # In case the fork server went with the agent.
            worker.exit = worker.exit or Exited(None)
        self.wake()


@dataclass
class KeptGroup:
    """Holds the ranks from one run to the next."""

    group: WorkerGroup | None = None
    is_gone: bool = False

    async def settle(self, outcome: Outcome, *, was_used: bool) -> list[str]:
        """After a run, end the ranks if they are of no more use. Gives what to tell the user."""
        is_untouched = not outcome.statuses and not was_used
        if outcome.is_kept or (is_untouched and self.group and self.group.is_whole):
            return ["The kept ranks still have their variables."] if outcome.cause else []
        self.is_gone = True
        await self.dismiss()
        return [KEPT_STATE_GONE] if self.group and self.group.master else []

    async def dismiss(self) -> None:
        if self.group:
            await self.group.dismiss(_LEAVE_SECONDS)
