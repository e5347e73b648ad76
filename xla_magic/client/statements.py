"""Follows the notebook's running statements, and records their writes at the right moments."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from xla_magic.serialization.resets import reader
from xla_magic.serialization.resets.effects import Reading
from xla_magic.serialization.sync_state import SyncState


@dataclass(eq=False)
class Running:
    source: ast.stmt | FunctionType
    code: CodeType
    reading: Reading | None = None
    launches: int = 0
    """How many runs it has started so far."""
    has_failed: bool = False


class Statements:
    """`kept` gives the state of the kept ranks. With no such ranks, nothing is read.

    A statement may itself start runs, as a loop around `spawn()` does. Each run then gets the
    writes that come before it.
    """

    def __init__(self, kept: Callable[[], SyncState | None]) -> None:
        self._kept = kept
        self._running: list[Running] = []

    @contextlib.contextmanager
    def running(self, source: ast.stmt | FunctionType, code: CodeType) -> Iterator[Running]:
        statement = Running(source, code)
        if state := self._kept():
            statement.reading = reader.read(source, code, state.namespace, state.is_tracked)
        self._running.append(statement)
        try:
            yield statement
        except BaseException:
            statement.has_failed = True
            raise
        finally:
            self._running.remove(statement)
            if statement.reading:
                is_in_step = statement.launches == len(statement.reading.stretches) - 1
                self._record(statement, is_in_step=is_in_step)

    def launching(self) -> None:
        """Call this before a run takes its look at the notebook."""
        for statement in self._running:
            if not statement.reading and (state := self._kept()):
                # The statement has started the kept ranks itself, and is now halfway through.
                statement.reading = reader.read(
                    statement.source, statement.code, state.namespace, state.is_tracked
                )
                statement.reading.has_unsure_launch = True
            if statement.reading:
                is_in_step = statement.launches < len(statement.reading.stretches) - 1
                self._record(statement, is_in_step=is_in_step)
            statement.launches += 1

    def _record(self, statement: Running, *, is_in_step: bool) -> None:
        """If it is not known how far the statement has come, all its writes are doubts."""
        state, reading = self._kept(), statement.reading
        if not (state and reading):
            return
        state.writes.mentioned |= reading.mentioned
        is_placed = is_in_step and not reading.has_unsure_launch
        stretches = [reading.stretches[statement.launches]] if is_placed else reading.stretches
        for stretch in stretches:
            for write in stretch:
                if write.owner and write.owner not in state.record.graph.nodes:
                    continue
                is_sure = write.is_sure and is_placed and not statement.has_failed
                state.writes.note(write._replace(is_sure=is_sure))
