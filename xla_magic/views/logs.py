"""The end of each rank's log and of the merged one, within a budget, as HTML or as text.

Each line has its number in its log, by which keeper.js holds a reader's place.
"""

import bisect
import collections
import functools
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import Line, plain_lines
from xla_magic.views import markup, readings
from xla_magic.views.markup import escape, span

_MERGED_BYTES = 50_000
_MERGED_LINES = 600
_BYTES_A_LINE = 32
_SECONDS_ALIKE = 2.0
"""Equal lines that lie further apart are two events."""
_PLACE = operator.attrgetter("place")
_MOST_BYTES = 300_000


@dataclass(eq=False)
class Merged:
    line: Line
    ranks: list[int]
    place: float = 0
    """Where it stands among the merged lines. Each rank's lines have rising places."""


def merge(logs: Iterable[tuple[int, Sequence[Line]]]) -> list[Merged]:
    """Merge the logs of ranks by time, with equal lines given once. Each rank keeps its order.

    The ranks are taken one by one. A line that an earlier rank has too joins that rank's entry.
    The lines since the last such one are spread out between the places of those two entries.
    """
    by_text: dict[str, list[Merged]] = collections.defaultdict(list)
    end = 0.0
    for rank, lines in logs:
        reached = 0.0
        unplaced: list[Merged] = []
        placed: list[Merged] = []
        for line in lines:
            twin = _twin(by_text[line.text], line, reached)
            if twin is None:
                unplaced.append(Merged(line, [rank]))
                continue
            twin.ranks.append(rank)
            placed += _spread(unplaced, reached, twin.place)
            reached = twin.place
            unplaced = []
        placed += _spread(unplaced, end, end + len(unplaced) + 1)
        end += len(unplaced) + 1
        for entry in placed:
            bisect.insort(by_text[entry.line.text], entry, key=_PLACE)
    entries = sorted((entry for same in by_text.values() for entry in same), key=_PLACE)
    # No line may count as earlier than one that came before it in a rank's log.
    latest: dict[int, float] = {}
    moments = {}
    for entry in entries:
        moments[entry] = max(entry.line.time, *(latest.get(rank, 0) for rank in entry.ranks))
        latest.update(dict.fromkeys(entry.ranks, moments[entry]))
    return sorted(entries, key=moments.__getitem__)


def _twin(same: list[Merged], line: Line, reached: float) -> Merged | None:
    """Find the first entry after the place `reached` that was written at about the same time."""
    start = bisect.bisect(same, reached, key=_PLACE)
    for entry in same[start : start + 32]:
        if abs(entry.line.time - line.time) <= _SECONDS_ALIKE:
            return entry
    return None


def _spread(entries: list[Merged], after: float, before: float) -> list[Merged]:
    for number, entry in enumerate(entries, 1):
        entry.place = after + (before - after) * number / (len(entries) + 1)
    return entries


def as_text(ranks: Sequence[Rank]) -> list[str]:
    entries, is_whole = _merge_ends(ranks, _MERGED_BYTES)
    lines = [f"[{phrases.spans(entry.ranks)}] {entry.line.text}" for entry in entries]
    return lines if is_whole else [readings.left_out(ranks[0].log.parent), *lines]


def single(rank: Rank, budget: int) -> str:
    lines, is_whole = _end(rank, budget, _MERGED_LINES)
    numbered = [(str(line.number), markup.line(line, rank.screen)) for line in lines]
    return _pane(numbered, is_whole, rank.log)


def merged(ranks: Sequence[Rank], budget: int) -> str:
    entries, is_whole = _merge_ends(ranks, budget)
    screens = {rank.number: rank.screen for rank in ranks}
    numbered = []
    for entry in entries:
        html = markup.line(entry.line, screens[entry.ranks[0]])
        if len(ranks) > 1:
            html = f"<i>[{phrases.spans(entry.ranks)}]</i> {html}"
        numbered.append((f"{entry.ranks[0]}.{entry.line.number}", html))
    return _pane(numbered, is_whole, ranks[0].log.parent)


