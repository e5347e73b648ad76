"""Stores in a run's folder the results that are costly to lose, or that must wait to be taken."""

import math

from xla_magic import settings
from xla_magic.controller.outcome import Outcome, with_problems
from xla_magic.controller.spec import RunSpec
from xla_magic.machine.blocking import in_thread
from xla_magic.protocol.events import Notice, ResultsStored
from xla_magic.store import folders
from xla_magic.store.recorder import Recorder

LONG_SECONDS = 60


class ResultKeeper:
    def __init__(self, spec: RunSpec, recorder: Recorder) -> None:
        env = spec.placement.environment.env
        self._spec = spec
        self._recorder = recorder
        self._is_on = bool(settings.STORE_RESULTS.get(env))
        self._room = settings.KEEP_GB.get(env) * 2**30
        if spec.detach or not self._room:  # A detached run's results have no other place.
            self._room = math.inf

    async def store(self, outcome: Outcome, item: int, attempt: int, seconds: float) -> None:
        active = outcome.active
        by_rank = {status.rank: status.results for status in active if status.results}
        is_whole = not with_problems(outcome, {}).cause
        is_delivered_at_once = is_whole and not (self._spec.background or self._spec.detach)
        is_costly = self._spec.items or seconds > LONG_SECONDS
        if not (self._is_on and by_rank) or (is_delivered_at_once and not is_costly):
            return
        ranks = [status.rank for status in active]
        event = ResultsStored(item, attempt, ranks, list(by_rank), is_whole)
        self._room -= sum(map(len, by_rank.values()))
        try:
            if self._room < 0:
                raise OSError(0, f"they are over {settings.KEEP_GB.name}")
            directory = self._recorder.run.directory
            await in_thread(lambda: folders.write_results(directory, event, by_rank))
        except OSError as error:
            self._is_on = False  # A list with an item missing would have the others misplaced.
            rest = f" from {self._spec.items[item]} on" if self._spec.items else ""
            lost = "are lost" if self._spec.detach else "will not outlast this kernel"
            text = f"The results{rest} {lost}, since they could not be stored: {error.strerror}."
            self._recorder.emit(Notice(text))
        else:
            self._recorder.emit(event)
