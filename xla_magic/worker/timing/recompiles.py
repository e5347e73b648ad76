"""Tells a site's first compilations from those that keep coming, and says what changed.

The cheap explanation is an input of a new shape, and we always look for those. If a site keeps
compiling without one, it is *watched* for a few runs: its graph is read before each, which is slow,
and is compared with the one before.
"""

import collections
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from xla_magic.backends.runtime import Runtime
from xla_magic.protocol.profiles import GraphChange, Kind, Line
from xla_magic.worker.inspection import containers

UNEXPLAINED = GraphChange(Kind.RECOMPILE)
_GENERATE = GraphChange(Kind.GENERATE, "each new token makes the sequence longer")
_NO_SYNC = GraphChange(Kind.NO_SYNC, "with no sync, each graph repeats all earlier steps")
_WARM_UP = 3
"""A training loop compiles its start, its first step, and a step with the optimizer's state."""
_WATCHED_RUNS = 6
_MOST_INPUTS = 6
_MOST_SHAPES = 500


@dataclass(eq=False)
class Site:
    compilations: int = 0
    streak: int = 0
    """How many of its latest runs in a row have compiled."""
    watched_runs: int = 0
    """For how many more runs it is watched."""
    graph: Any = None
    """The graph of its last run, if that was watched."""
    change: GraphChange = UNEXPLAINED
    recompilations: int = 0
    recompile_seconds: float = 0


class Recompiles:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.sites: dict[tuple[Any, ...], Site] = collections.defaultdict(Site)
        """Each key begins with the user's line."""
        self._compiled_since_sync: set[Site] = set()
        self._shapes: dict[Hashable, dict[tuple[Any, ...], None]] = collections.defaultdict(dict)
        """The shapes that have come from each source: a loader, or a call of `.to(device)`."""
        self._new_shapes: dict[Hashable, GraphChange] = {}
        """It has the sources whose latest input has shapes that they had not given before."""

    def note_input(self, source: Hashable, line: Line, value: Any, *, is_last: bool) -> None:
        parts = containers.walk(value, _MOST_INPUTS, key=0)
        inputs = [(key, part) for key, part in parts if containers.is_data(part)][:_MOST_INPUTS]
        shapes = tuple(tuple(part.shape) for _, part in inputs)
        seen = self._shapes[source]
        self._new_shapes.pop(source, None)
        if shapes in seen or len(seen) > _MOST_SHAPES:
            return
        earlier = next(reversed(seen), ())
        seen[shapes] = None
        for (key, _), old, new in zip(inputs, earlier, shapes, strict=False):
            if old != new:
                is_short = is_last and len(seen) == 2 and new[1:] == old[1:] and new[:1] < old[:1]
                kind = Kind.LAST_BATCH if is_short else Kind.SHAPE
                name = repr(key) if type(key) in (str, int) else "?"
                detail = f"input {name} was {list(old)} and is now {list(new)}"
                self._new_shapes[source] = GraphChange(kind, detail, (line,))
                return

    def new_shape(self) -> GraphChange | None:
        return next(iter(self._new_shapes.copy().values()), None)

    def synced(self) -> None:
        self._new_shapes.clear()  # They have been through their graphs.
        self._compiled_since_sync.clear()

    def note_cached_run(self, site: Site, graph: Any) -> None:
        site.graph = graph
        site.streak = 0
        self._watch(site, site.watched_runs - 1)

    def note_compilation(self, site: Site, graph: Any, seconds: float, *, generates: bool) -> bool:
        """Note a run that compiled for this long, and say whether that was a recompilation."""
        site.streak += 1
        site.compilations += 1
        change = None
        if site.compilations > 1:
            change = _GENERATE if generates else self.new_shape()
        needs_watching = site.compilations >= _WARM_UP and not change and site.change is UNEXPLAINED
        self._watch(site, _WATCHED_RUNS if needs_watching else site.watched_runs - 1)
        is_warm = site.compilations > _WARM_UP + 1
        if is_warm and not change and site.graph and graph:
            if site in self._compiled_since_sync and len(graph.nodes) > len(site.graph.nodes):
                change = _NO_SYNC
            else:
                change = self._runtime.compare_graphs(site.graph, graph)
        self._compiled_since_sync.add(site)
        site.graph = graph
        if not change and not is_warm:
            return False
        # A short last batch is the smallest of worries, so it does not replace another reason.
        if change and (site.change is UNEXPLAINED or change.kind is not Kind.LAST_BATCH):
            site.change = change
        site.recompilations += 1
        site.recompile_seconds += seconds
        return True

    def _watch(self, site: Site, runs: int) -> None:
        """The runtime records the line of each operation while any site is watched."""
        begins_or_ends = bool(site.watched_runs) != (runs > 0)
        site.watched_runs = max(runs, 0)
        if begins_or_ends:
            self._runtime.record_lines(any(other.watched_runs for other in self.sites.values()))
