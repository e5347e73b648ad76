"""The live dashboard: a card that is updated in place, and its logs as a widget or as HTML.

The card is no widget, so that a reloaded notebook still shows a recent state. The logs are an
output of their own. As a widget, their box outlasts each update, so its scroll bar can be dragged.
"""

import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from xla_magic import system
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import dashboard, markup
from xla_magic.views.log_tabs import LogTabs
from xla_magic.views.rich import RichOutputs

_SECONDS_A_FRAME = 0.5
_RESEND_SECONDS = 5
"""Even logs that have not changed are sent this often, for a page that was reloaded."""


class LiveViewer:
    """Shows the logs as plain HTML. Its outputs are the script, the card and the logs."""

    def __init__(self, run: Run, *, delay: float = 0, shows_rich: bool = True) -> None:
        self._run = run
        self._key = dashboard.new_key()
        self._rich = RichOutputs(run) if shows_rich else None
        self._due = time.monotonic() + delay
        self._is_open = False
        self._log_sizes: list[tuple[Rank, int]] = []
        self._logs_due = 0.0
        self._finished: dict[Attempt, str] = {}
        self._stand_in: threading.Thread | None = None
        self._is_back = threading.Event()

    def refresh(self, *, at_once: bool = False) -> None:
        """Draw a frame if one is due. `at_once` says that a prompt is about to block this thread.

        Another thread then draws in its place, until this one is back.
        """
        self._end_stand_in()
        if time.monotonic() < self._due and not at_once:
            return
        self._draw()
        if self._rich:
            self._rich.publish(2)
        if at_once:
            self._is_back.clear()
            self._stand_in = start_thread(self._draw_until_back)

    def close(self) -> None:
        """Leave a card that needs no kernel. If the run goes on, it says that it is a snapshot."""
        self._end_stand_in()
        bundle = dashboard.saved(self._run, with_report=self._rich is None, key=self._key)
        if self._is_open:
            _display(bundle, self._key, update=True)
            self._show_logs({"text/html": ""}, update=True)
        else:
            for output in markup.with_script(bundle):
                _display(output, None)
        if self._rich:
            self._rich.close()

    def _draw(self) -> None:
        began = time.monotonic()
        used = time.thread_time()
        run = self._run
        with run.lock:
            html = dashboard.overview(run, key=self._key)
        feed = {
            "data_feed": self._key,
            "data_kernel": _kernel_id(),
            "data_time": f"{time.time():.3f}",
        }
        card = {
            "text/html": markup.div("", html, **feed),
            "text/plain": f"Run {run.id}: {run.state}",
        }
        if self._is_open:
            _display(card, self._key, update=True)
            if self._sizes() != self._log_sizes or began > self._logs_due:
                self._replace(self._logs())
        else:
            _display(markup.script(), None)
            _display(card, self._key)
            self._is_open = True
            self._open(self._logs())
        # Drawing takes at most a twentieth of the kernel's time, and less on a small machine.
        spent = time.thread_time() - used
        pause = max(_SECONDS_A_FRAME, min(400 * spent / system.cores(), 1), 20 * spent)
        self._due = began + min(pause, 5)

    def _draw_until_back(self) -> None:
        while not self._is_back.wait(max(self._due - time.monotonic(), 0.1)):
            self._draw()

    def _end_stand_in(self) -> None:
        if self._stand_in:
            self._is_back.set()
            self._stand_in.join()
            self._stand_in = None

    def _sizes(self) -> list[tuple[Rank, int]]:
        going = [attempt for attempt in self._run.attempts if not attempt.ended]
        return [(rank, rank.screen.size) for attempt in going for rank in attempt.ranks]

    def _logs(self) -> str:
        with self._run.lock:
            self._log_sizes = self._sizes()
            self._logs_due = time.monotonic() + _RESEND_SECONDS
            return LogTabs(self._run, self._key, is_live=True).live_logs(self._finished)

    def _open(self, logs: str) -> None:
        self._show_logs({"text/html": _boxed(logs)})

    def _replace(self, logs: str) -> None:
        self._show_logs({"text/html": _boxed(logs)}, update=True)

    def _show_logs(self, bundle: dict[str, Any], *, update: bool = False) -> None:
        _display({"text/plain": "", **bundle}, f"{self._key}-logs", update=update)


