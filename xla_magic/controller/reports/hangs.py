"""Where the ranks are, and whether their waiting can ever end."""

from collections.abc import Collection, Sequence

from xla_magic import phrases
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.rank_status import RankStatus
from xla_magic.protocol.events import Cause
from xla_magic.protocol.places import innermost_own
from xla_magic.protocol.ranks import Stage

STAGES = {
    Stage.OPENING: "opening the device",
    Stage.LOADING: "loading the notebook's variables",
    Stage.RUNNING: "running",
    Stage.RETURNING: "returning results",
}
_MOST_GROUPS = 10


def picture(statuses: Sequence[RankStatus]) -> str:
    """Write a line for each place where ranks are, the most crowded first."""
    groups: dict[str, list[RankStatus]] = {}
    for status in statuses:
        if status.is_active or not status.is_idle:
            groups.setdefault(_whereabouts(status), []).append(status)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), group[1][0].rank))
    lines = [f"  {_who(group)} {place}" for place, group in ordered]
    if len(lines) > _MOST_GROUPS:
        lines[_MOST_GROUPS - 1 :] = [f"  and {len(lines) - _MOST_GROUPS + 1} more places"]
    return "\n".join(lines)


def stranded(statuses: Collection[RankStatus]) -> Outcome | None:
    """Return the failure, if some ranks wait for what cannot come."""
    waiters = [status for status in statuses if status.waiting and not status.is_idle]
    leavers = [status for status in statuses if status.finished and _holds_up([status], waiters)]
    if leavers:
        stuck = [waiter for waiter in waiters if _holds_up(leavers, [waiter])]
        ranks = [status.rank for status in leavers]
        operation = stuck[0].collective or "a collective"
        text = (
            f"{phrases.ranks(ranks)} finished the cell while the others wait in {operation}.\n"
            f"{picture(stuck)}\n"
            "Every rank must reach every collective. Look for `if rank == ...`, an early exit, or "
            "loaders of unequal length."
        )
        return Outcome(Cause.HANG, text, min(ranks))
    blocked = [status for status in waiters if status.collective]
    if len({status.waiting.group for status in blocked if status.waiting}) < 2:
        return None
    while blocked:  # Drop the ranks that no blocked rank holds up. What remains is a cycle.
        held_up = [waiter for waiter in blocked if _holds_up(blocked, [waiter])]
        if len(held_up) == len(blocked):
            text = f"the ranks wait for each other in different collectives.\n{picture(blocked)}"
            return Outcome(Cause.HANG, text)
        blocked = held_up
    return None


def _holds_up(statuses: list[RankStatus], waiters: list[RankStatus]) -> bool:
    return any(_is_behind(status, waiter) for status in statuses for waiter in waiters)


def _is_behind(status: RankStatus, waiter: RankStatus) -> bool:
    """Whether the rank had yet to enter the collective that `waiter` is in, when it last spoke."""
    wait = waiter.waiting
    last = status.finished or status.waiting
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
    spans = phrases.spans(status.rank for status in group)
    return f"{len(group)} ranks ({phrases.shortened(spans, 40)})"


def _whereabouts(status: RankStatus) -> str:
    if status.finished:
        return "finished"
    if status.failed or status.exit:
        return "failed"
    stack_at_wait = status.waiting.stack if status.waiting else []
    place = innermost_own(status.stack or stack_at_wait)
    if place is None:
        return STAGES[status.stage]
    doing = ""
    if status.collective:
        doing = f", waiting in {status.collective}"
    elif status.pulse.doing:
        doing = ", compiling"
    elif status.stage is not Stage.RUNNING:
        doing = f", {STAGES[status.stage]}"
    return f"at {place.where()}{doing}: {phrases.shortened(place.text, 100)}"
