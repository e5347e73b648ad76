"""Drives a run's attempts, item by item and retry by retry, on a thread of the run's own."""

from __future__ import annotations

import contextlib
import re
import time
import traceback
from dataclasses import dataclass, field
from typing import Any

from xla_magic import phrases, settings, system
from xla_magic.client import kept, prepare, results
from xla_magic.client.kept import KeptRanks
from xla_magic.client.prepare import Program
from xla_magic.controller import advice, event_loop, placement, prewarm, report
from xla_magic.controller.hosts import transfers
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue
from xla_magic.controller.supervisor import Outcome, StopRequest, Supervisor
from xla_magic.controller.worker_group import WorkerGroup
from xla_magic.errors import UsageError
from xla_magic.options import Options
from xla_magic.protocol.events import AttemptBegan, AttemptEnded, Notice, RankChanged, RunEnded
from xla_magic.protocol.hosts import STORE_PORTS
from xla_magic.protocol.ranks import RETURN_VALUE, Job
from xla_magic.serialization import process_state
from xla_magic.serialization.results import unpack_exception
from xla_magic.serialization.sources import Source
from xla_magic.serialization.unpickling import Definitions, UnpickleContext
from xla_magic.serialization.variables import PackedVariables
from xla_magic.store import history, recorder

_BUSY_PAUSE_SECONDS = 1.5


