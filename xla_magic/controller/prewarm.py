"""Ranks forked ahead of time, while the user is thinking. Only on CPU, where no chip is taken."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Sequence

from xla_magic.controller.hosts.link import Link
from xla_magic.controller.worker_group import WorkerGroup
from xla_magic.protocol.hosts import Start

_MOST_RANKS = 32
_AFTER_SECONDS = 0.03
"""Lets the cell that has just ended return first."""


class Prewarm:
    def __init__(self) -> None:
        self._spare: WorkerGroup | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def group_for(self, links: Sequence[Link], starts: Sequence[Start]) -> WorkerGroup:
        """The spare ranks, if they are just what fresh ones would be, or else fresh ones."""
        spare, self._spare = self._spare, None
        self.drop()
        if spare:
            if (
                spare.links == list(links)
                and _will_do(spare.starts, starts)
                and await spare.is_fresh()
            ):
                return spare
            spare.close()
        return WorkerGroup(links, starts)

    def prepare_like(self, group: WorkerGroup) -> None:
        def start() -> None:
            self._spare = WorkerGroup(group.links, group.starts)

        self.drop()
        is_cheap = group.workers[0].plan.device == "cpu" and len(group.workers) <= _MOST_RANKS
        is_here = all(link.transport.is_local and not link.lost for link in group.links)
        if is_cheap and is_here and not group.host_failure:
            self._timer = asyncio.get_running_loop().call_later(_AFTER_SECONDS, start)

    def drop(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._spare:
            self._spare.close()
        self._spare = None


def _will_do(have: Sequence[Start], want: Sequence[Start]) -> bool:
    """They may have imported more modules. All else must be the same."""
    return len(have) == len(want) and all(
        set(ours.warm.modules) >= set(theirs.warm.modules)
        and ours.processes == theirs.processes
        and dataclasses.replace(ours.warm, modules=theirs.warm.modules) == theirs.warm
        for ours, theirs in zip(have, want, strict=True)
    )
