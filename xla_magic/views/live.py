"""The live dashboard: a card that is updated in place, and the logs as a widget or as HTML.

The card is no widget, so that a reloaded notebook still shows a recent state. The log's tabs hold
the user's choice, so they are never redrawn.
"""

import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from xla_magic import system
from xla_magic.store.run import Attempt, Rank, Run
from xla_magic.views import dashboard, logs
from xla_magic.views.rich import RichOutputs

_SECONDS_A_FRAME = 0.5
_BOX = '<div class="xm-scroll xm-box">{}</div>'


class LiveViewer:
    """Shows the logs as plain HTML. Its outputs are the card and the parts script, style, logs."""

    def __init__(self, run: Run, *, delay: float = 0, shows_rich: bool = True) -> None:
        self._run = run
        self._key = f"xm{os.urandom(6).hex()}"
        self._rich = RichOutputs(run) if shows_rich else None
        self._due = time.monotonic() + delay
        self._is_open = False
        self._log_sizes: list[tuple[Rank, int]] = []
        self._finished: dict[Attempt, str] = {}

    def refresh(self, *, at_once: bool = False) -> None:
        began = time.monotonic()
        if began < self._due and not at_once:
            return
        used = time.thread_time()
        run = self._run
        with run.lock:
            card = {"text/html": dashboard.overview(run, key=self._key)}
            card["text/plain"] = f"Run {run.id}: {run.state}"
        _display(card, self._key, update=self._is_open)
        if self._is_open:
            self._update_logs()
        else:
            self._is_open = True
            self._show("script", {"application/javascript": _read("keeper.js")})
            self._open(logs.tabs(run, self._key), self._panes())
        if self._rich:
            self._rich.publish(2)
        # Drawing takes at most a twentieth of the kernel's time, and less on a small machine.
        spent = time.thread_time() - used
        pause = max(_SECONDS_A_FRAME, min(400 * spent / system.cores(), 1), 20 * spent)
        self._due = began + min(pause, 5)

    def close(self) -> None:
        """Leave a card that needs no kernel. If the run goes on, it says that it is a snapshot."""
        key = self._key if self._is_open else ""
        if self._is_open:
            self._update_logs()  # keeper.js copies the log that someone is reading.
        bundle = dashboard.saved(self._run, with_report=self._rich is None, key=key)
        _display(bundle, key or None, update=self._is_open)
        if self._is_open:
            for part in ("script", "style", "logs"):
                self._show(part, {"text/html": ""}, update=True)
        if self._rich:
            self._rich.close()

    def _sizes(self) -> list[tuple[Rank, int]]:
        return [(rank, rank.screen.size) for rank in self._run.ranks]

    def _panes(self) -> str:
        with self._run.lock:
            self._log_sizes = self._sizes()
            return logs.panes(self._run, self._key, self._finished)

    def _update_logs(self) -> None:
        if self._sizes() != self._log_sizes:
            self._replace(self._panes())

    def _open(self, tabs: str, panes: str) -> None:
        self._show("style", {"text/html": _style() + tabs})
        self._show("logs", {"text/html": _BOX.format(panes)})

    def _replace(self, panes: str) -> None:
        self._show("logs", {"text/html": _BOX.format(panes)}, update=True)

    def _show(self, part: str, bundle: dict[str, Any], *, update: bool = False) -> None:
        _display({"text/plain": "", **bundle}, f"{self._key}-{part}", update=update)


class WidgetViewer(LiveViewer):
    """Shows the logs as a widget."""

    on_stop: Callable[[], None] | None = None
    """If set, the dashboard has a Stop button. A button works only while no cell runs."""
    _log: Any = None
    _widgets: Sequence[Any] = ()
    """An interrupt may come before these are made."""

    def close(self) -> None:
        super().close()
        for widget in self._widgets:
            for part in filter(None, (widget, widget.layout, getattr(widget, "style", None))):
                part.close()

    def _open(self, tabs: str, panes: str) -> None:
        import ipywidgets

        kinds = ["xm-bare", "xm-scroll", "xm-box", "xm-sticky"]
        self._log = ipywidgets.HTML(panes, _dom_classes=kinds)
        children = [ipywidgets.HTML(tabs, _dom_classes=["xm-bare"]), self._log]
        if self.on_stop:
            children.append(ipywidgets.Button(description="Stop", tooltip="Stop this run"))
            children[-1].on_click(self._stop)
        box = ipywidgets.VBox(children)
        self._widgets = [box, *children]
        view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
        hint = f"Run {self._run.id}. If no log appears here, use --display html."
        self._show("style", {"text/html": f'{_style()}<div class="xm-before-widget"></div>'})
        self._show("logs", {"application/vnd.jupyter.widget-view+json": view, "text/plain": hint})

    def _replace(self, panes: str) -> None:
        if self._log is not None:
            self._log.value = panes

    def _stop(self, button: Any) -> None:
        # A second request would cut the ranks' grace short.
        if self.on_stop and not button.disabled:
            button.disabled = True
            button.description = "Stopping"
            self.on_stop()


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _style() -> str:
    css = re.sub(r"/\*.*?\*/|\n\s*", "", _read("dashboard.css"), flags=re.DOTALL)
    return f"<style>{css}</style>"


def _display(bundle: dict[str, Any], key: str | None, *, update: bool = False) -> None:
    from IPython.display import display

    display(bundle, raw=True, display_id=key, update=update)