@dataclass
class RunController:
    work: Program
    options: Options
    site: Placement
    packed: PackedVariables
    payload: system.SharedFile
    recorder: recorder.Recorder
    prompts: PromptQueue
    kept: KeptRanks | None
    cwd: str
    results: dict[str, Any] = field(default_factory=dict)
    value: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    cause: BaseException | None = None

    def __post_init__(self) -> None:
        self._stop_request = StopRequest()
        self._group: WorkerGroup | None = None
        self._held = contextlib.ExitStack()
        self._gathers = [*self.options.gather, *([RETURN_VALUE] if self.work.call else [])]
        self._active = list(self.options.ranks or range(self.site.layout.first.world_size))
        self._path = str(self.recorder.run.directory / recorder.MODULE)
        definitions = self.kept.sync_state.definitions if self.kept else Definitions()
        self._new_tokens = self.packed.definitions.keys() - definitions.by_token.keys()
        for token, definition in self.packed.definitions.items():
            definitions.add(token, definition)
        self._notebook = UnpickleContext(self.work.namespace, definitions)
        if self.kept:
            sync_state = self.kept.sync_state
            sync_state.settle(self.packed.sizes, self.packed.definitions.values())
            sync_state.settle_process_state(process_state.capture())
            sync_state.sent |= self.packed.sizes.keys()
            sync_state.watched |= self.packed.helper_reads | self.work.names.deferred
            self.kept.env |= self.options.env
            kept.current = self.kept

    def stop(self) -> None:
        self._stop_request.is_urgent, self._stop_request.stop = self._stop_request.stop, True
        if group := self._group:  # A group that comes later sees the stop_request by itself.
            event_loop.call(group.wake)

    def run(self) -> None:
        if self.work.cell:
            self.recorder.write(recorder.MODULE, self.work.cell.source)
        try:
            outcome = self._run_items()
        except transfers.TransferFailed as error:
            outcome = Outcome("failed", [], str(error))
        except Exception:  # Our own fault must not leave ranks, or a waiting cell, behind.
            text = f"xla_magic itself failed. Please report this:\n{traceback.format_exc()}"
            outcome = Outcome("failed", [], text)
            if self._group:
                event_loop.call(self._group.close)
        self._close(outcome)

    def _run_items(self) -> Outcome:
        self._carry()
        each = self.options.each
        for item in range(len(each.items)) if each else [-1]:
            outcome = self._run_with_retries(item)
            if outcome.state != "succeeded":
                if each:
                    label = self.recorder.run.items[item]
                    outcome.report = f"{label}: {outcome.report}"
                break
        return outcome

    def _carry(self) -> None:
        hosts, modules = self.site.hosts, self.packed.modules
        if self.site.is_local:
            folders, self._payloads = [""] * len(hosts), [self.payload.path] * len(hosts)
        else:
            files = transfers.local_modules(modules)
            folders = event_loop.wait(transfers.carry_modules(hosts, files))
            self._payloads = event_loop.wait(transfers.hold(hosts, self.payload.path, self._held))
        preloads = prepare.modules_to_preload(self.work, self.packed)
        self._starts = self.site.starts(preloads, folders)

    def _run_with_retries(self, item: int) -> Outcome:
        for number in range(1, self.options.retries + 2):
            parts = [f"item-{item}"] * (item >= 0) + [f"attempt-{number}"] * (number > 1)
            self.recorder.emit(AttemptBegan(item, number, "/".join(parts), self._active))
            if self.options.put:
                event_loop.wait(transfers.put(self.site.hosts, self.cwd, self.options.put))
            outcome = self._attempt_when_free(item, number)
            is_retriable = outcome.state == "failed" and not self._stop_request.stop
            self._harvest(outcome)
            self._fetch()
            self.recorder.emit(AttemptEnded(outcome.state))
            if not is_retriable or number > self.options.retries or not self._reconnect():
                break
            first_line = outcome.report.partition("\n")[0]
            self.recorder.emit(Notice(f"Attempt {number} failed: {first_line}", "note"))
            self.recorder.write(recorder.REPORT, f"Attempt {number}: {outcome.report}\n\n")
        return outcome

    def _reconnect(self) -> bool:
        """Before a retry: a lost host may be back. Says whether all of them are."""
        if not any(host.link.lost for host in self.site.hosts):
            return True
        try:
            self.site = event_loop.wait(placement.prepare(self.options, self.options.env, ""))
        except UsageError as error:
            self.recorder.emit(Notice(f"No retry is possible. {error}"))
            return False
        self._carry()
        return True

    def _attempt_when_free(self, item: int, number: int) -> Outcome:
        """Chips can stay busy for a while after a kill, with no owner to be seen."""
        patience = settings.BUSY_SECONDS.get()
        deadline = time.monotonic() + patience
        while True:
            outcome = event_loop.wait(self._attempt(item, number))
            opening = [one for one in outcome.causes if one.stage == "opening"]
            is_busy = any(re.search(advice.BUSY, report.text_of(one)) for one in opening)
            if not is_busy or time.monotonic() > deadline or self._stop_request.stop:
                return outcome
            for rank in self._active:
                self.recorder.emit(RankChanged("starting"), rank)
            text = (
                f"The TPU is busy, with no owner in sight. Trying again for up to {patience:g} s."
            )
            self.recorder.emit(Notice(text, "note"))
            time.sleep(_BUSY_PAUSE_SECONDS)

    async def _attempt(self, item: int, number: int) -> Outcome:
        work, options, hosts = self.work, self.options, self.site.hosts
        group = self.kept.group if self.kept else None
        group = self._group = group or await prewarm.group_for(
            [h.link for h in hosts], self._starts
        )
        if self.kept:
            self.kept.group = group
        group.sources |= self.packed.sources
        if work.cell:
            group.sources[self._path] = Source(work.label, work.cell.source)
        jobs = [
            Job(
                run=self.recorder.run.id,
                path=self._path,
                label=work.label,
                source=work.cell.source if work.cell else None,
                flags=work.cell.flags if work.cell else 0,
                buffers=buffers,
                environment=start.warm.environment,
                outs=list(options.out),
                gathers=self._gathers,
                active=self._active,
                keep=options.keep,
                attempt=number,
                item=item,
                generation=0,
                master="",
            )
            for start, buffers in zip(self._starts, self._payloads, strict=True)
        ]
        turn = len(self.recorder.run.attempts) % STORE_PORTS
        return await Supervisor(
            group,
            jobs,
            [host.facts.ports[-1 - turn] for host in hosts],
            options,
            self.recorder.emit,
            self.prompts,
            self._stop_request,
            lambda name: prepare.about_name(work, options, self.packed, name),
        ).run()

    def _harvest(self, outcome: Outcome) -> None:
        loaded_results = results.gather(
            outcome.statuses, self.options.out, self._gathers, self._notebook
        )
        if loaded_results.problem and outcome.state == "succeeded":
            outcome.state, outcome.rank, outcome.report = (
                "failed",
                loaded_results.rank,
                loaded_results.problem,
            )
        self.value = loaded_results.value
        if not self.options.each:
            self.results = loaded_results.values
        elif outcome.state == "succeeded":
            for name, value in loaded_results.values.items():
                self.results.setdefault(name, []).append(value)

    def _fetch(self) -> None:
        if self.options.fetch:
            hosts = [host for host in self.site.hosts if not host.link.lost]
            try:
                found = event_loop.wait(transfers.fetch(hosts, self.cwd, self.options.fetch))
                text = (
                    "" if found else f"--fetch: no host has {phrases.listed(self.options.fetch)}."
                )
            except (transfers.TransferFailed, OSError) as error:
                text = f"--fetch failed. {error}"
            if text:
                self.recorder.emit(Notice(text))

    def _close(self, outcome: Outcome) -> None:
        run, footer = self.recorder.run, []
        if self.kept:
            footer += self._update_kept(self.kept, outcome)
        self.rank = outcome.rank
        if outcome.causes and (failed := outcome.causes[0].failed):
            explicit = [link.caused_next for link in failed.chain]
            self.cause = unpack_exception(failed.data, explicit, self._notebook)
        if outcome.state != "succeeded":
            if names := [f"`{name}`" for name in self.results]:
                footer.append(f"xla_magic.last_run().results still has {phrases.listed(names)}.")
            rank = "" if outcome.rank is None else f" --rank {outcome.rank}"
            footer.append(f"Logs: %xla_logs{rank}, or {phrases.nearby(str(run.directory))}")
            whole = report.in_full(outcome.causes) or outcome.report
            self.recorder.write(recorder.REPORT, f"{whole}\n")
            outcome.report = "\n".join([outcome.report, *footer])
        elif footer:
            self.recorder.emit(Notice(footer[0]))
        self.recorder.emit(RunEnded(outcome.state, outcome.report))
        self.recorder.close()
        self.payload.close()
        group, self._group = self._group, None
        event_loop.call(lambda: self._tidy(group))

    def _tidy(self, group: WorkerGroup | None) -> None:
        self._held.close()
        if group and not self.kept:
            prewarm.prepare_like(group)
        history.prune_soon(self.cwd)

    def _update_kept(self, held: KeptRanks, outcome: Outcome) -> list[str]:
        was_never_sent = not outcome.statuses and held.group and held.group.is_whole
        if not (outcome.is_kept or was_never_sent):
            had_state = held.group is not None and held.group.master
            kept.free()
            return [kept.GONE] if had_state else []
        sync_state = held.sync_state
        if was_never_sent or any(one.stage == "loading" and one.failed for one in outcome.statuses):
            sync_state.unsettle(self.packed.sizes, self._new_tokens)
        sync_state.settle({name for one in outcome.statuses for name in one.rebound or ()})
        sync_state.settle_process_state(process_state.capture())
        return (
            [] if outcome.state == "succeeded" else ["The kept ranks still have their variables."]
        )
