"""Tells a graph's first compilations from those that keep coming, and says what changed."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from xla_magic.backends.runtime import Runtime
from xla_magic.protocol.profiles import Change, Kind, Line
from xla_magic.worker.inspection import containers

_WARM_UP = 3
"""A training loop compiles its start, its first step, and a step with the optimizer's state."""
_WATCHED_RUNS = 6
_MOST_INPUTS, _MOST_SHAPES = 6, 500


@dataclass(eq=False)
class Site:
    """A place in the code at which graphs are run."""

    line: Line
    compilations: int = 0
    streak: int = 0
    watched_runs: int = 0
    """How many more times its graph is read before it runs, which is slow."""
    graph: Any = None
    change: Change | None = None
    seconds: float = 0
    count: int = 0
    """Those of its recompilations."""


class Recompiles:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.sites: dict[Hashable, Site] = {}
        self._seen: dict[Hashable, dict[tuple[Any, ...], None]] = {}
        self.new_inputs: dict[Hashable, Change] = {}
        """Of the sources whose latest input has shapes that they had not given before."""

    def note_input(
        self, source: Hashable, line: Line, value: Any, *, is_last: bool = False
    ) -> None:
        shapes = tuple(itertools.islice(_shapes(value, 0), _MOST_INPUTS))
        seen = self._seen.setdefault(source, {})
        self.new_inputs.pop(source, None)
        if shapes in seen or len(seen) > _MOST_SHAPES:
            return
        pairs = zip(next(reversed(seen), ()), shapes, strict=False)
        seen[shapes] = None
        if changed := next(((old, new) for old, new in pairs if old != new), None):
            (name, old), (_, new) = changed
            is_short = is_last and len(seen) == 2 and new[1:] == old[1:] and new[:1] < old[:1]
            detail = f"input {name} was {list(old)} and is now {list(new)}"
            self.new_inputs[source] = Change(
                Kind.LAST_BATCH if is_short else Kind.SHAPE, detail, (line,)
            )

    def before(self, site: Site, tensors: list[Any] | None) -> Any:
        return self._runtime.read_graph(tensors) if site.watched_runs else None

    def after(self, site: Site, graph: Any, seconds: float, *, generates: bool) -> bool:
        """`seconds` is how long it compiled. Says whether that was a recompilation."""
        earlier, site.graph = site.graph, graph
        site.streak = site.streak + 1 if seconds else 0
        site.compilations += bool(seconds)
        change = next(iter(self.new_inputs.values()), None) if site.compilations > 1 else None
        was_watched = site.watched_runs > 0
        is_suspect = (
            seconds and site.compilations >= _WARM_UP and not (change or generates or site.change)
        )
        site.watched_runs = _WATCHED_RUNS if is_suspect else max(site.watched_runs - 1, 0)
        if was_watched != (site.watched_runs > 0):
            self._runtime.record_lines(any(own.watched_runs for own in self.sites.values()))
        if not seconds:
            return False
        if generates and site.compilations > 1:
            change = Change(Kind.GENERATE, "each new token makes the sequence longer")
        if not change and site.compilations > _WARM_UP + 1 and earlier and graph:
            change = self._runtime.compare_graphs(earlier, graph)
        if not change and site.compilations <= _WARM_UP + 1:
            return False
        is_minor = change and site.change and change.kind is Kind.LAST_BATCH
        site.change = site.change if is_minor else change or site.change
        site.seconds, site.count = site.seconds + seconds, site.count + 1
        return True


def _shapes(value: Any, name: object) -> Iterator[tuple[object, tuple[int, ...]]]:
    if containers.is_tensor(value) or containers.is_array(value):
        yield name, tuple(value.shape)
    for key, part in containers.entries(value, _MOST_INPUTS):
        yield from _shapes(part, repr(key) if type(key) in (str, int) else "?")
