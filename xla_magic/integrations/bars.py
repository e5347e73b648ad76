"""A rank's progress bars, of whichever library, read for the dashboard."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from xla_magic.protocol.events import Bar
from xla_magic.watching import harmlessly

Reader = Callable[[Any], list[Bar]]
_MOST_BARS = 4


class Bars:
    """`steps` counts the optimizer's."""

    def __init__(self, steps: Callable[[], int] = lambda: 0) -> None:
        self._steps = steps
        self._open: list[tuple[weakref.ref[Any], Reader, int]] = []
        self._last: list[Bar] = []
        self._has_trained = False

    def opened(self, bar: Any, reader: Reader) -> None:
        self._open.append((weakref.ref(bar), reader, self._steps()))

    def closed(self, bar: Any, reader: Reader) -> None:
        """A bar of training stays in view, rather than one of loading or saving after it."""
        # While a bar is being collected, its weak reference is dead already.
        ended = [own for own in self._open if own[0]() is None or own[0]() is bar]
        self._open = [own for own in self._open if not any(own is gone for gone in ended)]
        has_trained = any(steps < self._steps() for _, _, steps in ended)
        if has_trained or not self._has_trained:
            self._last, self._has_trained = _read(bar, reader)[-1:] or self._last, has_trained

    def read(self) -> list[Bar]:
        """The open bars, outermost first, or else the last one to close."""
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
