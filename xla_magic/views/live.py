"""The live dashboard: a card that is updated in place, and its logs as a widget or as HTML.

The card is no widget, so that a reloaded notebook still shows a recent state. The logs are an
output of their own. As a widget, their box outlasts each update, so its scroll bar can be dragged.
"""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xla_magic import system
from xla_magic.store.run import Attempt, Run
from xla_magic.views import dashboard, markup
from xla_magic.views.logs import LogTabs
from xla_magic.views.rich import RichOutputs, shell

_SECONDS_A_FRAME = 0.5
_RESEND_SECONDS = 5
"""Even logs that have not changed are sent this often, for a page that was reloaded."""


class LiveViewer:
    """Shows the logs as plain HTML. Its outputs are the script, the card and the logs.

    `on_stop` is given for a run in the background, and stops it. Its card then has the run's
    report, and its rich outputs wait for %xla_wait.
    """

    def __init__(
        self, run: Run, *, delay: float = 0, on_stop: Callable[[], None] | None = None
    ) -> None:
        self._run = run
        self._on_stop = on_stop
        self._key = dashboard.new_key()
        self._rich = None if on_stop else RichOutputs(run)
        self._due = time.monotonic() + delay
        self._is_open = False
        self._logs_shown: object = None
        self._finished: dict[Attempt, str] = {}
        self._stand_in = contextlib.ExitStack()
        self._parts = contextlib.ExitStack()
        """What to close at the end. An interrupt may come before all parts are made."""

    def refresh(self, *, at_once: bool = False) -> None:
        """Draw a frame if one is due. `at_once` says that a prompt is about to block this thread.

        Another thread then draws in its place, until this one is back.
        """
        self._stand_in.close()
        if time.monotonic() < self._due and not at_once:
            return
        self._draw()
        if self._rich:
            self._rich.publish(2)
        if at_once:
            is_back = threading.Event()
            self._stand_in.callback(start_thread(self._draw_until, is_back).join)
            self._stand_in.callback(is_back.set)

    def close(self) -> None:
        """Leave a card that needs no kernel. If the run goes on, it says that it is a snapshot."""
        self._stand_in.close()
        bundle = dashboard.saved(self._run, with_report=self._rich is None, key=self._key)
        if self._is_open:
            _display(bundle, self._key, update=True)
            _display({"text/html": "", "text/plain": ""}, f"{self._key}-logs", update=True)
        else:
            for output in markup.with_script(bundle):
                _display(output, None)
        if self._rich:
            self._rich.close()
        self._parts.close()

    def _draw(self) -> None:
        began = time.monotonic()
        used = time.thread_time()
        run = self._run
        with run.lock:
            html = dashboard.overview(run, key=self._key)
        now = f"{time.time():.3f}"
        html = markup.div("", html, data_feed=self._key, data_kernel=_kernel_id(), data_time=now)
        card = {"text/html": html, "text/plain": f"Run {run.id}: {run.state}"}
        is_update = self._is_open
        if not is_update:
            _display(markup.script(), None)
        _display(card, self._key, update=is_update)
        self._is_open = True
        sizes = [rank.screen.size for attempt in run.attempts for rank in attempt.ranks]
        if self._logs_shown != (sizes, began // _RESEND_SECONDS):
            with run.lock:
                logs = LogTabs(run, self._key, is_live=True).live_logs(self._finished)
            self._show_logs(logs, update=self._logs_shown is not None)
            self._logs_shown = sizes, began // _RESEND_SECONDS
        # Drawing takes at most a twentieth of the kernel's time, and less on a small machine.
        spent = time.thread_time() - used
        pause = max(_SECONDS_A_FRAME, min(400 * spent / system.cores(), 1), 20 * spent)
        self._due = began + min(pause, 5)

    def _draw_until(self, is_back: threading.Event) -> None:
        while not is_back.wait(max(self._due - time.monotonic(), 0.1)):
            self._draw()

    def _show_logs(self, logs: str, *, update: bool) -> None:
        html = markup.root(markup.div("scroll box", logs))
        _display({"text/html": html, "text/plain": ""}, f"{self._key}-logs", update=update)


class WidgetViewer(LiveViewer):
    """Shows the logs as a widget, with a Stop button for a run in the background."""

    _log: Any

    def _show_logs(self, logs: str, *, update: bool) -> None:
        if not update:
            self._open(logs)
        elif logs == self._log.value:
            self._log.send_state("value")
        self._log.value = logs

    def _open(self, logs: str) -> None:
        import ipywidgets

        kinds = ["xm", "xm-widget", "xm-scroll", "xm-box"]
        layout = {"max_height": "188px", "overflow": "auto"}
        self._log = ipywidgets.HTML(logs, layout=layout, _dom_classes=kinds)
        children = [self._log]
        if self._on_stop:
            button = StopButton(self._on_stop)
            self._parts.callback(button.close)
            children.append(button.widget)
        box = ipywidgets.VBox(children, _dom_classes=["xm-widget"])
        for widget in (*children, box):
            for part in filter(None, (getattr(widget, "style", None), widget.layout, widget)):
                self._parts.callback(part.close)
        view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
        hint = f"Run {self._run.id}. If no log appears here, use --display html."
        bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": hint}
        _display(bundle, f"{self._key}-logs")


class StopButton:
    """A button that is off while a cell runs, since the kernel would get its click only later."""

    def __init__(self, on_stop: Callable[[], None]) -> None:
        import ipywidgets

        self.widget = ipywidgets.Button(description="Stop", _dom_classes=["xm-widget", "xm-stop"])
        self.widget.on_click(self._stop)
        self._on_stop = on_stop
        self._events = shell().events
        self._listeners = {"pre_run_cell": self._turn_off, "post_run_cell": self._turn_on}
        for event, listener in self._listeners.items():
            self._events.register(event, listener)
        self._turn_off()

    def close(self) -> None:
        while self._listeners:
            self._events.unregister(*self._listeners.popitem())

    def _turn_off(self, _: object = None) -> None:
        self.widget.description = "Stop works when no cell is running"
        self.widget.disabled = True

    def _turn_on(self, _: object) -> None:
        self.widget.description = "Stop"
        self.widget.disabled = False

    def _stop(self, _: object) -> None:
        if self._listeners:  # A second request would cut the ranks' grace short.
            self.close()
            self.widget.description = "Stopping"
            self.widget.disabled = True
            self._on_stop()


def start_thread(draw: Callable[..., None], *args: object) -> threading.Thread:
    # ipykernel 7.0 cannot publish from a thread that lacks the cell's context.
    context = contextvars.copy_context()
    thread = threading.Thread(None, context.run, "xla_magic dashboard", [draw, *args], daemon=True)
    thread.start()
    return thread


def _kernel_id() -> str:
    """Give the id by which a Jupyter server knows this kernel. It names the connection file."""
    application = getattr(getattr(shell(), "kernel", None), "parent", None)
    path = Path(getattr(application, "connection_file", ""))
    return markup.escape(path.stem.removeprefix("kernel-"))


def _display(bundle: dict[str, Any], key: str | None, *, update: bool = False) -> None:
    from IPython.display import display

    display(bundle, raw=True, display_id=key, update=update)
