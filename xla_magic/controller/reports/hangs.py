"""Where the ranks are, and whether their waiting can ever end."""

from __future__ import annotations

from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.rank_status import RankStatus
from xla_magic.protocol.events import Cause
from xla_magic.protocol.places import Place, innermost_own
from xla_magic.protocol.ranks import Stage

STAGES = {
    Stage.OPENING: "opening the device",
    Stage.LOADING: "loading the notebook's variables",
    Stage.RUNNING: "running",
    Stage.RETURNING: "returning results",
}
_MOST_GROUPS = 10


def picture(statuses: Sequence[RankStatus]) -> str:
    """One line for each place where ranks are, the most crowded first."""
    groups: dict[str, list[RankStatus]] = {}
    for status in statuses:
        if status.is_active or not status.is_idle:
            groups.setdefault(_whereabouts(status), []).append(status)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), group[1][0].rank))
    lines = [f"  {_who(group)} {place}" for place, group in ordered]
    if len(lines) > _MOST_GROUPS:
        lines[_MOST_GROUPS - 1 :] = [f"  and {len(lines) - _MOST_GROUPS + 1} more places"]
    return "\n".join(lines)


def stranded(statuses: Sequence[RankStatus]) -> Outcome | None:
    """The failure, if some ranks wait for what cannot come."""
    by_rank = {status.rank: status for status in statuses}
    waiters = [status for status in statuses if status.waiting and not status.is_idle]
    finished = [status for status in statuses if status.finished]
    left = {status.rank for waiter in waiters for status in finished if _is_behind(status, waiter)}
    if left:
        stuck = [status for status in waiters if any(_is_behind(by_rank[n], status) for n in left)]
        assert stuck[0].waiting
        operation = stuck[0].waiting.operation or "a collective"
        text = (
            f"{phrases.ranks(left)} finished the cell while the others wait in {operation}.\n"
            f"{picture(stuck)}\n"
            "Every rank must reach every collective. Look for `if rank == ...`, an early exit, or "
            "loaders of unequal length."
        )
        return Outcome(Cause.HANG, text, min(left))
    blocked = [status for status in waiters if status.waiting and status.waiting.operation]
    if len({status.waiting.group for status in blocked if status.waiting}) < 2:
        return None
    while len(still := [w for w in blocked if any(_is_behind(o, w) for o in blocked)]) < len(
        blocked
    ):
        blocked = still
    if blocked:
        text = f"the ranks wait for each other in different collectives.\n{picture(blocked)}"
        return Outcome(Cause.HANG, text)
    return None


def _is_behind(status: RankStatus, waiter: RankStatus) -> bool:
    """Whether `one` had yet to enter the collective that `waiter` is in, when it last spoke."""
    wait, last = waiter.waiting, status.finished or status.waiting
    if not wait or not last:
        return False
    is_short = last.collectives.get(wait.group, 0) < wait.collectives[wait.group]
    return is_short and status.rank in wait.members


def _who(group: Sequence[RankStatus]) -> str:
    if not all(status.is_numbered for status in group):
        hosts = sorted({status.host for status in group if status.host})
        return phrases.count(len(group), "rank") + (f" on {phrases.listed(hosts)}" if hosts else "")
    if len(group) == 1:
        return f"rank {group[0].rank}"
    return f"{len(group)} ranks ({phrases.shortened(phrases.spans(o.rank for o in group), 40)})"


def _whereabouts(status: RankStatus) -> str:
    if status.finished:
        return "finished"
    if status.failed or status.exit:
        return "failed"
    stack: list[Place] = status.stack or (status.waiting.stack if status.waiting else [])
    place = innermost_own(stack)
    doing = "" if status.stage is Stage.RUNNING else f", {STAGES[status.stage]}"
    doing = ", compiling" if status.doing else doing
    if place is None:
        return STAGES[status.stage]
    if status.waiting and status.waiting.operation:
        doing = f", waiting in {status.waiting.operation}"
    return f"at {place.where()}{doing}: {phrases.shortened(place.text, 100)}"
