"""rich's bars go to the dashboard."""

from __future__ import annotations

import sys
from typing import Any

from xla_magic.integrations.bars import CurrentBars, make_bar
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.events import Bar


def install(patcher: Patcher, bars: CurrentBars) -> None:
    def start(original: Original, bar: Any) -> None:
        original(bar)
        if not bar.disable and (known := bars()):
            known.opened(bar, _read)

    def stop(original: Original, bar: Any) -> None:
        if not bar.disable and (known := bars()):
            known.closed(bar, _read)
        original(bar)

    def adapt(editor: Editor) -> None:
        editor.wrap("Progress.start", start)
        editor.wrap("Progress.stop", stop)

    patcher.apply(catalog.RICH_BARS, adapt)


def _read(bar: Any) -> list[Bar]:
    from_markup = sys.modules["rich.text"].Text.from_markup
    return [
        make_bar(from_markup(task.description).plain, task.completed, task.total, task.speed)
        for task in bar.tasks
        if task.visible
    ]
