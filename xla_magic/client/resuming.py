"""--resume: finds the run of --each to go on from, and what its finished items gave."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.protocol.events import ResultsStored
from xla_magic.store import folders
from xla_magic.store.run import Run


@dataclass(frozen=True)
class Earlier:
    run: Run
    values: dict[str, list[Any]]
    stored: tuple[ResultsStored, ...]

    def carry_over(self, directory: Path) -> None:
        with suppress(OSError):  # The disk that refuses this will be reported with the logs.
            folders.carry_over(self.run.directory, directory, self.stored)

    def note(self, source: str) -> str:
        run = self.run
        text = (
            f"Going on after {phrases.count(run.finished_items, 'finished item')} of run {run.id}."
        )
        with suppress(OSError):
            if source and (run.directory / folders.MODULE).read_text() != source:
                return f"{text} The cell has been edited since."
        return text


def find(
    runs: Iterable[Run],
    items: Sequence[str],
    names: Sequence[str],
    *,
    is_named: bool,
    needs_files: bool,
) -> Earlier:
    """Take the first of `runs` that had these items and results, or raise UsageError."""
    run = next((run for run in runs if is_named or _fits(run, items, names)), None)
    if run is None:
        raise UsageError("--resume: no run here had these items and results. Drop --resume.")
    if not _fits(run, items, names):
        raise UsageError(
            f"--resume: run {run.id} had other items or results: "
            f"{phrases.shortened(', '.join([*run.items, *run.outs, *run.gathers]), 200)}."
        )
    if run.ended is None:
        raise UsageError(f"--resume: run {run.id} is still going.")
    count = run.finished_items
    if count >= len(items):
        raise UsageError(
            f"--resume: run {run.id} has finished. %xla_recover {run.id} brings its results."
        )
    events = [run.stored.get(item) for item in range(count)]
    stored = tuple(event for event in events if event and event.is_whole)
    values = {name: list(run.results.get(name, ()))[:count] for name in names if count}
    is_missing = needs_files and names and len(stored) < count
    if is_missing or any(len(column) != count for column in values.values()):
        raise UsageError(
            f"--resume: the results of run {run.id} were not all stored. Drop --resume."
        )
    return Earlier(run, values, stored if len(stored) == count else ())


def _fits(run: Run, items: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the run had these results, and its finished items are the first of these items."""
    done = max(run.finished_items, 1)
    has_same_start = bool(run.items) and run.items[:done] == list(items[:done])
    return has_same_start and [*run.outs, *run.gathers] == list(names)
