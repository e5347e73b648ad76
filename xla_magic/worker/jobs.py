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
from xla_magic.protocol.ranks import RETURN_VALUE, Failed, Finished, Job, Reached, Rested
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.serialization import assignments, results, variables
from xla_magic.serialization import process_state as ambient
from xla_magic.serialization import rebind_references as succession
from xla_magic.serialization.pickle_buffers import Parcel
from xla_magic.worker import cell, prompts, rich_output, stacks, threads
from xla_magic.worker import process_environment as surroundings
from xla_magic.worker import training_checks as mistakes
from xla_magic.worker.context import Rank

_WRITERS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
_process_wide = threading.Lock()
"""For what two ranks in one process both set."""
_flush_c_streams = ctypes.CDLL(None).fflush


def run(rank: Rank, job: Job) -> None:
    namespace = rank.arrival.namespace
    before: dict[str, Any] = {}
    rank.extras.pop("failure", None)
    try:
        try:
            rank.begin(job)
            rank.channel.send(Reached("loading"))
            extras = _load(rank, job)
            before = dict(namespace)
            if rank.seat.rank in job.active:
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
    rank.channel.send(Rested(rebound))


def debug(rank: Rank) -> None:
    with contextlib.suppress(Exception, KeyboardInterrupt):  # The failure is what gets reported.
        prompts.post_mortem(rank.extras["failure"].__traceback__)
    prompts.yield_input(rank)
    rank.channel.send(Rested([]))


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
            data=results.pack_exceptions(chain, rank.arrival, "failure"),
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
    arrival, seat = rank.arrival, rank.seat
    with _process_wide:
        surroundings.update(job)
    rank.backend.begin()
    given = seat.rank, seat.local_rank, arrival.world_size, seat.device
    arrival.namespace.update(zip(GIVEN_NAMES, given, strict=True), __file__=job.path)
    arrival.namespace.setdefault("get_ipython", cell.get_ipython)
    known = set(arrival.definitions.by_token)
    before = dict(arrival.namespace)
    values = dict(variables.unpack(Parcel.mapped(job.parcel), arrival))
    for name, has_same_weights in values.get("<changed in place>", {}).items():
        succession.take_over(arrival.namespace, name, before.get(name), has_same_weights)
    if "<script>" in values:
        sys.argv[:], arrival.namespace["__file__"] = values["<script>"]
    for token in arrival.definitions.by_token.keys() - known:
        # torch.save(model) finds a class by its name, also if the cell never mentions it.
        definition = arrival.definitions.by_token[token]
        if isinstance(definition, type) and definition.__qualname__.isidentifier():
            arrival.namespace.setdefault(definition.__qualname__, definition)
    for path, (label, text) in values["<sources>"].items():
        rank.cells.add(path, label, text)
    with _process_wide, threads.own_generator(rank):
        ambient.restore(values["<ambient>"])
        if {"torch", "torch seed"} & values["<ambient>"].keys():
            rank.backend.seed()
        ambient.restore_on_device(values["<ambient>"], seat.device)
    assignments.restore(values["<assignments>"], arrival.namespace)
    if job.item >= 0:
        name, items = values["<each>"]
        arrival.namespace[name] = items[job.item]
    if job.keep and (edited := surroundings.edited_modules()):
        rank.warn(
            f"{edited[0]} was edited after the kept ranks imported it. To use the new code, call "
            f"importlib.reload({edited[0]}) in the cell, or start afresh with %xla_stop."
        )
    return values


def _run_and_return(rank: Rank, job: Job, values: dict[str, Any]) -> None:
    namespace = rank.arrival.namespace
    is_first = rank.seat.rank == job.active[0]
    watch = mistakes.Watch(rank, values)
    rank.channel.send(Reached("running"))
    rank.progress.start()
    value = None
    try:
        if job.source is None:
            function, arguments = values["<function>"]
            namespace[RETURN_VALUE] = None
            namespace[RETURN_VALUE] = function(rank.seat.rank, *arguments)
        else:
            value = cell.execute(rank, job.source)
    except SystemExit as stop:
        if stop.code not in (None, 0) or rank.interrupted:
            raise
    finally:
        prompts.stop_tracing()
        rich_output.show_figures()
        if job.keep:
            surroundings.note_modules()
    rank.backend.sync()
    rank.progress.stop()
    rank.channel.send(Reached("returning"))
    # Under SPMD, reading a sharded tensor is a computation that every host must join.
    packs_all = is_first or rank.backend.plan.spmd
    names = [*job.outs, *job.gathers] if packs_all else job.gathers
    parcel, problems = results.pack(names, rank.arrival, job.run) if names else (None, {})
    shown = rich_output.last_value(value) if packs_all and value is not None else {}
    watch.finish(is_first=is_first)
    for piece in parcel.pieces(CHUNK_BYTES) if parcel else ():
        rank.channel.send(Chunk(bytes(piece)))
    namespace.pop(RETURN_VALUE, None)
    flush_files()
    counts = {**rank.collectives, "default": rank.progress.group_count}
    rank.interruptible = False
    rank.channel.send(Finished(counts, problems, shown))
