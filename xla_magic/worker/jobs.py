"""Takes a rank through one job: load the variables, run the cell, return the results."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import time
import traceback
from typing import Any

from xla_magic.options import GIVEN_NAMES
from xla_magic.protocol.hosts import Chunk
from xla_magic.protocol.ranks import RETURN_VALUE, Failed, Finished, Idle, Job, Reached
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.serialization import (
    assignments,
    process_state,
    rebind_references,
    results,
    variables,
)
from xla_magic.serialization.pickle_buffers import PickleBuffers
from xla_magic.worker import (
    cell,
    process_environment,
    prompts,
    rich_output,
    stacks,
    threads,
    training_checks,
)
from xla_magic.worker.context import Rank

_WRITERS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
_process_wide = threading.Lock()
"""For what two ranks in one process both set."""
_flush_c_streams = ctypes.CDLL(None).fflush


def run(rank: Rank, job: Job) -> None:
    namespace = rank.unpickle_context.namespace
    before: dict[str, Any] = {}
    rank.extras.pop("failure", None)
    try:
        try:
            rank.begin(job)
            rank.channel.send(Reached("loading"))
            extras = _load(rank, job)
            before = dict(namespace)
            if rank.rank_device.rank in job.active:
                _run_and_return(rank, job, extras)
        finally:
            rank.interruptible = False
    except BaseException as error:
        rank.extras["failure"] = error
        rank.progress.stop()
        report_failure(rank, error)
        if job.keep and rank.backend.is_broken():
            os._exit(1)
    prompts.yield_input(rank)
    names = {*before, *namespace} if job.keep and before else ()
    rebound = [name for name in names if before.get(name, before) is not namespace.get(name)]
    rank.channel.send(Idle(rebound))


def debug(rank: Rank) -> None:
    with contextlib.suppress(Exception, KeyboardInterrupt):  # The failure is what gets reported.
        prompts.post_mortem(rank.extras["failure"].__traceback__)
    prompts.yield_input(rank)
    rank.channel.send(Idle([]))


def report_failure(rank: Rank, error: BaseException) -> None:
    moment = time.time()
    chain = stacks.chain_of(error)
    flush_files()
    rank.channel.send(
        Failed(
            rank.cells.raised(chain),
            moment,
            interrupted=rank.interrupted,
            missing_name=_missing_name(error),
            data=results.pack_exceptions(chain, rank.unpickle_context, "failure"),
        )
    )


def _missing_name(error: BaseException) -> str:
    if isinstance(error, NameError):
        return error.name or ""
    if isinstance(error, KeyError) and error.args and error.__traceback__:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return str(error.args[0]) if "globals" in frame.f_code.co_names else ""
    return ""


def flush_files() -> None:
    """A file that the cell wrote and left open should be whole when the cell returns."""
    for candidate in gc.get_objects():  # Only the rank's own: the fork server's are frozen.
        if type(candidate) in _WRITERS:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                candidate.flush()
    _flush_c_streams(None)


def _load(rank: Rank, job: Job) -> dict[str, Any]:
    unpickle_context, rank_device = rank.unpickle_context, rank.rank_device
    with _process_wide:
        process_environment.update(job)
    rank.backend.begin()
    given = (
        rank_device.rank,
        rank_device.local_rank,
        unpickle_context.world_size,
        rank_device.device,
    )
    unpickle_context.namespace.update(zip(GIVEN_NAMES, given, strict=True), __file__=job.path)
    unpickle_context.namespace.setdefault("get_ipython", cell.get_ipython)
    known = set(unpickle_context.definitions.by_token)
    before = dict(unpickle_context.namespace)
    values = dict(variables.unpack(PickleBuffers.mapped(job.buffers), unpickle_context))
    for name, has_same_weights in values.get("<changed in place>", {}).items():
        rebind_references.take_over(
            unpickle_context.namespace, name, before.get(name), has_same_weights
        )
    if "<script>" in values:
        sys.argv[:], unpickle_context.namespace["__file__"] = values["<script>"]
    for token in unpickle_context.definitions.by_token.keys() - known:
        # torch.save(model) finds a class by its name, also if the cell never mentions it.
        definition = unpickle_context.definitions.by_token[token]
        if isinstance(definition, type) and definition.__qualname__.isidentifier():
            unpickle_context.namespace.setdefault(definition.__qualname__, definition)
    for path, (label, text) in values["<sources>"].items():
        rank.cells.add(path, label, text)
    with _process_wide, threads.own_generator(rank):
        process_state.restore(values["<process_state>"])
        if {"torch", "torch seed"} & values["<process_state>"].keys():
            rank.backend.seed()
        process_state.restore_on_device(values["<process_state>"], rank_device.device)
    assignments.restore(values["<assignments>"], unpickle_context.namespace)
    if job.item >= 0:
        name, items = values["<each>"]
        unpickle_context.namespace[name] = items[job.item]
    if job.keep and (edited := process_environment.edited_modules()):
        rank.warn(
            f"{edited[0]} was edited after the kept ranks imported it. To use the new code, call "
            f"importlib.reload({edited[0]}) in the cell, or start afresh with %xla_stop."
        )
    return values


def _run_and_return(rank: Rank, job: Job, values: dict[str, Any]) -> None:
    namespace = rank.unpickle_context.namespace
    is_first = rank.rank_device.rank == job.active[0]
    watch = training_checks.TrainingChecks(rank, values)
    rank.channel.send(Reached("running"))
    rank.progress.start()
    value = None
    try:
        if job.source is None:
            function, arguments = values["<function>"]
            namespace[RETURN_VALUE] = None
            namespace[RETURN_VALUE] = function(rank.rank_device.rank, *arguments)
        else:
            value = cell.execute(rank, job.source)
    except SystemExit as stop:
        if stop.code not in (None, 0) or rank.interrupted:
            raise
    finally:
        prompts.stop_tracing()
        rich_output.show_figures()
        if job.keep:
            process_environment.note_modules()
    rank.backend.sync()
    rank.progress.stop()
    rank.channel.send(Reached("returning"))
    # Under SPMD, reading a sharded tensor is a computation that every host must join.
    packs_all = is_first or rank.backend.plan.spmd
    names = [*job.outs, *job.gathers] if packs_all else job.gathers
    buffers, problems = results.pack(names, rank.unpickle_context, job.run) if names else (None, {})
    shown = rich_output.last_value(value) if packs_all and value is not None else {}
    watch.finish(is_first=is_first)
    for piece in buffers.pieces(CHUNK_BYTES) if buffers else ():
        rank.channel.send(Chunk(bytes(piece)))
    namespace.pop(RETURN_VALUE, None)
    flush_files()
    counts = {**rank.collectives, "default": rank.progress.group_count}
    rank.interruptible = False
    rank.channel.send(Finished(counts, problems, shown))
