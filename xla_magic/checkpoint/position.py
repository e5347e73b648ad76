"""Where a nest of loops stands, and the generators' state at the points that a resume passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from xla_magic.checkpoint import generators, loaders


@dataclass
class Randomness:
    host: generators.States
    workers: dict[str, loaders.WorkerStates]
    device_type: str
    device: Any

    @classmethod
    def now(cls, found: Mapping[str, Any], device_type: str) -> Randomness:
        host, workers = generators.on_host(found), loaders.lasting_workers(found)
        return cls(host, workers, device_type, generators.on_device(device_type))

    def restore(self, found: Mapping[str, Any], device_type: str) -> None:
        generators.restore_on_host(self.host, found)
        if device_type == self.device_type:
            generators.restore_on_device(device_type, self.device)


@dataclass
class Level:
    """One loop that is running, or that was when the checkpoint was saved."""

    ordinal: int
    """How many loops began before it, within the same item of the loop around it."""
    length: int | None
    at_start: Randomness
    done: int = 0
    at_item: Randomness | None = None
    """As the current item began."""
    bookmark: loaders.Bookmark | None = None
    is_over: bool = False
    inner_loops: int = field(default=0, compare=False)
    """Begun within the current item."""

    def describe(self) -> str:
        of = "" if self.length is None else f" of {self.length:,}"
        return f"{self.done:,}{of} items"


def describe(levels: list[Level]) -> str:
    if not levels:
        return "outside any loop"
    outer, *inner = (level.describe() for level in levels)
    within = "".join(f", and {own} of the loop within it" for own in inner)
    return f"after {outer} of the outer loop{within}" if inner else f"after {outer}"


def to_plain(value: Any) -> Any:
    """Stored without our classes, so that they can be renamed."""
    if isinstance(value, Level | Randomness | loaders.Bookmark):
        return {name: to_plain(own) for name, own in vars(value).items()}
    return value


def level_from(plain: dict[str, Any]) -> Level:
    kinds: dict[str, Any] = {
        "at_start": Randomness,
        "at_item": Randomness,
        "bookmark": loaders.Bookmark,
    }
    made = {name: kind(**plain[name]) for name, kind in kinds.items() if plain[name]}
    return Level(**plain | made)
