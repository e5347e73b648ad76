"""The ends of the ranks' logs, merged and within a budget: as text, and as a card's tabs.

keeper.js works the tabs, and holds a reader's place by the number that each line has in its log.
Where no script runs, the strip of tabs stays hidden, and the main logs are shown one after the
other. Each log carries its own heading, so that no heading can stand over another log.
"""

import bisect
import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.store import folders
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.store.screen import Line, plain_lines
from xla_magic.views import markup, readings
from xla_magic.views.markup import div, escape, span, tag

_LIVE_BYTES = 160_000
_SAVED_BYTES = 50_000
_MERGED_LINES = 600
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
    entries, note = _merge_ends(ranks, _SAVED_BYTES)
    lines = [f"[{phrases.spans(entry.ranks)}] {entry.line.text}" for entry in entries]
    return [note, *lines] if note else lines


def _as_html(ranks: Sequence[Rank], budget: int) -> str:
    """Write a log as HTML. Most that are drawn are one rank's, which need no merging."""
    lines: dict[str, str] = {}
    if len(ranks) == 1:
        (rank,) = ranks
        end = _end(rank, _MERGED_LINES, budget)
        note = "" if end.is_whole else readings.left_out(rank.log)
        for line in end.lines:
            lines[f"{rank.number}.{line.number}"], _ = _written(line)
    else:
        entries, note = _merge_ends(ranks, budget)
        for entry in entries:
            html, _ = _written(entry.line)
            who = phrases.spans(entry.ranks)
            lines[f"{entry.ranks[0]}.{entry.line.number}"] = f"<i>[{who}]</i> {html}"
    spans = [f'<span data-l="{name}">{html}</span>' for name, html in lines.items()]
    if note and lines:
        spans.insert(0, span("faint left-out", escape(note), data_l=f"before-{next(iter(lines))}"))
    return "\n".join(spans)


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
        end = _end(rank, max(height // sharers, 1), budget // sharers)
        ends[rank.number] = end.lines
        if not (note or end.is_whole):
            note = readings.left_out(rank.log.parent if len(ranks) > 1 else rank.log)
        budget -= end.size
        height -= len(end.lines)
    return merge(sorted(ends.items())), note


class _End(NamedTuple):
    lines: list[Line]
    size: int
    is_whole: bool


def _end(rank: Rank, height: int, budget: int) -> _End:
    """Give the last lines of a rank's log that fit, or else a part of the last."""
    lines = rank.screen.lines
    used = 0
    for count, line in enumerate(reversed(lines)):
        _, size = _written(line)
        if count and (count == height or used + size > budget):
            return _End(lines[-count:], used, is_whole=False)
        if size > budget:
            cut = phrases.shortened(line.text, max(len(line.text) * budget // size, 16))
            return _End([line._replace(text=cut, styles=())], budget, is_whole=False)
        used += size
    return _End(lines, used, rank.screen.is_whole)


@functools.lru_cache(maxsize=8192)
def _written(line: Line) -> tuple[str, int]:
    """Give a line's HTML, and the bytes that it takes in a notebook with the tag around it."""
    html = markup.line(line)
    return html, len(encode_basestring_ascii(html)) + 30


class Tab(NamedTuple):
    """The log of one rank in an attempt, or with no `rank`, the merged log of all its ranks."""

    attempt: Attempt
    rank: Rank | None = None

    @property
    def name(self) -> str:
        """A rank's tab keeps its name from one attempt to the next, so a reader stays with it."""
        if self.rank:
            return f"rank{self.rank.number}"
        return f"item{self.attempt.item}.{self.attempt.number}"


class LogTabs:
    """A run's tabs as they are now: one for each attempt, and one for each rank of the current."""

    def __init__(self, run: Run, key: str, *, is_live: bool) -> None:
        self._run = run
        self._key = key
        self._is_live = is_live
        self._attempts = readings.recent_attempts(run)
        self._ranks = run.active_ranks if len(run.active_ranks) > 1 else []
        if not is_live:
            self._ranks = readings.notable(self._ranks)

    def strip(self) -> str:
        if not self._attempts:
            return ""
        html = span("")
        for attempt in self._attempts:
            has_failed = attempt.state == "failed" and len(self._attempts) > 1
            html += _button(Tab(attempt), self._name(attempt) or "Merged", has_failed)
        if self._ranks:
            html += span("faint", " Rank ")
        for rank in self._ranks:
            html += _button(Tab(self._run.current, rank), str(rank.number), bool(rank.error))
        names = {"data_tabs": self._key, "data_keep": f"{self._key}-tabs"}
        return div("tabs hidden", html, role="tablist", data_first=self._first().name, **names)

    def live_logs(self, finished: dict[Attempt, str]) -> str:
        """Write every log. `finished` keeps those of ended attempts from call to call."""
        expected = min(len(self._run.items), readings.MOST_ITEMS)
        return self._panes(_LIVE_BYTES, max(len(self._attempts), expected, 3), finished)

    def saved(self) -> str:
        """Write the strip and the logs as a part of a card. A silent run has neither."""
        if not any(rank.screen.size for attempt in self._attempts for rank in attempt.ranks):
            return ""
        return self.strip() + self._panes(_SAVED_BYTES, len(self._attempts), {})

    def _first(self) -> Tab:
        """Give the tab that is open until the reader picks one."""
        failed = [rank for rank in self._ranks if rank.error]
        if 0 < len(failed) < len(self._ranks) and failed[0].screen.size:
            return Tab(self._run.current, failed[0])
        if self._is_live and self._ranks and not self._run.items:
            return Tab(self._run.current, self._ranks[0])
        return Tab(self._run.current)

    def _name(self, attempt: Attempt) -> str:
        return attempt.name or ("attempt 1" if len(self._attempts) > 1 else "")

    def _panes(self, budget: int, sharers: int, finished: dict[Attempt, str]) -> str:
        """The attempts share `budget` bytes in `sharers` parts, and the ranks have as many."""
        html = ""
        first = self._first() if self._attempts else None
        for attempt in self._attempts:
            text = finished.get(attempt) or _as_html(attempt.active, budget // sharers)
            if attempt.ended:
                finished[attempt] = text
            html += self._pane(Tab(attempt), text, Tab(attempt) == first or not self._is_live)
        for rank in self._ranks:
            tab = Tab(self._run.current, rank)
            share = budget * 3 // 4 // len(self._ranks)
            if tab == first or rank is self._ranks[0]:  # These usually do the talking.
                share += budget // 4
            html += self._pane(tab, _as_html([rank], share), tab == first)
        return div("logs", html, data_logs=self._key)

    def _pane(self, tab: Tab, text: str, is_main: bool) -> str:
        rank = f"rank {tab.rank.number}" if tab.rank else ""
        who = phrases.joined(", ", self._name(tab.attempt), rank)
        heading = escape(phrases.joined(" of ", "Log", who))
        log = tag(
            "pre",
            "pane log" if is_main else "pane hidden",
            text or "<i>No output.</i>",
            data_tab=tab.name,
            data_heading=heading,
            data_keep=f"{self._key}-{Tab(tab.attempt).name}-{tab.name}",
        )
        if not self._is_live:  # Live logs share one box.
            log = div("scroll end", log)
        return div("heading" if is_main else "hidden", heading) + log


def _button(tab: Tab, label: str, has_failed: bool) -> str:
    style = f"color:{markup.RED}" if has_failed else ""
    return span("", escape(label), style, role="tab", data_tab=tab.name) + " "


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
    for attempt in _attempts_at(run, item):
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
        skipped, data = folders.read_end(rank.log, budget)
    except OSError:
        return [line.text for line in rank.screen.lines]
    where = phrases.nearby(str(rank.log))
    note = [f"({phrases.size(skipped)} more before this, in {where})"] if skipped else []
    return note + plain_lines(data)
