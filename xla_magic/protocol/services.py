"""What a rank does for its backend's runtime and for integrations, which import no worker code."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NoReturn, Protocol, TypeVar

from xla_magic.protocol.events import Notice
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import Kind

T = TypeVar("T")


class OutsideRank(RuntimeError):
    """The caller is the kernel or the fork server."""


class RankServices(Protocol):
    @property
    def plan(self) -> ProcessPlan: ...

    @property
    def number(self) -> int: ...

    @property
    def active(self) -> Sequence[int]:
        """The ranks that run this cell."""

    def warn(self, warning: Notice | str) -> None:
        """Show a warning once in a cell. One that has a name comes from checks/mistakes.py."""

    def warn_if_ranks_differ(self, warning: Notice, digest: str) -> None:
        """Show a warning once every rank has given it, unless their digests are all equal."""

    def variables(self) -> list[object]:
        """Give the values of the cell's globals."""

    def put(self, key: str, value: bytes) -> None:
        """Set a key that every rank can get."""

    def get(self, key: str, *, removes: bool = False) -> bytes:
        """Wait for a key."""

    def generation(self) -> str:
        """Give a name for new groups. It changes on all ranks when they may be out of step."""

    def require(self, members: Sequence[int], operation: str) -> None:
        """Raise if one of these ranks is not running this cell."""

    def collective(
        self, members: Sequence[int], operation: str, *, holds_gil: bool = False
    ) -> AbstractContextManager[int]:
        """Surround a wait for other ranks. Give the collective's number in its group."""

    def place(self) -> str:
        """Describe the user's line that is running."""

    def timed(self, kind: Kind, call: Callable[[], T], tensors: list[Any] | None = None) -> T:
        """Make a call that waits, and count its time. See `Clock.time` for `tensors`."""

    def note_upload(self, caller: FrameType, tensor: Any) -> None:
        """Say that this frame has moved the tensor to the device."""

    def device_read(self) -> None:
        """Say that the cell has just waited for a value from the device."""

    def stepped(self) -> None:
        """Say that a training step has ended."""


CurrentRank = Callable[[], RankServices]
"""Gives the calling thread's rank, or raises OutsideRank."""


class TrainerServices(Protocol):
    """Lets one call of a library's trainer stop in order, on all ranks together."""

    def must_stop(self) -> bool:
        """Ask after each step. All ranks get a yes at the same step, and must then save."""

    def stop(self, text: str) -> NoReturn:
        """End the cell. `text` says what was saved, and how to go on."""

    def close(self) -> None: ...
