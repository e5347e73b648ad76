"""Names a rank for its backend's runtime and for integrations, which import no worker code."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Protocol, TypeAlias

if TYPE_CHECKING:
    from xla_magic.worker.context import RankContext

RankServices: TypeAlias = "RankContext"
CurrentRank = Callable[[], RankServices]
"""Gives the calling thread's rank, or raises OutsideRank."""


class OutsideRank(RuntimeError):
    """The caller is the kernel or the fork server."""


class TrainerServices(Protocol):
    """Lets one call of a library's trainer stop in order, on all ranks together."""

    def must_stop(self) -> bool:
        """Ask after each step. All ranks get a yes at the same step, and must then save."""

    def stop(self, text: str) -> NoReturn:
        """End the cell. `text` says what was saved, and how to go on."""

    def close(self) -> None: ...
