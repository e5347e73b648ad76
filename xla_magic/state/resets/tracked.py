"""The objects that kept ranks have, and the search for them within objects that they lack.

After `logs = [*others, history]`, the ranks may have `history` and not `logs`. Which list
`logs[pick()].clear()` empties cannot be told, so the write is a doubt about all that `logs` holds.
"""

import functools
import gc
from collections.abc import Iterable

from xla_magic.state.edits import kinds, walk
from xla_magic.state.edits.graph import Graph
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.edits.parts import Step


class Tracked:
    """A view of the ranks' objects. It caches, so make a new one when the graph changes."""

    def __init__(self, graph: Graph, namespace: dict[str, object]) -> None:
        self.graph = graph
        self._namespace = namespace

    def __contains__(self, value: object) -> bool:
        return id(value) in self.graph.nodes

    def may_have(self, step: Step) -> bool:
        """Say no if the step is a name that none of the objects has. That saves a search."""
        return type(step.key) is not str or step.key in self._names

    def within(self, holders: Iterable[object]) -> set[int]:
        """Give the ids of the outermost tracked objects in these, or all if the search is too long.

        An ordinary cell waits for this. So it asks the garbage collector for a level at a time,
        which is ten times as quick as a `Walk`, and runs none of the user's code.
        """
        nodes = self.graph.nodes
        level = {id(holder): holder for holder in holders}
        seen = {id(self._namespace), *level}
        while level:
            if len(seen) > walk.LIMIT:
                return set(map(id, self.graph.roots.values()))
            outside = [level[key] for key in level.keys() - nodes.keys()]
            entered = set(filter(_is_entered, set(map(type, outside))))
            held = gc.get_referents(*[value for value in outside if type(value) in entered])
            if kinds.ATOMS.issuperset(map(type, held)):  # This is quick even for millions.
                break
            level = {id(value): value for value in held if type(value) not in kinds.ATOMS}
            for key in level.keys() & seen:
                del level[key]
            seen.update(level)
        return nodes.keys() & seen

    @functools.cached_property
    def _names(self) -> set[object]:
        names: set[object] = set()
        for node in self.graph.nodes.values():
            names.update(node.parts.attributes)
            if isinstance(node.parts.items, dict):
                names.update(key for key in node.parts.items if type(key) is str)
        return names


def _is_entered(kind: type) -> bool:
    """Code, loggers and our own objects lead on to everything in the process."""
    is_ours = str(kind.__module__).startswith("xla_magic.")
    return not is_ours and kinds.of_class(kind) in (ObjectKind.PLAIN, ObjectKind.HOLDER)
