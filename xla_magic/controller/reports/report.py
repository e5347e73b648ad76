"""Says in one screen which rank failed, at which line, what to do, and what is left of the run."""

from __future__ import annotations

import itertools
import os
import re
import signal
from collections.abc import Callable, Sequence

from xla_magic import origins, phrases
from xla_magic.controller.outcome import Outcome
from xla_magic.controller.rank_status import RankStatus
from xla_magic.controller.reports import advice
from xla_magic.controller.reports.hangs import STAGES
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.events import Cause
from xla_magic.protocol.hosts import Exited
from xla_magic.protocol.places import THIS_CELL, Place, innermost_own
from xla_magic.protocol.ranks import RETURN_VALUE, Raised, Stage
from xla_magic.store.run import Run
from xla_magic.store.screen import plain_lines

_ROOM = 24
"""Lines for the errors. With advice and the footer, a report stays within 30."""
_MOST_GROUPS = 7
_WORKERS_TRACEBACK = "Original Traceback (most recent call last):"
_WITHOUT_MONITOR = "To rule out xla_magic's own profiler and checks, run it with --no-monitor."


def culprits(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """The ranks that failed by themselves, first cause first."""
    faulty = sorted(
        (status for status in statuses if status.is_faulty), key=lambda status: status.order
    )
    causes = [status for status in faulty if not _lost_its_peer(status)]
    if any(status.stage is Stage.OPENING for status in causes):  # The rest only waited for those.
        causes = [
            status for status in causes if "SliceBuilder grpc" not in text_of(status)
        ] or causes
    mismatched = [status for status in causes if _raised(status, "CollectiveMismatch")]
    if mismatched:  # Each side's message names both lines, so the odd ones out speak for all.
        odd = min(groups_of(mismatched), key=len)
        causes = [status for status in causes if status in odd or status not in mismatched]
    return causes or faulty


def cause_of(culprits: Sequence[RankStatus]) -> Cause:
    opening = [status for status in culprits if status.stage is Stage.OPENING]
    if any(re.search(advice.BUSY, text_of(status)) for status in opening):
        return Cause.CHIPS_BUSY
    if any(re.search(advice.MESH, text_of(status)) for status in opening):
        return Cause.MESH
    return Cause.EXCEPTION if groups_of(culprits)[0][0].failed else Cause.DEATH


def groups_of(causes: Sequence[RankStatus]) -> list[list[RankStatus]]:
    groups: dict[object, list[RankStatus]] = {}
    for status in causes:
        last = status.failed.chain[-1] if status.failed else None
        what = (last.type, *last.stack) if last else (status.exit, *(status.stack or ()))
        groups.setdefault((status.stage, what), []).append(status)
    return [sorted(group, key=lambda status: status.rank) for group in groups.values()]


def explain(
    causes: Sequence[RankStatus], about_name: Callable[[str], str], *, has_monitor: bool = True
) -> str:
    """`about_name` gives advice on a name that a rank lacked."""
    groups = groups_of(causes)
    shown = groups[:_MOST_GROUPS]
    way_out = [_WITHOUT_MONITOR] if has_monitor and any(map(_died_by_signal, causes)) else []
    room = (_ROOM - len(way_out)) // len(shown)
    lines = [line for group in shown for line in _section(group, room)]
    if rest := [status.rank for group in groups[_MOST_GROUPS:] for status in group]:
        lines.append(f"{phrases.ranks(rest)} failed in other ways: see report.txt.")
    hints = [about_name(status.failed.missing_name) for status in causes if status.failed]
    hints += [hint for group in shown for hint in advice.for_text(text_of(group[0]))]
    return "\n".join([*lines, *list(dict.fromkeys(filter(None, hints)))[:2], *way_out])


def in_a_line(status: RankStatus) -> str:
    if not (status.failed or status.exit):
        return ""
    stack = status.failed.chain[-1].stack if status.failed else status.stack or []
    place = innermost_own([frame for frame in stack if frame.file == THIS_CELL] or stack)
    what = _text(status.failed.chain[-1], 9, False)[0] if status.failed else death(status.exit)
    return phrases.shortened(f"{place.where()}: {what}" if place else what.rstrip(","), 200)


def in_full(causes: Sequence[RankStatus]) -> str:
    """Every error with every frame, for the run's folder."""
    return "\n\n".join("\n".join(_section(group, 10_000, True)) for group in groups_of(causes))


def text_of(status: RankStatus) -> str:
    if status.failed:
        return "\n".join(
            f"{link.type}: {link.text}\n{' '.join(f'{p.file} {p.function}' for p in link.stack)}"
            for link in status.failed.chain
        )
    return f"{status.exit.evidence if status.exit else ''}\n{status.tail.decode(errors='replace')}"


def death(exit: Exited | None, ranks: int = 1) -> str:
    code = exit.code if exit else None
    if code is None:
        return "died with the fork server, which was killed,"
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"{'was' if ranks == 1 else 'were'} killed by {names.get(-code, f'signal {-code}')}"


def _died_by_signal(status: RankStatus) -> bool:
    return bool(status.exit and not status.failed and (status.exit.code or 0) < 0)


def _raised(status: RankStatus, kind: str) -> bool:
    return bool(status.failed and status.failed.chain[0].type == kind)


def _lost_its_peer(status: RankStatus) -> bool:
    return bool(re.search(advice.LOST_PEER, text_of(status)))


def _section(group: Sequence[RankStatus], room: int, whole: bool = False) -> list[str]:
    first = group[0]
    stack = first.failed.chain[-1].stack if first.failed else first.stack or []
    place = innermost_own([frame for frame in stack if frame.file == THIS_CELL] or stack)
    when = f" at {place.where()}" if place else ""
    if first.stage is not Stage.RUNNING:
        when = f" while {STAGES[first.stage]}"
    if not first.failed:
        return _died(group, when, room, whole)
    last = first.failed.chain[-1]
    what = (
        f"called sys.exit({_line(last.text)})"
        if last.type == "SystemExit"
        else f"raised {last.type}"
    )
    lines = [f"{_who(group)} {what}{when}"]
    messages = _messages(group, max(room // 3, 1), whole)
    room -= 1 + len(messages)
    earlier = first.failed.chain[:-1] if whole else first.failed.chain[:-1][-max(room // 6, 1) :]
    earlier = earlier if room >= 4 else []
    share = room // (len(earlier) + 1)
    for link in earlier:
        text = _text(link, max(share // 3, 1), whole)
        lines += [*_frames(link.stack, share - len(text) - 1, whole), *text]
        lines.append("  which caused:" if link.caused_next else "  and while handling that:")
    return [*lines, *_frames(last.stack, share, whole), *messages]


def _died(group: Sequence[RankStatus], when: str, room: int, whole: bool) -> list[str]:
    first = group[0]
    assert first.exit
    verb = death(first.exit, len(group))
    notes = [first.exit.evidence] if first.exit.evidence else []
    if first.exit.code == -signal.SIGKILL and not notes:
        notes.append("Something outside the run killed it. Lack of memory is the usual reason.")
    if first.exit.code == 0:
        notes.append("It left before the end of the cell. To finish a rank early, use sys.exit(0).")
    said = [line for line in plain_lines(first.tail) if line.strip()][-min(room // 3, 6) :]
    if said and room >= 6:
        notes += ["Its last output:", *(f"  | {phrases.shortened(line, 200)}" for line in said)]
    frames = _frames(first.stack or [], room - 1 - len(notes), whole)
    return [f"{_who(group)} {verb}{when}".rstrip(","), *frames, *notes]


def _who(group: Sequence[RankStatus]) -> str:
    hosts = sorted({status.host for status in group if status.host})
    on = f" (on {phrases.shortened(phrases.listed(hosts), 60)})" if hosts else ""
    if all(status.is_numbered for status in group):
        return phrases.ranks(status.rank for status in group) + on
    return ("a rank" if len(group) == 1 else f"{len(group)} ranks") + on


def _messages(group: Sequence[RankStatus], room: int, whole: bool) -> list[str]:
    """One line of code can fail with a different message on each rank."""
    by_text: dict[str, tuple[Raised, list[RankStatus]]] = {}
    for status in group:
        assert status.failed
        by_text.setdefault(status.failed.chain[-1].text, (status.failed.chain[-1], []))[1].append(
            status
        )
    lines = []
    for link, same in by_text.values():
        text = _text(link, max(room // len(by_text), 1), whole)
        label = f"[{phrases.spans(status.rank for status in same)}] " * (len(by_text) > 1)
        lines += [label * same[0].is_numbered + text[0], *text[1:]]
    if len(lines) > max(room, 2):
        lines[max(room - 1, 1) :] = ["(the other ranks' messages are in report.txt)"]
    return lines


def _text(link: Raised, room: int, whole: bool) -> list[str]:
    lines = (f"{link.type}: {link.text}" if link.text else link.type).splitlines()
    if whole:
        return lines
    if summary := advice.memory_summary(link.text):
        return [f"{link.type}: {summary[0]}", *summary[1:]]
    if _WORKERS_TRACEBACK in lines:
        lines = _without_library_frames(lines)
    lines = [phrases.shortened(line, 400) for line in lines if line.strip()]
    if len(lines) > room:
        lines = lines[:room]
        lines[-1] += " … (more in report.txt)"
    return lines


def _without_library_frames(lines: list[str]) -> list[str]:
    """A DataLoader puts its worker's traceback into the message, with the cause at the end."""
    innermost = []
    for line, code in itertools.pairwise(lines):
        frame = re.match(r'  File "(.*)", (line \d+, in .*)', line)
        if frame and origins.is_users(frame[1]):
            innermost = [f"  {os.path.basename(frame[1])}, {frame[2]}: {code.strip()}"]
    first, *rest = (line for line in lines if line[:1] != " " and line != _WORKERS_TRACEBACK)
    return [first, *innermost, *rest]


def _frames(stack: Sequence[Place], room: int, whole: bool) -> list[str]:
    lines: list[str] = []
    for is_library, run in itertools.groupby(stack, lambda place: place.kind == "library"):
        places = list(run)
        if is_library and not whole:
            is_innermost = places[-1] is stack[-1]
            hidden, places = (places[:-1], places[-1:]) if is_innermost else (places, [])
            if hidden:
                names = dict.fromkeys(re.split(r"[/.]", place.file)[0] for place in hidden)
                lines.append(f"  … {phrases.count(len(hidden), 'frame')} in {', '.join(names)}")
        for place, same in itertools.groupby(places):
            inside = "" if place.function == "<module>" else f", in {place.function}"
            times = len(list(same))
            repeats = f"  ({times} times)" if times > 1 else ""
            lines.append(f"  {place.where()}{inside}: {place.text}{repeats}".rstrip(": "))
    if len(lines) <= room:
        return lines
    if room < 3:
        own = innermost_own(list(stack))
        return _frames([own], 1, whole) if own and room > 0 else []
    head = (room - 1) // 2
    return [*lines[:head], "  … (more in report.txt)", *lines[head + 1 - room :]]


def _line(text: str) -> str:
    return phrases.shortened(text.partition("\n")[0], 80)


def at_time_limit(outcome: Outcome, spec: RunSpec, run: Run) -> str:
    """One line."""
    ways = [outcome.how_to_go_on, _next_item(spec, run)]
    if not any(ways):
        ways = ["To go on from here another time, save the training with xla_magic.Checkpoint."]
    limit = phrases.duration(spec.time_limit or 0)
    return " ".join([f"Stopped for the time limit of {limit}.", *filter(None, ways)])


def after_failure(outcome: Outcome, spec: RunSpec, run: Run, names: Sequence[str]) -> list[str]:
    """`names` are those of the results that have come back."""
    lines = [outcome.how_to_go_on, _next_item(spec, run)]
    if variables := [
        f"`{name}`"
        for name in names
        if not name.startswith(RETURN_VALUE + "_") and name != RETURN_VALUE
    ]:
        line = f"%xla_recover {run.id} will bring {phrases.listed(variables)} into the notebook."
        active = [status for status in outcome.statuses if status.is_active]
        for name in (name for name in spec.gathers if name in names and not spec.items):
            if lacking := [status.rank for status in active if name not in status.result_names]:
                line += f" `{name}` has None for {phrases.ranks(lacking)}."
        lines.append(line)
    if RETURN_VALUE in names:
        lines.append(f"xla_magic.last_run().results still has `{RETURN_VALUE}`.")
    return list(filter(None, lines))


def _next_item(spec: RunSpec, run: Run) -> str:
    if not 0 < run.finished_items < len(spec.items):
        return ""
    return f"To go on from {spec.items[run.finished_items]}, add --resume {run.id}."
