"""Where a nest of loops stands, and how a resumed run finds the way back there.

The position has a *level* for each loop that is running. With

    for epoch in range(3):
        for batch in checkpoint.loop(loader): ...

there is one level, and its *siblings* are the loops of the epochs so far, itself being the last.
A resumed run passes over the earlier siblings. It knows each by its *counters*, here `epoch`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor

from xla_magic.checkpoint import frames, notices
from xla_magic.checkpoint.loaders import Bookmark, Pass
from xla_magic.checkpoint.storage.directory import Save
from xla_magic.errors import UsageError

Plain = dict[str, Any]
"""Saves hold none of our classes, so that those can be renamed."""


@dataclass
class Level:
    siblings: list[Plain]
    """Each has `counters`, a `site`, and the `numbers` and `variables` that it left behind."""
    length: int | None
    at_start: Plain
    """The random generators as the loop began."""
    first_item: object = None
    done: int = 0
    at_item: Plain | None = None
    """The random generators as the current item began."""
    bookmark: Bookmark | None = None
    has_begun: bool = True
    is_over: bool = False
    inner_loops: list[Plain] = field(default_factory=list)
    """The siblings within the current item."""


@dataclass(eq=False)
class Running:
    level: Level
    reading: Pass
    frame: FrameType
    """The user's, which has the `for` statement."""
    variables: set[str]
    """Those that the loop sets, and that do not outlast the item around it."""

    def note_remains(self, named: Mapping[str, Any]) -> None:
        """Note the numbers that the code after this loop may read, such as its last `loss`."""
        scalars = {}
        for name, value in self.frame.f_locals.items():
            if name in self.variables and issubclass(type(value), Real):
                scalars[name] = value
            elif name in self.variables and type(value) is Tensor and value.numel() == 1:
                scalars[name] = value.detach()
        numbers = {}
        for name, state in named.items():
            if type(state) is dict:
                numbers[name] = {
                    key: state[key] for key in state if type(state[key]) in (int, float)
                }
        self.level.siblings[-1].update(variables=scalars, numbers=numbers)


def restore_remains(sibling: Plain, frame: FrameType, named: Mapping[str, Any]) -> None:
    frames.assign(frame, sibling.get("variables", {}))
    for name, numbers in sibling.get("numbers", {}).items():
        named[name].update(numbers)


def describe(levels: list[Level]) -> str:
    counts = []
    for level in levels:
        length = "" if level.length is None else f" of {level.length:,}"
        counts.append(f"{level.done:,}{length} items")
    if len(counts) < 2:
        return f"after {counts[0]}" if counts else "outside any loop"
    within = "".join(f", and {text} of the loop within it" for text in counts[1:])
    return f"after {counts[0]} of the outer loop{within}"


def measure(iterable: Any) -> tuple[int | None, object]:
    """Give its length, and its first item if that is a number or a text in a sequence."""
    try:
        length = len(iterable)
    except TypeError:
        return None, None
    first = iterable[0] if length and type(iterable) in (range, list, tuple) else None
    return length, first if type(first) in (int, str) else None


class Goal:
    """The position of a save, until the loops have come to it."""

    def __init__(self, save: Save, levels: list[Plain] | None, *, has_same_ranks: bool) -> None:
        self.save = save
        self._has_same_ranks = has_same_ranks
        if levels is None:
            levels = [_from_format_1(level) for level in save.rest["levels"]]
        self.levels = [Level(**level) for level in levels]

    def find_sibling(self, depth: int, passed: int, loop: Plain) -> int | None:
        """Say which of the saved siblings a loop is, after `passed` of them have gone by."""
        siblings = self.levels[depth].siblings
        for index in range(passed, len(siblings)):
            # A `while` that reads restored state may not come to its loops again.
            source, line, is_nested = siblings[index].get("site", (0, 0, False))
            is_elsewhere = is_nested and source == loop["site"][0] and line != loop["site"][1]
            if siblings[index]["counters"] in (None, loop["counters"]) and not is_elsewhere:
                return index
        return None

    def refuse_counters(self, depth: int, counters: Plain) -> NoReturn:
        then = self.levels[depth].siblings[-1]["counters"]
        self.refuse(
            f"it was saved in another loop ({_spell(then)}) than this one ({_spell(counters)}). "
            "Let each loop begin at its start, since what is done is skipped"
        )

    def fit(self, depth: int, now: Level, iterable: Iterable[Any]) -> Level:
        """Give the saved level, as it applies to a loop whose length may have changed."""
        saved = self.levels[depth]
        level = replace(saved, siblings=now.siblings, length=now.length, inner_loops=[])
        if not self.save.is_own:
            level.bookmark = None
        if saved.length == now.length or not saved.length or now.length is None:
            return level
        if self._has_same_ranks and now.length and saved.first_item not in (None, now.first_item):
            self.refuse(
                f"this loop began at {saved.first_item!r} then, and begins at {now.first_item!r} "
                "now. Let it begin at its start, since what is done is skipped"
            )
        if depth == 0 and isinstance(iterable, Sequence):  # It has more epochs, or fewer.
            is_cut = now.length <= saved.done
            if is_cut:
                del self.levels[1:]
            return replace(level, is_over=is_cut or (saved.is_over and saved.done < saved.length))
        if self._has_same_ranks:
            self.refuse(f"this loop had {saved.length:,} items then, and has {now.length:,} now")
        return replace(level, done=saved.done * now.length // saved.length)

    def refuse(self, why: str) -> NoReturn:
        raise UsageError(f"The checkpoint {self.save.name} does not fit: {why}. {notices.AFRESH}")


def _from_format_1(level: Plain) -> Plain:
    """Format 1 only counted the earlier siblings."""
    siblings = [{"counters": None} for _ in range(level["ordinal"] + 1)]
    return {key: level[key] for key in level.keys() - {"ordinal"}} | {"siblings": siblings}


def _spell(counters: Plain | None) -> str:
    pairs = [f"{name}={value!r}" for name, value in (counters or {}).items()]
    return ", ".join(pairs) or "no counter"
