"""Loads what the ranks returned, and puts it into the notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xla_magic import phrases
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.rank_status import RankStatus
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.events import Cause
from xla_magic.serialization import rebind_references, results
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.unpickling import UnpickleContext


class ResultLoader:
    """The controller's Receiver. It changes nothing in the notebook."""

    def __init__(self, spec: RunSpec, context: UnpickleContext) -> None:
        self._spec, self._context = spec, context
        self.values: dict[str, Any] = {}
        self.last_expression: dict[str, str] = {}
        """As a MIME bundle."""
        self.exception: BaseException | None = None

    @property
    def names(self) -> list[str]:
        return list(self.values)

    def receive(self, outcome: Outcome) -> Outcome:
        active = [status for status in outcome.statuses if status.is_active]
        values, problems = self._load(active)
        if problems and not outcome.cause:
            lines = [f"  {phrases.ranks(ranks)}: {text}" for text, ranks in problems.items()]
            heading = "the cell ran, but not every result came back, so no variable was changed."
            report, rank = "\n".join([heading, *lines[:10]]), next(iter(problems.values()))[0]
            outcome = replace(outcome, cause=Cause.RESULTS, report=report, rank=rank)
        if not self._spec.items:
            self.values = values
        elif not outcome.cause:
            for name, value in values.items():
                self.values.setdefault(name, []).append(value)
        self.last_expression = active[0].finished.value if active and active[0].finished else {}
        self.exception = None
        if outcome.culprits and (failed := outcome.culprits[0].failed):
            explicit = [link.caused_next for link in failed.chain]
            self.exception = results.unpack_exception(failed.data, explicit, self._context)
        return outcome

    def _load(self, active: Sequence[RankStatus]) -> tuple[dict[str, Any], dict[str, list[int]]]:
        """The values by name, and the ranks that have each problem."""
        by_rank: list[dict[str, Any]] = []
        problems: dict[str, list[int]] = {}
        for status in active:
            data, status.results = status.results, bytearray()
            own, failures = (
                results.unpack(data, self._context) if data and status.finished else ({}, {})
            )
            unsent = status.finished.problems if status.finished else {}
            for text in (*unsent.values(), *failures.values()):
                problems.setdefault(text, []).append(status.rank)
            by_rank.append(own)
        first = by_rank[0] if by_rank else {}
        values = {name: first[name] for name in self._spec.outs if name in first}
        for name in self._spec.gathers:
            if by_rank and all(name in own for own in by_rank):
                values[name] = [own[name] for own in by_rank]
        return values, problems


def deliver(
    namespace: dict[str, Any],
    values: Mapping[str, Any],
    originals: Mapping[str, Any],
    sync_state: SyncState | None,
) -> None:
    """`originals` are the variables that were sent and are now replaced by what came back."""
    known: dict[int, Any] = {}
    for name, original in originals.items():
        known |= rebind_references.successors(original, values[name])
    # To kept ranks, being pointed at a result is no change of the notebook's.
    trainers = sync_state.trainers - {*values} if sync_state and known else ()
    unchanged = [name for name in trainers if sync_state and sync_state.is_unchanged(name)]
    namespace.update(values)
    rebind_references.hand_over(namespace, known)
    if sync_state:
        sync_state.settle(sync_state.snapshot([*values, *unchanged]))
