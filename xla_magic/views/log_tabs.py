"""The logs of a card, and the strip of tabs that picks one. keeper.js works the tabs.

Where no script runs, the strip stays hidden, and the main logs are shown one after the other. Each
log carries its own heading, so that no heading can stand over another log.
"""

from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import logs, markup, readings
from xla_magic.views.markup import div, escape, span, tag

_LIVE_BYTES = 160_000
_SAVED_BYTES = 50_000
_SAVED_RANKS = 8


@dataclass(frozen=True)
class Tab:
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
        ranks = readings.active_ranks(run)
        if not is_live:
            ranks = readings.notable(ranks, _SAVED_RANKS)
        self._of_ranks: list[Tab] = []
        if len(readings.active_ranks(run)) > 1:
            self._of_ranks = [Tab(run.current, rank) for rank in ranks]
        attempts = run.attempts[-readings.MOST_ITEMS :]
        if attempts and run.current not in attempts:
            attempts[0] = run.current
        self._of_attempts = [Tab(attempt) for attempt in readings.by_item(attempts)]
        self._first = self._first_tab() if attempts else None

    def strip(self) -> str:
        if not self._first:
            return ""
        html = span("") + "".join(map(self._button, self._of_attempts))
        if self._of_ranks:
            html += span("faint", " Rank ") + "".join(map(self._button, self._of_ranks))
        return div(
            "tabs hidden",
            html,
            role="tablist",
            data_tabs=self._key,
            data_first=self._first.name,
            data_keep=f"{self._key}-tabs",
        )

    def live_logs(self, finished: dict[Attempt, str]) -> str:
        """Write every log. `finished` keeps those of ended attempts from call to call."""
        texts = {}
        expected = min(len(self._run.items), readings.MOST_ITEMS)
        budget = _LIVE_BYTES // max(len(self._of_attempts), expected, 3)
        for tab in self._of_attempts:
            texts[tab] = finished.get(tab.attempt) or logs.merged(tab.attempt.active, budget)
            if tab.attempt.ended:
                finished[tab.attempt] = texts[tab]
        return self._panes(texts | self._rank_texts(_LIVE_BYTES))

    def saved(self) -> str:
        """Write the strip and the logs as a part of a card. A silent run has neither."""
        ranks = (rank for tab in self._of_attempts for rank in tab.attempt.ranks)
        if not any(rank.screen.size for rank in ranks):
            return ""
        budget = _SAVED_BYTES // len(self._of_attempts)
        texts = {tab: logs.merged(tab.attempt.active, budget) for tab in self._of_attempts}
        return self.strip() + self._panes(texts | self._rank_texts(_SAVED_BYTES))

    def _first_tab(self) -> Tab:
        """Give the tab that is open until the reader picks one."""
        failed = [tab for tab in self._of_ranks if tab.rank and tab.rank.error]
        if 0 < len(failed) < len(self._of_ranks) and failed[0].rank and failed[0].rank.screen.size:
            return failed[0]
        if self._is_live and self._of_ranks and not self._run.items:
            return self._of_ranks[0]
        return Tab(self._run.current)

    def _rank_texts(self, budget: int) -> dict[Tab, str]:
        texts = {}
        for tab in self._of_ranks:
            assert tab.rank
            share = budget * 3 // 4 // len(self._of_ranks)
            if tab in (self._first, self._of_ranks[0]):  # These usually do the talking.
                share += budget // 4
            texts[tab] = logs.single(tab.rank, share)
        return texts

    def _button(self, tab: Tab) -> str:
        if tab.rank:
            label = str(tab.rank.number)
            has_failed = bool(tab.rank.error)
        else:
            only = "Merged" if len(self._of_attempts) == 1 else "attempt 1"
            label = readings.attempt_name(self._run, tab.attempt) or only
            has_failed = tab.attempt.state == "failed" and len(self._of_attempts) > 1
        style = f"color:{markup.RED}" if has_failed else ""
        return span("", escape(label), style, role="tab", data_tab=tab.name) + " "

    def _heading(self, tab: Tab) -> str:
        attempt = readings.attempt_name(self._run, tab.attempt)
        if not attempt and len(self._of_attempts) > 1:
            attempt = "attempt 1"
        rank = f"rank {tab.rank.number}" if tab.rank else ""
        return escape(phrases.joined(" of ", "Log", phrases.joined(", ", attempt, rank)))

    def _panes(self, texts: dict[Tab, str]) -> str:
        html = ""
        for tab, text in texts.items():
            is_main = tab == self._first or not (self._is_live or tab.rank)
            heading = self._heading(tab)
            html += div("heading" if is_main else "hidden", heading)
            log = tag(
                "pre",
                "pane log" if is_main else "pane hidden",
                text or "<i>No output.</i>",
                data_tab=tab.name,
                data_heading=heading,
                data_keep=f"{self._key}-{Tab(tab.attempt).name}-{tab.name}",
            )
            html += log if self._is_live else div("scroll end", log)  # Live logs share one box.
        return div("logs", html, data_logs=self._key)
