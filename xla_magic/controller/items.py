"""Takes the items of --each in order, one or several at a time, and sums up how they ended."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from xla_magic import phrases
from xla_magic.controller.event_loop import wake
from xla_magic.controller.outcome import Outcome, StopRequest
from xla_magic.controller.spec import RunSpec
from xla_magic.protocol.events import Cause, RunState

_MOST_REPORTS = 5


async def run_items(
    spec: RunSpec, stop: StopRequest, run_item: Callable[[int], Awaitable[Outcome]], at_once: int
) -> Outcome:
    # A run without --each has the single item -1.
    waiting = sorted({*range(len(spec.items))} - {*spec.earlier_items}) or [-1]
    running: set[int] = set()
    unfinished: dict[int, Outcome] = {}
    latest = Outcome()

    async def take_items() -> None:
        nonlocal latest
        while waiting:
            item = waiting.pop(0)
            if stop.is_late and item > 0:
                unfinished[item] = Outcome(Cause.TIME_LIMIT)
                return
            running.add(item)
            may_go_on = False
            try:
                latest = await run_item(item)
                may_go_on = not latest.cause or (spec.keep_going and _is_items_own(latest))
                if latest.cause:
                    unfinished[item] = latest
            finally:
                running.remove(item)
                if not may_go_on:
                    waiting.clear()
                if not may_go_on and running and not stop.is_set:
                    stop.add()
                    wake()

    endings = await asyncio.gather(*(take_items() for _ in range(at_once)), return_exceptions=True)
    failed = {item: end for item, end in unfinished.items() if end.state is RunState.FAILED}
    if any(endings) and not failed:
        raise next(filter(None, endings))
    if len(failed) > 1:
        return _summed_up(spec, failed)
    if not unfinished:
        return latest
    item, outcome = next(iter((failed or unfinished).items()))
    label = f"{spec.items[item]}: " if spec.items and outcome.report else ""
    return replace(outcome, report=label + outcome.report)


def _is_items_own(failure: Outcome) -> bool:
    """Say whether the other items may fare better."""
    return failure.state is RunState.FAILED and failure.cause not in (Cause.HOST, Cause.PATCH)


def _summed_up(spec: RunSpec, failed: dict[int, Outcome]) -> Outcome:
    alike: dict[str, list[str]] = {}
    for item in sorted(failed):
        alike.setdefault(failed[item].report, []).append(spec.items[item])
    lines = [f"{len(failed)} of {len(spec.items)} items failed."]
    for number, (report, labels) in enumerate(alike.items()):
        text = report if number < _MOST_REPORTS else report.rpartition("\n")[2]
        lines.append(f"{phrases.shortened('; '.join(labels), 200)}: {text}")
    return replace(failed[min(failed)], report="\n".join(lines[: 10 * _MOST_REPORTS]))
