"""The life of a rank process, from the fork to its exit."""

import contextlib
import ctypes
import faulthandler
import importlib
import itertools
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from xla_magic import diagnostics, settings, system
from xla_magic.backends import registry
from xla_magic.backends.runtime import Runtime
from xla_magic.diagnostics import suppress
from xla_magic.integrations import lightning
from xla_magic.machine import facts
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.forks import Fork, Leftover
from xla_magic.protocol.ranks import Job, Leaving, Opened, PostMortem
from xla_magic.worker import context, features, jobs
from xla_magic.worker.context import RankContext
from xla_magic.worker.coordination import orderly_stop
from xla_magic.worker.isolation import exits
from xla_magic.worker.isolation.process_environment import ProcessEnvironment
from xla_magic.worker.isolation.shared_memory import SharedMemoryReports
from xla_magic.worker.isolation.threads import RankThreads


class RankProcess:
    """Made once in the fork server, where it imports and patches. Each fork then calls `run`."""

    def __init__(self, backend: str, patcher: Patcher) -> None:
        self._patcher = patcher
        module = importlib.import_module(f"xla_magic.backends.{backend}.runtime")
        self._runtime: Runtime = module.create(patcher)
        with suppress(ImportError):  # Its generator must be there to be seeded.
            import numpy.random  # noqa: F401
        self._own_process: Callable[[], Any] = contextlib.nullcontext
        self._reports = SharedMemoryReports(patcher)
        self._hooks = features.install(patcher, has_monitor=settings.has_monitor(os.environ))
        for other in registry.BACKENDS:
            if other.name != backend:
                other.keep_off_devices(patcher)

    def prepare_forks(self) -> None:
        """After imports, do the work that each rank would otherwise repeat."""
        os.environ.update()  # Its first isinstance() visits every subclass of Mapping.
        # The notebook's filters are mostly the same as these, and arrive as text.
        for pattern in itertools.chain.from_iterable(warnings.filters):
            if isinstance(pattern, re.Pattern):
                re.compile(pattern.pattern, pattern.flags)

    def run(self, fork: Fork, descriptors: Sequence[int]) -> NoReturn:
        trace, cleanup, *pairs = descriptors
        os.setpgid(0, 0)
        system.signal_on_parent_death(signal.SIGKILL)
        system.adopt_orphans()
        for standard in (1, 2):
            os.dup2(pairs[0], standard)
        faulthandler.enable(trace)
        faulthandler.register(signal.SIGUSR2, trace)
        self._inherited = exits.forget_inherited_hooks()
        diagnostics.take()  # Those are the fork server's to report.
        ranks = context.everyone
        ranks += [
            RankContext(self._runtime, fork.plan, output, channel, self._hooks)
            for output, channel in zip(pairs[::2], pairs[1::2], strict=True)
        ]
        signal.signal(signal.SIGINT, _interrupt)
        self._patcher.on_failure = ranks[0].channel.send
        for failure in (*self._patcher.failures, *self._patcher.untested):
            ranks[0].channel.send(failure)
        self._reports.pipe = cleanup
        for path in self._runtime.leftovers(fork.plan):
            self._reports.send(Leftover(path))
        try:
            self._environment = ProcessEnvironment(fork)
            self._runtime.open(fork.plan)
        except BaseException as error:
            _fail(ranks, error)
        if len(ranks) == 1:
            sys.modules["__main__"] = ranks[0].module
            self._serve(ranks[0], 0)
        else:
            signal.signal(signal.SIGTERM, orderly_stop.terminate)  # Their threads cannot set it.
            threads = RankThreads(ranks, self._patcher)
            self._own_process = threads.own_process
            threads.run(self._serve)
        self._leave(ranks)

    def _serve(self, rank: RankContext, thread: int) -> None:
        try:
            rank.take_device(self._runtime.enter(thread))
        except BaseException as error:
            _fail([rank], error)
        self._environment.announce(rank.rank_device)
        lightning.set_rank(self._patcher, rank.number)
        runner = jobs.JobRunner(rank, self._environment, self._own_process)
        rank.channel.send(Opened(rank.number, threading.get_ident()))
        while True:
            order = rank.channel.orders.get()
            if isinstance(order, Job):
                runner.run(order)
                if threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGINT, _interrupt)  # Lightning leaves it ignored.
            elif isinstance(order, PostMortem):
                runner.debug()
            else:
                return

    def _leave(self, ranks: list[RankContext]) -> NoReturn:
        """Run the exit hooks, and exit. The controller kills a process that takes too long."""
        with suppress(KeyboardInterrupt):
            exits.run_hooks()
            self._runtime.close()
        jobs.send_diagnostics(ranks[0])
        for rank in ranks:
            rank.channel.send(Leaving())
        if self._runtime.plan.device == "cpu":
            time.sleep(0.05)  # Freeing this much memory would take a core from the returning cell.
        os._exit(0)


@catalog.NO_GPU.wraps()
def _explain_missing_gpu(original: Original) -> None:
    """In a fork, torch blames the fork before it looks for a GPU."""
    if torch.cuda._is_in_bad_fork() and not facts.count_gpus(os.environ):
        raise RuntimeError("The cell asks for CUDA, but this machine has no GPU.")
    original()


def _fail(ranks: Sequence[RankContext], error: BaseException) -> NoReturn:
    jobs.send_diagnostics(ranks[0])
    for rank in ranks:
        jobs.report_failure(rank, error)
    os._exit(1)  # After a failure to open, torch_xla 2.8 aborts at its next call.


def _interrupt(*_: object) -> None:
    for rank in context.everyone:
        if rank.is_child:
            raise KeyboardInterrupt
        if rank.thread is not threading.main_thread():
            if rank.take_interrupt():
                thread = ctypes.c_ulong(rank.thread.ident or 0)
                error = ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        elif rank.channel.main_is_sending:
            rank.channel.after_sending = _interrupt
        elif rank.take_interrupt():
            raise KeyboardInterrupt
