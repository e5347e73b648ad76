"""rich's bars go to the dashboard."""

import sys
from typing import Any

from xla_magic.integrations.bars import CurrentBars, make_bar
from xla_magic.integrations.integration import Integration
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.events import Bar

BARS = Library("rich", "15.0", "15.0").patch(
    "show rich's bars in the dashboard", "rich.progress", "Progress.start Progress.stop"
)


def show_bars(patcher: Patcher, bars: CurrentBars) -> None:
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

    patcher.apply(BARS, adapt)


def _read(bar: Any) -> list[Bar]:
    from_markup = sys.modules["rich.text"].Text.from_markup
    return [
        make_bar(from_markup(task.description).plain, task.completed, task.total, task.speed)
        for task in bar.tasks
        if task.visible
    ]


INTEGRATION = Integration(show_bars=show_bars)
