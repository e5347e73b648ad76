"""Says in one screen which rank failed, at which line, what to do, and what is left of the run."""

import itertools
import os
import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import replace

from xla_magic import origins, phrases, settings
from xla_magic.controller.outcome import Outcome, RankStatus
from xla_magic.controller.reports import advice
from xla_magic.controller.reports.hangs import STAGES, grouped
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.events import Cause, RunState
from xla_magic.protocol.hosts import Exited
from xla_magic.protocol.places import THIS_CELL, Place, innermost_own
from xla_magic.protocol.ranks import RETURN_VALUE, Leaving, Raised, Stage, Stopped
from xla_magic.store.run import Run
from xla_magic.store.screen import plain_lines

_ROOM = 24
"""Lines for the errors. With advice and the footer, a report stays within 30."""
_MOST_GROUPS = 7
_MOST_ITEM_REPORTS = 5
_WORKERS_TRACEBACK = "Original Traceback (most recent call last):"
_WITHOUT_MONITOR = "To rule out xla_magic's own profiler and checks, run it with --no-monitor."


def blame(statuses: Sequence[RankStatus], spec: RunSpec) -> Outcome:
    """Give the outcome of an attempt in which some rank has failed."""
    culprits = _culprits(statuses)
    first = _groups_of(culprits)[0][0]
    cause = Cause.EXCEPTION if first.failed else Cause.DEATH
    at_opening = [_text_of(status) for status in culprits if status.stage is Stage.OPENING]
    if any(re.search(advice.BUSY, text) for text in at_opening):
        cause = Cause.CHIPS_BUSY
    elif any(re.search(advice.MESH, text) for text in at_opening):
        cause = Cause.MESH
    rank = first.rank if first.is_numbered else None
    others = [status for status in culprits if status is not first]
    return Outcome(cause, _explain(culprits, spec), rank, culprits=[first, *others])


