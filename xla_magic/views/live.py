"""The live dashboard, as widgets or as HTML that is updated in place.

It has three parts, so that the log's tabs, which hold the user's choice, are never redrawn.
"""

from __future__ import annotations

import abc
import os
import time
from collections.abc import Callable
from typing import Any

from xla_magic.store.run import Run
from xla_magic.views import dashboard, logs
from xla_magic.views.rich import RichOutputs

_SECONDS_A_FRAME = 0.5


class LiveViewer(abc.ABC):
    def __init__(self, run: Run, *, delay: float = 0, shows_rich: bool = True) -> None:
        self._run = run
        self._key = f"xm{os.urandom(6).hex()}"
        self._rich = RichOutputs(run) if shows_rich else None
        self._due = time.monotonic() + delay
        self._drawn: list[str] = []
        self._log_sizes: list[tuple[int, int]] | None = None
        self._panes = ""

    def refresh(self, *, at_once: bool = False) -> None:
        began, run = time.monotonic(), self._run
        if began < self._due and not at_once:
            return
        with run.lock:
            sizes = [(id(rank), rank.screen.size) for rank in run.ranks]
            if sizes != self._log_sizes:
                self._log_sizes, self._panes = sizes, logs.panes(run, self._key)
            parts = [dashboard.overview(run), self._panes]
            tabs = "" if self._drawn else dashboard.style() + logs.tabs(run, self._key)
        if not self._drawn:
            self._open(parts[0], tabs, parts[1])
        for number, (part, before) in enumerate(zip(parts, self._drawn, strict=False)):
            if part != before:
                self._update(number, part)
        self._drawn = parts
        if self._rich:
            self._rich.publish(2)
        # Drawing takes at most a twentieth of the kernel's time, however many ranks there are.
        self._due = began + max(_SECONDS_A_FRAME, 20 * (time.monotonic() - began))

    def close(self) -> None:
        bundle = dashboard.saved(self._run, with_report=self._rich is None)
        _display(bundle, self._key if self._drawn else None, update=bool(self._drawn))
        if self._drawn:
            self._take_down()
        if self._rich:
            self._rich.close()

    @abc.abstractmethod
    def _open(self, overview: str, tabs: str, panes: str) -> None: ...

    @abc.abstractmethod
    def _update(self, part: int, html: str) -> None:
        """Part 0 is the overview, and part 1 the panes."""

    @abc.abstractmethod
    def _take_down(self) -> None: ...


class WidgetViewer(LiveViewer):
    on_stop: Callable[[], None] | None = None
    """Gives the dashboard a Stop button. A button works only while no cell runs."""

    def _open(self, overview: str, tabs: str, panes: str) -> None:
        import ipywidgets

        self._parts = [
            ipywidgets.HTML(html, _dom_classes=["xm-bare"]) for html in (overview, panes)
        ]
        self._parts[1].add_class("xm-scroll").add_class("xm-sticky")
        children = [self._parts[0], ipywidgets.HTML(tabs, _dom_classes=["xm-bare"]), self._parts[1]]
        if on_stop := self.on_stop:
            children.append(ipywidgets.Button(description="Stop", tooltip="Stop this run"))
            children[-1].on_click(lambda _: on_stop())
        box = ipywidgets.VBox(children)
        self._widgets = [box, *children]
        view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
        waiting = f"Run {self._run.id}. If no dashboard appears here, use --display html."
        _display(
            {"application/vnd.jupyter.widget-view+json": view, "text/plain": waiting}, self._key
        )

    def _update(self, part: int, html: str) -> None:
        self._parts[part].value = html

    def _take_down(self) -> None:
        for widget in self._widgets:
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()


class HtmlViewer(LiveViewer):
    def _open(self, overview: str, tabs: str, panes: str) -> None:
        _display(self._bundle(0, overview), self._key)
        _display({"text/html": tabs, "text/plain": ""}, f"{self._key}-tabs")
        _display(self._bundle(1, panes), f"{self._key}-panes")

    def _update(self, part: int, html: str) -> None:
        _display(self._bundle(part, html), self._key + "-panes" * part, update=True)

    def _take_down(self) -> None:
        for name in ("tabs", "panes"):
            _display({"text/html": "", "text/plain": ""}, f"{self._key}-{name}", update=True)

    def _bundle(self, part: int, html: str) -> dict[str, str]:
        if part == 0:
            return {"text/html": html, "text/plain": f"Run {self._run.id}: {self._run.state}"}
        scroller = f'<div class="xm-scroll"><div class="xm-end"><div>{html}</div></div></div>'
        return {"text/html": scroller, "text/plain": ""}


def _display(bundle: dict[str, Any], key: str | None, *, update: bool = False) -> None:
    from IPython.display import display

    display(bundle, raw=True, display_id=key, update=update)
