"""The real controller, with scripted ranks behind a fake link, and a clock that jumps ahead."""

import asyncio
import contextlib
import dataclasses
import io
import os
import selectors
import sys
import threading

from xla_magic.controller import placement
from xla_magic.controller.event_loop import now
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.resources import Resources
from xla_magic.controller.run_controller import RunController, begin_record
from xla_magic.controller.spec import PlacementRequest, RunSpec
from xla_magic.machine import archives, blocking, facts
from xla_magic.protocol import hosts, ranks
from xla_magic.protocol.events import Output
from xla_magic.protocol.hosts import DeviceRequest
from xla_magic.protocol.places import THIS_CELL, Place
from xla_magic.protocol.wire import AGENT, EVERY_SLOT, Frame


class VirtualClock(asyncio.SelectorEventLoop):
    """Time stands still while a thread works for the loop, and otherwise jumps to the next timer."""

    def __init__(self):
        loop = self
        self._now = 0.0
        self.stalled = set()

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                threads = set(threading.enumerate()) - loop.stalled
                if timeout is None or any(
                    thread.name == blocking.THREAD_NAME for thread in threads
                ):
                    return super().select(0 if timeout == 0 else 0.001)
                ready = super().select(0)
                if not ready:
                    loop._now += timeout
                return ready

        super().__init__(Selector())

    def time(self):
        return self._now


class ScriptedRank:
    """Does what its script says, and answers signals as a rank does."""

    def __init__(self, agent, topic, slot, plan):
        self.agent = agent
        self.topic = topic
        self.slot = slot
        self.plan = plan
        self.number = plan.rank
        self.line = 2
        self.is_deaf = False
        self.answers = asyncio.Queue()
        self.task = None
        self.is_alive = True

    def send(self, message):
        if self.is_alive:
            self.agent.send(message, self.topic, self.slot)

    @property
    def stack(self):
        return [Place(THIS_CELL, self.line, "<module>", f"code_{self.line}()", "cell")]

    def print(self, text):
        self.send(Output(f"{text}\n".encode()))

    async def wait_in(self, operation, members, count=1):
        self.send(
            ranks.Waiting(str(members), members, operation, {str(members): count}, self.stack)
        )
        await asyncio.Future()

    async def ask(self, prompt):
        self.send(ranks.Prompt(0, "", prompt))
        answer = await self.answers.get()
        self.send(ranks.YieldInput())
        return answer

    def exit(self, code):
        self.send(hosts.Exited(code))
        self.is_alive = False
        if self.task:
            self.task.cancel()

    def open(self):
        self.send(hosts.Started(os.getpid() + 10**7))
        try:
            self.agent.simulation.opening(self)
        except Exception as error:
            self.report(error)
            self.exit(1)
        self.send(ranks.Opened(self.number, 1))

    def report(self, error):
        raised = ranks.Raised(type(error).__name__, str(error), self.stack)
        self.send(ranks.Failed([raised], interrupted=isinstance(error, asyncio.CancelledError)))

    def receive(self, message):
        match message:
            case ranks.Job():
                self.job = message
                self.agent.simulation.jobs.append(message)
                self.task = asyncio.create_task(self._run())
            case ranks.Where():
                self.send(ranks.Stack(self.stack))
            case ranks.Answer():
                self.answers.put_nowait(message)
            case ranks.Release():
                self.agent.simulation.note("release", self)
                if not self.is_deaf:
                    self.send(ranks.Leaving())
                    self.exit(0)

    def signal(self, name):
        self.agent.simulation.note(name, self)
        if name == "SIGKILL":
            self.exit(-9)
        elif name == "SIGINT" and self.task and not self.is_deaf:
            self.task.cancel()

    async def _run(self):
        self.send(ranks.Reached(ranks.Stage.LOADING))
        self.send(ranks.Reached(ranks.Stage.RUNNING))
        try:
            if result := await self.agent.simulation.script(self):
                self.send(hosts.Chunk(result))
            self.send(ranks.Finished({}))
        except (Exception, asyncio.CancelledError) as error:
            self.report(error)
        self.send(ranks.Idle([]))


