"""The life of a rank process, from the fork to its exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import NoReturn

from xla_magic import system
from xla_magic.backends import runtime
from xla_magic.integrations import bars, frameworks, torch_parameters
from xla_magic.protocol.forks import Fork
from xla_magic.protocol.hosts import BackendName
from xla_magic.protocol.ranks import Job, Leaving, Opened, PostMortem
from xla_magic.worker import (
    calls,
    context,
    jobs,
    notebook_code,
    process_environment,
    prompts,
    rich_output,
    threads,
    training_checks,
)
from xla_magic.worker.context import Rank

_inherited: list[object] = []


def prepare(name: BackendName) -> runtime.Runtime:
    """Import and adapt everything once, in the fork server."""
    backend = runtime.load(name, context.current)
    from xla_magic.backends import process_groups

    with contextlib.suppress(ImportError):  # Its generator must be there to be seeded.
        import numpy.random  # noqa: F401
    process_groups.watch(context.current)
    bars.install(lambda: rank.progress.bars if (rank := context.find()) else None)
    for module in (calls, training_checks, notebook_code, prompts, rich_output):
        module.install()
    if name == "xla":
        torch_parameters.install()
        frameworks.install()
    return backend


def main(backend: runtime.Runtime, fork: Fork, descriptors: Sequence[int]) -> NoReturn:
    trace, *pairs = descriptors
    os.setpgid(0, 0)
    system.signal_on_parent_death(signal.SIGKILL)
    system.adopt_orphans()
    for standard in (1, 2):
        os.dup2(pairs[0], standard)
    faulthandler.enable(trace)
    faulthandler.register(signal.SIGUSR2, trace)
    _forget_exit_hooks()
    ranks = [Rank(backend, *pair) for pair in zip(pairs[::2], pairs[1::2], strict=True)]
    context.everyone[:] = ranks
    signal.signal(signal.SIGINT, _interrupt)
    try:
        process_environment.enter(fork)
        backend.open(fork.plan)
    except BaseException as error:
        for rank in ranks:
            jobs.report_failure(rank, error)
        os._exit(1)  # After a failure, torch_xla 2.8 aborts at its next call.
    if len(ranks) == 1:
        sys.modules["__main__"] = ranks[0].module
        _serve(ranks[0], 0)
    else:
        threads.run_each(ranks, _serve)
    _leave(backend, ranks)


def _serve(rank: Rank, thread: int) -> None:
    try:
        rank.rank_device = rank_device = rank.backend.enter(thread)
    except BaseException as error:
        jobs.report_failure(rank, error)
        os._exit(1)
    rank.unpickle_context.device, rank.unpickle_context.rank = rank_device.device, rank_device.rank
    rank.unpickle_context.world_size = rank.backend.plan.world_size
    process_environment.announce(rank_device, rank.backend.plan)
    frameworks.enter(rank_device)
    rank.channel.send(Opened(rank_device.rank, threading.get_ident()))
    while True:
        order = rank.channel.orders.get()
        if isinstance(order, Job):
            jobs.run(rank, order)
            signal_is_ours = threading.current_thread() is threading.main_thread()
            if signal_is_ours:  # Lightning, for one, leaves it ignored.
                signal.signal(signal.SIGINT, _interrupt)
        elif isinstance(order, PostMortem):
            jobs.debug(rank)
        else:
            return


def _interrupt(*_: object) -> None:
    for rank in context.everyone:
        if not rank.channel.is_open:
            raise KeyboardInterrupt
        if rank.thread is not threading.main_thread():
            if rank.take_interrupt():
                thread = ctypes.c_ulong(rank.thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    thread, ctypes.py_object(KeyboardInterrupt)
                )
        elif rank.channel.main_is_sending:
            rank.channel.after_sending = _interrupt
        elif rank.take_interrupt():
            raise KeyboardInterrupt


def _forget_exit_hooks() -> None:
    """The fork server's hooks are its own to run, and taking torch apart is slow."""
    finalize = vars(weakref.finalize)
    _inherited.append(finalize["_registry"])
    for name, value in (("_registry", {}), ("_registered_with_atexit", False)):
        setattr(weakref.finalize, name, value)
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(vars(sys.modules["multiprocessing.util"])["_exit_function"])


def _leave(backend: runtime.Runtime, ranks: list[Rank]) -> NoReturn:
    """Do what an interpreter does at exit, short of freeing memory. The kernel sets a deadline."""
    # This hook waits for compile workers that may still be importing torch. They die with the rank.
    inductor = sys.modules.get("torch._inductor.async_compile")
    if hook := getattr(inductor, "shutdown_compile_workers", None):
        atexit.unregister(hook)
    with contextlib.suppress(KeyboardInterrupt):
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()
        jobs.flush_files()
        backend.close()
    for rank in ranks:
        rank.channel.send(Leaving())
    if backend.plan.device == "cpu":
        time.sleep(0.05)  # Freeing this much memory would take a core from the returning cell.
    os._exit(0)
