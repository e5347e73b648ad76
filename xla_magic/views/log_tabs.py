"""The logs of a card, and the strip of tabs that picks one. keeper.js works the tabs.

Where no script runs, the strip stays hidden, and the main logs are shown one after the other. Each
log carries its own heading, so that no heading can stand over another log.
"""

from typing import NamedTuple

from xla_magic import phrases
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import logs, markup, readings
from xla_magic.views.markup import div, escape, span, tag

_LIVE_BYTES = 160_000
_SAVED_BYTES = 50_000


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
            text = finished.get(attempt) or logs.html(attempt.active, budget // sharers)
            if attempt.ended:
                finished[attempt] = text
            html += self._pane(Tab(attempt), text, Tab(attempt) == first or not self._is_live)
        for rank in self._ranks:
            tab = Tab(self._run.current, rank)
            share = budget * 3 // 4 // len(self._ranks)
            if tab == first or rank is self._ranks[0]:  # These usually do the talking.
                share += budget // 4
            html += self._pane(tab, logs.html([rank], share), tab == first)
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
