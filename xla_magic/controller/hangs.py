"""Where the ranks are, and whether their waiting can ever end."""

from __future__ import annotations

from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.controller.rank_status import RankStatus
from xla_magic.protocol.ranks import Place
from xla_magic.worker.stacks import innermost_own

STAGES = {
    "opening": "opening the device",
    "loading": "loading the notebook's variables",
    "running": "running",
    "returning": "returning results",
}
_MOST_GROUPS = 10


def picture(statuses: Sequence[RankStatus]) -> str:
    """One line for each place where ranks are, the most crowded first."""
    groups: dict[str, list[RankStatus]] = {}
    for one in statuses:
        if one.is_active or not one.is_idle:
            groups.setdefault(_whereabouts(one), []).append(one)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), group[1][0].rank))
    lines = [f"  {_who(group)} {place}" for place, group in ordered]
    if len(lines) > _MOST_GROUPS:
        lines[_MOST_GROUPS - 1 :] = [f"  and {len(lines) - _MOST_GROUPS + 1} more places"]
    return "\n".join(lines)


def stranded(statuses: Sequence[RankStatus]) -> tuple[int | None, str] | None:
    """The rank to blame and the report, if some ranks wait for what cannot come."""
    by_rank = {one.rank: one for one in statuses}
    waiters = [one for one in statuses if one.waiting and not one.is_idle]
    finished = [one for one in statuses if one.finished]
    left = {one.rank for waiter in waiters for one in finished if _is_behind(one, waiter)}
    if left:
        stuck = [one for one in waiters if any(_is_behind(by_rank[n], one) for n in left)]
        assert stuck[0].waiting
        operation = stuck[0].waiting.operation or "a collective"
        return min(left), (
            f"{phrases.ranks(left)} finished the cell while the others wait in {operation}.\n"
            f"{picture(stuck)}\n"
            "Every rank must reach every collective. Look for `if rank == ...`, an early exit, or "
            "loaders of unequal length."
        )
    blocked = [one for one in waiters if one.waiting and one.waiting.operation]
    if len({one.waiting.group for one in blocked if one.waiting}) < 2:
        return None
    while len(still := [w for w in blocked if any(_is_behind(o, w) for o in blocked)]) < len(
        blocked
    ):
        blocked = still
    if blocked:
        return None, f"the ranks wait for each other in different collectives.\n{picture(blocked)}"
    return None


def _is_behind(one: RankStatus, waiter: RankStatus) -> bool:
    """Whether `one` had yet to enter the collective that `waiter` is in, when it last spoke."""
    wait, last = waiter.waiting, one.finished or one.waiting
    if not wait or not last:
        return False
    is_short = last.collectives.get(wait.group, 0) < wait.collectives[wait.group]
    return is_short and one.rank in wait.members


def _who(group: Sequence[RankStatus]) -> str:
    if not all(one.is_numbered for one in group):
        hosts = sorted({one.host for one in group if one.host})
        return phrases.count(len(group), "rank") + (f" on {phrases.listed(hosts)}" if hosts else "")
    if len(group) == 1:
        return f"rank {group[0].rank}"
    return f"{len(group)} ranks ({phrases.shortened(phrases.spans(o.rank for o in group), 40)})"


def _whereabouts(one: RankStatus) -> str:
    if one.finished:
        return "finished"
    if one.failed or one.exit:
        return "failed"
    stack: list[Place] = one.stack or (one.waiting.stack if one.waiting else [])
    place = innermost_own(stack)
    doing = "" if one.stage == "running" else f", {STAGES[one.stage]}"
    if place is None:
        return STAGES[one.stage]
    if one.waiting and one.waiting.operation:
        doing = f", waiting in {one.waiting.operation}"
    return f"at {place.where()}{doing}: {phrases.shortened(place.text, 100)}"
