"""Takes a rank through one job: load the variables, run the cell, return the results."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from xla_magic import diagnostics, origins
from xla_magic.backends import process_groups
from xla_magic.diagnostics import suppress
from xla_magic.protocol.hosts import Diagnostics
from xla_magic.protocol.ranks import (
    GIVEN_NAMES,
    RETURN_VALUE,
    Compiling,
    Failed,
    Finished,
    Idle,
    Job,
    Reached,
    RescueEnded,
    Stage,
)
from xla_magic.state import loading, process_state, results
from xla_magic.state.payload import Payload, read_file
from xla_magic.worker import cell, context, returning
from xla_magic.worker.context import RankContext
from xla_magic.worker.coordination.orderly_stop import OrderlyStop
from xla_magic.worker.frontend import prompts, rich_output
from xla_magic.worker.inspection import stacks
from xla_magic.worker.isolation import exits
from xla_magic.worker.isolation.process_environment import ProcessEnvironment


@dataclass
class JobRunner:
    rank: RankContext
    environment: ProcessEnvironment
    own_process: Callable[[], Any]
    """Surrounds a change to what two ranks in one process share."""
    _failure: BaseException | None = None
    _users_modules: list[str] = field(default_factory=list)
    _module_count: int = 0
    """How many modules there were when the user's were last listed."""
    _reporting: threading.Lock = field(default_factory=threading.Lock)
    """Keeps the report of a failure out of the middle of a rescue by another thread."""

    def run(self, job: Job) -> None:
        rank = self.rank
        before: dict[str, Any] = {}
        self._failure = None
        rank.channel.on_rescue = self._rescue_aside
        rank.job = job
        try:
            try:
                rank.allow_interrupt()
                arrived, payload = self._load(job)
                before = dict(rank.namespace)
                if rank.number in job.active:
                    self._return(job, self._run_cell(job, arrived, payload))
            finally:
                rank.is_interruptible = False
        except BaseException as error:
            self._fail(job, error, has_run=bool(before) and rank.number in job.active)
        rebound = _rebound(before, rank.namespace) if job.keep and before else []
        before = arrived = {}  # They would keep the old values' memory on the device.
        released = loading.release_device_memory(rank.unpickle_context) if rebound else []
        self._rest(Idle(rebound, released, self._modules() if job.keep else []))

    def _fail(self, job: Job, error: BaseException, *, has_run: bool) -> None:
        """Report the failure, and only then do what may hang: rescue results, and rest."""
        rank = self.rank
        self._failure = error
        rank.channel.holds_reports = False
        rank.hooks.job_ended(error)
        stop = rank.hooks.find(OrderlyStop)
        is_awaited = has_run and rank.channel.orders.empty()
        wanted = returning.rescuable(rank) if is_awaited else []
        with self._reporting:
            report_failure(rank, error, is_rescuing=bool(wanted) or stop.is_writing)
        stop.finish_writing()
        returning.rescue(rank, wanted)
        rank.channel.send(RescueEnded())
        try:
            if job.keep:
                rank.runtime.come_to_rest(lambda is_on: rank.channel.send(Compiling(is_on)))
            rank.hooks.call("failure_reported")
        except (RuntimeError, ValueError) as problem:
            diagnostics.note_error(problem)
            if job.keep:  # A kept rank whose device has failed is of no more use.
                os._exit(1)

    def _rescue_aside(self) -> None:
        context.local.rank = self.rank
        with self._reporting:
            returning.rescue_aside(self.rank)

    def debug(self) -> None:
        with suppress(Exception, KeyboardInterrupt):  # The failure is what gets reported.
            try:
                self.rank.allow_interrupt()
                prompts.post_mortem(self._failure.__traceback__ if self._failure else None)
            finally:
                self.rank.is_interruptible = False
        self._rest(Idle([]))

    def _modules(self) -> list[str]:
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            self._users_modules = list(origins.users_modules())
        return self._users_modules

    def _rest(self, idle: Idle) -> None:
        self.rank.hooks.find(prompts.Prompts).yield_input()
        send_diagnostics(self.rank)
        self.rank.channel.send(idle)
        self.rank.channel.holds_reports = False

    def _load(self, job: Job) -> tuple[dict[str, Any], Payload]:
        rank = self.rank
        namespace = rank.namespace
        place = rank.rank_device
        rank.cells.running = job.path
        rank.cells.folder = job.environment.cwd
        rank.warned.clear()
        rank.channel.holds_reports = not job.payload
        rank.channel.send(Reached(Stage.LOADING))
        with self.own_process():
            self.environment.update(job)
        rank.hooks.job_started(job)
        rank.runtime.begin()
        given = (place.rank, place.local_rank, rank.plan.world_size, place.device)
        namespace.update(zip(GIVEN_NAMES, given, strict=True), __file__=job.path)
        namespace.setdefault("get_ipython", cell.get_ipython)
        definitions = rank.unpickle_context.definitions.by_token
        known = set(definitions)
        loaded = loading.Loader(rank.unpickle_context).load(read_file(job.payload))
        payload = loaded.payload
        for text in loaded.warnings:
            rank.warn(text)
        if payload.script:
            sys.argv[:], namespace["__file__"] = payload.script
        for definition in (definitions[token] for token in definitions.keys() - known):
            # torch.save(model) finds a class by its name, also if the cell never mentions it.
            is_class = isinstance(definition, type) and definition.__module__ == "__main__"
            if is_class and definition.__qualname__.isidentifier():
                namespace.setdefault(definition.__qualname__, definition)
        for path, source in payload.sources.items():
            rank.cells.add(path, source)
        with self.own_process():
            process_state.restore(payload.process_state)
            if {"torch", "torch seed"} & payload.process_state.keys():
                rank.runtime.seed()
            process_state.restore_on_device(payload.process_state, place.device)
        if job.item >= 0:
            for path, value in zip(payload.item_names, payload.items[job.item], strict=True):
                _assign(namespace, path, value)
        return loaded.variables, payload

    def _run_cell(self, job: Job, arrived: dict[str, Any], payload: Payload) -> object:
        """Run the cell or the function, and give the value of the cell's last expression."""
        rank = self.rank
        value = None
        rank.channel.holds_reports = False
        rank.count_collectives(process_groups.collectives_entered)
        rank.hooks.cell_started(arrived, payload)
        rank.channel.send(Reached(Stage.RUNNING))
        try:
            if job.cell:
                value = cell.execute(rank, job.path, job.cell)
            elif payload.function is not None:
                rank.namespace[RETURN_VALUE] = None
                rank.namespace[RETURN_VALUE] = payload.function(rank.number, *payload.args)
        except BaseException as error:
            if rank.is_child:
                exits.leave_child(error)
            is_early_end = isinstance(error, SystemExit) and error.code in (None, 0)
            if not is_early_end or rank.is_interrupted:
                raise
        finally:
            if rank.is_child:
                exits.leave_child(None)
            rank.hooks.cell_ended()
        rank.runtime.sync()
        return value

    def _return(self, job: Job, value: object) -> None:
        rank = self.rank
        stop = rank.hooks.find(OrderlyStop)
        rank.channel.holds_reports = not (job.results or job.trace or job.verify or stop.is_writing)
        counts = rank.collectives.counts()
        rank.channel.send(Reached(Stage.RETURNING))
        rank.hooks.job_ended(None)
        stop.finish_writing()
        names = returning.asked(rank)
        problems = returning.send_results(rank, names) if names else {}
        is_shown = returning.sends_outs(rank) and value is not None
        shown = rich_output.last_value(rank, value) if is_shown else {}
        sent = [name for name in names if name not in problems]
        numbers = returning.numbers(rank, sent)
        rank.namespace.pop(RETURN_VALUE, None)
        exits.flush_files()
        rank.is_interruptible = False
        rank.channel.send(Finished(counts, problems, shown, sent, numbers))


