"""The end of each rank's log and of the merged one, within a budget, as HTML or as text.

Each line has its number in its log, by which keeper.js holds a reader's place.
"""

from __future__ import annotations

import bisect
import collections
import functools
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.protocol.events import RankState
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import Line, plain_lines
from xla_magic.views import markup, readings
from xla_magic.views.styles import div, span, tag

_LIVE_BYTES = 160_000
_MERGED_BYTES = 50_000
_MERGED_LINES = 600
_MOST_ITEMS = 40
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
    """It rises along each rank's lines."""


def merge(logs: Iterable[tuple[int, Sequence[Line]]]) -> list[Merged]:
    """Each rank's lines keep their order."""
    by_text: dict[str, list[Merged]] = collections.defaultdict(list)
    end = 0.0
    for rank, lines in logs:
        reached, own, new = 0.0, list[Merged](), list[Merged]()
        for line in lines:
            twin = _twin(by_text.get(line.text, []), line, reached)
            if twin is None:
                own.append(Merged(line, [rank]))
                continue
            twin.ranks.append(rank)
            new += _spread(own, reached, twin.place)
            reached, own = twin.place, []
        new += _spread(own, end, end := end + len(own) + 1)
        for entry in new:
            bisect.insort(by_text[entry.line.text], entry, key=_PLACE)
    merged = sorted((entry for same in by_text.values() for entry in same), key=_PLACE)
    latest: dict[int, float] = {}
    moments = {}
    for entry in merged:
        moments[entry] = max(entry.line.time, *(latest.get(rank, 0) for rank in entry.ranks))
        latest.update(dict.fromkeys(entry.ranks, moments[entry]))
    return sorted(merged, key=moments.__getitem__)


def _twin(same: list[Merged], line: Line, reached: float) -> Merged | None:
    start = bisect.bisect(same, reached, key=_PLACE)
    near = (
        other
        for other in same[start : start + 32]
        if abs(other.line.time - line.time) <= _SECONDS_ALIKE
    )
    return next(near, None)


def _spread(entries: list[Merged], after: float, before: float) -> list[Merged]:
    for number, entry in enumerate(entries, 1):
        entry.place = after + (before - after) * number / (len(entries) + 1)
    return entries


def tabs(run: Run, key: str) -> str:
    """Radio buttons and CSS, so that the browser switches logs while the kernel is busy.

    This is drawn once, so that no update resets the choice.
    """
    numbers = _tabbed(run)
    labels = {str(number): str(number) for number in numbers}
    labels |= {"all": "Merged"} if len(numbers) > 1 else {}
    labels |= {f"item{item}": label for item, label in enumerate(run.items[:_MOST_ITEMS])}
    buttons = "".join(
        f'<label><input type="radio" name="{key}" value="{name}"{" checked" * (not place)}>'
        f"<span>{markup.escape(label)}</span></label>"
        for place, (name, label) in enumerate(labels.items())
    )
    heading = "Log of rank" if len(numbers) > 1 else "Log"
    rules = ",".join(
        f'body:has([name="{key}"][value="{name}"]:checked) .{key}-{name}' for name in labels
    )
    return (
        f"<style>{rules}{{display:block!important}}</style>"
        f'<div class="xm xm-tabs"><b>{heading}</b>{buttons}</div>'
    )


def panes(run: Run, key: str, finished: dict[Attempt, str]) -> str:
    """`finished` holds the panes of the attempts that have ended, from one call to the next."""
    ranks = [run.ranks[number] for number in _tabbed(run)] if run.ranks else []
    shown = {str(rank.number): _own(rank, _share(_LIVE_BYTES, rank, ranks)) for rank in ranks}
    if len(ranks) > 1:
        shown["all"] = _merged(ranks, _MERGED_BYTES)
    latest = {own.item: own for own in run.attempts if 0 <= own.item < _MOST_ITEMS}
    for item in range(min(len(run.items), _MOST_ITEMS)):
        attempt, budget = latest.get(item), _LIVE_BYTES // max(min(len(run.items), _MOST_ITEMS), 4)
        text = (finished.get(attempt) or _merged(attempt.active, budget)) if attempt else ""
        finished |= {attempt: text} if attempt and attempt.ended else {}
        shown[f"item{item}"] = text
    return "".join(
        f'<pre class="xm-log xm-pane {key}-{name}" data-keep="{key}-{name}" data-run="{key}">'
        f"{text or '<i>No output yet.</i>'}</pre>"
        for name, text in shown.items()
    )


