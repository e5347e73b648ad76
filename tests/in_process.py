"""A notebook and its ranks, all in the test's own process.

The session, `prepare`, the controller and the ranks' job runner are the real ones. Only processes
and devices are left out: each rank takes its turn on the test's thread, so there are no
collectives. What each process would have for itself, such as the user's modules, the environment
and the random generators, is swapped in for the length of its turn.
"""

import ast
import asyncio
import contextlib
import gc
import linecache
import os
import queue
import sys
from unittest import mock

import torch

from tests.controller import simulation
from xla_magic import api, origins
from xla_magic.backends.runtime import RankDevice, Runtime
from xla_magic.client import session
from xla_magic.client.own_run import OwnRun
from xla_magic.controller.event_loop import EventLoop
from xla_magic.options import parsing
from xla_magic.protocol.forks import Fork
from xla_magic.protocol.ranks import Job
from xla_magic.state import process_state
from xla_magic.state.code import cell_module
from xla_magic.state.code.program import Program
from xla_magic.state.modules.library_changes import LibraryScanner
from xla_magic.worker import context
from xla_magic.worker.coordination import orderly_stop
from xla_magic.worker.frontend import prompts
from xla_magic.worker.isolation.process_environment import ProcessEnvironment
from xla_magic.worker.jobs import JobRunner

HOOKS = (prompts.Prompts, orderly_stop.OrderlyStop)
_LOOP = EventLoop()
_turns = queue.SimpleQueue()


def modules_in(folder):
    """The imported modules whose files are in this folder."""
    names = {entry.removesuffix(".py") for entry in os.listdir(folder)} & sys.modules.keys()
    if any(hasattr(sys.modules[name], "__path__") for name in names):
        names = {name for name in list(sys.modules) if name.partition(".")[0] in names}
    modules = {name: sys.modules[name] for name in sorted(names)}
    return {name: module for name, module in modules.items() if origins.is_users_module(module)}


class Process:
    """A namespace, and the modules from one folder that only it has imported."""

    def __init__(self, folder):
        self.folder, self.modules = folder, {}
        self.namespace = {"__name__": "__main__"}
        self.finders = [finder for finder in sys.meta_path if not _belongs_to_a_process(finder)]

    @contextlib.contextmanager
    def entered(self):
        outer, outer_finders = self._take_modules(), list(sys.meta_path)
        sys.modules.update(self.modules)
        sys.meta_path[:] = self.finders
        try:
            yield
        finally:
            self.modules, self.finders = self._take_modules(), list(sys.meta_path)
            sys.modules.update(outer)
            sys.meta_path[:] = outer_finders

    def run(self, code):
        with self.entered():
            exec(compile(code, "<cell>", "exec", dont_inherit=True), self.namespace)

    def value(self, expression):
        with self.entered():
            return eval(expression, self.namespace)

    def _take_modules(self):
        return {name: sys.modules.pop(name) for name in modules_in(self.folder)}


def _belongs_to_a_process(finder):
    return type(finder).__name__ in ("ImportLog", "_Watcher", "ProcessEnvironment")


class _Channel:
    is_open = True

    def __init__(self, send):
        self.send, self.orders = send, queue.SimpleQueue()


class Rank(simulation.ScriptedRank):
    """Gives each job to a real job runner."""

    def open(self):
        super().open()
        loop = asyncio.get_running_loop()
        channel = _Channel(lambda message: loop.call_soon_threadsafe(self.send, message))
        with mock.patch.object(context, "Channel", return_value=channel):
            self.context = context.RankContext(Runtime(None), self.plan, 1, None, HOOKS)
        self.context.take_device(RankDevice(self.number, self.number, torch.device("cpu")))
        self.namespace = self.context.namespace
        self._process = self._runner = self._state = None

    def receive(self, message):
        if isinstance(message, Job):
            _turns.put(lambda: self._take_turn(message))
        else:
            super().receive(message)

    def _take_turn(self, job):
        self._process = self._process or Process(self.agent.simulation.folder)
        notebooks = _surroundings()
        with self._process.entered(), mock.patch.object(context, "everyone", [self.context]):
            try:
                if self._runner:
                    _restore(self._state)
                else:
                    environment = ProcessEnvironment(Fork(self.plan, job.environment, {}))
                    self._runner = JobRunner(self.context, environment, contextlib.nullcontext)
                self._runner.run(job)
                self._state = _surroundings() if job.keep else None
            finally:
                _restore(notebooks)


def _surroundings():
    state = process_state.capture() | {"arguments": list(sys.argv), "directory": os.getcwd()}
    return state, dict(os.environ), list(sys.path)


def _restore(surroundings):
    state, environment, sys.path[:] = surroundings
    process_state.restore(state)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


class _NoLibraries(LibraryScanner):
    """The ranks share this process's libraries, so there is nothing to repeat in them."""

    def find(self, words, values):
        return {}


class Host(simulation.Hosts):
    """The machine on which notebooks of this module start their ranks."""

    rank_class = Rank

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        show = OwnRun.show

        def serve_ranks_and_show(handle, *args, **kwargs):
            handle._outcome.add_done_callback(lambda _: _turns.put(None))
            while turn := _turns.get():
                turn()
            show(handle, *args, **kwargs)

        monkeypatch.setattr(OwnRun, "show", serve_ranks_and_show)
        monkeypatch.setattr(origins, "users_modules", lambda: modules_in(folder))
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setenv("CPU_NUM_DEVICES", "1")
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        gc.freeze()  # As the fork server does. A rank looks through all other objects after a job.


class Notebook(Process):
    def __init__(self, folder):
        super().__init__(folder)
        self.namespace["_ih"] = [""]
        self.session = session.Session()
        self.session.loop, self.session.watched = _LOOP, self.namespace
        self.session.imports.libraries = _NoLibraries()

    @contextlib.contextmanager
    def entered(self):
        with super().entered(), mock.patch.object(session, "_current", self.session):
            self.session.imports.log.start()
            yield

    def run(self, code):
        """Run a cell, and give the texts of its warnings."""
        with self.entered():
            if code.startswith("%%xla_spawn"):
                return self._spawn(*code.removeprefix("%%xla_spawn").split("\n", 1))
            self.namespace["_ih"].append(code)
            path = f"<cell {id(self)}-{len(self.namespace['_ih'])}>"
            linecache.cache[path] = len(code), None, code.splitlines(keepends=True), path
            for node in ast.parse(code).body:
                statement = compile(ast.Module([node], []), path, "exec", dont_inherit=True)
                with self.session.statements.running(node, statement):
                    exec(statement, self.namespace)
        return []

    def _spawn(self, line, body):
        options = parsing.from_line(line, self.namespace)
        handle, _ = api.start(Program(self.namespace, cell_module.generate(body)), options)
        return [notice.text for notice in handle.run.notices if notice.level == "warning"]