def _rebound(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Name the variables that the cell has made, replaced or deleted."""
    replaced = [name for name in before.keys() & now.keys() if before[name] is not now[name]]
    return [*replaced, *(before.keys() ^ now.keys())]


def _assign(namespace: dict[str, Any], path: str, value: object) -> None:
    """Set a variable or a part of one, as in --each CFG.lr=..., where CFG may also be a dict."""
    *way, last = path.split(".")
    owner: Any = namespace
    for name in way:
        owner = owner[name] if isinstance(owner, dict) and name in owner else getattr(owner, name)
    if owner is namespace or (isinstance(owner, dict) and last in owner):
        owner[last] = value
    elif is_dataclass(type(owner)):  # It may be frozen.
        object.__setattr__(owner, last, value)
    else:
        setattr(owner, last, value)


def send_diagnostics(rank: RankContext) -> None:
    if lines := diagnostics.take():
        rank.channel.send(Diagnostics(lines))


def report_failure(rank: RankContext, error: BaseException, *, is_rescuing: bool = False) -> None:
    chain = stacks.chain_of(error)
    exits.flush_files()
    rank.channel.send(
        Failed(
            rank.cells.raised(chain),
            interrupted=rank.is_interrupted,
            missing_name=_missing_name(error),
            is_rescuing=is_rescuing,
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
