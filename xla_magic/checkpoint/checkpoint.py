"""The Checkpoint class: it takes the loops to their saved position, and reports theirs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn, TypeVar

from xla_magic import phrases
from xla_magic.checkpoint import generators, loaders, loops, objects
from xla_magic.checkpoint.directory import Directory, Loaded, Save, find_newest
from xla_magic.checkpoint.loops import Level, Loop, OnSkip, Randomness
from xla_magic.checkpoint.saver import Every, Interval, Saver
from xla_magic.errors import UsageError
from xla_magic.protocol.events import Notice
from xla_magic.worker import context
from xla_magic.worker.coordination.orderly_stop import OrderlyStop
from xla_magic.worker.frontend.progress import Progress

T = TypeVar("T")
_AFRESH = "To start again, give resume=False or another directory."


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
        self._objects, self._rank = named, context.find()
        self._job = self._rank.job if self._rank else None
        self._directory = self._open(directory)
        self._saver = Saver(self._directory, interval, keep, self._capture, self._warn)
        self._directory.open(self._saver.peers, self._rank.plan.host if self._rank else 0)
        self._levels: list[Level] = []
        self._passes: list[loaders.Pass] = []
        self._between: list[Level] = []
        """The position while no loop runs."""
        self._outer_loops = 0
        self._at_start = objects.hyperparameters(named)
        """As the first run of the cell gave them."""
        self._found = generators.find(_variables(sys._getframe(1)))
        self._loaded = self._find(resume)
        """Until the loops have come to its position."""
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
            self._found = generators.find(_variables(sys._getframe(1)))
            self._saver.save()
            self._saver.wait()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Checkpoint belongs to its process. Make it in the cell that trains")

    def __repr__(self) -> str:
        return f"<Checkpoint in {self._directory.name}: {self._saver.last or 'nothing saved'}>"

    def _open(self, directory: str | os.PathLike[str]) -> Directory:
        """Each item of --each has a folder of its own within it."""
        url, job = os.fspath(directory), self._job
        if job and job.item >= 0:
            is_stable = "…" not in job.item_label
            name = re.sub(r"[^\w=.+-]+", "_", job.item_label) if is_stable else f"item-{job.item}"
            url = f"{url.rstrip('/')}/{name}"
        try:
            return Directory(url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Checkpoint cannot open {url}: {error}") from None

    def _enter_cell(self) -> None:
        """Kept ranks may use it in a later cell, after they have fallen out of step."""
        if self._rank and self._rank.job is not self._job:
            self._job = self._rank.job
            self._levels, self._passes = [], []
            self._saver.connect()
            self._rank.hooks.find(Progress).keep_history()

    def _find(self, resume: bool | str | os.PathLike[str]) -> Loaded | None:
        """With resume=False, a retry still goes on from its own run's saves."""
        peers, run = self._saver.peers, None if resume else self._job.run if self._job else "-"
        loaded = find_newest(self._directory, peers, self._warn, run)
        if loaded is None and isinstance(resume, str | os.PathLike):
            other = self._open(resume)
            loaded = find_newest(other, peers, self._warn)
            if loaded is None:
                self._warn(f"{other.name} has no checkpoint, so the run starts from the beginning.")
        return loaded

    def _resume(self, loaded: Loaded) -> None:
        manifest, rest, peers = loaded.manifest, loaded.save.rest, self._saver.peers
        then, now = manifest["world_size"], len(peers.members)
        problem = objects.mismatch(self._objects, loaded.save.objects)
        if manifest["is_sharded"] and not loaded.is_own:
            problem = f"each of its {then} ranks had weights of its own, so it needs those ranks"
        if problems := list(filter(None, peers.exchange(problem).values())):
            self._refuse(f"{problems[0]}. Nothing was loaded")
        self._goal = [loops.level_from(plain) for plain in rest["levels"]]
        where = f"{loaded.url}, {manifest['position']}"
        self._saver.resume(rest["items"], where)
        age = phrases.duration(max(time.time() - manifest["time"], 0))
        if peers.own == peers.members[0]:
            self._tell(f"Resuming from {where}. It was saved {age} ago.")
        if then != now:
            self._warn(
                f"The checkpoint is from {phrases.count(then, 'rank')} and this run has {now}, so "
                "batches and random numbers will differ from those of an uninterrupted run."
            )
        self._at_start, at_save = rest["hyperparameters"]
        if edits := objects.undone_edits(self._objects, self._at_start, at_save):
            self._warn(
                f"The cell now has {phrases.listed(edits[:4])}, but the checkpoint puts the saved "
                f"settings back. To change one, set it inside the innermost loop. {_AFRESH}"
            )
        objects.copy_in(self._objects, loaded.save.objects)
        if not self._goal:
            self._arrive(None)

    def _refuse(self, why: str) -> NoReturn:
        assert self._loaded
        raise UsageError(f"The checkpoint {self._loaded.url} does not fit: {why}. {_AFRESH}")

    def _arrive(self, current: loaders.Pass | None) -> None:
        """The code on the way here has run twice, so whatever it changed is put back."""
        assert self._loaded
        save, self._loaded, kind = self._loaded.save, None, self._device_type
        if self._goal:
            objects.copy_in(self._objects, save.objects)
        generators.flush(kind)
        others = self._found.keys() - (current.samplers if current else set())
        Randomness(**save.rest["randomness"]).restore(
            {key: self._found[key] for key in others}, kind
        )
        if progress := context.hook(Progress):
            progress.restore_history(save.rest["curves"])

    @property
    def _device_type(self) -> str:
        return (
            str(self._rank.rank_device.device.type)
            if self._rank
            else objects.device_type(self._objects)
        )

    def _capture(self) -> tuple[Save, dict[str, Any]]:
        kind, found = self._device_type, self._found
        levels = [replace(level) for level in self._levels] or self._between
        device = generators.flush(kind)
        if self._passes:
            levels[-1].bookmark, host = self._passes[-1].capture(found)
        else:
            host = generators.on_host(found)
        for level, own in zip(levels[:-1], self._passes, strict=False):
            level.bookmark = own.capture(found)[0]
        progress = context.hook(Progress)
        rest = {
            "levels": [loops.to_plain(level) for level in levels],
            "randomness": vars(Randomness(host, loaders.lasting_workers(found), kind, device)),
            "items": self._saver.items,
            "hyperparameters": (self._at_start, objects.hyperparameters(self._objects)),
            "curves": progress.history() if progress else None,
        }
        about = {
            "position": loops.describe(levels),
            "objects": list(self._objects),
            "run": self._job.run if self._job else "",
        }
        return Save(objects.copy_out(self._objects), rest), about

    def _run(
        self, iterable: Iterable[T], variables: Mapping[str, Any], on_skip: OnSkip
    ) -> Iterator[T]:
        depth, saver = len(self._levels), self._saver
        ordinal = self._count_loop()
        found = self._found = self._found | generators.find({**variables, f"<{depth}>": iterable})
        kind, saved = self._device_type, self._goal[depth] if self._loaded else None
        if saved and ordinal < saved.ordinal:
            self._pass_over(depth)
            return
        level = Level(ordinal, _length(iterable), Randomness.now(found, kind))
        if saved:
            level = self._fitted(saved, level, iterable, depth)
        reading = loaders.Pass(iterable, found)

        def rewind() -> None:
            if saved:
                level.at_start.restore(found, kind)

        if not level.is_over:  # Else this rank only joins the others at the loop's end.
            reading.begin(level.done, level.bookmark, rewind)
        if saved and depth == len(self._goal) - 1:
            self._arrive(reading)
        self._levels.append(level)
        self._passes.append(reading)
        saver.votes.restart()
        stop, skipped = context.hook(OrderlyStop), level.done
        try:
            with stop.saver() if stop else contextlib.nullcontext():
                try:
                    yield from self._items(level, reading, on_skip)
                except GeneratorExit:
                    if loops.is_breaking(sys._getframe(1)):
                        self._leave(level, depth)
                    raise
                level.is_over = True
                saver.meet(2 * depth)
        finally:
            reading.close()
            if any(known is level for known in self._levels):
                del self._levels[depth:], self._passes[depth:]
        if depth == 0:
            self._end_outer_loop(level, has_run=level.done > skipped or not saved)

    def _items(self, level: Level, own: loaders.Pass, on_skip: OnSkip) -> Iterator[Any]:
        depth, kind, skipped = len(self._levels) - 1, self._device_type, level.done
        for item in own:
            if skipped and level.done == skipped and (warning := on_skip(skipped)):
                self._warn(warning)
            if self._loaded and level.at_item:
                level.at_item.restore(self._found, kind)
            else:
                level.at_item = Randomness.now(self._found, kind)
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
            workers = self._loaded.save.rest["randomness"]["workers"]
            loaders.restore_lasting_workers(workers if self._loaded.is_own else {}, self._found)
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
            objects.copy_in(self._objects, self._loaded.save.objects)
        elif self._rank:
            self._warn_if_idle()

    def _leave(self, level: Level, depth: int) -> None:
        """After `break` or `return`."""
        if self._loaded:
            return
        self._saver.meet(2 * depth, is_leaving=True)
        if depth == 0:
            level.done += 1
            if self._saver.is_requested:
                self._saver.save()
            self._between = [replace(level, is_over=True)]
            if not self._rank:
                self._saver.wait()

    def _end_outer_loop(self, level: Level, *, has_run: bool) -> None:
        self._between = [replace(level, is_over=True, bookmark=None)]
        if not any(self._saver.peers.exchange(has_run).values()):
            self._warn_if_idle()
            return
        self._saver.save_if_changed()
        if not self._rank:  # A rank waits at the end of its cell.
            self._saver.wait()

    def _warn_if_idle(self) -> None:
        items = self._saver.items
        text = (
            f"The checkpoint in {self._directory.name} has finished this loop, so nothing was "
            f"trained. To train further, make the loop longer. {_AFRESH}"
        )

        def warn() -> None:
            if self._saver.items == items:  # Else a later loop has gone on.
                self._warn(text)

        if self._rank:
            self._rank.hooks.at_cell_end.append(warn)
        else:
            warn()

    def _tell(self, text: str) -> None:
        if self._rank:
            self._rank.channel.send(Notice(text, "note"))
        else:
            print(text)

    def _warn(self, text: str) -> None:
        if self._rank:
            self._rank.warn(text)
        else:
            print(f"Warning: {text}", file=sys.stderr)


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except TypeError:
        return None


def _variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}
