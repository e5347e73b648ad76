"""Runs a checkpoint's loops, saves between their items, and takes them back to a saved position.

On the way to that position, the code around the loops runs again. So on *arrival*, whatever that
code has changed in the named objects and the random generators is put back once more.
"""

import contextlib
import sys
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from xla_magic import phrases
from xla_magic.checkpoint import frames, loaders, notices, unsaved
from xla_magic.checkpoint.contents.objects import Objects, Save
from xla_magic.checkpoint.position import Goal, Level, Position, Running, restore_remains
from xla_magic.checkpoint.saver import Every, Saver
from xla_magic.checkpoint.storage.directory import Directory
from xla_magic.state.generators import Generators
from xla_magic.worker import context
from xla_magic.worker.frontend.progress import Progress

_FINISHED = "finished this loop", "make the loop longer"
_BROKEN = "left this loop early, as by `break`", "add another checkpoint.loop after it"


class DoneCount(int):
    """A resumed loop gives this ahead of its items. It says how many are done."""


class Nest:
    def __init__(self, objects: Objects, directory: Directory, every: Every, keep: int) -> None:
        self.saver = Saver(directory, every, keep, self._capture)
        rank = context.find()
        self._generators = Generators(rank.runtime.flush if rank else None)
        self.position = Position()
        self._objects = objects
        self._goal: Goal | None = None
        """The save that was loaded, until the loops have come to its position."""
        self._saved_by_hand: Save | None = None
        """A save from after a loop. The code up to its `save()` is running again."""
        self._is_saving_by_hand = False
        self._is_first_loop = True
        self._has_warned_of_search = False
        self._first_settings = unsaved.settings(objects.members)
        self._watch: unsaved.Watch | None = None

    def find_generators(self, variables: dict[str, Any]) -> None:
        """Both searches are too slow to repeat for each item."""
        variable = self._generators.find(variables)
        if variable and not self._has_warned_of_search:
            self._has_warned_of_search = True
            unsaved.warn_of_cut_search(variable)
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
        goal = Goal(save, self._objects.copy_in(save) or [], then == len(peers.members))
        self._goal = goal if goal.levels else None
        self._is_first_loop = True
        if not goal.levels or goal.is_by_hand:
            self._restore_randomness(save)

    def save_between_loops(self) -> None:
        if self._saved_by_hand:
            self._arrive(self._saved_by_hand)
            self._saved_by_hand = None
        elif not self._goal:  # Else what follows in the checkpoint would be lost.
            self._is_saving_by_hand = True
            self.saver.save()

    def run(self, iterable: Iterable[Any]) -> Iterator[Any]:
        position = self.position
        depth = position.depth
        frame = next(frames.of_user(), sys._getframe())
        is_cells_first = position.is_before_cells_first_loop
        if not depth:
            self._begin_outer_loop(frame)
        if self._passes_over(frame):
            return
        level = Level.of(iterable, list(position.siblings), self._generators.read())
        if self._goal:
            level = self._goal.fit(depth, level, isinstance(iterable, Sequence))
        elif is_cells_first:  # With a spare, the cell can be run again even before any save.
            position.between = [replace(level, has_begun=False)]
            if not any(map(torch.nn.parameter.is_lazy, self._objects.parameters().values())):
                self.saver.keep_spare()
        is_resumed = bool(self._goal)
        skipped = level.done
        loop = self._enter(level, iterable, frame)
        is_breaking = False
        with contextlib.ExitStack() as stack:
            stack.callback(position.leave, loop)
            if not depth:
                position.is_cut_short = True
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
            loop.note_remains(self._objects.named)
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
            save = self._goal.save
            workers = save.rest["randomness"]["workers"] if save.is_own else {}
            loaders.restore_lasting_workers(workers, self._generators.sources)

    def _passes_over(self, frame: FrameType) -> bool:
        """Add the loop that begins to its siblings. Say whether it had ended before the save."""
        goal = self._goal
        depth = self.position.depth
        siblings = self.position.siblings
        sibling = self.position.identify(frame)
        if goal is None:
            siblings.append(sibling)
            return False
        saved = goal.levels[depth]
        number = goal.find(depth, sibling, first=len(siblings))
        if number is None:
            siblings[:] = [*saved.siblings, sibling]  # The cell has skipped them.
            self._goal = None
            _restore_curves(goal.save)
            return False
        siblings[:] = saved.siblings[: number + 1]
        if len(siblings) == len(saved.siblings):
            if not saved.has_begun:
                self._arrive(goal.save)
            return False
        if depth:  # The code after it may read what it has summed up.
            self._objects.copy_in(goal.save)
        elif context.find():
            self._warn_if_idle(*_FINISHED)
        restore_remains(siblings[-1], frame, self._objects.named)
        return True

    def _enter(self, level: Level, iterable: Iterable[Any], frame: FrameType) -> Running:
        goal = self._goal
        reading = loaders.Pass(iterable, self._generators)
        if not level.is_over:  # Else this rank only joins the others at the loop's end.
            reading.begin(level.done, level.bookmark, level.at_start if goal else None)
        if goal and self.position.depth == len(goal.levels) - 1:
            self._arrive(goal.save, reading.samplers)
            restore_remains(level.siblings[-1], frame, self._objects.named)
            if level.is_over and goal.is_by_hand:
                self._saved_by_hand = goal.save
        self.saver.votes.restart()
        return self.position.enter(level, reading, frame)

    def _items(self, loop: Running, depth: int) -> Iterator[Any]:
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
                self._goal.save.refuse("it was saved in an inner loop that the cell no longer has")
            level.done += 1
            self.saver.item_ended(depth, is_innermost=not level.inner_loops)

    def _end_outer_loop(self, level: Level, *, has_run: bool) -> None:
        self.position.is_cut_short = False
        self.position.between = [replace(level, bookmark=None)]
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

    def _capture(self) -> Save:
        running = self.position.running
        randomness = self._generators.flush()
        for loop in running:
            loop.level.bookmark, randomness["host"] = loop.reading.capture()
        randomness["workers"] = loaders.lasting_workers(self._generators.sources)
        if running:
            running[-1].note_remains(self._objects.named)
        if self._watch and not self._is_saving_by_hand:
            self._watch.check()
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
            "position": self.position.describe(),
            "objects": list(self._objects.named),
            "run": rank.job.run if rank else "",
        }
        return self._objects.copy_out(list(map(vars, self.position.levels)), rest, manifest)


def _restore_curves(save: Save) -> None:
    if progress := context.hook(Progress):
        progress.restore_history(save.rest["curves"])
