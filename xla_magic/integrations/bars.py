"""Progress bars of tqdm and rich, read for the dashboard instead of drawn into the log."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

from xla_magic.patching import Original, replace, when_imported, wrap
from xla_magic.protocol.events import Bar

_MOST_BARS = 4


class Bars:
    def __init__(self) -> None:
        self._open: list[weakref.ref[Any]] = []
        self._last: list[Bar] = []

    def opened(self, bar: Any) -> None:
        self._open.append(weakref.ref(bar))

    def closed(self, bar: Any, *, leave: bool) -> None:
        self._open = [one for one in self._open if one() is not None and one() is not bar]
        if leave or not self._last:
            self._last = _read(bar)[-1:] or self._last

    def read(self) -> list[Bar]:
        """The open bars, outermost first, or else the last one to close."""
        live = [bar for one in self._open if (bar := one()) is not None]
        return [bar for one in live for bar in _read(one)][-_MOST_BARS:] or self._last


def install(bars: Callable[[], Bars | None]) -> None:
    when_imported("tqdm.std", lambda module: _adapt_tqdm(module.tqdm, bars))
    when_imported("tqdm.notebook", _adapt_tqdm_notebook)
    when_imported("rich.progress", lambda module: _adapt_rich(module.Progress, bars))


def _adapt_tqdm(tqdm: Any, bars: Callable[[], Bars | None]) -> None:
    def is_ours(bar: Any) -> bool:
        stream = getattr(getattr(bar, "fp", None), "_wrapped", None)
        return bars() is not None and stream in (sys.__stdout__, sys.__stderr__)

    def unless_ours(original: Original, bar: Any, *args: Any, **kwargs: Any) -> Any:
        return False if is_ours(bar) else original(bar, *args, **kwargs)

    for name in ("display", "clear", "moveto"):
        wrap(tqdm, name)(unless_ours)

    @wrap(tqdm, "__init__")
    def _(original: Original, bar: Any, *args: Any, **kwargs: Any) -> None:
        original(bar, *args, **kwargs)
        if not bar.disable and (known := bars()):
            known.opened(bar)

    @wrap(tqdm, "close")
    def _(original: Original, bar: Any) -> None:
        if not getattr(bar, "disable", True) and (known := bars()):
            leave = bar.pos == 0 if bar.leave is None else bar.leave
            known.closed(bar, leave=leave)
            if leave and is_ours(bar):
                bar.leave = False
                bar.fp.write(f"{bar.format_meter(**{**bar.format_dict, 'rate': None})}\n")
        original(bar)


def _adapt_tqdm_notebook(module: Any) -> None:
    class tqdm_notebook(module.std_tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, display: bool = True, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "ncols": None})  # There it may be in pixels.

    replace(tqdm_notebook, __module__=module.__name__, __qualname__="tqdm_notebook")
    replace(module, tqdm_notebook=tqdm_notebook, tqdm=tqdm_notebook)


def _adapt_rich(progress: Any, bars: Callable[[], Bars | None]) -> None:
    @wrap(progress, "start")
    def _(original: Original, bar: Any) -> None:
        original(bar)
        if not bar.disable and (known := bars()):
            known.opened(bar)

    @wrap(progress, "stop")
    def _(original: Original, bar: Any) -> None:
        if not bar.disable and (known := bars()):
            known.closed(bar, leave=True)
        original(bar)


def _read(bar: Any) -> list[Bar]:
    # The bar belongs to another thread, and its fields may hold whatever the user put there.
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
        if hasattr(bar, "tasks"):
            from rich.text import Text

            return [
                _bar(Text.from_markup(one.description).plain, one.completed, one.total, one.speed)
                for one in bar.tasks
                if one.visible
            ]
        now = bar.format_dict
        rate = now["rate"] or (now["n"] - now["initial"]) / max(now["elapsed"], 1e-9)
        return [_bar(now["prefix"], now["n"], now["total"], rate, now["unit"], now["postfix"])]
    return []


def _bar(label: Any, done: Any, total: Any, rate: Any, unit: Any = "it", postfix: Any = "") -> Bar:
    return Bar(
        str(label or "").strip(": ")[:80],
        float(done) if math.isfinite(done) else 0,
        float(total) if total and 0 < total < math.inf else None,
        float(rate) if rate and 0 < rate < math.inf else None,
        str(unit)[:20],
        str(postfix or "")[:200],
    )
