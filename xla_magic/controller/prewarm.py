"""Ranks forked ahead of time, while the user is thinking. Only on CPU, where no chip is taken."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from xla_magic import settings
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.worker_group import Team, same_but_for_modules
from xla_magic.protocol.hosts import Start

_MOST_RANKS = 32
_AFTER_SECONDS = 0.03
"""Lets the cell that has just ended return first."""
_spare: Team | None = None
_timer: asyncio.TimerHandle | None = None


async def team_for(links: Sequence[Link], starts: Sequence[Start]) -> Team:
    """The spare ranks, if they are just what fresh ones would be, or else fresh ones."""
    global _spare
    spare, _spare = _spare, None
    drop()
    if spare:
        fits = spare.links == list(links) and same_but_for_modules(spare.starts, starts)
        if fits and await spare.is_fresh():
            return spare
        spare.disband()
    return Team(links, starts)


def prepare_like(team: Team) -> None:
    global _timer

    def start() -> None:
        global _spare
        _spare = Team(team.links, team.starts)

    drop()
    is_cheap = team.members[0].plan.device == "cpu" and len(team.members) <= _MOST_RANKS
    is_here = all(link.route.is_local and not link.lost for link in team.links)
    if is_cheap and is_here and not team.mishap and settings.SPARE_RANKS.get():
        _timer = asyncio.get_running_loop().call_later(_AFTER_SECONDS, start)


def drop() -> None:
    global _spare
    if _timer:
        _timer.cancel()
    if _spare:
        _spare.disband()
    _spare = None
