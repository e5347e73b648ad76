"""Where a checkpoint's loops stand, and how a saved position applies to the loops of a later run.

A position has a *level* for each loop that is running. With

    for epoch in range(3):
        for batch in checkpoint.loop(loader): ...

there is one level, and its *siblings* are the loops of the epochs so far, itself being the last.
A resumed run passes over the earlier siblings. It knows each by its *counters*, here `epoch`.
A loop's *remains* are the numbers that the code after it may read, such as its last `loss`.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from types import FrameType
from typing import Any

import torch

from xla_magic.checkpoint import frames, loaders
from xla_magic.checkpoint.contents.objects import Save

Plain = dict[str, Any]
"""Saves hold none of our classes, so that those can be renamed."""


@dataclass
class Level:
    siblings: list[Plain]
    """Each has `counters`, a `site`, and its remains as `numbers` and `variables`."""
    length: int | None
    at_start: Plain
    """The random generators as the loop began."""
    first_item: object = None
    """It is noted if it is a number or a text in a sequence."""
    done: int = 0
    at_item: Plain | None = None
    """The random generators as the current item began."""
    bookmark: loaders.Bookmark | None = None
    has_begun: bool = True
    is_over: bool = False
    inner_loops: list[Plain] = field(default_factory=list)
    """The siblings within the current item."""

    @classmethod
    def of(cls, items: Any, siblings: list[Plain], at_start: Plain) -> "Level":
        level = cls(siblings, None, at_start)
        with contextlib.suppress(TypeError):
            level.length = len(items)
        if level.length and type(items) in (range, list, tuple) and type(items[0]) in (int, str):
            level.first_item = items[0]
        return level


@dataclass(eq=False)
class Running:
    level: Level
    reading: loaders.Pass
    frame: FrameType
    """The user's, which has the `for` statement."""
    variables: set[str]
    """Those that the loop sets, and that do not outlast the item around it."""

    def note_remains(self, named: Mapping[str, Any]) -> None:
        scalars = {}
        for name in self.variables:
            value: Any = self.frame.f_locals.get(name)
            if issubclass(type(value), Real):
                scalars[name] = value
            elif type(value) is torch.Tensor and value.numel() == 1:
                scalars[name] = value.detach()
        numbers = {}
        for name, state in named.items():
            if type(state) is dict:
                numbers[name] = {k: v for k, v in state.items() if type(v) in (int, float)}
        self.level.siblings[-1].update(variables=scalars, numbers=numbers)


def restore_remains(sibling: Plain, frame: FrameType, named: Mapping[str, Any]) -> None:
    frames.assign(frame, sibling.get("variables", {}))
    for name, numbers in sibling.get("numbers", {}).items():
        named[name].update(numbers)


class Position:
    def __init__(self) -> None:
        self.running: list[Running] = []
        self.between: list[Level] = []
        """The position while no loop runs."""
        self.is_cut_short = False
        """Whether an error or an interrupt has ended the latest outermost loop."""
        self._made_at = frames.offsets()
        self._outer_loops: list[Plain] = []
        self._loops_before_cell = 0

    @property
    def depth(self) -> int:
        return len(self.running)

    @property
    def levels(self) -> list[Level]:
        return [loop.level for loop in self.running] or self.between

    @property
    def siblings(self) -> list[Plain]:
        """The list that a loop joins if it begins now."""
        return self.running[-1].level.inner_loops if self.running else self._outer_loops

    @property
    def is_before_cells_first_loop(self) -> bool:
        return not self.running and len(self._outer_loops) == self._loops_before_cell

    def identify(self, frame: FrameType) -> Plain:
        """Give the loop that this frame begins, as a sibling."""
        return {"counters": frames.counters(self._made_at), "site": frames.site(frame)}

    def goes_back(self, *, is_new_cell: bool, is_same_text: bool) -> bool:
        """Say whether the outermost loop that begins is being run again. If so, forget its past."""
        loops = self._outer_loops
        starts = []
        if is_new_cell:
            if self.is_cut_short or (is_same_text and len(loops) > self._loops_before_cell):
                starts = [self._loops_before_cell]
            else:
                self._loops_before_cell = len(loops)
        elif self.is_cut_short:  # The cell has caught an error, and tries again.
            counters = frames.counters(self._made_at)
            starts = [index for index, loop in enumerate(loops) if loop["counters"] == counters]
        if starts:
            del loops[starts[-1] :]
            self.is_cut_short = False
        return bool(starts)

    def enter(self, level: Level, reading: loaders.Pass, frame: FrameType) -> Running:
        running = self.running
        variables = frames.set_by_loop(frame) | frames.integers_set_around(frame, self._made_at)
        if not running or frame is running[0].frame:  # There, plain numbers are not saved.
            variables &= frames.temporaries(frame)
        if running and frame is running[-1].frame:  # Such as a fold's best score so far.
            variables |= running[-1].variables - frames.set_on_the_way(frame)
        running.append(Running(level, reading, frame, variables))
        return running[-1]

    def leave(self, loop: Running) -> None:
        loop.reading.close()
        if loop in self.running:  # A traceback can keep a loop alive until the next cell.
            del self.running[self.running.index(loop) :]

    def describe(self) -> str:
        counts = []
        for level in self.levels:
            length = "" if level.length is None else f" of {level.length:,}"
            counts.append(f"{level.done:,}{length} items")
        if len(counts) < 2:
            return f"after {counts[0]}" if counts else "outside any loop"
        within = "".join(f", and {text} of the loop within it" for text in counts[1:])
        return f"after {counts[0]} of the outer loop{within}"


