"""The live dashboard: a card that is updated in place, and the logs as a widget or as HTML.

The card is no widget, so that a reloaded notebook still shows a recent state. The log's tabs hold
the user's choice, so they are never redrawn.
"""

from __future__ import annotations

import abc
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from xla_magic import system
from xla_magic.store.run import Attempt, Run
from xla_magic.views import dashboard, logs
from xla_magic.views.rich import RichOutputs

_SECONDS_A_FRAME = 0.5
_NOTHING = {"text/html": "", "text/plain": ""}


class LiveViewer(abc.ABC):
    def __init__(self, run: Run, *, delay: float = 0, shows_rich: bool = True) -> None:
        self._run = run
        self._key = f"xm{os.urandom(6).hex()}"
        self._rich = RichOutputs(run) if shows_rich else None
        self._due = time.monotonic() + delay
        self._is_open = False
        self._log_sizes: list[tuple[int, int]] | None = None
        self._finished: dict[Attempt, str] = {}

    def refresh(self, *, at_once: bool = False) -> None:
        began, run, key = time.monotonic(), self._run, self._key
        if began < self._due and not at_once:
            return
        used = time.thread_time()
        with run.lock:
            card = {"text/html": dashboard.overview(run, key=key)}
            card["text/plain"] = f"Run {run.id}: {run.state}"
            panes = self._new_panes()
        _display(card, key, update=self._is_open)
        if not self._is_open:
            self._is_open = True
            _display(
                {"application/javascript": _read("keeper.js"), "text/plain": ""}, f"{key}-script"
            )
            self._open(logs.tabs(run, key), panes or "")
        elif panes is not None:
            self._update(panes)
        if self._rich:
            self._rich.publish(2)
        # Drawing takes at most a twentieth of the kernel's time, and less on a small machine.
        spent = time.thread_time() - used
        pause = max(_SECONDS_A_FRAME, min(400 * spent / system.cores(), 1), 20 * spent)
        self._due = began + min(pause, 5)

    def close(self) -> None:
        """If the run goes on, what is left is a snapshot that says so."""
        key = self._key
        if self._is_open:
            with self._run.lock:
                panes = self._new_panes()
            if panes is not None:
                self._update(panes)
        bundle = dashboard.saved(self._run, with_report=self._rich is None, key=key * self._is_open)
        _display(bundle, key if self._is_open else None, update=self._is_open)
        if self._is_open:
            for part in ("script", "style", "logs"):
                _display(_NOTHING, f"{key}-{part}", update=True)
            self._take_down()
        if self._rich:
            self._rich.close()

    def _new_panes(self) -> str | None:
        sizes = [(id(rank), rank.screen.size) for rank in self._run.ranks]
        before, self._log_sizes = self._log_sizes, sizes
        return None if sizes == before else logs.panes(self._run, self._key, self._finished)

    @abc.abstractmethod
    def _open(self, tabs: str, panes: str) -> None:
        """Display the parts `style` and `logs`."""

    @abc.abstractmethod
    def _update(self, panes: str) -> None: ...

    def _take_down(self) -> None:  # noqa: B027
        """After the parts have been emptied."""


class WidgetViewer(LiveViewer):
    on_stop: Callable[[], None] | None = None
    """Gives the dashboard a Stop button. A button works only while no cell runs."""
    _panes: Any = None
    _widgets: Sequence[Any] = ()
    """An interrupt may come before these are made."""

    def _open(self, tabs: str, panes: str) -> None:
        import ipywidgets

        kinds = ["xm-bare", "xm-scroll", "xm-box", "xm-sticky"]
        self._panes = ipywidgets.HTML(panes, _dom_classes=kinds)
        children = [ipywidgets.HTML(tabs, _dom_classes=["xm-bare"]), self._panes]
        if self.on_stop:
            children.append(ipywidgets.Button(description="Stop", tooltip="Stop this run"))
            children[-1].on_click(self._stop)
        box = ipywidgets.VBox(children)
        self._widgets = [box, *children]
        view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
        waiting = f"Run {self._run.id}. If no log appears here, use --display html."
        style = f'{_style()}<div class="xm-before-widget"></div>'
        _display({"text/html": style, "text/plain": ""}, f"{self._key}-style")
        bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": waiting}
        _display(bundle, f"{self._key}-logs")

    def _stop(self, button: Any) -> None:
        """Once only, since a second request would cut the ranks' grace short."""
        on_stop, self.on_stop = self.on_stop, None
        button.description, button.disabled = "Stopping", True
        if on_stop:
            on_stop()

    def _update(self, panes: str) -> None:
        if self._panes is not None:
            self._panes.value = panes

    def _take_down(self) -> None:
        for widget in self._widgets:
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()


class HtmlViewer(LiveViewer):
    def _open(self, tabs: str, panes: str) -> None:
        _display({"text/html": _style() + tabs, "text/plain": ""}, f"{self._key}-style")
        self._update(panes, is_first=True)

    def _update(self, panes: str, *, is_first: bool = False) -> None:
        bundle = {"text/html": f'<div class="xm-scroll xm-box">{panes}</div>', "text/plain": ""}
        _display(bundle, f"{self._key}-logs", update=not is_first)


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _style() -> str:
    css = re.sub(r"/\*.*?\*/|\n\s*", "", _read("dashboard.css"), flags=re.DOTALL)
    return f"<style>{css}</style>"


def _display(bundle: dict[str, Any], key: str | None, *, update: bool = False) -> None:
    from IPython.display import display

    display(bundle, raw=True, display_id=key, update=update)
