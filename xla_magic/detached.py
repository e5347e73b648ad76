"""The process in which a detached run's controller lives. It outlasts whatever started it.

It takes its run over stdin, as an agent would. From then on it speaks only through the run's
folder, which is its owner's alone: it writes the record there, and looks for requests to stop.
"""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from xla_magic import system
from xla_magic.agent.requests import RequestServer
from xla_magic.controller import placement
from xla_magic.controller.hosts import transports
from xla_magic.controller.outcome import Outcome, with_problems
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.resources import Resources
from xla_magic.controller.run_controller import RunController, begin_record
from xla_magic.controller.spec import Detach, RunSpec
from xla_magic.errors import UsageError
from xla_magic.machine import facts
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import Cause, Shown
from xla_magic.protocol.hosts import Environment, Reply
from xla_magic.protocol.messages import Message
from xla_magic.protocol.ranks import LITERAL
from xla_magic.protocol.wire import Frame
from xla_magic.store import folders, history
from xla_magic.store.recorder import Recorder

_LOOK_SECONDS = 0.1


def main(is_remote: bool = False) -> None:
    waiting, release = os.pipe()
    if os.fork():
        os.close(release)
        if is_remote:  # The transport would close when its command ends.
            os.read(waiting, 1)
        os._exit(0)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    asyncio.run(_serve(is_remote, release))


async def _serve(is_remote: bool, release: int) -> None:
    server = _Server(is_remote)
    await server.ended.wait()
    os.close(release)
    await asyncio.gather(*server.answers.values(), return_exceptions=True)
    server.close()
    server.resources.connections.close()
    for _ in range(100):  # The agents are on their way out.
        if not any(map(system.is_running, system.children(os.getpid()))):
            break
        await asyncio.sleep(0.05)


class _Server(RequestServer):
    """Takes a run's files and then its spec from the kernel, and runs it."""

    def __init__(self, is_remote: bool) -> None:
        super().__init__()
        self._is_remote = is_remote
        self.resources = Resources()

    def forget(self, topic: int) -> None:
        """The files and the run outlast the requests that brought them."""

    async def carry_out(self, topic: int, request: Message) -> Reply:
        if not isinstance(request, Detach):
            return await super().carry_out(topic, request)
        try:
            controller = await self._begin(request)
            run = controller.recorder.run
            self.uplink.send(Frame.of(Reply(str(run.directory)), topic))
            with system.marked(facts.DETACHED + run.id):
                await _run(controller)
            await in_thread(lambda: history.prune(controller.spec.placement.notebook))
        except UsageError as error:
            return Reply(str(error), ok=False)
        finally:
            self.ended.set()
        return Reply()

    async def _begin(self, order: Detach) -> RunController:
        spec = order.spec
        resources = self.resources
        if self._is_remote:  # This host takes the place of the notebook's machine.
            request = spec.placement
            cwd = request.notebook.cwd if os.path.isdir(request.notebook.cwd) else os.getcwd()
            here = Environment({**os.environ, **request.forwarded}, cwd, [*filter(None, sys.path)])
            ways = await in_thread(lambda: transports.from_within(request.hosts, order.hosts, here))
            resources.connections.fixed = ways
            spec = replace(spec, placement=replace(request, notebook=here))
        place = await placement.place(resources.connections, resources.devices, spec.placement)
        recorder = begin_record(spec, place)
        (recorder.run.directory / folders.STOP).touch()
        (recorder.run.directory / folders.DETACHED).write_text("{}")
        await in_thread(recorder.run.catch_up)
        prompts = PromptQueue(threading.Event(), "a detached run has no input box")
        names = [*spec.outs, *spec.gathers] if recorder.run.stored else []
        receiver = _ResultNames(spec, recorder, names)
        return RunController(spec, place, resources, recorder, prompts, receiver)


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


async def _run(controller: RunController) -> None:
    """Run the controller, and pass on requests to stop. Each adds to the size of a file."""

    def stop() -> None:
        controller.stop_request.add()
        controller.wake()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    stop_file = controller.recorder.run.directory / folders.STOP
    record = stop_file.with_name(folders.EVENTS)
    task = asyncio.create_task(controller.run())
    seen = 0
    while not task.done():
        size = await in_thread(lambda: _size_if_trusted(stop_file))
        # Without its record, nobody could stop the run any more, or take its results.
        if size > seen or not (controller.stop_request.is_set or await in_thread(record.exists)):
            stop()
        seen = size
        await asyncio.wait([task], timeout=_LOOK_SECONDS)
    with contextlib.suppress(OSError):
        stop_file.unlink()


def _size_if_trusted(path: Path) -> int:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return status.st_size if status.st_uid in (os.getuid(), 0) else 0
    return 0