def _pane(numbered: list[tuple[str, str]], is_whole: bool, path: Path) -> str:
    lines = [f'<span data-l="{number}">{html}</span>' for number, html in numbered]
    if not is_whole:
        name = f"before-{numbered[0][0] if numbered else ''}"
        lines.insert(0, span("faint left-out", escape(readings.left_out(path)), data_l=name))
    return "\n".join(lines)


def _merge_ends(ranks: Sequence[Rank], budget: int) -> tuple[list[Merged], bool]:
    """Merge the ends of the logs, and say whether they are the whole logs.

    Each rank has a share of the budget, so that none is left out. Quiet ranks pass on the rest.
    """
    with_output = [rank for rank in ranks if rank.screen.size]
    with_output.sort(key=lambda rank: rank.screen.size)
    ends = {}
    is_whole = True
    height = _MERGED_LINES
    for index, rank in enumerate(with_output):
        sharers = len(with_output) - index
        ends[rank.number], has_all = _end(rank, budget // sharers, max(height // sharers, 1))
        is_whole = is_whole and has_all
        budget -= sum(map(_cost, ends[rank.number]))
        height -= len(ends[rank.number])
    return merge(sorted(ends.items())), is_whole


def _end(rank: Rank, budget: int, height: int) -> tuple[list[Line], bool]:
    """Give the last lines that fit, or a part of one, and say whether that is the whole log."""
    lines = rank.screen.lines
    kept: list[Line] = []
    for line in reversed(lines[-height:]):
        if _cost(line) > budget:
            cut = phrases.shortened(line.text, max(len(line.text) * budget // _cost(line), 16))
            return kept[::-1] or [line._replace(text=cut, styles="")], False
        budget -= _cost(line)
        kept.append(line)
    return kept[::-1], len(kept) == len(lines) and rank.screen.is_whole


@functools.lru_cache(maxsize=8192)
def _cost(line: Line) -> int:
    """Estimate the bytes that a line takes as HTML within JSON."""
    text = len(escape(line.text)) + (0 if line.text.isascii() else 5 * len(line.text))
    return _BYTES_A_LINE + text + 40 * len(set(line.styles)) + len(line.styles)


def stored_text(run: Run, numbers: Sequence[int] | None, item: str | None = None) -> str:
    """Give the logs in the run's folder, as text of a size that a notebook can take.

    `numbers` picks ranks. `item` picks an item of --each, by its label or its position from 0.
    """
    if not run.world_size:  # Its format is a later one.
        raise UsageError(run.report)
    run.catch_up()
    if numbers and max(numbers) >= run.world_size:
        raise UsageError(f"Run {run.id} has ranks 0 to {run.world_size - 1}, not {max(numbers)}.")
    chosen = []
    for attempt in _attempts_at(run, item):
        for rank in attempt.active:
            if rank.screen.size and (numbers is None or rank.number in numbers):
                chosen.append((readings.attempt_name(run, attempt), rank))
    lines = [f"Run {run.id}: {readings.title(run)}, {run.state}"]
    for name, rank in chosen:
        lines.append("--- " + phrases.joined(", ", name, f"rank {rank.number}"))
        lines += _end_of_file(rank, _MOST_BYTES // len(chosen))
    if not chosen:
        lines.append("Nothing was printed.")
    if run.report:
        lines += ["---", run.report]
    return "".join(f"{line}\n" for line in lines)


def _attempts_at(run: Run, item: str | None) -> list[Attempt]:
    if item is None:
        return readings.by_item(run.attempts)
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
        with open(rank.log, "rb") as file:
            skipped = file.seek(max(os.fstat(file.fileno()).st_size - budget, 0))
            data = file.read(budget)
    except OSError:
        return [line.text for line in rank.screen.lines]
    where = phrases.nearby(str(rank.log))
    note = [f"({phrases.size(skipped)} more before this, in {where})"] if skipped else []
    return note + plain_lines(data)