def _culprits(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """Find the ranks that failed by themselves, the first cause first."""
    faulty = [status for status in statuses if status.is_faulty]
    faulty.sort(key=lambda status: status.fault_time or 0)
    causes = [status for status in faulty if not re.search(advice.LOST_PEER, _text_of(status))]
    if any(status.stage is Stage.OPENING for status in causes):  # The rest only waited for those.
        independent = [status for status in causes if "SliceBuilder grpc" not in _text_of(status)]
        causes = independent or causes
    mismatched = [status for status in causes if _is_mismatched(status)]
    if mismatched:  # Each side's message names both lines, so the odd ones out speak for all.
        odd = min(_groups_of(mismatched), key=len)
        causes = [status for status in causes if status in odd or status not in mismatched]
    return causes or faulty


def _groups_of(culprits: Sequence[RankStatus]) -> list[list[RankStatus]]:
    """Group the ranks that failed in the same way at the same place."""

    def failure(status: RankStatus) -> object:
        how = status.failed.chain[-1].type if status.failed else status.exit
        return status.stage, how, *_stack_of(status)

    return [sorted(group, key=lambda status: status.rank) for group in grouped(culprits, failure)]


def _explain(culprits: Sequence[RankStatus], spec: RunSpec) -> str:
    groups = _groups_of(culprits)
    shown = groups[:_MOST_GROUPS]
    way_out = []
    if any(map(_died_by_signal, culprits)) and settings.has_monitor(spec.placement.environment.env):
        way_out.append(_WITHOUT_MONITOR)
    room = (_ROOM - len(way_out)) // len(shown)
    lines = [line for group in shown for line in _section(group, room)]
    if rest := [status.rank for group in groups[_MOST_GROUPS:] for status in group]:
        lines.append(f"{phrases.ranks(rest)} failed in other ways: see report.txt.")
    hints = [spec.hint_for(status.failed.missing_name) for status in culprits if status.failed]
    hints += [hint for group in shown for hint in advice.for_text(_text_of(group[0]))]
    distinct_hints = list(dict.fromkeys(filter(None, hints)))
    return "\n".join([*lines, *distinct_hints[:2], *way_out])


def in_a_line(status: RankStatus) -> str:
    has_died = status.exit and not status.worker.link.lost  # Else we cannot know.
    if not (status.failed or has_died):
        return ""
    place = _place_of(status)
    what = _text(status.failed.chain[-1], 9)[0] if status.failed else death(status.exit)
    return phrases.shortened(f"{place.where()}: {what}" if place else what.rstrip(","), 200)


def in_full(culprits: Sequence[RankStatus]) -> str:
    """Write every error with every frame, for the run's folder."""
    sections = [_section(group, 10_000, whole=True) for group in _groups_of(culprits)]
    return "\n\n".join("\n".join(section) for section in sections)


def shutdown_problems(statuses: Iterable[RankStatus]) -> Iterable[str]:
    """Name the ranks that finished the cell, and then did not exit in good order."""
    unruly = [status for status in statuses if Leaving not in status.said]
    for group in grouped(unruly, lambda status: status.is_signalled or status.exit):
        how = death(group[0].exit, len(group))
        if group[0].is_signalled:
            how = "hung and was killed" if len(group) == 1 else "hung and were killed"
        who = phrases.ranks(status.rank for status in group)
        yield f"After finishing the cell, {who} {how} during shutdown. The results are complete."


def _text_of(status: RankStatus) -> str:
    """Give the text in which to search for known errors."""
    if not status.failed:
        evidence = status.exit.evidence if status.exit else ""
        return f"{evidence}\n{status.tail.decode(errors='replace')}"
    lines = []
    for error in status.failed.chain:
        lines.append(f"{error.type}: {error.text}")
        lines.append(" ".join(f"{place.file} {place.function}" for place in error.stack))
    return "\n".join(lines)


def _stack_of(status: RankStatus) -> list[Place]:
    return status.failed.chain[-1].stack if status.failed else status.stack or []


def _place_of(status: RankStatus) -> Place | None:
    stack = _stack_of(status)
    return innermost_own([frame for frame in stack if frame.file == THIS_CELL] or stack)


def death(exit: Exited | None, ranks: int = 1) -> str:
    code = exit.code if exit else None
    if code is None:
        return "died with the fork server, which was killed,"
    if code >= 0:
        return f"exited with code {code}"
    return f"{'was' if ranks == 1 else 'were'} killed by {phrases.signal_name(-code)}"


def _died_by_signal(status: RankStatus) -> bool:
    return bool(status.exit and not status.failed and (status.exit.code or 0) < 0)


def _is_mismatched(status: RankStatus) -> bool:
    return bool(status.failed and status.failed.chain[0].type == "CollectiveMismatch")


def _section(group: Sequence[RankStatus], room: int, whole: bool = False) -> list[str]:
    """Describe how a group of ranks failed, in `room` lines. With `whole`, shorten nothing."""
    first = group[0]
    place = _place_of(first)
    when = f" at {place.where()}" if place else ""
    if first.stage is not Stage.RUNNING:
        when = f" while {STAGES[first.stage]}"
    if not first.failed:
        return _died(group, when, room, whole)
    *earlier, last = first.failed.chain
    what = f"raised {last.type}"
    if last.type == "SystemExit":
        argument = phrases.shortened(last.text.partition("\n")[0], 80)
        what = f"called sys.exit({argument})"
    lines = [f"{_who(group)} {what}{when}"]
    messages = _messages(group, max(room // 3, 1), whole)
    room -= 1 + len(messages)
    if not whole:
        earlier = earlier[-max(room // 6, 1) :] if room >= 4 else []
    share = room // (len(earlier) + 1)
    for error in earlier:
        text = _text(error, max(share // 3, 1), whole)
        lines += [*_frames(error.stack, share - len(text) - 1, whole), *text]
        lines.append("  which caused:" if error.caused_next else "  and while handling that:")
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
    """Give each distinct message, since one line of code can fail differently on each rank."""
    errors = {status: status.failed.chain[-1] for status in group if status.failed}
    by_text = grouped(group, lambda status: errors[status].text)
    lines = []
    for same in by_text:
        text = _text(errors[same[0]], max(room // len(by_text), 1), whole)
        if len(by_text) > 1 and same[0].is_numbered:
            text[0] = f"[{phrases.spans(status.rank for status in same)}] {text[0]}"
        lines += text
    if len(lines) > max(room, 2):
        lines[max(room - 1, 1) :] = ["(the other ranks' messages are in report.txt)"]
    return lines


def _text(error: Raised, room: int, whole: bool = False) -> list[str]:
    lines = (f"{error.type}: {error.text}" if error.text else error.type).splitlines()
    if whole:
        return lines
    if summary := advice.memory_summary(error.text):
        return [f"{error.type}: {summary[0]}", *summary[1:]]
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
            hidden = places
            places = [hidden.pop()] if hidden[-1] is stack[-1] else []  # The innermost is shown.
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
        innermost = innermost_own(list(stack))
        return _frames([innermost], 1, whole) if innermost and room > 0 else []
    head = (room - 1) // 2
    return [*lines[:head], "  … (more in report.txt)", *lines[head + 1 - room :]]


def sum_up(outcomes: dict[int, Outcome], labels: Sequence[str]) -> Outcome:
    """Give the run's outcome from those of its items, which are in the order of their ends."""
    unfinished = [item for item, outcome in outcomes.items() if outcome.cause]
    failed = sorted(item for item in unfinished if outcomes[item].state is RunState.FAILED)
    if not unfinished:
        return list(outcomes.values())[-1]
    if len(failed) < 2:
        item = (failed or unfinished)[0]
        label = f"{labels[item]}: " if labels and outcomes[item].report else ""
        return replace(outcomes[item], report=label + outcomes[item].report)
    lines = [f"{len(failed)} of {len(labels)} items failed."]
    for number, items in enumerate(grouped(failed, lambda item: outcomes[item].report)):
        text = outcomes[items[0]].report
        if number >= _MOST_ITEM_REPORTS:
            text = text.rpartition("\n")[2]
        lines.append(f"{phrases.shortened('; '.join(labels[item] for item in items), 200)}: {text}")
    return replace(outcomes[failed[0]], report="\n".join(lines[: 10 * _MOST_ITEM_REPORTS]))


def at_time_limit(outcome: Outcome, spec: RunSpec, run: Run) -> str:
    ways = " ".join(_ways_to_go_on(outcome, spec, run))
    hint = "To go on from here another time, save the training with xla_magic.Checkpoint."
    return f"Stopped for the time limit of {phrases.duration(spec.time_limit or 0)}. {ways or hint}"


def unset_results(outcome: Outcome, spec: RunSpec, names: Sequence[str]) -> list[str]:
    """Warn of each result that the time limit has left out. `names` have come back."""
    warnings = [
        f"The time limit came before the cell gave `{name}`. The notebook's `{name}` is unchanged."
        for name in (*spec.outs, *spec.gathers)
        if name not in (*names, RETURN_VALUE)
    ]
    return warnings + _gaps(outcome, spec, names)


def after_failure(outcome: Outcome, spec: RunSpec, run: Run, names: Sequence[str]) -> list[str]:
    """Say what is left of the run. `names` are those of the results that have come back."""
    lines = _ways_to_go_on(outcome, spec, run)
    returned = (RETURN_VALUE, f"{RETURN_VALUE}_unfinished")
    if variables := [f"`{name}`" for name in names if name not in returned]:
        line = f"%xla_recover {run.id} will bring {phrases.listed(variables)} into the notebook."
        if not run.stored or run.finished_items - run.stored_items:
            line += " That holds only until the kernel restarts, or three more runs have failed."
        lines.append(" ".join([line, *_gaps(outcome, spec, names)]))
    if RETURN_VALUE in names:
        lines.append(f"xla_magic.last_run().results still has `{RETURN_VALUE}`.")
    rank = "" if outcome.rank is None else f" --rank {outcome.rank}"
    item = ""
    if outcome.rank is not None and spec.items:
        failed = [attempt.item for attempt in run.attempts if attempt.state == RunState.FAILED]
        item = f" --item {min(set(failed) - run.finished_items, default=run.current.item)}"
    where = str(run.directory).removeprefix(f"{spec.placement.notebook.cwd}/")
    return [*lines, f"Logs: %xla_logs {run.id}{item}{rank}, or {where} (%xla_runs lists all runs)"]


def _gaps(outcome: Outcome, spec: RunSpec, names: Sequence[str]) -> list[str]:
    gaps = []
    for name in spec.gathers:
        lacking = [status.rank for status in outcome.active if name not in status.result_names]
        if lacking and name in names and not spec.items:
            gaps.append(f"`{name}` has None for {phrases.ranks(lacking)}.")
    return gaps


def _ways_to_go_on(outcome: Outcome, spec: RunSpec, run: Run) -> list[str]:
    ways = [status.said[Stopped].text for status in outcome.statuses if Stopped in status.said][:1]
    unfinished = {*range(len(spec.items))} - run.finished_items
    if unfinished and run.finished_items:
        ways.append(f"To go on from {spec.items[min(unfinished)]}, add --resume {run.id}.")
    return ways
