"""Loads what the ranks returned, and puts it into the notebook.

Results take two steps, so that a failed run changes no variable. `receive` unpickles each
attempt's results as it ends. `deliver` later sets the notebook's variables, on the cell's thread.
With `--out model`, the notebook's model is the "original" and the unpickled one is its "copy".
The copy's state is merged into the original, so an optimizer that refers to it stays right.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from xla_magic import phrases
from xla_magic.controller.outcome import Outcome, with_problems
from xla_magic.errors import UsageError
from xla_magic.protocol.events import Cause
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.state import results
from xla_magic.state.digests import are_alike
from xla_magic.state.edits import editing
from xla_magic.state.edits.graph import Graph
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.store import folders
from xla_magic.store.run import Run

_Problems = dict[str, list[int]]
"""For each error in loading a result, this has the ranks whose results it hit."""
_MOST_KEPT_BYTES = 64 << 20
_MOST_WATCHED_OBJECTS = 20_000


class ResultLoader:
    """The controller's Receiver. Only `deliver` changes the notebook."""

    def __init__(
        self,
        outs: Sequence[str],
        gathers: Sequence[str],
        context: UnpickleContext,
        *,
        has_items: bool,
    ) -> None:
        self._outs = outs
        self._gathers = gathers
        self._has_items = has_items
        self._context = context
        self.namespace = context.namespace
        context.uses_up_buffers = True
        self.values: dict[str, Any] = {}
        """With --each, these are lists that end at the last finished item, with None in gaps."""
        self.last_expression: dict[str, str] = {}
        self.exception: BaseException | None = None
        self.merged: set[int] = set()
        """The ids of the objects that were changed in place."""
        self._copies: dict[int, Any] = {}
        self._unfinished: dict[int, dict[str, Any]] = {}
        self._with_gaps: dict[str, Any] = {}
        self.finished_items: set[int] = set()
        self.problems: list[str] = []
        """Why each result that is left out could not be loaded."""
        self._failed_item = -1
        self._pickles: list[tuple[dict[int, bytes], int, bool]] = []
        """Copies of what has arrived, each with its item and whether that is whole."""
        self._received_bytes = 0
        self._delivered: dict[str, Graph] = {}
        """The state of each value when it was put into the notebook."""

    @classmethod
    def of_stored(
        cls, run: Run, context: UnpickleContext, *, in_part: bool = False
    ) -> ResultLoader:
        """Load the results in a run's folder. Raise UsageError if that is unsafe, or fails.

        With `in_part`, raise only if nothing at all can be loaded.
        """
        loader = cls(run.outs, run.gathers, context, has_items=bool(run.items))
        for event in itertools.chain(*run.stored.values()):
            item = f"{run.items[event.item]}: " if run.items else ""
            try:
                pickles = folders.read_results(run.directory, event)
            except UsageError as error:
                loader.problems.append(f"{item}{error}")
                continue
            values, problems = loader._load(dict.fromkeys(event.ranks, bytearray()) | pickles)
            for text, ranks in problems.items():
                loader.problems.append(f"{item}{phrases.ranks(ranks)}: {text}")
            loader.take(values, event.item, is_whole=event.is_whole)
        if loader.problems and not (in_part and loader.names):
            raise UsageError(f"Run {run.id}: {loader.problems[0]}")
        return loader

    @property
    def names(self) -> list[str]:
        return list(self.recoverable)

    @property
    def recoverable(self) -> dict[str, Any]:
        """All that %xla_recover brings, including what the first unfinished item had set."""
        first = self._unfinished.get(min(self._unfinished, default=0), {})
        unfinished = {f"{name}_unfinished": value for name, value in first.items()}
        return self.values | self._with_gaps | unfinished

    def receive(self, outcome: Outcome, item: int) -> Outcome:
        active = outcome.active
        self._received_bytes += sum(len(status.results) for status in active)
        pickles = {}
        if self._has_all_pickles:  # Loading them uses them up.
            pickles = {status.rank: bytes(status.results) for status in active}
        values, problems = self._load({status.rank: status.results for status in active})
        for status in active:
            status.results = bytearray()
        outcome = with_problems(outcome, problems)
        if not self._has_items:
            self.problems = [f"{phrases.ranks(ranks)}: {text}" for text, ranks in problems.items()]
        if outcome.cause is Cause.RESULTS and not self._has_items:  # Only %xla_recover gives these.
            for name in values.keys() & self._gathers:
                if not all(name in status.result_names for status in active):
                    self._with_gaps[name] = values.pop(name)
        self.take(values, item, is_whole=not outcome.cause)
        self._pickles.append((pickles, item, not outcome.cause))
        if item >= max(self.finished_items, default=item):
            self.last_expression = outcome.last_expression
        self._note_exception(outcome, item)
        return outcome

    def _note_exception(self, outcome: Outcome, item: int) -> None:
        """Keep the exception of the first item that failed, unless its retry succeeds."""
        if self.exception is not None and item > self._failed_item:
            return
        if item == self._failed_item:
            self.exception = None
        failed = outcome.culprits[0].failed if outcome.culprits else None
        if failed:
            self._failed_item = item
            explicit = [error.caused_next for error in failed.chain]
            self.exception = results.unpack_exception(failed.data, explicit, self._context)

    def deliver(
        self, originals: Graph, withheld: Sequence[str] = (), *, with_unfinished: bool = False
    ) -> dict[str, Any]:
        """Put the results into the notebook. An object that was sent is changed in place."""
        values = dict(self.recoverable if with_unfinished else self.values)
        for name in (RETURN_VALUE, *withheld):
            values.pop(name, None)
        loaded = set(map(id, values.values()))
        copies = self._copies
        self._copies = {}
        replacements = results.merge(values, copies, originals)
        self.namespace.update(values)
        self.values |= {name: values[name] for name in values.keys() & self.values.keys()}
        for text in editing.replace_everywhere(replacements, [self.namespace]):
            print(f"Warning: {text}", file=sys.stderr)
        while self._context.followed:
            self._context.followed.pop().settle(
                lambda held, other: id(held) in loaded or are_alike(held, other)
            )
        self.merged = copies.keys() & originals.nodes.keys()
        for name, value in values.items():
            self._delivered[name] = Graph(is_passive=True)
            self._delivered[name].add([value], _MOST_WATCHED_OBJECTS)
        return values

    def clear(self) -> None:
        for held in (self.values, self._unfinished, self._with_gaps, self._delivered):
            held.clear()
        self._copies = {}
        self._pickles = []

    def undo_changes(self, run: Run) -> list[str]:
        """Load the results again if the notebook may have changed one since it was delivered.

        If neither memory nor the folder has a copy, say of each such result what is known.
        """
        doubts = []
        for name, graph in self._delivered.items():
            if graph.changes():
                doubts.append(f"`{name}` has been changed in the notebook")
            elif graph.is_cut_short:
                doubts.append(f"`{name}` has too many parts to tell whether it has been changed")
        if not doubts:
            return []
        if self._pickles and self._has_all_pickles and not run.earlier_items:
            again = ResultLoader(
                self._outs, self._gathers, self._context, has_items=self._has_items
            )
            for pickles, item, is_whole in self._pickles:
                values, _ = again._load({rank: bytearray(data) for rank, data in pickles.items()})
                again.take(values, item, is_whole=is_whole)
        elif run.stored and run.stored_items >= run.finished_items:
            try:
                again = ResultLoader.of_stored(run, self._context, in_part=bool(self.problems))
            except UsageError:  # The folder has been deleted or damaged since.
                return doubts
        else:
            return doubts
        self.values = again.values
        self._unfinished = again._unfinished
        self._delivered = {}
        return []

    @property
    def _has_all_pickles(self) -> bool:
        return self._received_bytes <= _MOST_KEPT_BYTES

    def take(self, values: dict[str, Any], item: int, *, is_whole: bool) -> None:
        """Add an attempt's results. A retry that fails early wipes out no earlier result."""
        if not self._has_items:
            self.values = values if is_whole else self.values | values
        elif is_whole:
            self._unfinished.pop(item, None)
            self.finished_items.add(item)
            for name, value in values.items():
                column = self.values.setdefault(name, [])
                column += [None] * (item + 1 - len(column))
                column[item] = value
        elif values:
            self._unfinished.setdefault(item, {}).update(values)

    def _load(self, pickles: Mapping[int, bytearray]) -> tuple[dict[str, Any], _Problems]:
        """Unpickle each rank's results. A gathered list has None for a rank that lacks the name."""
        by_rank: list[dict[str, Any]] = []
        problems: _Problems = {}
        for rank, data in pickles.items():
            variables, failures = results.unpack(data, self._context) if data else ({}, {})
            for text in failures.values():
                problems.setdefault(text, []).append(rank)
            by_rank.append(variables)
        first = by_rank[0] if by_rank else {}
        self._copies = first.get(results.IDENTITIES, {})
        values = {name: first[name] for name in self._outs if name in first}
        for name in self._gathers:
            if any(name in variables for variables in by_rank):
                values[name] = [variables.get(name) for variables in by_rank]
        return values, problems
