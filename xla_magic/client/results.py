"""Loads what the ranks returned, and puts it into the notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins, phrases
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.rank_status import RankStatus
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.events import Cause
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.serialization import results
from xla_magic.serialization.graph import changes, fingerprints, merging, parts, tracking
from xla_magic.serialization.graph.kinds import Kind
from xla_magic.serialization.graph.merging import Match
from xla_magic.serialization.graph.tracking import Graph
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.unpickling import UnpickleContext


class ResultLoader:
    """The controller's Receiver. Only `deliver` changes the notebook."""

    def __init__(self, spec: RunSpec, context: UnpickleContext) -> None:
        self._spec, self._context = spec, context
        self.values: dict[str, Any] = {}
        self.last_expression: dict[str, str] = {}
        """As a MIME bundle."""
        self.exception: BaseException | None = None
        self._copies: dict[int, Any] = {}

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

    def deliver(self, originals: Graph, sync_state: SyncState | None) -> None:
        """Put the results into the notebook. An object that was sent is changed in place."""
        namespace, spec = self._context.namespace, self._spec
        values = {name: own for name, own in self.values.items() if name != RETURN_VALUE}
        loaded, copies, self._copies = set(map(id, values.values())), self._copies, {}
        replacements = _merge(values, copies, originals)
        namespace.update(values)
        self.values |= values
        if replacements:
            world = [namespace, *origins.users_modules().values()]
            merging.substitute(world, replacements, limit=merging.MOST_SEARCHED)
        while self._context.followed:
            self._context.followed.pop().settle(
                lambda held, own: id(held) in loaded or tracking.are_alike(held, own)
            )
        if sync_state:
            gathers = [name for name in spec.gathers if name in values]
            sync_state.returned(spec.outs, gathers, copies.keys() & originals.nodes.keys())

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
        self._copies = first.get(results.IDENTITIES, {})
        values = {name: first[name] for name in self._spec.outs if name in first}
        for name in self._spec.gathers:
            if by_rank and all(name in own for own in by_rank):
                values[name] = [own[name] for own in by_rank]
        return values, problems


def _merge(values: dict[str, Any], copies: Mapping[int, Any], originals: Graph) -> dict[int, Any]:
    """Change the originals in place. Gives the copies that must replace theirs, by its id."""
    matches = []
    for key, copy in copies.items():
        node = originals.nodes.get(key)
        if (
            not node
            or node.kind is Kind.HOLDER
            or isinstance(copy, type | FunctionType | ModuleType)
        ):
            continue
        own = parts.read(copy)
        has_content = node.kind is Kind.DATA or (
            (node.kind is Kind.OPAQUE or own.derived is not None)
            and fingerprints.of_pickle(own.derived or copy)[0]
            != fingerprints.of_pickle(parts.read(node.value).derived or node.value)[0]
        )
        matches.append(Match(node.value, copy, changes.whole(own, has_content=has_content)))
    return merging.merge(matches, [values])
