"""Runs a checkpoint's loops: it takes them to the saved position, and captures theirs.

On the way to the position, the code around the loops runs again. So on *arrival*, whatever that
code has changed in the named objects and the random generators is put back once more.
"""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from xla_magic import phrases
from xla_magic.checkpoint import frames, generators, loaders, notices, position, unsaved
from xla_magic.checkpoint.contents.objects import Objects
from xla_magic.checkpoint.contents.outlines import Misfit
from xla_magic.checkpoint.loops import OnSkip
from xla_magic.checkpoint.position import Goal, Level, Plain, Running
from xla_magic.checkpoint.saver import Interval, Saver
from xla_magic.checkpoint.storage.directory import Directory, Save
from xla_magic.worker import context
from xla_magic.worker.frontend.progress import Progress


class Nest:
    def __init__(
        self, objects: Objects, directory: Directory, interval: Interval, keep: int
    ) -> None:
        self.saver = Saver(directory, interval, keep, self._capture)
        self.running: list[Running] = []
        self.outer_loops: list[Plain] = []
        self.is_cut_short = False
        """Whether an error or an interrupt has ended the latest outermost loop."""
        self.goal: Goal | None = None
        self.sources: dict[str, Any] = {}
        """The random generators and DataLoaders near the variables, by their paths."""
        self._objects = objects
        self.made_at = frames.offsets()
        self._between: list[Level] = []
        """The position while no loop runs."""
        self._saved_by_hand: Goal | None = None
        """A save from after a loop. The code up to its `save()` is running again."""
        self._is_saving_by_hand = False
        self._is_first_loop = True
        self._first_settings = unsaved.settings(objects.members)
        self._watch: unsaved.Watch | None = None

    @property
    def _device(self) -> torch.device:
        rank = context.find()
        return rank.rank_device.device if rank else self._objects.device()

    def resume(self, save: Save) -> None:
        peers = self.saver.peers
        manifest = save.manifest
        then = manifest["world_size"]
        now = len(peers.members)
        problem = ""
        self._objects.drop_added_groups()
        try:
            self._objects.check_fit(save.objects)
        except Misfit as error:
            problem = str(error)
        if manifest["is_sharded"] and not save.is_own:
            problem = f"each of its {then} ranks had weights of its own, so it needs those ranks"
        if problems := list(filter(None, peers.exchange(problem).values())):
            Goal(save, [], has_same_ranks=False).refuse(f"{problems[0]}. Nothing was loaded")
        self.saver.resume(save.rest["items"], f"{save.name}, {manifest['position']}")
        age = phrases.duration(max(time.time() - manifest["time"], 0))
        notices.tell(f"Resuming from {self.saver.last}. It was saved {age} ago.")
        if then != now:
            notices.warn(
                f"The checkpoint is from {phrases.count(then, 'rank')} and this run has {now}, so "
                "batches and random numbers will differ from those of an uninterrupted run."
            )
        unsaved.warn_of_edits(self._first_settings, *save.rest["hyperparameters"])
        self._first_settings = save.rest["hyperparameters"][0]
        levels = self._objects.copy_in(save.objects, self._device)
        self.goal = Goal(save, levels, has_same_ranks=then == now)
        self._is_first_loop = True
        if not self.goal.levels or save.rest.get("is_by_hand"):
            self._restore_randomness(save)
        if not self.goal.levels:
            self.goal = None

    def save_between_loops(self) -> None:
        if self._saved_by_hand:
            self.goal = self._saved_by_hand
            self._saved_by_hand = None
            self._arrive()
        elif not self.goal:  # Else what follows in the checkpoint would be lost.
            self._is_saving_by_hand = True
            try:
                self.saver.save()
            finally:
                self._is_saving_by_hand = False

    def run(self, iterable: Iterable[Any], on_skip: OnSkip, *, keeps_spare: bool) -> Iterator[Any]:
        """Give the items. With `keeps_spare`, the loop can be run again even before any save."""
        depth = len(self.running)
        frame = next(frames.of_user(), sys._getframe())
        if depth == 0:
            self._begin_outer_loop(frame)
        siblings = self.running[-1].level.inner_loops if depth else self.outer_loops
        if self._passes_over(depth, siblings, frame):
            return
        length, first_item = position.measure(iterable)
        level = Level(
            list(siblings), length, generators.now(self.sources, self._device.type), first_item
        )
        if self.goal:
            level = self.goal.fit(depth, level, iterable)
        elif keeps_spare:
            self._between = [replace(level, has_begun=False)]
            if not any(map(torch.nn.parameter.is_lazy, self._objects.parameters().values())):
                self.saver.keep_spare()
        is_resumed = bool(self.goal)
        skipped = level.done
        loop = self._enter(level, iterable, frame)
        is_breaking = False
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave, loop)
            if depth == 0:
                self.is_cut_short = True
                stack.enter_context(self.saver.standing_by())
            try:
                yield from self._items(loop, depth, on_skip)
            except GeneratorExit:
                is_breaking = frames.is_breaking(sys._getframe(1))
                if not is_breaking or self.goal:
                    raise
                level.done += 1
                self.saver.has_changed = True
            level.is_over = True
            loop.note_remains(self._objects.named)
            self.saver.loop_ended(depth, is_breaking=is_breaking)
        if depth == 0:
            self._end_outer_loop(level, has_run=level.done > skipped or not is_resumed)

    def _begin_outer_loop(self, frame: FrameType) -> None:
        self._saved_by_hand = None
        if not (self._watch and self._watch.move_to(frame)):
            self._watch = unsaved.Watch(frame, self._objects)
        if not self._is_first_loop:
            return
        self._is_first_loop = False
        if progress := context.hook(Progress):
            progress.keep_history(is_muted=bool(self.goal))
        if self.goal:
            save = self.goal.save
            workers = save.rest["randomness"]["workers"] if save.is_own else {}
            loaders.restore_lasting_workers(workers, self.sources)

    def _passes_over(self, depth: int, siblings: list[Plain], frame: FrameType) -> bool:
        """Add the loop that begins to `siblings`, and say whether it had ended before the save."""
        goal = self.goal
        counters = frames.counters(self.made_at)
        sibling = {"counters": counters, "site": frames.site(frame)}
        if goal is None:
            siblings.append(sibling)
            return False
        saved = goal.levels[depth]
        index = goal.find_sibling(depth, len(siblings), sibling)
        if index is None:
            if not goal.save.rest.get("is_by_hand"):
                goal.refuse_counters(depth, counters)
            siblings[:] = [*saved.siblings, sibling]  # The cell has skipped them.
            self.goal = None
            self._restore_curves(goal.save)
            return False
        siblings[:] = saved.siblings[: index + 1]
        if index == len(saved.siblings) - 1:
            if not saved.has_begun:
                self._arrive()
            return False
        if depth:  # The code after it may read what it has summed up.
            self._objects.copy_in(goal.save.objects, self._device)
        elif context.find():
            self._warn_if_idle(_FINISHED)
        position.restore_remains(siblings[-1], frame, self._objects.named)
        return True

    def _enter(self, level: Level, iterable: Iterable[Any], frame: FrameType) -> Running:
        goal = self.goal
        depth = len(self.running)
        reading = loaders.Pass(iterable, self.sources)

        def rewind() -> None:
            if goal:
                generators.restore(level.at_start, self.sources, self._device.type)

        if not level.is_over:  # Else this rank only joins the others at the loop's end.
            reading.begin(level.done, level.bookmark, rewind)
        if goal and depth == len(goal.levels) - 1:
            self._arrive(reading.samplers)
            position.restore_remains(level.siblings[-1], frame, self._objects.named)
            if level.is_over and goal.save.rest.get("is_by_hand"):
                self._saved_by_hand = goal
        variables = frames.set_by_loop(frame) | frames.integers_set_around(frame, self.made_at)
        if depth == 0 or frame is self.running[0].frame:  # There, plain numbers are not saved.
            variables &= frames.temporaries(frame)
        if depth and frame is self.running[-1].frame:  # Such as a fold's best score so far.
            variables |= self.running[-1].variables - frames.set_on_the_way(frame)
        self.running.append(Running(level, reading, frame, variables))
        self.saver.votes.restart()
        return self.running[-1]

    def _leave(self, loop: Running) -> None:
        loop.reading.close()
        if loop in self.running:  # A traceback can keep a loop alive until the next cell.
            del self.running[self.running.index(loop) :]

    def _items(self, loop: Running, depth: int, on_skip: OnSkip) -> Iterator[Any]:
        level = loop.level
        device_type = self._device.type
        if level.done:
            on_skip(level.done)
        for item in loop.reading:
            if self.goal and level.at_item:
                generators.restore(level.at_item, self.sources, device_type)
            else:
                level.at_item = generators.now(self.sources, device_type)
            level.inner_loops = []
            yield item
            if self.goal:
                self.goal.refuse("it was saved within an inner loop, which the cell no longer has")
            level.done += 1
            self.saver.item_ended(depth, is_innermost=not level.inner_loops)

    def _end_outer_loop(self, level: Level, *, has_run: bool) -> None:
        self.is_cut_short = False
        self._between = [replace(level, bookmark=None)]
        if any(self.saver.peers.exchange(has_run).values()):
            self.saver.save_if_changed()
        elif context.find() or not level.siblings[-1]["counters"]:
            has_broken = level.length is not None and level.done < level.length
            self._warn_if_idle(_BROKEN if has_broken else _FINISHED)

    def _warn_if_idle(self, text: str) -> None:
        items = self.saver.items

        def warn() -> None:
            if self.saver.items == items:  # Else a later loop has gone on.
                notices.warn(f"{text.format(self.saver.directory.name)} {notices.AFRESH}")
                if progress := context.hook(Progress):
                    progress.restored = "all"

        if rank := context.find():
            rank.hooks.at_cell_end.append(warn)
        else:
            warn()

    def _arrive(self, exempt: Iterable[str] = ()) -> None:
        assert self.goal
        save = self.goal.save
        self.goal = None
        self._objects.copy_in(save.objects, self._device)
        self._restore_randomness(save, exempt)

    def _restore_randomness(self, save: Save, exempt: Iterable[str] = ()) -> None:
        sources = {path: self.sources[path] for path in self.sources.keys() - set(exempt)}
        generators.flush(self._device.type)
        generators.restore(save.rest["randomness"], sources, self._device.type)
        self._restore_curves(save)

    def _restore_curves(self, save: Save) -> None:
        if progress := context.hook(Progress):
            progress.restore_history(save.rest["curves"])

    def _capture(self) -> Save:
        device_type = self._device.type
        device = generators.flush(device_type)
        host = generators.on_host(self.sources)
        for loop in self.running:
            loop.level.bookmark, host = loop.reading.capture(self.sources)
        if self.running:
            self.running[-1].note_remains(self._objects.named)
        if self._watch and not self._is_saving_by_hand:
            self._watch.check()
        levels = [loop.level for loop in self.running] or self._between
        progress = context.hook(Progress)
        rank = context.find()
        workers = loaders.lasting_workers(self.sources)
        rest = {
            "randomness": {
                "host": host,
                "device_type": device_type,
                "device": device,
                "workers": workers,
            },
            "items": self.saver.items,
            "hyperparameters": (self._first_settings, unsaved.settings(self._objects.members)),
            "curves": progress.history() if progress else None,
            "is_by_hand": self._is_saving_by_hand,
        }
        manifest = {
            "position": position.describe(levels),
            "objects": list(self._objects.named),
            "run": rank.job.run if rank else "",
        }
        return Save(self._objects.copy_out([vars(level) for level in levels]), rest, manifest)


_FINISHED = (
    "The checkpoint in {} has finished this loop, so nothing was trained in it. To train further, "
    "make the loop longer."
)
_BROKEN = (
    "The checkpoint in {} has left this loop early, as by `break`, so nothing was trained in it. "
    "To train further, add another checkpoint.loop after it."
)
