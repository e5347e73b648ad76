"""Chooses the viewer that this front end can show."""

import functools
import os
import re
import time
from collections.abc import Callable

from xla_magic import system
from xla_magic.options.flags import DisplayName
from xla_magic.store.run import Run
from xla_magic.store.screen import plain_lines
from xla_magic.views import markup, readings, rich
from xla_magic.views.live import LiveViewer, WidgetViewer, start_thread
from xla_magic.views.text import QuietViewer, TextViewer

_BLINK_SECONDS = 0.3
"""A run that ends sooner shows only its result."""
_QUICK_SECONDS = 3
_QUICK_BYTES = 50_000
_LIVE_VIEWERS = {"widget": WidgetViewer, "html": LiveViewer}


class BriefViewer:
    """Shows only the output of a quick run. One that goes on, or prompts, gets the usual viewer."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._usual: Viewer | None = None

    def refresh(self, *, at_once: bool = False) -> None:
        if at_once or self._usual or self._run.elapsed > _QUICK_SECONDS:
            self._usual = self._usual or choose(self._run, "auto")
            self._usual.refresh(at_once=at_once)

    def close(self) -> None:
        run = self._run
        if self._usual or run.has_gap or run.unread_size > _QUICK_BYTES:
            (self._usual or choose(run, "auto")).close()
            return
        outputs = {rank.number: rank.output for rank in run.active_ranks}
        are_alike = len(set(outputs.values())) == 1
        for number, output in outputs.items():
            for line in plain_lines(output.encode()):
                print(line if are_alike else f"[{number}] {line}")
            if are_alike:
                break
        rich.RichOutputs(run).close()
        QuietViewer(run).close()


Viewer = QuietViewer | LiveViewer | BriefViewer
"""Each has `refresh`, which is called often while the run goes on, and `close`."""


def choose(run: Run, display: DisplayName) -> Viewer:
    mode = _mode(display)
    if mode == "none":
        return QuietViewer(run)
    if mode == "text":
        return TextViewer(run)
    viewer = _LIVE_VIEWERS[mode](run, delay=_BLINK_SECONDS if display == "auto" else 0)
    if run.ended is None:
        viewer.refresh()
    return viewer


def show_in_background(
    run: Run, display: DisplayName, on_stop: Callable[[], None], is_detached: bool = False
) -> None:
    mode = _mode(display)
    if mode in _LIVE_VIEWERS:
        viewer = _LIVE_VIEWERS[mode](run, on_stop=on_stop)
        viewer.refresh()
        start_thread(_keep_fresh, viewer, run)
    if mode != "none":
        where = "detached" if is_detached else "in the background"
        hints = f"%xla_wait {run.id} joins it, %xla_stop {run.id} ends it"
        print(f"{readings.title(run)}, {where}. {hints}.")


def publish(bundle: dict[str, str]) -> None:
    if _mode("auto") == "text":
        print(bundle["text/plain"])
    else:
        for output in markup.with_script(bundle):
            rich.show(output)


def _keep_fresh(viewer: LiveViewer, run: Run) -> None:
    while run.ended is None:
        viewer.refresh()
        time.sleep(0.25)
    viewer.close()


def _mode(display: DisplayName) -> str:
    if not hasattr(rich.shell(), "kernel"):
        return "none" if display == "none" else "text"
    if display != "auto":
        return display
    is_batch = os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"
    return "text" if is_batch or _is_driven_by_text_client() else "widget"


@functools.cache
def _is_driven_by_text_client() -> bool:
    return bool(re.search(r"papermill|jupyter[- _](qt)?console", system.command_line(os.getppid())))
