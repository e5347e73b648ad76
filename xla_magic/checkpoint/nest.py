"""Runs a checkpoint's loops: it captures their position, and takes them back to a saved one.

The position has a *level* for each loop that is running. With

    for epoch in range(3):
        for batch in checkpoint.loop(loader): ...

there is one level, and its *siblings* are the loops of the epochs so far, itself being the last.
A resumed run passes over the earlier siblings. It knows each by its *counters*, here `epoch`.

On the way to the position, the code around the loops runs again. So on *arrival*, whatever that
code has changed in the named objects and the random generators is put back once more.
"""

import contextlib
import sys
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from types import FrameType
from typing import Any

import torch

from xla_magic import phrases
from xla_magic.checkpoint import frames, generators, loaders, notices, unsaved
from xla_magic.checkpoint.contents.objects import Objects, Save
from xla_magic.checkpoint.saver import Every, Saver
from xla_magic.checkpoint.storage.directory import Directory
from xla_magic.worker import context
from xla_magic.worker.frontend.progress import Progress

Plain = dict[str, Any]
"""Saves hold none of our classes, so that those can be renamed."""
_FINISHED = "finished this loop", "make the loop longer"
_BROKEN = "left this loop early, as by `break`", "add another checkpoint.loop after it"


class DoneCount(int):
    """A resumed loop gives this ahead of its items. It says how many are done."""


@dataclass
class _Level:
    siblings: list[Plain]
    """Each has `counters`, a `site`, and the `numbers` and `variables` that it left behind."""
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


@dataclass(eq=False)
class _Running:
    level: _Level
    reading: loaders.Pass
    frame: FrameType
    """The user's, which has the `for` statement."""
    variables: set[str]
    """Those that the loop sets, and that do not outlast the item around it."""


