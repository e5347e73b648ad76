"""Ranks forked ahead of time, while the user is thinking. Only on CPU, where no chip is taken."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from xla_magic import settings
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.worker_group import WorkerGroup, same_but_for_modules
from xla_magic.protocol.hosts import Start

_MOST_RANKS = 32
_AFTER_SECONDS = 0.03
"""Lets the cell that has just ended return first."""
_spare: WorkerGroup | None = None
_timer: asyncio.TimerHandle | None = None


async def group_for(links: Sequence[Link], starts: Sequence[Start]) -> WorkerGroup:
    """The spare ranks, if they are just what fresh ones would be, or else fresh ones."""
    global _spare
    spare, _spare = _spare, None
    drop()
    if spare:
        fits = spare.links == list(links) and same_but_for_modules(spare.starts, starts)
        if fits and await spare.is_fresh():
            return spare
        spare.close()
    return WorkerGroup(links, starts)


def prepare_like(group: WorkerGroup) -> None:
    global _timer

    def start() -> None:
        global _spare
        _spare = WorkerGroup(group.links, group.starts)

    drop()
    is_cheap = group.workers[0].plan.device == "cpu" and len(group.workers) <= _MOST_RANKS
    is_here = all(link.transport.is_local and not link.lost for link in group.links)
    if is_cheap and is_here and not group.host_failure and settings.SPARE_RANKS.get():
        _timer = asyncio.get_running_loop().call_later(_AFTER_SECONDS, start)


def drop() -> None:
    global _spare
    if _timer:
        _timer.cancel()
    if _spare:
        _spare.close()
    _spare = None
