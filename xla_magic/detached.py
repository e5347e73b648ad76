"""The process in which a detached run's controller lives. It outlasts whatever started it.

It takes its run over stdin, as an agent would. From then on it speaks only through the run's
folder, which is its owner's alone: it writes the record there, and looks for requests to stop.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import threading
from dataclasses import replace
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
from xla_magic.protocol.events import Shown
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
    reading, writing = os.dup(0), os.dup(1)
    for standard in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    try:
        asyncio.run(_Controller(carried).serve(reading, writing, release))
    finally:
        if carried:
            shutil.rmtree(carried, ignore_errors=True)


class _Controller:
    def __init__(self, carried: str) -> None:
        self._carried, self._resources = carried, Resources()
        self._resources.is_single_use = True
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
            self._resources.close()
            for _ in range(100):  # The agents are on their way out.
                if not any(map(system.is_running, system.children(os.getpid()))):
                    break
                await asyncio.sleep(0.05)

    def _on_frame(self, frame: Frame) -> None:
        match message := frame.message():
            case Detach():
                self._order.set_result((frame.topic, message))
            case Ping(patience):
                self._pinging = self._pinging or asyncio.create_task(
                    self._uplink.until_silent(patience)
                )
            case Forget():
                pass
            case _:
                self._files.take(frame.topic, message)

    async def _begin(self, topic: int, order: Detach) -> None:
        spec, connections = order.spec, self._resources.connections
        try:
            if self._carried:
                spec = self._from_here(spec)
                own = spec.placement.notebook
                connections.fixed = await in_thread(
                    lambda: discovery.from_within(spec.placement.hosts, order.hosts, own)
                )
            place = await placement.place(connections, spec.placement)
            recorder = begin_record(spec, place)
            (recorder.run.directory / folders.DETACHED).write_text("{}")
        except (UsageError, OSError) as error:
            self._uplink.send(Frame.of(Reply(str(error), ok=False), topic))
            return
        prompts = PromptQueue(threading.Event(), "a detached run has no input box")
        controller = RunController(
            spec, place, self._resources, recorder, prompts, _Names(spec, recorder)
        )
        await in_thread(recorder.run.catch_up)
        self._uplink.send(Frame.of(Reply(str(recorder.run.directory)), topic))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, _stop, controller)
        with system.marked(facts.DETACHED + recorder.run.id):
            await _run(controller)
        await in_thread(lambda: history.prune(spec.placement.notebook))

    def _from_here(self, spec: RunSpec) -> RunSpec:
        """This host takes the place of the notebook's machine."""
        request = spec.placement
        cwd = request.notebook.cwd if os.path.isdir(request.notebook.cwd) else os.getcwd()
        own = Environment({**os.environ, **request.forwarded}, cwd, [*filter(None, sys.path)])
        return replace(spec, placement=replace(request, notebook=own))


class _Names:
    """The Receiver. Whoever joins the run loads its results, so it notes only their names."""

    def __init__(self, spec: RunSpec, recorder: Recorder) -> None:
        self._spec, self._recorder = spec, recorder
        self.names: list[str] = []

    def receive(self, outcome: Outcome, item: int) -> Outcome:
        problems: dict[str, list[int]] = {}
        active = [status for status in outcome.statuses if status.is_active]
        for status in active:
            status.results = bytearray()
            for text in status.finished.problems.values() if status.finished else ():
                problems.setdefault(text, []).append(status.rank)
        outcome = with_problems(outcome, problems)
        ending = "_unfinished" if self._spec.items and outcome.cause else ""
        new = (name + ending for status in active for name in status.result_names)
        self.names = list(dict.fromkeys([*self.names, *new]))
        value = active[0].finished.value if active and active[0].finished else {}
        if shown := {kind: own for kind, own in value.items() if kind != LITERAL}:
            self._recorder.emit(Shown(shown), active[0].rank)
        return outcome


def _stop(controller: RunController) -> None:
    controller.stop_request.add()
    controller.wake()


async def _run(controller: RunController) -> None:
    run, task = controller.recorder.run, asyncio.create_task(controller.run())
    requests = 0
    while not (await asyncio.wait([task], timeout=_LOOK_SECONDS))[0]:
        if requests < (requests := await in_thread(lambda: _stop_requests(run.directory))):
            _stop(controller)
    with contextlib.suppress(OSError):
        (run.directory / folders.STOP).unlink()


def _stop_requests(directory: Path) -> int:
    with contextlib.suppress(OSError):
        status = (directory / folders.STOP).lstat()
        return status.st_size if status.st_uid in (os.getuid(), 0) else 0
    return 0