class Nest:
    def __init__(self, objects: Objects, directory: Directory, every: Every, keep: int) -> None:
        self.saver = Saver(directory, every, keep, self._capture)
        self._generators = generators.Generators()
        self.running: list[_Running] = []
        self._objects = objects
        self._made_at = frames.offsets()
        self._outer_loops: list[Plain] = []
        self._loops_before_cell = 0
        self._is_cut_short = False
        """Whether an error or an interrupt has ended the latest outermost loop."""
        self._goal: Save | None = None
        """The save that was loaded, until the loops have come to its position."""
        self._goal_levels: list[_Level] = []
        self._between: list[_Level] = []
        """The position while no loop runs."""
        self._saved_by_hand: Save | None = None
        """A save from after a loop. The code up to its `save()` is running again."""
        self._is_saving_by_hand = False
        self._is_first_loop = True
        self._first_settings = unsaved.settings(objects.members)
        self._watch: unsaved.Watch | None = None

    def find_generators(self, variables: dict[str, Any]) -> None:
        """Both searches are too slow to repeat for each item."""
        self._generators.find(variables)
        self._generators.device_type = self._objects.device().type

    def resume(self, save: Save) -> None:
        peers = self.saver.peers
        then = save.manifest["world_size"]
        self._objects.drop_added_groups()
        problem = self._objects.misfit(save)
        if save.manifest["is_sharded"] and not save.is_own:
            problem = f"each of its {then} ranks had weights of its own, so it needs those ranks"
        if problem := max(peers.exchange(problem).values()):
            save.refuse(f"{problem}. Nothing was loaded")
        self.saver.resume(save)
        age = phrases.duration(max(time.time() - save.manifest["time"], 0))
        notices.tell(f"Resuming from {self.saver.last}. It was saved {age} ago.")
        if then != len(peers.members):
            notices.warn(
                f"The checkpoint is from {phrases.count(then, 'rank')} and this run has "
                f"{len(peers.members)}, so batches and random numbers will differ from those of "
                "an uninterrupted run."
            )
        unsaved.warn_of_edits(self._first_settings, *save.rest["hyperparameters"])
        self._first_settings = save.rest["hyperparameters"][0]
        levels = self._objects.copy_in(save) or []
        for level in save.rest.get("levels", ()):  # Format 1 only counted the earlier siblings.
            siblings = [{"counters": None} for _ in range(level.pop("ordinal") + 1)]
            levels.append(level | {"siblings": siblings})
        self._goal_levels = [_Level(**level) for level in levels]
        self._goal = save if levels else None
        self._is_first_loop = True
        if not levels or save.rest.get("is_by_hand"):
            self._restore_randomness(save)

    def goes_back(self, *, is_new_cell: bool, has_same_text: bool) -> bool:
        """Say whether the outermost loop that begins is being run again. If so, forget its past."""
        loops = self._outer_loops
        starts = []
        if is_new_cell:
            if self._is_cut_short or (has_same_text and len(loops) > self._loops_before_cell):
                starts = [self._loops_before_cell]
            else:
                self._loops_before_cell = len(loops)
        elif self._is_cut_short:  # The cell has caught an error, and tries again.
            counters = frames.counters(self._made_at)
            starts = [index for index, loop in enumerate(loops) if loop["counters"] == counters]
        if starts:
            del loops[starts[-1] :]
            self._is_cut_short = False
        return bool(starts)

    def save_between_loops(self) -> None:
        if self._saved_by_hand:
            self._arrive(self._saved_by_hand)
            self._saved_by_hand = None
        elif not self._goal:  # Else what follows in the checkpoint would be lost.
            self._is_saving_by_hand = True
            self.saver.save()

    def run(self, iterable: Iterable[Any]) -> Iterator[Any]:
        depth = len(self.running)
        frame = next(frames.of_user(), sys._getframe())
        is_cells_first = not depth and len(self._outer_loops) == self._loops_before_cell
        if not depth:
            self._begin_outer_loop(frame)
        siblings = self.running[-1].level.inner_loops if depth else self._outer_loops
        if self._passes_over(depth, siblings, frame):
            return
        level = _new_level(iterable, list(siblings), self._generators.read())
        if self._goal:
            level = self._fit(self._goal, depth, level, isinstance(iterable, Sequence))
        elif is_cells_first:  # With a spare, the cell can be run again even before any save.
            self._between = [replace(level, has_begun=False)]
            if not any(map(torch.nn.parameter.is_lazy, self._objects.parameters().values())):
                self.saver.keep_spare()
        is_resumed = bool(self._goal)
        skipped = level.done
        loop = self._enter(level, iterable, frame)
        is_breaking = False
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave, loop)
            if not depth:
                self._is_cut_short = True
                stack.enter_context(self.saver.standing_by())
            try:
                yield from self._items(loop, depth)
            except GeneratorExit:
                is_breaking = frames.is_breaking(sys._getframe(1))
                if not is_breaking or self._goal:
                    raise
                level.done += 1
                self.saver.has_changed = True
            level.is_over = True
            self._note_remains(loop)
            self.saver.meet(2 * depth, is_breaking=is_breaking)
        if not depth:
            self._end_outer_loop(level, has_run=level.done > skipped or not is_resumed)

    def _begin_outer_loop(self, frame: FrameType) -> None:
        self._saved_by_hand = None
        self._is_saving_by_hand = False
        if not (self._watch and self._watch.move_to(frame)):
            self._watch = unsaved.Watch(frame, self._objects)
        if not self._is_first_loop:
            return
        self._is_first_loop = False
        if progress := context.hook(Progress):
            progress.keep_history(is_muted=bool(self._goal))
        if self._goal:
            workers = self._goal.rest["randomness"]["workers"] if self._goal.is_own else {}
            loaders.restore_lasting_workers(workers, self._generators.sources)

    def _passes_over(self, depth: int, siblings: list[Plain], frame: FrameType) -> bool:
        """Add the loop that begins to `siblings`, and say whether it had ended before the save."""
        goal = self._goal
        sibling = {"counters": frames.counters(self._made_at), "site": frames.site(frame)}
        if goal is None:
            siblings.append(sibling)
            return False
        saved = self._goal_levels[depth]
        ahead = saved.siblings[len(siblings) :]
        while ahead and not _is_same_loop(ahead[0], sibling):
            del ahead[0]
        if not ahead:
            if not goal.rest.get("is_by_hand"):
                goal.refuse(
                    f"it was saved in another loop ({_spell(saved.siblings[-1])}) than this one "
                    f"({_spell(sibling)}). Let each loop begin at its start, since what is done "
                    "is skipped"
                )
            siblings[:] = [*saved.siblings, sibling]  # The cell has skipped them.
            self._goal = None
            _restore_curves(goal)
            return False
        siblings[:] = saved.siblings[: len(saved.siblings) - len(ahead) + 1]
        if len(ahead) == 1:
            if not saved.has_begun:
                self._arrive(goal)
            return False
        if depth:  # The code after it may read what it has summed up.
            self._objects.copy_in(goal)
        elif context.find():
            self._warn_if_idle(*_FINISHED)
        self._restore_remains(siblings[-1], frame)
        return True

    def _fit(self, goal: Save, depth: int, now: _Level, is_sequence: bool) -> _Level:
        """Give the saved level, as it applies to a loop whose length may have changed."""
        saved = self._goal_levels[depth]
        level = replace(saved, siblings=now.siblings, length=now.length, inner_loops=[])
        if not goal.is_own:
            level.bookmark = None
        if saved.length == now.length or not saved.length or now.length is None:
            return level
        has_same_ranks = goal.manifest["world_size"] == len(self.saver.peers.members)
        if has_same_ranks and now.length and saved.first_item not in (None, now.first_item):
            goal.refuse(
                f"this loop began at {saved.first_item!r} then, and begins at {now.first_item!r} "
                "now. Let it begin at its start, since what is done is skipped"
            )
        if not depth and is_sequence:  # It has more epochs, or fewer.
            is_cut = now.length <= saved.done
            if is_cut:
                del self._goal_levels[1:]
            return replace(level, is_over=is_cut or (saved.is_over and saved.done < saved.length))
        if has_same_ranks:
            goal.refuse(f"this loop had {saved.length:,} items then, and has {now.length:,} now")
        return replace(level, done=saved.done * now.length // saved.length)

    def _enter(self, level: _Level, iterable: Iterable[Any], frame: FrameType) -> _Running:
        goal = self._goal
        depth = len(self.running)
        reading = loaders.Pass(iterable, self._generators)
        if not level.is_over:  # Else this rank only joins the others at the loop's end.
            reading.begin(level.done, level.bookmark, level.at_start if goal else None)
        if goal and depth == len(self._goal_levels) - 1:
            self._arrive(goal, reading.samplers)
            self._restore_remains(level.siblings[-1], frame)
            if level.is_over and goal.rest.get("is_by_hand"):
                self._saved_by_hand = goal
        variables = frames.set_by_loop(frame) | frames.integers_set_around(frame, self._made_at)
        if not depth or frame is self.running[0].frame:  # There, plain numbers are not saved.
            variables &= frames.temporaries(frame)
        if depth and frame is self.running[-1].frame:  # Such as a fold's best score so far.
            variables |= self.running[-1].variables - frames.set_on_the_way(frame)
        self.running.append(_Running(level, reading, frame, variables))
        self.saver.votes.restart()
        return self.running[-1]

    def _leave(self, loop: _Running) -> None:
        loop.reading.close()
        if loop in self.running:  # A traceback can keep a loop alive until the next cell.
            del self.running[self.running.index(loop) :]

    def _items(self, loop: _Running, depth: int) -> Iterator[Any]:
        level = loop.level
        if level.done:
            yield DoneCount(level.done)
        for item in loop.reading:
            if self._goal and level.at_item:
                self._generators.write(level.at_item)
            else:
                level.at_item = self._generators.read()
            level.inner_loops = []
            yield item
            if self._goal:
                self._goal.refuse("it was saved within an inner loop, which the cell no longer has")
            level.done += 1
            self.saver.item_ended(depth, is_innermost=not level.inner_loops)

    def _end_outer_loop(self, level: _Level, *, has_run: bool) -> None:
        self._is_cut_short = False
        self._between = [replace(level, bookmark=None)]
        if any(self.saver.peers.exchange(has_run).values()):
            self.saver.save_if_changed()
        elif context.find() or not level.siblings[-1]["counters"]:
            has_broken = level.length is not None and level.done < level.length
            self._warn_if_idle(*(_BROKEN if has_broken else _FINISHED))

    def _warn_if_idle(self, cause: str, remedy: str) -> None:
        items = self.saver.items

        def warn() -> None:
            if self.saver.items == items:  # Else a later loop has gone on.
                notices.warn(
                    f"The checkpoint in {self.saver.directory.name} has {cause}, so nothing was "
                    f"trained in it. To train further, {remedy}. {notices.AFRESH}"
                )
                if progress := context.hook(Progress):
                    progress.restored = "all"

        if rank := context.find():
            rank.hooks.at_cell_end.append(warn)
        else:
            warn()

    def _arrive(self, save: Save, exempt: Container[str] = ()) -> None:
        self._goal = None
        self._objects.copy_in(save)
        self._restore_randomness(save, exempt)

    def _restore_randomness(self, save: Save, exempt: Container[str] = ()) -> None:
        self._generators.flush()
        self._generators.write(save.rest["randomness"], exempt)
        _restore_curves(save)

    def _note_remains(self, loop: _Running) -> None:
        """Note the numbers that the code after this loop may read, such as its last `loss`."""
        scalars = {}
        for name in loop.variables:
            value: Any = loop.frame.f_locals.get(name)
            if issubclass(type(value), Real):
                scalars[name] = value
            elif type(value) is torch.Tensor and value.numel() == 1:
                scalars[name] = value.detach()
        numbers = {}
        for name, state in self._objects.named.items():
            if type(state) is dict:
                numbers[name] = {k: v for k, v in state.items() if type(v) in (int, float)}
        loop.level.siblings[-1].update(variables=scalars, numbers=numbers)

    def _restore_remains(self, sibling: Plain, frame: FrameType) -> None:
        frames.assign(frame, sibling.get("variables", {}))
        for name, numbers in sibling.get("numbers", {}).items():
            self._objects.named[name].update(numbers)

    def _capture(self) -> Save:
        randomness = self._generators.flush()
        for loop in self.running:
            loop.level.bookmark, randomness["host"] = loop.reading.capture()
        randomness["workers"] = loaders.lasting_workers(self._generators.sources)
        if self.running:
            self._note_remains(self.running[-1])
        if self._watch and not self._is_saving_by_hand:
            self._watch.check()
        levels = [loop.level for loop in self.running] or self._between
        progress = context.hook(Progress)
        rank = context.find()
        rest = {
            "randomness": randomness,
            "items": self.saver.items,
            "hyperparameters": (self._first_settings, unsaved.settings(self._objects.members)),
            "curves": progress.history() if progress else None,
            "is_by_hand": self._is_saving_by_hand,
        }
        manifest = {
            "position": _describe(levels),
            "objects": list(self._objects.named),
            "run": rank.job.run if rank else "",
        }
        return self._objects.copy_out(list(map(vars, levels)), rest, manifest)


def _new_level(iterable: Any, siblings: list[Plain], at_start: Plain) -> _Level:
    level = _Level(siblings, None, at_start)
    with contextlib.suppress(TypeError):
        level.length = len(iterable)
    if level.length and type(iterable) in (range, list, tuple) and type(iterable[0]) in (int, str):
        level.first_item = iterable[0]
    return level


def _is_same_loop(saved: Plain, now: Plain) -> bool:
    """A `while` that reads restored state may not come to its loops again, so the site counts."""
    source, line, is_nested = saved.get("site", (0, 0, False))
    is_elsewhere = is_nested and source == now["site"][0] and line != now["site"][1]
    return saved["counters"] in (None, now["counters"]) and not is_elsewhere


def _restore_curves(save: Save) -> None:
    if progress := context.hook(Progress):
        progress.restore_history(save.rest["curves"])


def _describe(levels: list[_Level]) -> str:
    counts = []
    for level in levels:
        length = "" if level.length is None else f" of {level.length:,}"
        counts.append(f"{level.done:,}{length} items")
    if len(counts) < 2:
        return f"after {counts[0]}" if counts else "outside any loop"
    within = "".join(f", and {text} of the loop within it" for text in counts[1:])
    return f"after {counts[0]} of the outer loop{within}"


def _spell(sibling: Plain) -> str:
    pairs = [f"{name}={value!r}" for name, value in (sibling["counters"] or {}).items()]
    return ", ".join(pairs) or "no counter"
