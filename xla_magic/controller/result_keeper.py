"""Stores in a run's folder the results that would be costly to lose."""

from __future__ import annotations

import math

from xla_magic import settings
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.spec import RunSpec
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import Notice, ResultsStored
from xla_magic.store import folders
from xla_magic.store.recorder import Recorder

LONG_SECONDS = 60


class ResultKeeper:
    def __init__(self, spec: RunSpec, recorder: Recorder) -> None:
        self._spec, self._recorder, env = spec, recorder, spec.placement.environment.env
        self._is_on = bool(settings.STORE_RESULTS.get(env))
        # A detached run's results have no other place.
        self._room = (not spec.detach and settings.KEEP_GB.get(env) * 2**30) or math.inf

    async def store(self, outcome: Outcome, item: int, attempt: int, seconds: float) -> None:
        active = [status for status in outcome.statuses if status.is_active]
        by_rank = {status.rank: status.results for status in active if status.results}
        is_costly = self._spec.items or self._spec.detach or seconds > LONG_SECONDS
        if not (self._is_on and is_costly and by_rank):
            return
        is_whole = not outcome.cause and not any(
            own.finished and own.finished.problems for own in active
        )
        event = ResultsStored(item, attempt, [own.rank for own in active], list(by_rank), is_whole)
        self._room -= sum(map(len, by_rank.values()))
        try:
            if self._room < 0:
                raise OSError(0, f"they are over {settings.KEEP_GB.name}")
            await in_thread(
                lambda: folders.write_results(self._recorder.run.directory, event, by_rank)
            )
        except OSError as error:
            self._is_on = False  # A list with an item missing would have the others misplaced.
            rest = f" from {self._spec.items[item]} on" if self._spec.items else ""
            lost = "are lost" if self._spec.detach else "will not outlast this kernel"
            text = f"The results{rest} {lost}, since they could not be stored: {error.strerror}."
            self._recorder.emit(Notice(text))
        else:
            self._recorder.emit(event)