class Goal:
    """The position of a save that was loaded. Its methods refuse loops that do not lead there."""

    def __init__(self, save: Save, levels: list[Plain], has_same_ranks: bool) -> None:
        self.save = save
        self.is_by_hand = bool(save.rest.get("is_by_hand"))
        self._has_same_ranks = has_same_ranks
        self.levels = [Level(**level) for level in levels]
        for level in save.rest.get("levels", ()):  # Format 1 only counted the earlier siblings.
            siblings = [{"counters": None} for _ in range(level.pop("ordinal") + 1)]
            self.levels.append(Level(**level, siblings=siblings))

    def find(self, depth: int, sibling: Plain, first: int) -> int | None:
        """Give a loop's number among the saved siblings, or None if it comes after a `save()`."""
        saved = self.levels[depth].siblings
        for number in range(first, len(saved)):
            if _is_same_loop(saved[number], sibling):
                return number
        if not self.is_by_hand:
            self.save.refuse(
                f"it was saved in another loop ({_spell(saved[-1])}) than this one "
                f"({_spell(sibling)}). Let each loop begin at its start, since what is done is "
                "skipped"
            )
        return None

    def fit(self, depth: int, now: Level, is_sequence: bool) -> Level:
        """Give the saved level, as it applies to a loop whose length may have changed."""
        saved = self.levels[depth]
        level = replace(saved, siblings=now.siblings, length=now.length, inner_loops=[])
        if not self.save.is_own:
            level.bookmark = None
        if saved.length == now.length or not saved.length or now.length is None:
            return level
        if self._has_same_ranks and now.length and saved.first_item not in (None, now.first_item):
            self.save.refuse(
                f"this loop began at {saved.first_item!r} then, and begins at {now.first_item!r} "
                "now. Let it begin at its start, since what is done is skipped"
            )
        if not depth and is_sequence:  # It has more epochs, or fewer.
            is_cut = now.length <= saved.done
            if is_cut:
                del self.levels[1:]
            return replace(level, is_over=is_cut or (saved.is_over and saved.done < saved.length))
        if self._has_same_ranks:
            self.save.refuse(
                f"this loop had {saved.length:,} items then, and has {now.length:,} now"
            )
        return replace(level, done=saved.done * now.length // saved.length)


def _is_same_loop(saved: Plain, now: Plain) -> bool:
    """A `while` that reads restored state may not come to its loops again, so the site counts."""
    source, line, is_nested = saved.get("site", (0, 0, False))
    is_elsewhere = is_nested and source == now["site"][0] and line != now["site"][1]
    return saved["counters"] in (None, now["counters"]) and not is_elsewhere


def _spell(sibling: Plain) -> str:
    pairs = [f"{name}={value!r}" for name, value in (sibling["counters"] or {}).items()]
    return ", ".join(pairs) or "no counter"