class WidgetViewer(LiveViewer):
    """Shows the logs as a widget."""

    on_stop: Callable[[], None] | None = None
    """If set, the dashboard has a Stop button."""
    _log: Any = None
    _button: "StopButton | None" = None
    _widgets: Sequence[Any] = ()
    """An interrupt may come before these are made."""

    def close(self) -> None:
        super().close()
        if self._button:
            self._button.close()
        for widget in self._widgets:
            for part in filter(None, (widget, widget.layout, getattr(widget, "style", None))):
                part.close()

    def _open(self, logs: str) -> None:
        import ipywidgets

        kinds = ["xm", "xm-widget", "xm-scroll", "xm-box"]
        layout = {"max_height": "188px", "overflow": "auto"}
        self._log = ipywidgets.HTML(logs, layout=layout, _dom_classes=kinds)
        children = [self._log]
        if self.on_stop:
            self._button = StopButton(self.on_stop)
            children.append(self._button.widget)
        box = ipywidgets.VBox(children, _dom_classes=["xm-widget"])
        self._widgets = [box, *children]
        view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
        hint = f"Run {self._run.id}. If no log appears here, use --display html."
        self._show_logs({"application/vnd.jupyter.widget-view+json": view, "text/plain": hint})

    def _replace(self, logs: str) -> None:
        if self._log is None:
            return
        if logs == self._log.value:
            self._log.send_state("value")
        self._log.value = logs


class StopButton:
    """A button that is off while a cell runs, since the kernel would get its click only later."""

    def __init__(self, on_stop: Callable[[], None]) -> None:
        import ipywidgets

        self.widget = ipywidgets.Button(description="Stop", _dom_classes=["xm-widget", "xm-stop"])
        self.widget.on_click(self._stop)
        self._on_stop = on_stop
        self._is_pressed = False
        self._events = _shell().events
        self._listeners = {"pre_run_cell": self._turn_off, "post_run_cell": self._turn_on}
        for event, listener in self._listeners.items():
            self._events.register(event, listener)
        self._turn_off()

    def close(self) -> None:
        while self._listeners:
            self._events.unregister(*self._listeners.popitem())

    def _turn_off(self, _: object = None) -> None:
        self._set("Stop works when no cell is running", is_on=False)

    def _turn_on(self, _: object = None) -> None:
        self._set("Stop", is_on=True)

    def _set(self, label: str, *, is_on: bool) -> None:
        if not self._is_pressed:
            self.widget.description = label
            self.widget.disabled = not is_on

    def _stop(self, _: object) -> None:
        if not self._is_pressed:  # A second request would cut the ranks' grace short.
            self._set("Stopping", is_on=False)
            self._is_pressed = True
            self._on_stop()


def start_thread(draw: Callable[[], None]) -> threading.Thread:
    # ipykernel 7.0 cannot publish from a thread that lacks the cell's context.
    context = contextvars.copy_context()
    thread = threading.Thread(None, context.run, "xla_magic dashboard", [draw], daemon=True)
    thread.start()
    return thread


def _boxed(logs: str) -> str:
    return markup.root(markup.div("scroll box", logs))


def _kernel_id() -> str:
    """Give the id by which a Jupyter server knows this kernel. It names the connection file."""
    application = getattr(getattr(_shell(), "kernel", None), "parent", None)
    path = Path(getattr(application, "connection_file", ""))
    return markup.escape(path.stem.removeprefix("kernel-"))


def _shell() -> Any:
    from IPython.core.getipython import get_ipython

    return get_ipython()


def _display(bundle: dict[str, Any], key: str | None, *, update: bool = False) -> None:
    from IPython.display import display

    display(bundle, raw=True, display_id=key, update=update)
