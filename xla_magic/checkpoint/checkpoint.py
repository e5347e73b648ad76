"""The Checkpoint class: it takes the loops to their saved position, and reports theirs."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn, TypeVar

from xla_magic import phrases
from xla_magic.checkpoint import generators, loaders, loops, notices, objects, position, settings
from xla_magic.checkpoint.directory import Save, StoreFailed, directories, find_start
from xla_magic.checkpoint.loops import Loop, OnSkip
from xla_magic.checkpoint.position import Level
from xla_magic.checkpoint.saver import Every, Interval, Saver
from xla_magic.errors import UsageError
from xla_magic.worker import context
from xla_magic.worker.coordination.orderly_stop import OrderlyStop
from xla_magic.worker.frontend.progress import Progress

T = TypeVar("T")


class Checkpoint:
    """Saves a training loop now and then, and goes on from there when it is run again.

    Example::

        checkpoint = xla_magic.Checkpoint("checkpoints", every="10m", model=model, optimizer=opt)
        for epoch in checkpoint.loop(range(10)):
            for x, y in checkpoint.loop(loader):
                ...

    Every rank must make the same calls.

    Args:
        directory: A path, or a URL that fsspec knows, such as gs://bucket/run.
        every: A count of innermost items, or a duration such as "10m".
        keep: How many saves to keep.
        resume: False starts again. A path is where to go on from if `directory` has no save.
        **named: What to save: anything with state_dict() and load_state_dict(), or a dict, list,
            tensor, array or random generator. Each is restored in place.

    Raises:
        UsageError: The directory cannot be written, or its checkpoint does not fit the objects.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: Every = "10m",
        keep: int = 2,
        resume: bool | str | os.PathLike[str] = True,
        **named: Any,
    ) -> None:
        interval = Interval.of(every)
        if type(keep) is not int or keep < 1:
            raise UsageError(f"keep={keep!r}: give a count of saves, 1 or more.")
        objects.check(named)
        self._objects = named
        self._rank = context.find()
        self._job = self._rank.job if self._rank else None
        folders = directories(directory)
        self._directory = folders[0]
        self._saver = Saver(self._directory, interval, keep, self._capture)
        try:
            self._directory.open(self._saver.peers, self._rank.plan.host if self._rank else 0)
        except StoreFailed as error:
            raise UsageError(
                f"Checkpoints cannot be written to {self._directory.name}: {error}. Choose "
                "another directory. To go on from a read-only one, give it as resume=PATH."
            ) from None
        self._levels: list[Level] = []
        self._passes: list[loaders.Pass] = []
        self._between: list[Level] = []
        """The position while no loop runs."""
        self._outer_loops = 0
        self._at_start = settings.read(named)
        """The settings, as the first run of the cell gave them."""
        self._sources = generators.find(_variables(sys._getframe(1)))
        self._loaded = find_start(folders, resume, self._saver.peers)
        """The save to go on from, until the loops have come to its position."""
        self._goal: list[Level] = []
        if self._loaded:
            self._resume(self._loaded)
        elif progress := context.hook(Progress):
            progress.keep_history()

    def loop(self, iterable: Iterable[T]) -> Loop[T]:
        """The same items, without those that are done. It saves between items. Loops nest."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            kind = type(iterable).__name__
            raise TypeError(f"loop() takes what a `for` takes, such as range(10), not a {kind}.")
        self._enter_cell()
        variables = _variables(sys._getframe(1))
        return Loop(iterable, functools.partial(self._run, iterable, variables))

    def save(self) -> None:
        """Save now. Within a loop, save when the current item has ended."""
        self._enter_cell()
        if self._levels:
            self._saver.is_requested = True
        elif not self._loaded:  # Else what follows in the checkpoint would be lost.
            self._sources = generators.find(_variables(sys._getframe(1)))
            self._saver.save()
            self._saver.wait()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Checkpoint belongs to its process. Make it in the cell that trains")

    def __repr__(self) -> str:
        return f"<Checkpoint in {self._directory.name}: {self._saver.last or 'nothing saved'}>"

    def _enter_cell(self) -> None:
        """Kept ranks may use it in a later cell, after they have fallen out of step."""
        if self._rank and self._rank.job is not self._job:
            self._job = self._rank.job
            self._levels = []
            self._passes = []
            self._saver.connect()
            self._rank.hooks.find(Progress).keep_history()

    def _resume(self, loaded: Save) -> None:
        manifest = loaded.manifest
        rest = loaded.rest
        peers = self._saver.peers
        then = manifest["world_size"]
        now = len(peers.members)
        problem = objects.mismatch(self._objects, loaded.objects)
        if manifest["is_sharded"] and not loaded.is_own:
            problem = f"each of its {then} ranks had weights of its own, so it needs those ranks"
        if problems := list(filter(None, peers.exchange(problem).values())):
            self._refuse(f"{problems[0]}. Nothing was loaded")
        self._goal = [Level(**fields) for fields in rest["levels"]]
        where = f"{loaded.name}, {manifest['position']}"
        self._saver.resume(rest["items"], where)
        age = phrases.duration(max(time.time() - manifest["time"], 0))
        notices.tell(f"Resuming from {where}. It was saved {age} ago.")
        if then != now:
            notices.warn(
                f"The checkpoint is from {phrases.count(then, 'rank')} and this run has {now}, so "
                "batches and random numbers will differ from those of an uninterrupted run."
            )
        self._at_start, at_save = rest["hyperparameters"]
        settings.warn_of_edits(settings.read(self._objects), self._at_start, at_save)
        objects.copy_in(self._objects, loaded.objects)
        if not self._goal:
            self._arrive(None)

    def _refuse(self, why: str) -> NoReturn:
        assert self._loaded
        raise UsageError(
            f"The checkpoint {self._loaded.name} does not fit: {why}. {notices.AFRESH}"
        )

    def _arrive(self, current: loaders.Pass | None) -> None:
        """The code on the way here has run twice, so whatever it changed is put back."""
        assert self._loaded
        save = self._loaded
        self._loaded = None
        kind = self._device_type
        if self._goal:
            objects.copy_in(self._objects, save.objects)
        generators.flush(kind)
        others = self._sources.keys() - (current.samplers if current else set())
        generators.restore(
            save.rest["randomness"], {key: self._sources[key] for key in others}, kind
        )
        if progress := context.hook(Progress):
            progress.restore_history(save.rest["curves"])

    @property
    def _device_type(self) -> str:
        if self._rank:
            return str(self._rank.rank_device.device.type)
        return objects.device_type(self._objects)

    def _capture(self) -> Save:
        levels = self._levels or self._between
        device = generators.flush(self._device_type)
        host = generators.on_host(self._sources)
        for level, reading in zip(self._levels, self._passes, strict=True):
            level.bookmark, host = reading.capture(self._sources)
        progress = context.hook(Progress)
        randomness = {"host": host, "device_type": self._device_type, "device": device}
        rest = {
            "levels": [dict(vars(level)) for level in levels],
            "randomness": randomness | {"workers": loaders.lasting_workers(self._sources)},
            "items": self._saver.items,
            "hyperparameters": (self._at_start, settings.read(self._objects)),
            "curves": progress.history() if progress else None,
        }
        manifest = {
            "position": position.describe(levels),
            "objects": list(self._objects),
            "run": self._job.run if self._job else "",
        }
        return Save(objects.copy_out(self._objects), rest, manifest)

    def _run(
        self, iterable: Iterable[T], variables: Mapping[str, Any], on_skip: OnSkip
    ) -> Iterator[T]:
        depth = len(self._levels)
        saver = self._saver
        ordinal = self._count_loop()
        sources = self._sources = self._sources | generators.find(
            {**variables, f"<{depth}>": iterable}
        )
        kind = self._device_type
        saved = self._goal[depth] if self._loaded else None
        if saved and ordinal < saved.ordinal:
            self._pass_over(depth)
            return
        level = Level(ordinal, position.length(iterable), generators.now(sources, kind))
        if saved:
            level = self._fitted(saved, level, iterable, depth)
        reading = loaders.Pass(iterable, sources)

        def rewind() -> None:
            if saved:
                generators.restore(level.at_start, sources, kind)

        if not level.is_over:  # Else this rank only joins the others at the loop's end.
            reading.begin(level.done, level.bookmark, rewind)
        if saved and depth == len(self._goal) - 1:
            self._arrive(reading)
        self._levels.append(level)
        self._passes.append(reading)
        saver.votes.restart()
        stop = context.hook(OrderlyStop)
        skipped = level.done
        is_breaking = False
        try:
            with stop.saver() if stop else contextlib.nullcontext():
                try:
                    yield from self._items(level, reading, on_skip)
                except GeneratorExit:
                    is_breaking = loops.is_breaking(sys._getframe(1))
                    if self._loaded or not is_breaking:
                        raise
                    level.done += 1
                    saver.has_changed = True
                level.is_over = True
                saver.meet(2 * depth, is_breaking=is_breaking)
        finally:
            reading.close()
            if any(running is level for running in self._levels):
                del self._levels[depth:], self._passes[depth:]
            if depth == 0 and not self._rank:  # The next Checkpoint must not find a torn save.
                saver.wait()
        if depth == 0:
            self._end_outer_loop(level, has_run=level.done > skipped or not saved)

    def _items(self, level: Level, reading: loaders.Pass, on_skip: OnSkip) -> Iterator[Any]:
        depth = len(self._levels) - 1
        kind = self._device_type
        if level.done:
            on_skip(level.done)
        for item in reading:
            if self._loaded and level.at_item:
                generators.restore(level.at_item, self._sources, kind)
            else:
                level.at_item = generators.now(self._sources, kind)
            level.inner_loops = 0
            yield item
            if self._loaded:
                self._refuse("it was saved within an inner loop, which the cell no longer has")
            level.done += 1
            self._saver.item_ended(depth, is_innermost=not level.inner_loops)

    def _count_loop(self) -> int:
        if self._levels:
            self._levels[-1].inner_loops += 1
            return self._levels[-1].inner_loops - 1
        self._outer_loops += 1
        if self._outer_loops == 1 and (progress := context.hook(Progress)):
            progress.keep_history(is_muted=bool(self._loaded))
        if self._outer_loops == 1 and self._loaded:
            workers = self._loaded.rest["randomness"]["workers"]
            loaders.restore_lasting_workers(workers if self._loaded.is_own else {}, self._sources)
        return self._outer_loops - 1

    def _fitted(self, saved: Level, now: Level, iterable: Iterable[Any], depth: int) -> Level:
        assert self._loaded
        level = replace(saved, length=now.length)
        if not self._loaded.is_own:
            level.bookmark = None
        if saved.length == now.length or not saved.length or now.length is None:
            return level
        if depth == 0 and isinstance(iterable, Sequence):  # More epochs, or fewer.
            is_cut = now.length <= saved.done
            self._goal = self._goal[:1] if is_cut else self._goal
            return replace(level, is_over=is_cut or (saved.is_over and saved.done < saved.length))
        if self._loaded.manifest["world_size"] == len(self._saver.peers.members):
            self._refuse(f"this loop had {saved.length:,} items then, and has {now.length:,} now")
        return replace(level, done=saved.done * now.length // saved.length)

    def _pass_over(self, depth: int) -> None:
        """A loop that had ended before the save. The code after it may read what it summed up."""
        assert self._loaded
        if depth:
            objects.copy_in(self._objects, self._loaded.objects)
        elif self._rank:
            self._warn_if_idle()

    def _end_outer_loop(self, level: Level, *, has_run: bool) -> None:
        self._between = [replace(level, is_over=True, bookmark=None)]
        if not any(self._saver.peers.exchange(has_run).values()):
            self._warn_if_idle(has_broken=level.done < (level.length or 0))
            return
        self._saver.save_if_changed()
        if not self._rank:  # A rank waits at the end of its cell.
            self._saver.wait()

    def _warn_if_idle(self, *, has_broken: bool = False) -> None:
        items = self._saver.items
        way = "add another checkpoint.loop after it" if has_broken else "make the loop longer"
        text = (
            f"The checkpoint in {self._directory.name} has finished this loop, so nothing was "
            f"trained in it. To train further, {way}. {notices.AFRESH}"
        )

        def warn() -> None:
            if self._saver.items == items:  # Else a later loop has gone on.
                notices.warn(text)

        if self._rank:
            self._rank.hooks.at_cell_end.append(warn)
        else:
            warn()


def _variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}
