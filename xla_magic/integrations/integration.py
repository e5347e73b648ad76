"""What the libraries' files share. `registry` says what such a file may define."""

import operator
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from xla_magic.worker.context import RankContext
    from xla_magic.worker.coordination.orderly_stop import Training

RankServices: TypeAlias = "RankContext"
TrainerServices: TypeAlias = "Training"
"""It lets one call of a library's trainer stop in order, on all ranks together."""
Reduced = tuple[Any, ...]
"""How to rebuild an object, in the form that `__reduce__` gives."""


class LibrarySetting(NamedTuple):
    """Something that a notebook sets by calling a library, and that its ranks should have too.

    Both functions get the module. `read` gives None if there is nothing to carry.
    """

    module: str
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]

    @classmethod
    def by_calls(cls, module: str, getter: str, setter: str) -> "LibrarySetting":
        """Make one from two functions of the module. A dict is given to the setter as keywords."""

        def write(library: Any, value: Any) -> object:
            function = getattr(library, setter)
            return function(**value) if type(value) is dict else function(value)

        return cls(module, operator.methodcaller(getter), write)


class OutsideRank(RuntimeError):
    """The caller is the kernel or the fork server."""


class _Services:
    """What a rank does for patches and runtimes, which import no worker code. It sets these."""

    rank: Callable[[], RankServices]
    """Gives the calling thread's rank, or raises OutsideRank."""
    bars: Callable[[], Any]
    """Gives the calling rank's `Bars`, or None outside a rank."""
    log: Callable[[Mapping[str, Any]], None]
    exchange: Callable[[Any], dict[int, Any]]
    """Takes a value on the host, waits for the cell's other ranks, and gives all values by rank."""
    begin_training: Callable[[int], TrainerServices]
    """Takes the trainer's own count of ranks."""


services = _Services()


def is_a(kind: type, module: str, name: str) -> bool:
    """Say whether a class derives from a library's, without importing that library."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def set_attributes(owner: object, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        setattr(owner, name, value)
