"""--track: a process that follows a run's folder and forwards its curves, as means over the ranks.

It has a process of its own, so that a tracker's imports and threads stay out of the kernel. Each
line on its stdout is a Notice for the user.
"""

import contextlib
import importlib
import math
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from xla_magic import phrases
from xla_magic.protocol.events import Notice, RunState
from xla_magic.protocol.messages import to_json
from xla_magic.store.curves import Curve
from xla_magic.store.history import Reader
from xla_magic.store.run import Attempt, Run

_LOOK_SECONDS = 0.5
_EXIT_CODES: dict[str, int] = {RunState.SUCCEEDED: 0, RunState.STOPPED: 255}
"""wandb itself uses 255 for an interrupted script. Any other state is a failure, with code 1."""
_LOG_IN = "Run wandb.login() in an ordinary cell, or set WANDB_API_KEY, and start the run again."


class TensorBoardWriter:
    def __init__(self, run: Run, attempt: Attempt) -> None:
        self._events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        files = importlib.import_module("tensorboard.summary.writer.event_file_writer")
        parts = [f"{run.name}-{run.id}".lstrip("-"), *_labels(attempt)]
        folder = os.path.join("runs", *(re.sub(r"[^\w=.+-]+", "_", part) for part in parts))
        self._writer = files.EventFileWriter(folder, 1000, 2)
        self.where = "To see the curves in TensorBoard: tensorboard --logdir runs"

    def write(self, name: str, value: float, axis: str, x: float) -> None:
        event = self._events.Event(wall_time=time.time(), step=round(x))
        event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)

    def close(self, state: str) -> None:
        self._writer.close()


class WandbWriter:
    def __init__(self, run: Run, attempt: Attempt) -> None:
        self._run: Any = importlib.import_module("wandb").init(
            project=os.environ.get("WANDB_PROJECT", "xla_magic"),
            name=" ".join([run.name or run.id, *_labels(attempt)]),
            group=run.id,
            config=run.parameters,
            reinit="create_new",
        )
        self._defined: set[str] = set()
        if self._run.offline or self._run.disabled:
            self.where = f"wandb is {self._run.settings.mode}, so it uploads nothing."
        elif run.items:
            project = self._run.url.rpartition("/runs/")[0]
            self.where = f"The curves are in wandb: {project}/groups/{run.id}"
        else:
            self.where = f"The curves are in wandb: {self._run.url}"

    def write(self, name: str, value: float, axis: str, x: float) -> None:
        axis = axis.removeprefix("optimizer ")
        if name not in self._defined:
            self._defined.add(name)
            self._run.define_metric(name, step_metric=axis)
        self._run.log({name: value, axis: x})

    def close(self, state: str) -> None:
        self._run.finish(_EXIT_CODES.get(state, 1))


Writer = TensorBoardWriter | WandbWriter
_WRITERS: dict[str, type[Writer]] = {"tensorboard": TensorBoardWriter, "wandb": WandbWriter}


class Forwarder:
    """Gives one tracker a run of its own for each attempt, from the attempt's start to its end."""

    def __init__(self, name: str, notices: TextIO) -> None:
        self._name = name
        self._notices = notices
        self._writers: dict[Attempt, Writer | None] = {}
        """An attempt has None once its writer is closed."""
        self._sent: dict[Curve, tuple[int, str]] = {}
        """How many points of each curve have been sent, and on which axis."""

    def catch_up(self, run: Run, is_over: bool) -> bool:
        """Forward what is new, and say whether the tracker still works."""
        try:
            for attempt in run.attempts:
                if attempt not in self._writers and not attempt.earlier_run:
                    self._writers[attempt] = opened = _WRITERS[self._name](run, attempt)
                    self._tell(Notice(opened.where, "note"))
                if writer := self._writers.get(attempt):
                    self._forward(attempt, writer)
                    if is_over or attempt.ended is not None:
                        self._writers[attempt] = None
                        writer.close(attempt.state)
        except Exception as error:  # A tracker's own errors must not stop the other tracker.
            why = phrases.shortened(" ".join(str(error).split()), 300).rstrip(".")
            text = f"--track {self._name} has stopped, and the run goes on without it: {why}."
            advice = _LOG_IN if re.search(r"api.key", why, re.IGNORECASE) else ""
            self._tell(Notice(phrases.joined(" ", text, advice, "Run.history() has every point.")))
            return False
        return True

    def _forward(self, attempt: Attempt, writer: Writer) -> None:
        """A tracker has one axis for a name, so a point that lacks that axis gets another name."""
        for name, curve in attempt.curves.items():
            start, first_axis = self._sent.get(curve, (0, curve.axis))
            end = max(attempt.settled(curve), start)
            for slot in range(start, end):
                axis = curve.axis if math.isnan(curve.x(slot, first_axis)) else first_axis
                title = name if axis == first_axis else f"{name} by {axis}"
                writer.write(title, curve.means[slot], axis, curve.x(slot, axis))
            self._sent[curve] = end, first_axis

    def _tell(self, notice: Notice) -> None:
        with contextlib.suppress(BrokenPipeError):  # The kernel is gone.
            print(to_json(notice), file=self._notices)


def main() -> None:
    """Follow the run until stdin ends, which says that all points have been stored."""
    directory, *trackers = sys.argv[1:]
    reader = Reader(Path(directory))
    os.set_blocking(0, False)
    with open(os.dup(1), "w", buffering=1) as notices:
        os.dup2(2, 1)  # What the trackers print is no notice.
        working = [Forwarder(name, notices) for name in trackers]
        while True:
            is_over = sys.stdin.buffer.read() == b""
            reader.read_on()
            working = [tracker for tracker in working if tracker.catch_up(reader.run, is_over)]
            if is_over:
                return
            time.sleep(_LOOK_SECONDS)


def _labels(attempt: Attempt) -> list[str]:
    retry = f"attempt-{attempt.number}" if attempt.number > 1 else ""
    return [label for label in (attempt.label, retry) if label]
