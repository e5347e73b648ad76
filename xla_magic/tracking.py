"""--track: a process that follows a run's folder and forwards its curves, as means over the ranks.

It has a process of its own, so that a tracker's imports and threads stay out of the kernel.
"""

import contextlib
import importlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xla_magic.store.curves import Curve
from xla_magic.store.history import Reader
from xla_magic.store.run import Attempt, Run

Write = Callable[[str, str, float, float], object]
"""Takes a metric's name, the name of its axis, an x and a value."""
_LOOK_SECONDS = 0.5


def main(directory: str, *trackers: str) -> None:
    """Follow the run until stdin ends, which says that all points have been stored."""
    reader = Reader(Path(directory))
    writers: dict[Attempt, list[Write]] = {}
    sent: dict[Curve, int] = {}
    os.set_blocking(0, False)
    with contextlib.ExitStack() as closing:
        while True:
            is_over = sys.stdin.buffer.read() == b""
            reader.read_on()
            run = reader.run
            for attempt in run.attempts:
                if attempt.curves and attempt not in writers:
                    writers[attempt] = [_OPEN[name](run, attempt, closing) for name in trackers]
                for name, curve in attempt.curves.items():
                    end = len(curve.means) if is_over or attempt.ended else curve.settled(())
                    for slot in range(sent.get(curve, 0), end):
                        for write in writers[attempt]:
                            write(name, curve.axis, curve.x(slot, curve.axis), curve.means[slot])
                    sent[curve] = end
            if is_over:
                return
            time.sleep(_LOOK_SECONDS)


def _tensorboard(run: Run, attempt: Attempt, closing: contextlib.ExitStack) -> Write:
    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    files = importlib.import_module("tensorboard.summary.writer.event_file_writer")
    parts = [f"{run.name}-{run.id}".lstrip("-"), *_attempt_labels(run, attempt)]
    folder = os.path.join("runs", *(re.sub(r"[^\w=.+-]+", "_", part) for part in parts))
    writer = closing.enter_context(contextlib.closing(files.EventFileWriter(folder, 1000, 2)))

    def write(name: str, _: str, x: float, value: float) -> None:
        event = events.Event(wall_time=time.time(), step=round(x))
        event.summary.value.add(tag=name, simple_value=value)
        writer.add_event(event)

    return write


def _wandb(run: Run, attempt: Attempt, closing: contextlib.ExitStack) -> Write:
    tracked: Any = importlib.import_module("wandb").init(
        project=os.environ.get("WANDB_PROJECT", "xla_magic"),
        name=" ".join([run.name or run.id, *_attempt_labels(run, attempt)]),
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


def _attempt_labels(run: Run, attempt: Attempt) -> Iterator[str]:
    if run.items:
        yield run.items[attempt.item]
    if attempt.number > 1:
        yield f"attempt-{attempt.number}"


_OPEN = {"tensorboard": _tensorboard, "wandb": _wandb}
