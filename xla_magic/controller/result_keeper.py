"""Secures what an attempt has made: it stores and loads the results, and fetches the files."""

import asyncio
import contextlib
import math
from dataclasses import replace

from xla_magic import phrases, settings
from xla_magic.controller.event_loop import Abandoned, now
from xla_magic.controller.hosts import transfers
from xla_magic.controller.outcome import Outcome, with_problems
from xla_magic.controller.resources import RunContext
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import Cause, Notice, ResultsStored, Returned
from xla_magic.store import folders

LONG_SECONDS = 60


class ResultKeeper:
    def __init__(self, context: RunContext) -> None:
        env = context.spec.placement.environment.env
        self._context = context
        self._spec = context.spec
        self._stop = context.stop_request
        self._emit = context.recorder.emit
        self._began = now()
        self._turn = asyncio.Lock()
        self._stores = bool(settings.STORE_RESULTS.get(env))
        self._room = settings.KEEP_GB.get(env) * 2**30
        if self._spec.detach or not self._room:  # A detached run's results have no other place.
            self._room = math.inf

    async def secure(self, outcome: Outcome, item: int, attempt: int) -> Outcome:
        """One attempt at a time has its turn. The user may cut each step short."""
        async with self._turn:
            with contextlib.suppress(Abandoned):
                await self._store(outcome, item, attempt)
            outcome = await self._load(outcome, item)
            if not outcome.cause and outcome.numbers:
                self._emit(Returned(item, outcome.numbers))
            if self._spec.fetch:
                await self._fetch()
        return outcome

    async def _store(self, outcome: Outcome, item: int, attempt: int) -> None:
        """Store the results that are costly to lose, or that must wait to be taken."""
        by_rank = {status.rank: status.results for status in outcome.active if status.results}
        is_whole = not with_problems(outcome, {}).cause
        is_delivered_at_once = is_whole and not (self._spec.background or self._spec.detach)
        is_costly = self._spec.items or now() - self._began > LONG_SECONDS
        if not (self._stores and by_rank) or (is_delivered_at_once and not is_costly):
            return
        ranks = [status.rank for status in outcome.active]
        event = ResultsStored(item, attempt, ranks, list(by_rank), is_whole)
        self._room -= sum(map(len, by_rank.values()))
        try:
            if self._room < 0:
                raise OSError(0, f"they are over {settings.KEEP_GB.name}")
            directory = self._context.recorder.run.directory
            writing = in_thread(lambda: folders.write_results(directory, event, by_rank))
            await self._stop.wait_for(writing, saves_work=True)
            self._emit(event)
        except OSError as error:
            self._stores = False  # A list with an item missing would have the others misplaced.
            rest = f" from {self._spec.items[item]} on" if self._spec.items else ""
            lost = "are lost" if self._spec.detach else "will not outlast this kernel"
            text = f"The results{rest} {lost}, since they could not be stored: {error.strerror}."
            self._emit(Notice(text))

    async def _load(self, outcome: Outcome, item: int) -> Outcome:
        receive = self._context.receiver.receive
        if not any(status.results or status.failed for status in outcome.statuses):
            return receive(outcome, item)  # With nothing to unpickle, it cannot block.
        try:
            loading = in_thread(lambda: receive(outcome, item))
            return await self._stop.wait_for(loading, saves_work=True)
        except Abandoned:
            text = (
                "the run was stopped while its results were loading, so no variable was changed. "
                "They will be in xla_magic.last_run().results once they have loaded."
            )
            return outcome if outcome.cause else replace(outcome, cause=Cause.STOP, report=text)

    async def _fetch(self) -> None:
        hosts = [host for host in self._context.placement.hosts if not host.link.lost]
        fetching = transfers.fetch(hosts, self._spec.placement.notebook.cwd, self._spec.fetch)
        try:
            if not await self._stop.wait_for(fetching, saves_work=True):
                self._emit(Notice(f"--fetch: no host has {phrases.listed(self._spec.fetch)}."))
        except Abandoned:
            self._emit(Notice("--fetch was interrupted. %xla_fetch can still bring the files."))
        except OSError as error:
            self._emit(Notice(f"--fetch failed. {error}"))
