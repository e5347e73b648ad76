"""The Checkpoint class: which directory it uses, which save it goes on from, and when."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn, TypeVar

from xla_magic.checkpoint import frames, generators, notices
from xla_magic.checkpoint.contents.objects import Objects
from xla_magic.checkpoint.loops import Loop, OnSkip
from xla_magic.checkpoint.nest import Nest
from xla_magic.checkpoint.saver import Every, Interval
from xla_magic.checkpoint.storage.directory import Directory, StoreFailed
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
        **named: What to save: anything with state_dict() and load_state_dict(), a tensor, an array,
            a random generator, or a container of such and of numbers. Each is restored in place.

    Raises:
        UsageError: An object cannot be saved, the directory cannot be written, another run is
            writing to it, or its checkpoint does not fit the objects.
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
        self._folders = _folders(directory)
        self._resume_from = resume
        self._nest = Nest(Objects(named), self._folders[0], interval, keep)
        self._saver = self._nest.saver
        self._cell = self._claimed_in = _current_cell()
        self._loops_before_cell = 0
        self._nest.sources = generators.find(frames.variables(sys._getframe(1)))
        if _is_verifying():
            return
        with contextlib.ExitStack() as claim:
            try:
                self._claim(claim)
            except StoreFailed as error:
                raise UsageError(
                    f"Checkpoints cannot be written to {self._folders[0].name}: {error}. Choose "
                    "another directory. To go on from a read-only one, give it as resume=PATH."
                ) from None
            self._resume()

    def loop(self, iterable: Iterable[T]) -> Loop[T]:
        """The same items, without those that are done. It saves between items. Loops nest."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            kind = type(iterable).__name__
            raise TypeError(f"loop() takes what a `for` takes, such as range(10), not a {kind}.")
        return Loop(iterable, functools.partial(self._run, iterable, sys._getframe(1)))

    def save(self) -> None:
        """Save now. Within a loop, save when the current item has ended."""
        if self._is_in_loop() or _is_verifying():
            self._saver.is_requested = True
            return
        self._nest.sources |= generators.find(frames.variables(sys._getframe(1)))
        with self._writing():
            self._nest.save_between_loops()
            self._saver.wait()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Checkpoint belongs to its process. Make it in the cell that trains")

    def __repr__(self) -> str:
        return f"<Checkpoint in {self._folders[0].name}: {self._saver.last or 'nothing saved'}>"

    def _run(self, iterable: Iterable[T], caller: FrameType, on_skip: OnSkip) -> Iterator[T]:
        if _is_verifying():
            yield from iterable
            return
        nest = self._nest
        is_inner = self._is_in_loop()
        near = frames.variables(caller) | {f"<{len(nest.running)}>": iterable}
        nest.sources = nest.sources | generators.find(near)
        del near  # It would keep the variables' old values alive.
        if is_inner:
            yield from nest.run(iterable, on_skip, keeps_spare=False)
            return
        with self._writing():
            self._go_back_if_rerun()
            is_first = len(nest.outer_loops) == self._loops_before_cell
            yield from nest.run(iterable, on_skip, keeps_spare=is_first)

    def _is_in_loop(self) -> bool:
        if _current_cell()[0] != self._claimed_in[0]:  # An earlier cell's may never have closed.
            self._nest.running.clear()
        return bool(self._nest.running)

    def _go_back_if_rerun(self) -> None:
        """If the cell or the loop is being run again, resume as a new Checkpoint would."""
        nest = self._nest
        cell = _current_cell()
        counters = frames.counters(nest.made_at)
        loops = nest.outer_loops
        start = None
        if cell[0] != self._cell[0]:
            has_same_text = cell[1] == self._cell[1] and len(loops) > self._loops_before_cell
            if nest.is_cut_short or has_same_text:
                start = self._loops_before_cell
            else:
                self._loops_before_cell = len(loops)
        elif nest.is_cut_short:  # The cell has caught an error, and tries again.
            start = max(
                (n for n, loop in enumerate(loops) if loop["counters"] == counters), default=None
            )
        self._cell = cell
        if start is not None:
            del loops[start:]
            nest.is_cut_short = False
            self._saver.write_spare(self._saver.peers)
            self._resume()

    def _resume(self) -> None:
        """Go on from the newest save of the first folder that has one."""
        rank = context.find()
        source = self._resume_from
        folders = self._folders
        run = None
        if isinstance(source, str | os.PathLike) and source:
            folders = [*folders, *_folders(source)]
        elif not source and not self._saver.last:  # A retry goes on from its own run's saves.
            folders = folders[:1]
            run = rank.job.run if rank else "-"
        for folder in folders:
            try:
                save = folder.find_newest(self._saver.peers, run)
            except StoreFailed as error:
                raise UsageError(
                    f"The checkpoints in {folder.name} cannot be read: {error}. Nothing was "
                    "loaded or changed. If that was a passing fault, run the cell again."
                ) from None
            if save:
                self._nest.resume(save)
                return
        if len(folders) > len(self._folders):
            given = folders[len(self._folders)].name
            notices.warn(f"{given} has no checkpoint, so the run starts from the beginning.")
        elif source:
            notices.tell(
                f"The folder `{folders[0].name}` has no checkpoint yet, so the run starts from "
                "the beginning."
            )
        if progress := context.hook(Progress):
            progress.keep_history()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the directory for an outermost loop or a save. A rank has it for its whole cell."""
        rank = context.find()
        cell = _current_cell()
        is_new_cell = cell[0] != self._claimed_in[0]
        self._claimed_in = cell
        if rank and is_new_cell:  # Kept ranks may have fallen out of step.
            self._saver.connect()
            rank.hooks.find(Progress).keep_history()
        with contextlib.ExitStack() as claim:
            if is_new_cell or not rank:
                with contextlib.suppress(StoreFailed):  # The next save warns of it.
                    self._claim(claim)
            yield

    def _claim(self, claim: contextlib.ExitStack) -> None:
        """Have `claim` hold the directory until the last save is written."""
        claim.enter_context(self._folders[0].claimed(self._saver.peers))
        claim.callback(self._saver.join_writer)
        if rank := context.find():
            release = threading.Thread(target=claim.pop_all().close)
            rank.hooks.at_cell_end.append(
                lambda: rank.hooks.find(OrderlyStop).start_writer(release)
            )


def _folders(directory: str | os.PathLike[str]) -> list[Directory]:
    """Give the folder to use, and then any that earlier releases used for this item of --each."""
    url = os.fspath(directory)
    rank = context.find()
    if rank is None or rank.job.item < 0:
        return [Directory(url)]
    label = rank.job.item_label
    names = [re.sub(r"[^\w=.+-]+", "_", label)]
    if "…" in label:
        names = [f"item-{rank.job.item}"]
    elif names[0] != label.replace(", ", "_"):  # Another label may lose the same characters.
        names.insert(0, f"{names[0]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}")
    return [Directory(f"{url.rstrip('/')}/{name}") for name in names]


def _is_verifying() -> bool:
    """Under --verify, a Checkpoint neither loads nor saves."""
    rank = context.find()
    return bool(rank and rank.job.verify)


def _current_cell() -> tuple[object, object]:
    """Give what tells this run of a cell from the others, and the cell's text."""
    if rank := context.find():
        job = rank.job
        return (job.run, job.item, job.attempt), job.cell and job.cell.text
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    inputs = shell.user_ns.get("_ih", [""]) if shell else [""]
    return len(inputs), inputs[-1]
