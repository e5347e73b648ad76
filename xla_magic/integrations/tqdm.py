"""tqdm's bars go to the dashboard, and leave one line in the log."""

import functools
import importlib
import sys
from typing import Any

from xla_magic.integrations.bars import CurrentBars, make_bar
from xla_magic.integrations.integration import Integration, LibrarySetting
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.events import Bar

_patch = Library("tqdm", "4.67", "4.70").patch
BARS = _patch(
    "show tqdm's bars in the dashboard",
    "tqdm.std",
    "tqdm.__init__ tqdm.close tqdm.display tqdm.clear tqdm.moveto",
)
NOTEBOOK = _patch(
    "show tqdm.notebook's bars in the dashboard", "tqdm.notebook", "tqdm tqdm_notebook std_tqdm"
)


def show_bars(patcher: Patcher, bars: CurrentBars) -> None:
    patcher.apply(BARS, lambda editor: _adapt(editor, bars))
    patcher.apply(NOTEBOOK, _adapt_notebook)


def _adapt(editor: Editor, bars: CurrentBars) -> None:
    def is_ours(bar: Any) -> bool:
        stream = getattr(getattr(bar, "fp", None), "_wrapped", None)
        return bars() is not None and stream in (sys.__stdout__, sys.__stderr__)

    def unless_ours(original: Original, bar: Any, *args: Any, **kwargs: Any) -> Any:
        return False if is_ours(bar) else original(bar, *args, **kwargs)

    def open_bar(original: Original, bar: Any, *args: Any, **kwargs: Any) -> None:
        original(bar, *args, **kwargs)
        if not bar.disable and (known := bars()):
            known.opened(bar, _read)

    def close_bar(original: Original, bar: Any) -> None:
        if not getattr(bar, "disable", True) and (known := bars()):
            leave = bar.pos == 0 if bar.leave is None else bar.leave
            known.closed(bar, functools.partial(_read, is_final=True))
            if leave and is_ours(bar):
                bar.leave = False
                bar.fp.write(f"{bar.format_meter(**{**bar.format_dict, 'rate': None})}\n")
        original(bar)

    for name in ("display", "clear", "moveto"):
        editor.wrap(f"tqdm.{name}", unless_ours)
    editor.wrap("tqdm.__init__", open_bar)
    editor.wrap("tqdm.close", close_bar)


def _adapt_notebook(editor: Editor) -> None:
    class tqdm_notebook(editor.module.std_tqdm):  # type: ignore[misc, name-defined]
        __module__ = editor.module.__name__
        __qualname__ = "tqdm_notebook"

        def __init__(self, *args: Any, display: bool = True, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "ncols": None})  # There it may be in pixels.

    editor.replace("tqdm", tqdm_notebook)
    editor.replace("tqdm_notebook", tqdm_notebook)


def _read(bar: Any, *, is_final: bool = False) -> list[Bar]:
    """At the end, the rate is that of the whole bar, as in the line that tqdm leaves."""
    now = bar.format_dict
    rate = now["rate"]
    if is_final or not rate:
        rate = (now["n"] - now["initial"]) / max(now["elapsed"], 1e-9)
    return [make_bar(now["prefix"], now["n"], now["total"], rate, now["unit"], now["postfix"])]


_PROGRESS_APPLY = LibrarySetting(
    "pandas",
    lambda pandas: hasattr(pandas.DataFrame, "progress_apply") or None,
    lambda *_: importlib.import_module("tqdm").tqdm.pandas(),
)
INTEGRATION = Integration(
    preloads=("tqdm",),
    settings={"tqdm.pandas": _PROGRESS_APPLY},
    has_all_settings=("tqdm",),
    show_bars=show_bars,
)
