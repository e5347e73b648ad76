"""The progress bars of tqdm and rich go to the dashboard. tqdm's leave one line in the log."""

import functools
import importlib
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

from xla_magic.integrations.integration import LibrarySetting, services
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original
from xla_magic.protocol.events import Bar
from xla_magic.watching import harmlessly

PRELOADS = ["tqdm"]
PACKAGES_WITH_ALL_SETTINGS = ["tqdm"]
SETTINGS = {
    "tqdm.pandas": LibrarySetting(
        "pandas",
        lambda pandas: hasattr(pandas.DataFrame, "progress_apply") or None,
        lambda *_: importlib.import_module("tqdm").tqdm.pandas(),
    )
}

_SHOW = "show its bars in the dashboard"
_patch_tqdm = Library("tqdm", "4.67", "4.70").patch
_TQDM = _patch_tqdm(_SHOW, "tqdm.std")
_RICH = Library("rich", "15.0", "15.0").patch(_SHOW, "rich.progress")
_MOST_BARS = 4
Reader = Callable[[Any], list[Bar]]


class Bars:
    """Follows the bars that are open in a rank. `steps` counts the optimizer's steps so far."""

    def __init__(self, steps: Callable[[], int] = lambda: 0) -> None:
        self._steps = steps
        self._open: dict[int, tuple[weakref.ref[Any], Reader, int]] = {}
        """By each bar's id: the bar, its reader, and the count of steps when it was opened."""
        self._last: list[Bar] = []
        self._has_trained = False

    def opened(self, bar: Any, reader: Reader) -> None:
        self._open[id(bar)] = weakref.ref(bar), reader, self._steps()

    def closed(self, bar: Any, reader: Reader) -> None:
        """A bar of training stays in view, rather than one of loading or saving after it."""
        _, _, steps_before = self._open.pop(id(bar), (None, None, self._steps()))
        has_trained = steps_before < self._steps()
        if has_trained or not self._has_trained:
            self._last = _read(bar, reader)[-1:] or self._last
            self._has_trained = has_trained

    def read(self) -> list[Bar]:
        """Give the open bars, outermost first, or else the last one to close."""
        bars = []
        for reference, reader, _ in list(self._open.values()):
            if (bar := reference()) is not None:
                bars += _read(bar, reader)
        return bars[-_MOST_BARS:] or self._last


def make_bar(
    label: Any, done: Any, total: Any, rate: Any, unit: Any = "it", postfix: Any = ""
) -> Bar:
    return Bar(
        str(label or "").strip(": ")[:80],
        float(done) if math.isfinite(done) else 0,
        float(total) if total and 0 < total < math.inf else None,
        float(rate) if rate and 0 < rate < math.inf else None,
        str(unit)[:20],
        str(postfix or "")[:200],
    )


def _read(bar: Any, reader: Reader) -> list[Bar]:
    # The bar belongs to another thread, and its fields may hold whatever the user put there.
    with harmlessly:
        return reader(bar)
    return []


def _is_in_dashboard(bar: Any) -> bool:
    stream = getattr(getattr(bar, "fp", None), "_wrapped", None)
    return services.bars() is not None and stream in (sys.__stdout__, sys.__stderr__)


@_TQDM.wraps("tqdm.__init__")
def _open_tqdm(original: Original, bar: Any, *args: Any, **kwargs: Any) -> None:
    original(bar, *args, **kwargs)
    if not bar.disable and (bars := services.bars()):
        bars.opened(bar, _read_tqdm)


@_TQDM.wraps("tqdm.display tqdm.clear tqdm.moveto")
def _draw_tqdm(original: Original, bar: Any, *args: Any, **kwargs: Any) -> Any:
    return False if _is_in_dashboard(bar) else original(bar, *args, **kwargs)


@_TQDM.wraps("tqdm.close")
def _close_tqdm(original: Original, bar: Any) -> None:
    if not getattr(bar, "disable", True) and (bars := services.bars()):
        leave = bar.pos == 0 if bar.leave is None else bar.leave
        bars.closed(bar, functools.partial(_read_tqdm, is_final=True))
        if leave and _is_in_dashboard(bar):
            bar.leave = False
            bar.fp.write(f"{bar.format_meter(**{**bar.format_dict, 'rate': None})}\n")
    original(bar)


def _read_tqdm(bar: Any, *, is_final: bool = False) -> list[Bar]:
    """At the end, the rate is that of the whole bar, as in the line that tqdm leaves."""
    now = bar.format_dict
    rate = now["rate"]
    if is_final or not rate:
        rate = (now["n"] - now["initial"]) / max(now["elapsed"], 1e-9)
    return [make_bar(now["prefix"], now["n"], now["total"], rate, now["unit"], now["postfix"])]


@_patch_tqdm(_SHOW, "tqdm.notebook", "tqdm tqdm_notebook std_tqdm").edit
def _replace_widget(editor: Editor) -> None:
    class tqdm_notebook(editor.module.std_tqdm):  # type: ignore[misc, name-defined]
        __module__ = editor.module.__name__
        __qualname__ = "tqdm_notebook"

        def __init__(self, *args: Any, display: bool = True, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "ncols": None})  # There it may be in pixels.

    editor.replace("tqdm", tqdm_notebook)
    editor.replace("tqdm_notebook", tqdm_notebook)


@_RICH.wraps("Progress.start")
def _start_rich(original: Original, bar: Any) -> None:
    original(bar)
    if not bar.disable and (bars := services.bars()):
        bars.opened(bar, _read_rich)


@_RICH.wraps("Progress.stop")
def _stop_rich(original: Original, bar: Any) -> None:
    if not bar.disable and (bars := services.bars()):
        bars.closed(bar, _read_rich)
    original(bar)


def _read_rich(bar: Any) -> list[Bar]:
    from_markup = sys.modules["rich.text"].Text.from_markup
    return [
        make_bar(from_markup(task.description).plain, task.completed, task.total, task.speed)
        for task in bar.tasks
        if task.visible
    ]
