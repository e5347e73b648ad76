"""The end of each rank's log and of the merged one, within a budget, as HTML or as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xla_magic import phrases
from xla_magic.protocol.events import RankState
from xla_magic.store.run import Rank, Run
from xla_magic.views import markup, readings
from xla_magic.views.merging import Merged, merge

_LIVE_BYTES = 160_000
_SAVED_BYTES = 240_000
_MERGED_BYTES = 40_000
_MERGED_LINES = 1600


def tabs(run: Run, key: str) -> str:
    """Radio buttons and CSS, so that the browser switches logs while the kernel is busy.

    This is drawn once, so that no update resets the choice.
    """
    numbers = _tabbed(run)
    names = [*map(str, numbers), *(["all"] if len(numbers) > 1 else [])]
    buttons = "".join(
        f'<label><input type="radio" name="{key}" value="{name}"{" checked" * (name == names[0])}>'
        f"<span>{'Merged' if name == 'all' else name}</span></label>"
        for name in names
    )
    heading = "Log of rank" if len(names) > 1 else "Log"
    rules = ",".join(
        f'body:has([name="{key}"][value="{name}"]:checked) .{key}-{name}' for name in names
    )
    return (
        f"<style>{rules}{{display:block!important}}</style>"
        f'<div class="xm xm-tabs"><b>{heading}</b>{buttons}</div>'
    )


def panes(run: Run, key: str) -> str:
    ranks = [run.ranks[number] for number in _tabbed(run)] if run.ranks else []
    shown = {str(rank.number): _own(rank, _share(_LIVE_BYTES, rank, ranks)) for rank in ranks}
    if len(ranks) > 1:
        shown["all"] = _merged(ranks)
    return "".join(
        f'<pre class="xm-log xm-pane {key}-{name}">{text or "<i>No output yet.</i>"}</pre>'
        for name, text in shown.items()
    )


def folded(run: Run) -> str:
    """For the saved notebook, where there may be no CSS at all."""
    sections = []
    attempts = run.attempts[-40:]
    for attempt in attempts:
        budget = _SAVED_BYTES // len(attempts)
        is_last = attempt is attempts[-1]
        name = markup.escape(readings.attempt_name(run, attempt))
        ranks = [rank for rank in attempt.active if rank.screen.size]
        shown = readings.notable(ranks, 8) if is_last else []
        shown.sort(
            key=lambda rank: rank.state != RankState.FAILED
        )  # The first is the one that is open.
        for rank in shown:
            text = _own(rank, _share(budget, rank, shown))
            sections.append(_section(f"Rank {rank.number}", text, is_open=rank is shown[0]))
        if len(ranks) > is_last:
            sections.append(
                _section(name or "Merged", _merged(ranks, min(budget, _MERGED_BYTES)), False)
            )
    return f'<div class="xm-folds">{"".join(sections)}</div>' if sections else ""


def as_text(ranks: Sequence[Rank]) -> list[str]:
    entries, is_whole = _merge_ends(ranks)
    lines = [f"[{phrases.spans(entry.ranks)}] {entry.line.text}" for entry in entries]
    kept = _last_that_fit(reversed(lines), _MERGED_BYTES)
    return kept if is_whole and len(kept) == len(lines) else [_rest(ranks[0].log.parent), *kept]


def _tabbed(run: Run) -> list[int]:
    active = run.attempts[-1].active if run.attempts else None
    return [rank.number for rank in active] if active else list(range(run.world_size))


def _share(budget: int, rank: Rank, ranks: Sequence[Rank]) -> int:
    """The first rank, which usually does the talking, gets a quarter more."""
    return budget * 3 // 4 // len(ranks) + (budget // 4 if rank is ranks[0] else 0)


def _section(name: str, text: str, is_open: bool) -> str:
    return (
        f"<details{' open' * is_open}><summary>{name}</summary>"
        f'<div class="xm-end"><pre class="xm-log">{text}</pre></div></details>'
    )


def _own(rank: Rank, budget: int) -> str:
    screen, lines = rank.screen, rank.screen.lines
    kept = _last_that_fit((markup.line(line, screen) for line in reversed(lines)), budget)
    if len(kept) < len(lines) or not screen.is_whole:
        kept.insert(0, f"<i>{markup.escape(_rest(rank.log))}</i>")
    return "\n".join(kept)


def _merged(ranks: Sequence[Rank], budget: int = _MERGED_BYTES) -> str:
    entries, is_whole = _merge_ends(ranks)
    screens = {rank.number: rank.screen for rank in ranks}
    rendered = (
        f"<i>[{phrases.spans(entry.ranks)}]</i> {markup.line(entry.line, screens[entry.ranks[0]])}"
        for entry in reversed(entries)
    )
    kept = _last_that_fit(rendered, budget)
    if len(kept) < len(entries) or not is_whole:
        kept.insert(0, f"<i>{markup.escape(_rest(ranks[0].log.parent))}</i>")
    return "\n".join(kept)


def _merge_ends(ranks: Sequence[Rank]) -> tuple[list[Merged], bool]:
    talkers = [rank for rank in ranks if rank.screen.size]
    height = max(_MERGED_LINES // max(len(talkers), 1), 4)
    logs = [(rank.number, rank.screen.lines) for rank in talkers]
    is_whole = all(rank.screen.is_whole for rank in talkers) and all(
        len(lines) <= height for _, lines in logs
    )
    return merge((number, lines[-height:]) for number, lines in logs), is_whole


def _last_that_fit(backwards: Iterable[str], budget: int) -> list[str]:
    kept = []
    for text in backwards:
        budget -= 8 + (len(text) if text.isascii() else 6 * len(text))  # As JSON may write it.
        if budget < 0:
            break
        kept.append(text)
    return kept[::-1]


def _rest(path: object) -> str:
    return f"Some text is left out. All of it is in {phrases.nearby(str(path))}"
