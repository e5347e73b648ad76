"""The globals of a function that came back from a rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from xla_magic.serialization import unpickling

_ABSENT = object()


class FollowedGlobals(dict[str, Any]):
    """Holds what the function read in the rank. A name that is set here later wins."""

    def __init__(self, namespace: dict[str, Any] | None = None) -> None:
        self.namespace = {} if namespace is None else namespace
        self._older: dict[str, object] | None = None
        """What the namespace had under the names that are held here, when these arrived."""

    def __getitem__(self, name: str) -> Any:
        return self.namespace[name] if self._follows(name) else super().__getitem__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()

    def own(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self and not self._follows(name)}

    def settle(self, is_same: Callable[[Any, Any], bool]) -> None:
        """Call it once the namespace has all that arrived. What that has as well is dropped."""
        for name in [name for name in self if name in self.namespace and name[:2] != "__"]:
            if is_same(self.get(name), self.namespace[name]):
                del self[name]
        self._older = {name: self.namespace.get(name, _ABSENT) for name in self}

    def _follows(self, name: str) -> bool:
        if name not in self or self._older is None:
            return name not in self and name in self.namespace
        return self.namespace.get(name, _ABSENT) is not self._older.get(name, self) and (
            name in self._older and name in self.namespace
        )


def _arrive() -> FollowedGlobals:
    context = unpickling.current()
    context.followed.append(followed := FollowedGlobals(context.namespace))
    followed["__name__"] = "__main__"
    return followed