class ScriptedAgent:
    def __init__(self, simulation, link):
        self.simulation = simulation
        self.link = link
        self.ranks = {}

    def send(self, message, topic, slot=AGENT):
        frame = Frame.of(message, topic, slot)
        asyncio.get_running_loop().call_soon(lambda: self.link.lost or self.link._on_frame(frame))

    def receive(self, frame):
        message = frame.message()
        topic = frame.topic
        group = self.ranks.get(topic, [])
        self.simulation.heard.append(message)
        if frame.slot != AGENT:
            for rank in group:
                if frame.slot in (EVERY_SLOT, rank.slot):
                    rank.receive(message)
        elif isinstance(message, hosts.Start):
            plans = enumerate(message.processes)
            make = self.simulation.rank_class
            self.ranks[topic] = [make(self, topic, slot, plan) for slot, plan in plans]
            self.simulation.ranks += self.ranks[topic]
            for rank in self.ranks[topic]:
                rank.open()
        elif isinstance(message, hosts.Signal):
            group[message.process].signal(message.name)
        elif isinstance(message, hosts.Forget):
            for rank in group:
                rank.exit(-9)
        elif not isinstance(message, (hosts.Chunk, *self.simulation.unanswered)):
            self._answer(message, topic)

    def _answer(self, request, topic):
        if isinstance(request, hosts.Probe):
            self.send(facts.of_agent(request), topic)
        elif isinstance(request, hosts.Archive):
            archives.write(empty := io.BytesIO(), {})
            self.send(hosts.Chunk(empty.read()), topic)
        self.send(hosts.Reply(), topic)


class Hosts:
    """Makes every link lead to a scripted agent."""

    rank_class = ScriptedRank

    def __init__(self, folder, monkeypatch):
        simulation = self
        self.folder = folder
        self.ranks = []
        self.jobs = []
        self.heard = []
        self.links = []
        self.unanswered = ()
        """The types of request that the hosts never answer."""
        self.opening = lambda rank: None

        class FakeLink(Link):
            async def _serve(self, notebook):
                agent = ScriptedAgent(simulation, self)
                self._stream = FakeStream(agent)
                simulation.links.append(self)
                self._is_settled.set()

        monkeypatch.setattr("xla_magic.controller.hosts.connections.Link", FakeLink)

    def note(self, name, rank):
        """A rank has got a signal, or its release."""


class Simulation(Hosts):
    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.loop = VirtualClock()
        self.resources = Resources()
        self.wake = threading.Event()
        self.events = []
        """Each signal and release, as (seconds, name, rank)."""
        self.receive = lambda outcome, item: outcome
        self.names = []
        self._resume = threading.Event()
        (folder / "payload").write_bytes(b"variables")

    def note(self, name, rank):
        self.events.append((round(now() - self.began, 2), name, rank.number))

    def signals(self, name):
        return [(seconds, rank) for seconds, event, rank in self.events if event == name]

    def notices(self):
        return "\n".join(notice.text for notice in self.record.notices)

    def stall(self):
        """Blocks a thread until the test ends, and lets time pass meanwhile."""
        self.loop.stalled.add(threading.current_thread())
        self._resume.wait()

    def stop(self):
        self.controller.stop_request.count += 1
        self.controller.wake()

    def spec(self, nprocs=2, hosts="local", env=None, parallel=False, **fields):
        env = env or {}
        notebook = _environment(env, str(self.folder))
        request = PlacementRequest(
            notebook, hosts, DeviceRequest(nprocs, "cpu", "torch", parallel=parallel)
        )
        return RunSpec(
            request, ranks.Source("a cell", "code"), str(self.folder / "payload"), **fields
        )

    def run(self, script, *, at=None, kept=None, **spec):
        """`script(rank)` is each rank's cell. `at` has what to call after how many seconds."""
        self.script = script
        return self.loop.run_until_complete(self._run(self.spec(**spec), at or {}, kept))

    async def _run(self, spec, at, kept):
        place = await placement.place(
            self.resources.connections, self.resources.devices, spec.placement
        )
        self.prompts = PromptQueue(self.wake)
        recorder = begin_record(spec, place)
        self.controller = RunController(
            spec, place, self.resources, recorder, self.prompts, self, kept
        )
        self.record = recorder.run
        self.began = now()
        for seconds, action in at.items():
            self.loop.call_later(seconds, action)
        store_end = recorder.close

        def close(end):
            self.seconds = now() - self.began
            return store_end(end)

        recorder.close = close
        return await self.controller.run()

    def close(self):
        self._resume.set()
        for thread in self.loop.stalled:
            thread.join()
        self.loop.run_until_complete(self._close())
        self.loop.close()

    async def _close(self):
        self.resources.connections.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


@dataclasses.dataclass
class FakeStream:
    agent: ScriptedAgent
    descriptors = ()

    def send(self, frame):
        asyncio.get_running_loop().call_soon(self.agent.receive, frame)

    async def drained(self):
        await asyncio.sleep(0)

    def close(self):
        for group in self.agent.ranks.values():
            for rank in group:
                rank.exit(-9)


def _environment(env, cwd):
    return hosts.Environment(env, cwd, [entry for entry in sys.path if entry])
