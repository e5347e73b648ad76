"""The options of a run, checked once for the magic and for spawn()."""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import BackendName, DeviceName

DisplayName = Literal["auto", "widget", "html", "text", "none"]
CHOICES: dict[str, tuple[str, ...]] = {
    "device": get_args(DeviceName),
    "backend": get_args(BackendName),
    "display": get_args(DisplayName),
}
GIVEN_NAMES = ("rank", "local_rank", "world_size", "device")
_MOST_ITEMS = 10_000


@dataclass(frozen=True)
class Each:
    name: str
    items: tuple[object, ...]

    @classmethod
    def of(cls, name: str, items: Any) -> Each:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise UsageError(
                f"--each {name}= takes a list or a range, as in {name}=range(5), "
                f"not {phrases.shortened(repr(items), 40)}."
            )
        first = tuple(itertools.islice(items, _MOST_ITEMS + 1))
        if len(first) > _MOST_ITEMS:
            raise UsageError(f"--each {name}=... has over {_MOST_ITEMS:,} items, each a whole run.")
        return cls(name, first)


@dataclass(frozen=True)
class Options:
    nprocs: int | None = None
    out: tuple[str, ...] = ()
    gather: tuple[str, ...] = ()
    in_: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    grace: float | None = None
    retries: int = 0
    each: Each | None = None
    keep: bool = False
    ranks: tuple[int, ...] | None = None
    background: bool = False
    debug: bool = False
    spmd: bool = False
    device: DeviceName | None = None
    backend: BackendName | None = None
    hosts: str = "auto"
    display: DisplayName = "auto"
    put: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_words()
        self._check_combinations()

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.out, *self.gather)

    def _check_numbers(self) -> None:
        for name, least in (("nprocs", 1), ("retries", 0)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise UsageError(f"--{name} takes a whole number, {least} or more, not {value!r}.")
        for name, shortest in (("timeout", 0.001), ("grace", 0)):
            value = getattr(self, name)
            is_number = isinstance(value, int | float)
            if value is not None and not (is_number and shortest <= value < math.inf):
                raise UsageError(f"--{name} takes a number of seconds, such as 30, not {value!r}.")

    def _check_words(self) -> None:
        for option, allowed in CHOICES.items():
            value = getattr(self, option)
            if value is not None and value not in allowed:
                raise UsageError(
                    f"--{option} takes {phrases.listed(allowed, 'or')}, not {value!r}."
                )
        each = (self.each.name,) if self.each else ()
        lists = {"out": self.out, "gather": self.gather, "in": self.in_, "skip": self.skip}
        for option, names in {**lists, "each": each}.items():
            for name in names:
                if not name.isidentifier() or keyword.iskeyword(name):
                    raise UsageError(
                        f"--{option} takes variable names, and {name!r} is not one. "
                        "Assign the value to a variable and name that."
                    )
        for key, value in self.env.items():
            if not key or "=" in key or "\0" in key + value:
                raise UsageError(f"--env cannot set {key!r}: write it as --env KEY=VALUE.")

    def _check_combinations(self) -> None:
        for first, second, names in (
            ("out", "gather", set(self.out) & set(self.gather)),
            ("in", "skip", set(self.in_) & set(self.skip)),
        ):
            if names:
                raise UsageError(f"`{min(names)}` is in both --{first} and --{second}. Choose one.")
        if self.each and not self.each.items:
            raise UsageError(f"--each {self.each.name}=... has no items, so nothing would run.")
        if self.each and self.each.name in GIVEN_NAMES:
            raise UsageError(f"--each cannot set `{self.each.name}`, which each rank is given.")
        if self.ranks is not None and not self.keep:
            raise UsageError("--ranks picks among kept ranks, so it needs --keep.")
        for first, second, reason in (
            ("keep", "each", "every item gets fresh ranks"),
            ("keep", "retries", "a retry starts fresh ranks, which lack the kept variables"),
            ("debug", "background", "a background run has no input box for the debugger"),
            ("debug", "retries", "the debugger stops at the first failure"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise UsageError(f"--{first} cannot be combined with --{second}: {reason}.")
        if self.spmd and self.backend == "torch":
            raise UsageError("--spmd is a mode of torch_xla, so it needs --backend xla.")


def parse_ranks(text: str) -> tuple[int, ...]:
    """Read "0,2-3" as (0, 2, 3)."""
    found: set[int] = set()
    for part in text.replace(",", " ").split() or [""]:
        low, dash, high = part.partition("-")
        high = high if dash else low
        if not (low.isdecimal() and high.isdecimal() and int(low) <= int(high) < 1 << 16):
            raise UsageError(f"Ranks are written like 0,2-3, not {text!r}.")
        found.update(range(int(low), int(high) + 1))
    return tuple(sorted(found))
