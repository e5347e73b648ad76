"""The process in which a detached run's controller lives. It outlasts whatever started it.

It takes its run over stdin, as an agent would. From then on it speaks only through the run's
folder, which is its owner's alone: it writes the record there, and looks for requests to stop.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from xla_magic import system
from xla_magic.agent.requests import RequestHandler
from xla_magic.controller import placement
from xla_magic.controller.hosts import discovery
from xla_magic.controller.outcome import Outcome, with_problems
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.resources import Resources
from xla_magic.controller.run_controller import RunController, begin_record
from xla_magic.controller.spec import Detach, RunSpec
from xla_magic.errors import UsageError
from xla_magic.machine import facts
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import Cause, Shown
from xla_magic.protocol.hosts import Environment, Forget, Ping, Reply
from xla_magic.protocol.ranks import LITERAL
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import Frame
from xla_magic.store import folders, history
from xla_magic.store.recorder import Recorder

_LOOK_SECONDS = 0.1


def main(carried: str = "") -> None:
    """`carried` is the folder that this copy was unpacked into, on another host."""
    waiting, release = os.pipe()
    if os.fork():
        os.close(release)
        if carried:  # The transport would close when its command ends.
            os.read(waiting, 1)
        os._exit(0)
    os.setsid()
    reading = os.dup(0)
    writing = os.dup(1)
    for standard in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    try:
        asyncio.run(_Server(bool(carried)).serve(reading, writing, release))
    finally:
        if carried:
            shutil.rmtree(carried, ignore_errors=True)


class _Server:
    """Takes a run's files and then its spec from the kernel, and runs it."""

    def __init__(self, is_on_other_host: bool) -> None:
        self._is_on_other_host = is_on_other_host
        self._resources = Resources()
        self._pinging: asyncio.Task[None] | None = None

    async def serve(self, reading: int, writing: int, release: int) -> None:
        self._order: asyncio.Future[tuple[int, Detach] | None] = asyncio.Future()

        def ended() -> None:
            os.close(release)
            if not self._order.done():
                self._order.set_result(None)

        self._uplink = FrameStream(reading, writing, self._on_frame, ended)
        self._files = RequestHandler(self._uplink, set())
        try:
            if order := await self._order:
                await self._begin(*order)
                await self._uplink.drained()
        finally:
            self._files.close()
            self._resources.connections.close()
            for _ in range(100):  # The agents are on their way out.
                if not any(map(system.is_running, system.children(os.getpid()))):
                    break
                await asyncio.sleep(0.05)

    def _on_frame(self, frame: Frame) -> None:
        match message := frame.message():
            case Detach():
                self._order.set_result((frame.topic, message))
            case Ping(patience) if not self._pinging:
                self._pinging = asyncio.create_task(self._uplink.until_silent(patience))
            case Ping() | Forget():
                pass
            case _:
                self._files.take(frame.topic, message)

    async def _begin(self, topic: int, order: Detach) -> None:
        spec = order.spec
        resources = self._resources
        try:
            if self._is_on_other_host:
                spec = await self._move_here(order)
            place = await placement.place(resources.connections, resources.devices, spec.placement)
            recorder = begin_record(spec, place)
            (recorder.run.directory / folders.STOP).touch()
            (recorder.run.directory / folders.DETACHED).write_text("{}")
        except (UsageError, OSError) as error:
            self._uplink.send(Frame.of(Reply(str(error), ok=False), topic))
            return
        prompts = PromptQueue(threading.Event(), "a detached run has no input box")
        names = [*spec.outs, *spec.gathers] if spec.earlier_results else []
        receiver = _ResultNames(spec, recorder, names)
        controller = RunController(spec, place, resources, recorder, prompts, receiver)
        await in_thread(recorder.run.catch_up)
        self._uplink.send(Frame.of(Reply(str(recorder.run.directory)), topic))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, _stop, controller)
        with system.marked(facts.DETACHED + recorder.run.id):
            await _run(controller)
        await in_thread(lambda: history.prune(spec.placement.notebook))

    async def _move_here(self, order: Detach) -> RunSpec:
        """Let this host take the place of the notebook's machine."""
        request = order.spec.placement
        cwd = request.notebook.cwd if os.path.isdir(request.notebook.cwd) else os.getcwd()
        here = Environment({**os.environ, **request.forwarded}, cwd, [*filter(None, sys.path)])
        hosts = await in_thread(lambda: discovery.from_within(request.hosts, order.hosts, here))
        self._resources.connections.fixed = hosts
        return replace(order.spec, placement=replace(request, notebook=here))


@dataclass
class _ResultNames:
    """A Receiver that notes only the results' names. Whoever joins the run loads the results."""

    spec: RunSpec
    recorder: Recorder
    names: list[str]

    def receive(self, outcome: Outcome, item: int) -> Outcome:
        outcome = with_problems(outcome, {})
        run = self.recorder.run
        has_results = any(status.results for status in outcome.active)
        if has_results and not outcome.cause and item not in run.stored_items:
            text = f"the cell ran, but its results could not be stored in {run.directory}."
            outcome = replace(outcome, cause=Cause.RESULTS, report=text)
        ending = "_unfinished" if self.spec.items and outcome.cause else ""
        for status in outcome.active:
            status.results = bytearray()
            if item in run.stored:
                self.names += [name + ending for name in status.result_names]
        self.names = list(dict.fromkeys(self.names))
        shown = {kind: text for kind, text in outcome.last_expression.items() if kind != LITERAL}
        if shown:
            self.recorder.emit(Shown(shown), outcome.active[0].rank)
        return outcome


def _stop(controller: RunController) -> None:
    controller.stop_request.add()
    controller.wake()


async def _run(controller: RunController) -> None:
    """Run the controller, and pass on requests to stop. Each adds to the size of a file."""
    stop_file = controller.recorder.run.directory / folders.STOP
    record = stop_file.with_name(folders.EVENTS)
    task = asyncio.create_task(controller.run())
    seen = 0
    while not task.done():
        size = await in_thread(lambda: _size_if_trusted(stop_file))
        if size > seen:
            _stop(controller)
        seen = size
        if not (controller.stop_request.is_set or await in_thread(record.exists)):
            _stop(controller)  # Nobody could stop the run any more, or take its results.
        await asyncio.wait([task], timeout=_LOOK_SECONDS)
    with contextlib.suppress(OSError):
        stop_file.unlink()


def _size_if_trusted(path: Path) -> int:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return status.st_size if status.st_uid in (os.getuid(), 0) else 0
    return 0
