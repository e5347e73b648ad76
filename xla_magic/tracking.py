"""--track: a process that follows a run's folder and forwards its curves, as means over the ranks.

It has a process of its own, so that a tracker's imports and threads stay out of the kernel.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xla_magic.store.history import Reader
from xla_magic.store.run import Attempt, Run

Write = Callable[[str, str, float, float], object]
"""Takes a metric's name, the name of its axis, an x and a value."""
_LOOK_SECONDS = 0.5


def main(directory: str, *trackers: str) -> None:
    """The end of stdin says that all points have been stored."""
    reader, sent = Reader(Path(directory)), dict[tuple[Attempt, str], int]()
    writers: dict[Attempt, list[Write]] = {}
    os.set_blocking(0, False)
    with contextlib.ExitStack() as closing:
        is_over = False
        while not is_over:
            is_over = sys.stdin.buffer.read() == b""
            reader.read_on()
            for attempt in reader.run.attempts:
                finished = range(len(attempt.ranks) * bool(is_over or attempt.ended))
                for name, curve in attempt.curves.items():
                    if attempt not in writers:
                        writers[attempt] = [
                            _OPEN[own](reader.run, attempt, closing) for own in trackers
                        ]
                    start, sent[attempt, name] = (
                        sent.get((attempt, name), 0),
                        curve.settled(finished),
                    )
                    for slot in range(start, sent[attempt, name]):
                        for write in writers[attempt]:
                            write(name, curve.axis, curve.x(slot), curve.means[slot])
            time.sleep(0 if is_over else _LOOK_SECONDS)


def _parts(run: Run, attempt: Attempt) -> list[str]:
    item = [run.items[attempt.item]] if run.items else []
    again = [f"attempt-{attempt.number}"] * (attempt.number > 1)
    return [f"{run.name}-{run.id}".lstrip("-"), *item, *again]


def _tensorboard(run: Run, attempt: Attempt, closing: contextlib.ExitStack) -> Write:
    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    files = importlib.import_module("tensorboard.summary.writer.event_file_writer")
    folder = os.path.join(
        "runs", *(re.sub(r"[^\w=.+-]+", "_", own) for own in _parts(run, attempt))
    )
    writer = closing.enter_context(contextlib.closing(files.EventFileWriter(folder, 1000, 2)))

    def write(name: str, _: str, x: float, value: float) -> None:
        event = events.Event(wall_time=time.time(), step=round(x))
        event.summary.value.add(tag=name, simple_value=value)
        writer.add_event(event)

    return write


def _wandb(run: Run, attempt: Attempt, closing: contextlib.ExitStack) -> Write:
    tracked: Any = importlib.import_module("wandb").init(
        project=os.environ.get("WANDB_PROJECT", "xla_magic"),
        name=" ".join([run.name or run.id, *_parts(run, attempt)[1:]]),
        group=run.id,
        config=run.parameters,
        reinit="create_new",
    )
    closing.callback(tracked.finish)
    defined = set()

    def write(name: str, axis: str, x: float, value: float) -> None:
        axis = axis.removeprefix("optimizer ")
        if name not in defined:
            defined.add(name)
            tracked.define_metric(name, step_metric=axis)
        tracked.log({name: value, axis: x})

    return write


_OPEN = {"tensorboard": _tensorboard, "wandb": _wandb}
