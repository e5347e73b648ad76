"""A set of rank processes over all hosts. It may serve one cell or many."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from xla_magic import system
from xla_magic.controller.event_loop import Waiter
from xla_magic.controller.hosts.connections import ReadyHost
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.outcome import Outcome
from xla_magic.protocol.events import Output
from xla_magic.protocol.hosts import Exited, ProcessPlan, Signal, Start, Started, StartFailed
from xla_magic.protocol.messages import Message
from xla_magic.protocol.ranks import Answer, Get, Job, Opened, Put, Release, Source
from xla_magic.protocol.wire import AGENT, EVERY_SLOT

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
    def is_alive(self) -> bool:
        return bool(self.pid and not self.exit)

    @property
    def process(self) -> tuple[Link, int, int]:
        """A key that is the same for two ranks that share a process."""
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
        """HOST:PORT of torch.distributed's store. It is empty until the ranks get a job."""
        self._topics: list[int] = []
        self._listener: Callable[[Worker, Message], None] | None = None
        self._unheard: list[tuple[Worker, Message]] = []
        """What kept ranks have said since their last cell."""
        self._store: dict[str, bytes] = {}
        self._getting: dict[str, list[tuple[Worker, Get]]] = {}
        for link, start in zip(links, starts, strict=True):
            self._start(link, start)
        self.device = self.workers[0].plan.device

    @property
    def is_whole(self) -> bool:
        return not self.host_failure and not any(worker.exit for worker in self.workers)

    def listen(self, listener: Callable[[Worker, Message], None] | None) -> None:
        self._listener = listener
        while listener and self._unheard:
            listener(*self._unheard.pop(0))

    def send_jobs(self, jobs: Sequence[Job], ports: Sequence[int], seconds: float | None) -> None:
        """Each host has a job and a free port. `seconds` are left until the time limit."""
        if not self.master:
            first = next(worker for worker in self.workers if worker.rank == 0)
            self.master = f"{first.plan.address}:{ports[self.links.index(first.link)]}"
        for link, topic, job in zip(self.links, self._topics, jobs, strict=True):
            job = replace(job, master=self.master, generation=self.generation, seconds_left=seconds)
            link.send(job, topic, EVERY_SLOT)

    def signal(self, workers: Iterable[Worker], name: str) -> None:
        processes = {worker.process for worker in workers if not worker.exit}
        for link, topic, process in processes:
            link.send(Signal(name, process), topic)

    async def kill(self, seconds: float) -> None:
        """Kill every process, and wait until they are gone and their chips are free."""
        self.signal(self.workers, "SIGKILL")
        await self.until(lambda: not any(worker.is_alive for worker in self.workers), seconds)
        self.close()

    def close(self) -> None:
        """Have the agents kill whatever is left, without waiting."""
        for link, topic in zip(self.links, self._topics, strict=True):
            link.forget(topic)

    def _start(self, link: Link, start: Start) -> None:
        workers: list[Worker] = []

        def listen(slot: int, message: Message | None) -> None:
            if message is None or slot == AGENT:
                self._lose_host(link, workers, message)
            elif isinstance(message, Put | Get):
                self._use_store(workers[slot], message)
            else:
                self._hear(workers[slot], message)

        topic = link.open_topic(listen)
        for plan in start.processes:
            for _ in range(plan.threads):
                workers.append(Worker(link, topic, len(workers), plan, plan.rank))
        self.workers += workers
        self._topics.append(topic)
        link.send(start, topic)

    def _hear(self, worker: Worker, message: Message) -> None:
        match message:
            case Started(pid):
                worker.pid = pid
            case Opened(rank, thread):
                worker.rank = rank
                worker.thread = thread
            case Exited():
                worker.exit = message
        if self._listener:
            self._listener(worker, message)
        elif not isinstance(message, Output) or len(self._unheard) < _MOST_UNHEARD_OUTPUTS:
            self._unheard.append((worker, message))
        if isinstance(message, Started | Opened | Exited):
            self.wake()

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

    def _lose_host(self, link: Link, workers: list[Worker], message: Message | None) -> None:
        """`message` is the agent's StartFailed, or None if the link is lost."""
        is_local = link.transport.is_local
        if isinstance(message, StartFailed):
            text = message.text if is_local else f"Host {link.transport.name}: {message.text}"
        elif is_local:
            text = f"The ranks were lost: {link.lost}."
        else:
            text = f"Host {link.transport.name} was lost: {link.lost}."
        if is_local and link.said:
            text += f"\n{link.said.splitlines()[-1]}"
        self.host_failure = self.host_failure or text
        if message is None:
            for worker in workers:
                if is_local and worker.pid and not worker.exit:
                    system.kill_group(worker.pid)  # In case the fork server went with the agent.
                worker.exit = worker.exit or Exited(None)
        self.wake()


@dataclass
class KeptGroup:
    """Holds the ranks from one run to the next."""

    group: WorkerGroup | None = None
    hosts: Sequence[ReadyHost] = ()
    """The hosts as they were at the latest run."""
    is_gone: bool = False

    async def settle(self, outcome: Outcome, *, was_used: bool) -> str:
        """After a run, end the ranks if they are of no more use. Return what to tell the user."""
        if outcome.is_kept or (not was_used and self.group and self.group.is_whole):
            return "The kept ranks still have their variables." if outcome.cause else ""
        self.is_gone = True
        await self.dismiss()
        return KEPT_STATE_GONE if self.group and self.group.master else ""

    async def dismiss(self) -> None:
        """Let the idle ranks exit in good order, and kill those that take too long."""
        if group := self.group:
            for worker in group.workers:
                worker.send(Release())
            await group.until(lambda: all(worker.exit for worker in group.workers), _LEAVE_SECONDS)
            await group.kill(_LEAVE_SECONDS)
