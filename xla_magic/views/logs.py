"""The end of some ranks' logs, merged and within a budget, as HTML or as text.

Each line has its number in its log, by which keeper.js holds a reader's place.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.store import folders
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import Line, plain_lines
from xla_magic.views import markup, readings
from xla_magic.views.markup import escape, span

_MERGED_BYTES = 50_000
_MERGED_LINES = 600
_SECONDS_ALIKE = 2.0
"""Equal lines that lie further apart are two events."""
_MOST_BYTES = 300_000


@dataclass(eq=False)
class Merged:
    line: Line
    ranks: list[int]

    def is_like(self, line: Line) -> bool:
        return self.line.text == line.text and abs(self.line.time - line.time) <= _SECONDS_ALIKE


def merge(logs: Iterable[tuple[int, Sequence[Line]]]) -> list[Merged]:
    """Merge the logs of ranks by time, with equal lines given once. Each rank keeps its order.

    The ranks are taken one by one. A line that an earlier rank has too joins that rank's entry,
    and the rank's own lines since the last such one go just before that entry.
    """
    entries: list[Merged] = []
    known: set[str] = set()
    for rank, lines in logs:
        reached = 0
        own: list[Merged] = []
        for line in lines:
            places = range(reached, len(entries)) if line.text in known else ()
            twin = next((place for place in places if entries[place].is_like(line)), None)
            if twin is None:
                own.append(Merged(line, [rank]))
                continue
            entries[twin].ranks.append(rank)
            entries[twin:twin] = own
            reached = twin + len(own) + 1
            own = []
        entries += own
        known.update(line.text for line in lines)
    # No line may count as earlier than one that came before it in a rank's log.
    latest: dict[int, float] = {}
    moments = {}
    for entry in entries:
        moments[entry] = max(entry.line.time, *(latest.get(rank, 0) for rank in entry.ranks))
        latest.update(dict.fromkeys(entry.ranks, moments[entry]))
    return sorted(entries, key=moments.__getitem__)


def as_text(ranks: Sequence[Rank]) -> list[str]:
    entries, note = _merge_ends(ranks, _MERGED_BYTES)
    lines = [f"[{phrases.spans(entry.ranks)}] {entry.line.text}" for entry in entries]
    return [note, *lines] if note else lines


def html(ranks: Sequence[Rank], budget: int) -> str:
    entries, note = _merge_ends(ranks, budget)
    lines: list[str] = []
    for entry in entries:
        name = f"{entry.ranks[0]}.{entry.line.number}"
        if note and not lines:
            lines.append(span("faint left-out", escape(note), data_l=f"before-{name}"))
        who = f"<i>[{phrases.spans(entry.ranks)}]</i> " if len(ranks) > 1 else ""
        lines.append(f'<span data-l="{name}">{who}{markup.line(entry.line)}</span>')
    return "\n".join(lines)


def _merge_ends(ranks: Sequence[Rank], budget: int) -> tuple[list[Merged], str]:
    """Merge the ends of the logs. Unless they are the whole logs, also give a note that says so.

    Each rank has a share of the budget, so that none is left out. Quiet ranks pass on the rest.
    """
    with_output = [rank for rank in ranks if rank.screen.size]
    with_output.sort(key=lambda rank: rank.screen.size)
    ends = {}
    note = ""
    height = _MERGED_LINES
    for index, rank in enumerate(with_output):
        sharers = len(with_output) - index
        lines = rank.screen.lines
        ends[rank.number] = end = _end(lines[-max(height // sharers, 1) :], budget // sharers)
        if not note and (end != lines or not rank.screen.is_whole):
            note = readings.left_out(rank.log.parent if len(ranks) > 1 else rank.log)
        budget -= sum(map(_cost, end))
        height -= len(end)
    return merge(sorted(ends.items())), note


def _end(lines: list[Line], budget: int) -> list[Line]:
    """Give the last lines that fit, or else a part of the last."""
    for count, line in enumerate(reversed(lines)):
        if _cost(line) > budget:
            cut = phrases.shortened(line.text, max(len(line.text) * budget // _cost(line), 16))
            return lines[len(lines) - count :] or [line._replace(text=cut, styles=())]
        budget -= _cost(line)
    return lines


@functools.lru_cache(maxsize=8192)
def _cost(line: Line) -> int:
    """Give the bytes that a line takes in a notebook, with the tag around it."""
    return len(json.dumps(markup.line(line))) + 30


def stored_text(run: Run, numbers: Sequence[int] | None, item: str | None = None) -> str:
    """Give the logs in the run's folder, as text of a size that a notebook can take.

    `numbers` picks ranks. `item` picks an item of --each, by its label or its position from 0.
    """
    if not run.world_size:  # Its format is a later one.
        raise UsageError(run.report)
    run.catch_up()
    if numbers and max(numbers) >= run.world_size:
        raise UsageError(f"Run {run.id} has ranks 0 to {run.world_size - 1}, not {max(numbers)}.")
    chosen = {}
    for attempt in readings.by_item(run.attempts) if item is None else _attempts_at(run, item):
        for rank in attempt.active:
            if rank.screen.size and (numbers is None or rank.number in numbers):
                chosen[rank] = "--- " + phrases.joined(", ", attempt.name, f"rank {rank.number}")
    lines = [f"Run {run.id}: {readings.title(run)}, {run.state}"]
    for rank, heading in chosen.items():
        lines += [heading, *_end_of_file(rank, _MOST_BYTES // len(chosen))]
    if not chosen:
        lines.append("Nothing was printed.")
    if run.report:
        lines += ["---", run.report]
    return "".join(f"{line}\n" for line in lines)


def _attempts_at(run: Run, item: str) -> list[Attempt]:
    if not run.items:
        raise UsageError(f"Run {run.id} did not use --each, so it has no items. Leave out --item.")
    positions = {label: position for position, label in enumerate(run.items)}
    positions |= {str(position): position for position in range(len(run.items))}
    if item not in positions:
        raise UsageError(
            f"Run {run.id} has no item {item!r}. Give --item a position from 0 to "
            f"{len(run.items) - 1}, or a label such as {run.items[0]}."
        )
    attempts = [attempt for attempt in run.attempts if attempt.item == positions[item]]
    if not attempts:
        raise UsageError(f"Run {run.id} has not run the item {run.items[positions[item]]}.")
    return attempts


def _end_of_file(rank: Rank, budget: int) -> list[str]:
    try:
        skipped, data = folders.read_end(rank.log, budget)
    except OSError:
        return [line.text for line in rank.screen.lines]
    where = phrases.nearby(str(rank.log))
    note = [f"({phrases.size(skipped)} more before this, in {where})"] if skipped else []
    return note + plain_lines(data)
