"""A rank's progress bars, of whichever library, read for the dashboard."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from xla_magic.protocol.events import Bar
from xla_magic.watching import harmlessly

Reader = Callable[[Any], list[Bar]]
_MOST_BARS = 4


class _OpenBar(NamedTuple):
    reference: weakref.ref[Any]
    reader: Reader
    steps_before: int


class Bars:
    """Follows the bars that are open. `steps` counts the optimizer's steps so far."""

    def __init__(self, steps: Callable[[], int] = lambda: 0) -> None:
        self._steps = steps
        self._open: list[_OpenBar] = []
        self._last: list[Bar] = []
        self._has_trained = False

    def opened(self, bar: Any, reader: Reader) -> None:
        self._open.append(_OpenBar(weakref.ref(bar), reader, self._steps()))

    def closed(self, bar: Any, reader: Reader) -> None:
        """A bar of training stays in view, rather than one of loading or saving after it."""
        has_trained = False
        still_open = []
        for entry in self._open:
            # While a bar is being collected, its weak reference is dead already.
            if entry.reference() is None or entry.reference() is bar:
                has_trained |= entry.steps_before < self._steps()
            else:
                still_open.append(entry)
        self._open = still_open
        if has_trained or not self._has_trained:
            self._last = _read(bar, reader)[-1:] or self._last
            self._has_trained = has_trained

    def read(self) -> list[Bar]:
        """Give the open bars, outermost first, or else the last one to close."""
        live = [_read(bar, reader) for ref, reader, _ in self._open if (bar := ref()) is not None]
        return [bar for bars in live for bar in bars][-_MOST_BARS:] or self._last


CurrentBars = Callable[[], Bars | None]
"""Gives those of the calling thread's rank, or None outside a rank."""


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
