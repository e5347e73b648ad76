"""A set of rank processes over all hosts. It may serve one cell or many."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from xla_magic import system
from xla_magic.controller.event_loop import until, wake
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.link import Link
from xla_magic.protocol.events import Output
from xla_magic.protocol.hosts import Exited, ProcessPlan, Reply, Signal, Start, Started
from xla_magic.protocol.messages import Message
from xla_magic.protocol.ranks import Answer, Get, Opened, Put, Release, Source
from xla_magic.protocol.wire import EVERY_SLOT

_MOST_UNHEARD_OUTPUTS = 200
KEPT_STATE_GONE = "The kept ranks' state is gone. The next --keep cell starts fresh ranks."
_LEAVE_SECONDS = 4.0
_KILL_SECONDS = 5.0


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
    """This is set once its device is open."""
    exit: Exited | None = None

    @property
    def is_alive(self) -> bool:
        return bool(self.pid and not self.exit)

    @property
    def process(self) -> tuple[Link, int, int]:
        """A key that is the same for two ranks that share a process."""
        return self.link, self.topic, self.plan.index

    def send(self, message: Message) -> None:
        self.link.send(message, self.topic, self.slot)


class WorkerGroup:
    """Making one starts the ranks, with an order for each host."""

    def __init__(self, starts: Mapping[Link, Start]) -> None:
        self.workers: list[Worker] = []
        self.topics: dict[Link, int] = {}
        self.host_failure = ""
        """What went wrong with a whole host."""
        self.sources: dict[str, Source] = {}
        """The cells whose code the ranks have, by path."""
        self.generation = 0
        self.master = ""
        """HOST:PORT of torch.distributed's store. It is empty until the ranks get a job."""
        self._listener: Callable[[Worker, Message], None] | None = None
        self._unheard: list[tuple[Worker, Message]] = []
        """What kept ranks have said since their last cell."""
        self._store: dict[str, bytes] = {}
        self._getting: dict[str, list[tuple[Worker, Get]]] = {}
        for link, start in starts.items():
            workers: list[Worker] = []
            self.topics[link] = link.open_topic(functools.partial(self._hear, workers))
            for plan in start.processes:
                for _ in range(plan.threads):
                    workers.append(Worker(link, self.topics[link], len(workers), plan, plan.rank))
            self.workers += workers
            link.send(start, self.topics[link])

    @property
    def is_whole(self) -> bool:
        return not self.host_failure and not any(worker.exit for worker in self.workers)

    def listen(self, listener: Callable[[Worker, Message], None] | None) -> None:
        self._listener = listener
        while listener and self._unheard:
            listener(*self._unheard.pop(0))

    def send(self, message: Message) -> None:
        for link, topic in self.topics.items():
            link.send(message, topic, EVERY_SLOT)

    def signal(self, workers: Iterable[Worker], name: str) -> None:
        processes = {worker.process for worker in workers if not worker.exit}
        for link, topic, process in processes:
            link.send(Signal(name, process), topic)

    async def kill(self) -> None:
        """Kill every process, and wait until they are gone and their chips are free."""
        self.signal(self.workers, "SIGKILL")
        await until(lambda: not any(worker.is_alive for worker in self.workers), _KILL_SECONDS)
        self.close()

    def close(self) -> None:
        """Have the agents kill whatever is left, without waiting."""
        for link, topic in self.topics.items():
            link.forget(topic)

    def _hear(self, workers: list[Worker], slot: int, message: Message) -> None:
        """Take a message from the host that has these workers."""
        if isinstance(message, Reply):
            self._lose_host(workers, message.text)
            return
        worker = workers[slot]
        match message:
            case Put() | Get():
                self._use_store(worker, message)
                return
            case Started(pid):
                worker.pid = pid
            case Opened(rank, thread):
                worker.rank = rank
                worker.thread = thread
            case Exited():
                worker.exit = message
                wake()  # Kept ranks have no listener while they are dismissed.
        if self._listener:
            self._listener(worker, message)
        elif not isinstance(message, Output) or len(self._unheard) < _MOST_UNHEARD_OUTPUTS:
            self._unheard.append((worker, message))

    def _use_store(self, worker: Worker, message: Put | Get) -> None:
        """Serve the ranks' small store, in which a Get waits until its key is set."""
        key = message.key
        askers = self._getting.pop(key, [])
        if isinstance(message, Put):
            self._store[key] = message.data
        else:
            askers.append((worker, message))
        while askers and key in self._store:
            asker, question = askers.pop(0)
            asker.send(Answer(question.ticket, data=self._store[key]))
            if question.removes:
                del self._store[key]
        if askers:
            self._getting[key] = askers

    def _lose_host(self, workers: list[Worker], why: str) -> None:
        """The link to these workers is lost, or its agent could not start them."""
        link = workers[0].link
        is_local = link.transport.is_local
        if is_local and link.lost:
            why = "\n".join([f"The ranks were lost: {why}.", *link.said.splitlines()[-1:]])
        elif link.lost:
            why = f"Host {link.transport.name} was lost: {why}."
        elif not is_local:
            why = f"Host {link.transport.name}: {why}"
        self.host_failure = self.host_failure or why
        for worker in workers:
            if link.lost and not worker.exit:
                if is_local and worker.pid:
                    system.kill_group(worker.pid)  # In case the fork server went with the agent.
                worker.exit = Exited(None)
        wake()


@dataclass
class KeptGroup:
    """Holds the ranks from one run to the next."""

    group: WorkerGroup | None = None
    hosts: Sequence[ReadyHost] = ()
    """The hosts as they were at the latest run."""
    is_gone: bool = False

    async def dismiss(self) -> None:
        """Let the idle ranks exit in good order, and kill those that take too long."""
        if group := self.group:
            group.send(Release())
            await until(lambda: all(worker.exit for worker in group.workers), _LEAVE_SECONDS)
            await group.kill()
