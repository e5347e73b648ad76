"""Tells a site's first compilations from those that keep coming, and says what changed.

The cheap explanation is an input of a new shape, and `InputShapes` always looks for those. If a
site keeps compiling without one, it is *watched* for a few runs: its graph is read before each,
which is slow, and is compared with the one before.
"""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from xla_magic.backends.runtime import Runtime
from xla_magic.protocol.profiles import GraphChange, Kind, Line
from xla_magic.worker.inspection import containers

_WARM_UP = 3
"""A training loop compiles its start, its first step, and a step with the optimizer's state."""
_WATCHED_RUNS = 6
_MOST_INPUTS = 6
_MOST_SHAPES = 500


class InputShapes:
    """Follows the shapes that come from each source: a loader, or a call of `.to(device)`."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[tuple[Any, ...], None]] = {}
        self.changes: dict[Hashable, GraphChange] = {}
        """It has the sources whose latest input has shapes that they had not given before."""

    def note(self, source: Hashable, line: Line, value: Any, *, is_last: bool) -> None:
        shapes = tuple(itertools.islice(_shapes(value, 0), _MOST_INPUTS))
        seen = self._seen.setdefault(source, {})
        self.changes.pop(source, None)
        if shapes in seen or len(seen) > _MOST_SHAPES:
            return
        earlier = next(reversed(seen), ())
        seen[shapes] = None
        for (name, old), (_, new) in zip(earlier, shapes, strict=False):
            if old != new:
                is_short = is_last and len(seen) == 2 and new[1:] == old[1:] and new[:1] < old[:1]
                kind = Kind.LAST_BATCH if is_short else Kind.SHAPE
                detail = f"input {name} was {list(old)} and is now {list(new)}"
                self.changes[source] = GraphChange(kind, detail, (line,))
                return

    def first_change(self) -> GraphChange | None:
        return next(iter(self.changes.copy().values()), None)


@dataclass(eq=False)
class Site:
    line: Line
    compilations: int = 0
    streak: int = 0
    """How many of its latest runs in a row have compiled."""
    watched_runs: int = 0
    """For how many more runs it is watched."""
    graph: Any = None
    """The graph of its last run, if that was watched."""
    change: GraphChange | None = None
    recompilations: int = 0
    recompile_seconds: float = 0


class Recompiles:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.inputs = InputShapes()
        self.sites: dict[Hashable, Site] = {}
        self._compiled_since_sync: set[Site] = set()

    def synced(self) -> None:
        self.inputs.changes.clear()  # They have been through their graphs.
        self._compiled_since_sync.clear()

    def note_cached_run(self, site: Site, graph: Any) -> None:
        site.graph = graph
        site.streak = 0
        if site.watched_runs:
            self._watch(site, site.watched_runs - 1)

    def note_compilation(self, site: Site, graph: Any, seconds: float, *, generates: bool) -> bool:
        """Note a run that compiled for this long, and say whether that was a recompilation."""
        site.streak += 1
        site.compilations += 1
        change = self._explain(site, graph, generates=generates)
        self._compiled_since_sync.add(site)
        site.graph = graph
        if not change and site.compilations <= _WARM_UP + 1:
            return False
        # A short last batch is the smallest of worries, so it does not replace another reason.
        if change and not (site.change and change.kind is Kind.LAST_BATCH):
            site.change = change
        site.recompilations += 1
        site.recompile_seconds += seconds
        return True

    def _explain(self, site: Site, graph: Any, *, generates: bool) -> GraphChange | None:
        """Say why the site has compiled again. If nothing says why, begin to watch it."""
        if site.compilations == 1:
            return None
        change = self.inputs.first_change()
        if generates:
            change = GraphChange(Kind.GENERATE, "each new token makes the sequence longer")
        if site.compilations >= _WARM_UP and not change and not site.change:
            self._watch(site, _WATCHED_RUNS)
        elif site.watched_runs:
            self._watch(site, site.watched_runs - 1)
        if not change and site.compilations > _WARM_UP + 1 and site.graph and graph:
            if site in self._compiled_since_sync and len(graph.nodes) > len(site.graph.nodes):
                return GraphChange(
                    Kind.NO_SYNC, "with no sync, each graph repeats all earlier steps"
                )
            return self._runtime.compare_graphs(site.graph, graph)
        return change

    def _watch(self, site: Site, runs: int) -> None:
        begins_or_ends = bool(site.watched_runs) != bool(runs)
        site.watched_runs = runs
        if begins_or_ends:
            self._runtime.record_lines(any(other.watched_runs for other in self.sites.values()))


def _shapes(value: Any, name: object) -> Iterator[tuple[object, tuple[int, ...]]]:
    if containers.is_tensor(value) or containers.is_array(value):
        yield name, tuple(value.shape)
    for key, part in containers.entries(value, _MOST_INPUTS):
        yield from _shapes(part, repr(key) if type(key) in (str, int) else "?")
