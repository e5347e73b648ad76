"""--resume: finds the run of --each to go on from, and what its finished items gave.

Items are matched by value, wherever they stand in the list. A field that all items share is a
setting, like a variable of the notebook: if it has changed, the items still match, with a warning.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xla_magic import phrases
from xla_magic.client import description, known_runs
from xla_magic.client.description import identity, varying_fields
from xla_magic.controller.spec import EarlierEvent, RunSpec
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.options.value_types import Each
from xla_magic.protocol import events
from xla_magic.protocol.events import Notice, Pulse, ResultsStored
from xla_magic.store import folders
from xla_magic.store.provenance import Differences, Fields
from xla_magic.store.run import Attempt, Run

_MIXED = (
    "--resume mixes two experiments. Changed since the finished items ran: {}. "
    "To run all items with the new values, drop --resume."
)


@dataclass(frozen=True)
class Earlier:
    """The run to go on from. `places` maps each finished item to its index in that run."""

    run: Run
    places: dict[int, int]
    values: dict[str, list[Any]]
    stored: tuple[ResultsStored, ...]

    def carry_over(self, directory: Path) -> None:
        with suppress(OSError):  # The disk that refuses this will be reported with the logs.
            for event in self.stored:
                folders.carry_over(self.run.directory, self.places[event.item], directory, event)
        for item, attempt in self._attempts().items():
            folder = directory / folders.attempt_folder(item, attempt.number)
            for rank in attempt.active:
                with suppress(OSError):
                    folders.copy(rank.log, folder / rank.log.name)

    def resumed(self, spec: RunSpec) -> RunSpec:
        """Leave the finished items out of the run, and warn of what has changed since they ran."""
        run = self.run
        attempts = self._attempts()
        known = {run.id: run.about.inputs, **run.about.earlier_inputs}
        origins = {attempt.earlier_run or run.id for attempt in attempts.values()}
        inputs = {origin: known.get(origin, {}) for origin in sorted(origins)}
        about = replace(spec.about, item_fields=[*spec.about.item_fields], earlier_inputs=inputs)
        differences = Differences()
        for before in inputs.values():
            differences.add(before, about.inputs, results={*spec.outs, *spec.gathers})
        if run.about.item_fields:
            for item, place in self.places.items():
                differences.add(run.about.item_fields[place], about.item_fields[item])
                about.item_fields[item] = run.about.item_fields[place]
        note = f"Going on after {phrases.count(len(self.places), 'finished item')} of run {run.id}."
        notices = [Notice(f"{note} {differences.caveat}", "note"), *spec.warnings]
        if differences.changed:
            notices.append(Notice(_MIXED.format(differences.changes)))
        return replace(
            spec,
            earlier_items=tuple(self.places),
            earlier_events=tuple(self._events()),
            warnings=tuple(notices),
            about=about,
        )

    def _attempts(self) -> dict[int, Attempt]:
        """Give each finished item's last attempt. Earlier releases copied none when resuming."""
        latest = {attempt.item: attempt for attempt in self.run.attempts}
        return {item: latest[place] for item, place in self.places.items() if place in latest}

    def _events(self) -> Iterator[EarlierEvent]:
        """Record the finished items anew: their results, and the attempts that gave them."""
        yield from map(EarlierEvent, self.stored)
        restored = self.run.restored()
        for item, attempt in self._attempts().items():
            folder = folders.attempt_folder(item, attempt.number)
            numbers = [rank.number for rank in attempt.ranks]
            origin = attempt.earlier_run or self.run.id
            began = events.AttemptBegan(item, attempt.number, folder, numbers, origin)
            yield EarlierEvent(began, moment=attempt.started)
            for rank in attempt.ranks:
                pulse = Pulse(rank.pulse.bars, rank.pulse.health, restored=restored[attempt.item])
                yield EarlierEvent(rank.points.as_logged(), rank.number)
                yield EarlierEvent(pulse, rank.number)
                done = events.RankChanged(events.RankState.DONE)
                yield EarlierEvent(done, rank.number, log=str(rank.log))
            if returned := self.run.returned.get(attempt.item):
                yield EarlierEvent(events.Returned(item, returned))
            ended = events.AttemptEnded(events.RunState.SUCCEEDED)
            yield EarlierEvent(ended, moment=attempt.ended or attempt.started)


def find(runs: Iterable[Run], each: Each, names: Sequence[str], *, needs_files: bool) -> Earlier:
    """Take the first of `runs` that had these items, or else the first that had some of them."""
    items = description.item_fields(each)
    alike = (run for run in runs if [*run.outs, *run.gathers] == list(names))
    matches = [(run, places) for run in alike if (places := _match(run, each, items))]
    if not matches:
        raise UsageError("--resume: no such run had these items and results. Drop --resume.")
    run, places = max(matches, key=lambda pair: len(pair[1]) == len(pair[0].items) == len(items))
    if run.ended is None:
        raise UsageError(f"--resume: run {run.id} is still going.")
    loader = known_runs.handle_of(run).unchanged_loader()
    on_disk = run.stored_items
    usable = run.finished_items
    if names:  # An item whose results are gone runs again.
        usable &= on_disk if needs_files else loader.finished_items
    places = {item: place for item, place in places.items() if place in usable}
    if len(places) == len(items):
        raise UsageError(
            f"--resume: run {run.id} has finished these items. "
            f"%xla_recover {run.id} brings its results."
        )
    stored = (
        replace(run.stored[old][-1], item=new) for new, old in places.items() if old in on_disk
    )
    return Earlier(run, places, loader.values, tuple(stored))


def _match(run: Run, each: Each, items: list[Fields]) -> dict[int, int]:
    """Give the index in `run` of each of these items that it had too."""
    old_keys: Sequence[object] = run.items  # Earlier releases stored only the labels.
    new_keys: Sequence[object] = description.item_labels(each.names, each.rows)
    if run.about.item_fields:
        varying = {*each.names, *varying_fields(run.about.item_fields), *varying_fields(items)}
        old_keys = [_key(fields, varying) for fields in run.about.item_fields]
        new_keys = [_key(fields, varying) for fields in items]
    places = collections.defaultdict(list)
    for place, key in enumerate(old_keys):
        places[key].append(place)
    return {item: places[key].pop(0) for item, key in enumerate(new_keys) if places[key]}


def _key(item: Fields, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(identity(item, name) for name in names)
