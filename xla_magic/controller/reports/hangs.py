"""Where the ranks are, and whether their waiting can ever end."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from xla_magic import origins, phrases
from xla_magic.controller.outcome import Outcome, RankStatus
from xla_magic.protocol import places
from xla_magic.protocol.events import Cause
from xla_magic.protocol.places import THIS_CELL, Place, innermost_own
from xla_magic.protocol.ranks import Source, Stage

T = TypeVar("T")
STAGES = {
    Stage.OPENING: "opening the device",
    Stage.LOADING: "loading the notebook's variables",
    Stage.RUNNING: "running",
    Stage.RETURNING: "returning results",
}
_MOST_GROUPS = 10
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def grouped(things: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return list(groups.values())


def picture(statuses: Sequence[RankStatus]) -> str:
    """Write a line for each place where ranks are, the most crowded first."""
    shown = [status for status in statuses if status.is_active or not status.is_idle]
    groups = sorted(grouped(shown, _whereabouts), key=lambda group: (-len(group), group[0].rank))
    lines = [f"  {_who(group)} {_whereabouts(group[0])}" for group in groups]
    if len(lines) > _MOST_GROUPS:
        lines[_MOST_GROUPS - 1 :] = [f"  and {len(lines) - _MOST_GROUPS + 1} more places"]
    return "\n".join(lines)


def stranded(statuses: Sequence[RankStatus]) -> Outcome | None:
    """Return the failure, if some ranks wait for what cannot come."""
    waiters = [status for status in statuses if status.waiting and not status.is_idle]
    leavers = [status for status in statuses if status.finished and _held_up(waiters, [status])]
    if leavers:
        stuck = _held_up(waiters, by=leavers)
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
        held_up = _held_up(blocked, by=blocked)
        if len(held_up) == len(blocked):
            text = f"the ranks wait for each other in different collectives.\n{picture(blocked)}"
            return Outcome(Cause.HANG, text)
        blocked = held_up
    return None


def _held_up(waiters: list[RankStatus], by: list[RankStatus]) -> list[RankStatus]:
    return [waiter for waiter in waiters if any(_is_behind(status, waiter) for status in by)]


def _is_behind(status: RankStatus, waiter: RankStatus) -> bool:
    """Whether the rank had yet to enter the collective that `waiter` is in, when it last spoke."""
    wait = waiter.waiting
    last = status.finished or status.waiting
    assert wait and last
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


def traced_threads(
    trace: bytes, sources: Mapping[str, Source], this_cell: str
) -> tuple[dict[int | None, list[Place]], int | None]:
    """Read faulthandler's text. Return each thread's stack, and the thread that was running."""
    cells = {path.encode("ascii", "backslashreplace").decode(): path for path in sources}
    stacks: dict[int | None, list[Place]] = {}
    current = None
    for kind, thread, frames in _THREAD.findall(trace.decode(errors="replace")):
        stack = []
        for path, line, function in reversed(_FRAME.findall(frames)):
            if path in cells:
                source = sources[cells[path]]
                code = "".join(source.text.split("\n")[int(line) - 1 : int(line)]).strip()
                label = THIS_CELL if cells[path] == this_cell else source.label
                stack.append(Place(label, int(line), function, code, "cell"))
            elif not origins.is_ours(path) and not path.startswith("<"):
                stack.append(places.outside_cells(path, int(line), function, ""))
        stacks[int(thread, 16)] = places.from_first_own(stack)
        if kind == "Current thread":
            current = int(thread, 16)
    return stacks, current