def saved(run: Run, key: str) -> str:
    """For the saved notebook. A rank that failed has its own log first."""
    sections = []
    attempts = run.attempts[-_MOST_ITEMS:]
    for attempt in attempts:
        budget, name = _MERGED_BYTES // len(attempts), readings.attempt_name(run, attempt)
        ranks = [rank for rank in attempt.active if rank.screen.size]
        failed = [rank for rank in ranks if rank.state == RankState.FAILED]
        if 0 < len(failed) < len(ranks) and attempt is attempts[-1]:
            sections.append((f"Log of rank {failed[0].number}", _own(failed[0], budget // 3)))
        if ranks:
            sections.append((f"Log of {name}" if name else "Log", _merged(ranks, budget)))
    kept = [f'data-keep="{key}-saved{n}" data-final="{key}"' for n in range(len(sections))]
    return "".join(
        div("part small faint", markup.escape(title), "padding:2px 14px")
        + div("scroll end", tag("pre", "log", text, attributes=marks * bool(key)))
        for (title, text), marks in zip(sections, kept, strict=True)
    )


def as_text(ranks: Sequence[Rank]) -> list[str]:
    entries, is_whole = _merge_ends(ranks, _MERGED_BYTES)
    lines = [f"[{phrases.spans(entry.ranks)}] {entry.line.text}" for entry in entries]
    return lines if is_whole else [_rest(ranks[0].log.parent), *lines]


def _tabbed(run: Run) -> list[int]:
    active = run.current.active if run.attempts else None
    return [rank.number for rank in active] if active else list(range(run.world_size))


def _share(budget: int, rank: Rank, ranks: Sequence[Rank]) -> int:
    """The first rank, which usually does the talking, gets a quarter more."""
    return budget * 3 // 4 // len(ranks) + (budget // 4 if rank is ranks[0] else 0)


def _own(rank: Rank, budget: int) -> str:
    kept, is_whole = _end(rank, budget, _MERGED_LINES)
    lines = [
        f'<span data-l="{line.number}">{markup.line(line, rank.screen)}</span>' for line in kept
    ]
    return "\n".join([_rest_html(rank.log)] * (not is_whole) + lines)


def _merged(ranks: Sequence[Rank], budget: int) -> str:
    entries, is_whole = _merge_ends(ranks, budget)
    screens = {rank.number: rank.screen for rank in ranks}
    lines = [
        f'<span data-l="{own.ranks[0]}.{own.line.number}">'
        + f"<i>[{phrases.spans(own.ranks)}]</i> " * (len(ranks) > 1)
        + f"{markup.line(own.line, screens[own.ranks[0]])}</span>"
        for own in entries
    ]
    return "\n".join(lines if is_whole else [_rest_html(ranks[0].log.parent), *lines])


def _merge_ends(ranks: Sequence[Rank], budget: int) -> tuple[list[Merged], bool]:
    """Each rank has a share of the budget, so that none is left out. Quiet ones pass it on."""
    talkers = sorted(
        (rank for rank in ranks if rank.screen.size), key=lambda rank: rank.screen.size
    )
    ends, is_whole, height = {}, True, _MERGED_LINES
    for left, rank in zip(range(len(talkers), 0, -1), talkers, strict=True):
        kept, has_all = _end(rank, budget // left, max(height // left, 1))
        ends[rank.number], is_whole = kept, is_whole and has_all
        budget, height = budget - sum(map(_cost, kept)), height - len(kept)
    return merge(sorted(ends.items())), is_whole


def _end(rank: Rank, budget: int, height: int) -> tuple[list[Line], bool]:
    """The last lines that fit, and at least a part of one. Also says whether that is all."""
    lines, kept = rank.screen.lines, list[Line]()
    for line in lines[: -height - 1 : -1]:
        if _cost(line) > budget:
            cut = phrases.shortened(line.text, max(len(line.text) * budget // _cost(line), 16))
            return kept[::-1] or [line._replace(text=cut, styles="")], False
        budget -= _cost(line)
        kept.append(line)
    return kept[::-1], len(kept) == len(lines) and rank.screen.is_whole


@functools.lru_cache(maxsize=8192)
def _size(text: str) -> int:
    """As escaped HTML within JSON."""
    return len(markup.escape(text)) + (0 if text.isascii() else 5 * len(text))


def _cost(line: Line) -> int:
    return _BYTES_A_LINE + _size(line.text) + (40 * len(set(line.styles)) + len(line.styles))


def _rest_html(path: object) -> str:
    return span("faint", markup.escape(_rest(path)))


def _rest(path: object) -> str:
    return f"Some text is left out. All of it is in {phrases.nearby(str(path))}"


def stored_text(run: Run, numbers: Sequence[int] | None) -> str:
    """Give the logs in the run's folder, as text of a size that a notebook can take."""
    if not run.world_size:  # Its format is a later one.
        raise UsageError(run.report)
    run.catch_up()
    if numbers and max(numbers) >= run.world_size:
        raise UsageError(f"Run {run.id} has ranks 0 to {run.world_size - 1}, not {max(numbers)}.")
    chosen = [
        (attempt, rank)
        for attempt in run.attempts
        for rank in attempt.active
        if rank.screen.size and (numbers is None or rank.number in numbers)
    ]
    lines = [f"Run {run.id}: {readings.title(run)}, {run.state}"]
    for attempt, rank in chosen:
        name = ", ".join(filter(None, [readings.attempt_name(run, attempt), f"rank {rank.number}"]))
        lines += [f"--- {name}", *_end_of_file(rank, _MOST_BYTES // len(chosen))]
    if not chosen:
        lines.append("Nothing was printed.")
    if run.report:
        lines += ["---", run.report]
    return "".join(f"{line}\n" for line in lines)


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
