"""The Checkpoint class: which directory it uses, which save it goes on from, and when."""

import contextlib
import functools
import gc
import hashlib
import itertools
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

from xla_magic import origins
from xla_magic.checkpoint import frames, notices
from xla_magic.checkpoint.contents.objects import Objects
from xla_magic.checkpoint.nest import DoneCount, Nest
from xla_magic.checkpoint.saver import Every
from xla_magic.checkpoint.storage.directory import Directory
from xla_magic.checkpoint.storage.store import StoreFailed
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
        self._folders = _folders(directory)
        self._resume_from = resume
        self._nest = Nest(Objects(named), self._folders[0], every, keep)
        self._saver = self._nest.saver
        self._position = self._nest.position
        self._cell = self._loops_cell = _current_cell()
        """The latest cell that has used it, and the latest that has run its loops."""
        self._nest.find_generators(frames.variables(sys._getframe(1)))
        if _is_verifying():
            return
        try:
            claim = self._claim()
        except StoreFailed as error:
            raise UsageError(
                f"Checkpoints cannot be written to {self._folders[0].name}: {error}. Choose "
                "another directory. To go on from a read-only one, give it as resume=PATH."
            ) from None
        with claim:
            self._resume()

    def loop(self, iterable: Iterable[T]) -> Iterable[T]:
        """The same items, without those that are done. It saves between items. Loops nest."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"loop() takes an iterable, such as range(10), not {iterable!r}.")
        if _is_verifying():
            return iterable
        return _Loop(iterable, functools.partial(self._run, iterable, sys._getframe(1)))

    def save(self) -> None:
        """Save now. Within a loop, save when the current item has ended."""
        if _is_verifying():
            return
        with self._in_use():
            if self._position.running:
                self._saver.is_requested = True
                return
            self._nest.find_generators(frames.variables(sys._getframe(1)))
            self._nest.save_between_loops()
            self._saver.wait()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Checkpoint belongs to its process. Make it in the cell that trains")

    def __repr__(self) -> str:
        return f"<Checkpoint in {self._folders[0].name}: {self._saver.last or 'nothing saved'}>"

    def _run(self, iterable: Iterable[T], caller: FrameType) -> Iterator[T]:
        nest = self._nest
        position = self._position
        with self._in_use():
            nest.find_generators(frames.variables(caller) | {f"<{position.depth}>": iterable})
            if not position.running:
                before = self._loops_cell
                self._loops_cell = now = self._cell
                if position.goes_back(is_new_cell=now != before, is_same_text=now[1] == before[1]):
                    self._saver.write_spare(self._saver.peers)
                    self._resume()  # As a new Checkpoint would.
            yield from nest.run(iterable)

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

    def _in_use(self) -> contextlib.ExitStack:
        """Surround a loop or a save, which may be in a later cell, and hold the directory."""
        rank = context.find()
        is_new_cell = _current_cell() != self._cell
        if is_new_cell:
            self._cell = _current_cell()
            self._position.running.clear()  # An earlier cell's loop may never have closed.
        if rank and is_new_cell:  # Kept ranks may have fallen out of step.
            self._saver.connect()
            rank.hooks.find(Progress).keep_history()
        if is_new_cell or not (rank or self._position.running):
            with contextlib.suppress(StoreFailed):  # The next save warns of it.
                return self._claim()
        return contextlib.ExitStack()

    def _claim(self) -> contextlib.ExitStack:
        """Hold the directory until the stack is closed, or in a rank until the cell ends."""
        claim = contextlib.ExitStack()
        claim.enter_context(self._folders[0].claimed(self._saver.peers))
        claim.callback(self._saver.join_writer)
        if rank := context.find():
            release = threading.Thread(target=claim.pop_all().close)
            stop = rank.hooks.find(OrderlyStop)
            rank.hooks.at_cell_end.append(lambda: stop.start_writer(release))
        return claim


class _Loop(Generic[T]):
    """It has its iterable's length, for a progress bar around it."""

    def __init__(self, iterable: Iterable[T], run: Callable[[], Iterator[T]]) -> None:
        self._iterable = iterable
        self._run = run

    def __iter__(self) -> Iterator[T]:
        return _Items(self._run())

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


class _Items(Iterator[T]):
    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._is_counting = False

    def __next__(self) -> Any:
        item = None if self._is_counting else next(self._items)
        if type(item) is not DoneCount:
            return item
        self._catch_up(item)
        return next(self._items)

    def _catch_up(self, skipped: int) -> None:
        """Bring an enumerate() or a tqdm around the loop to the right count. Warn of others."""
        frame: FrameType = sys._getframe(1)
        while frame.f_back and not origins.is_users(frame.f_code.co_filename):
            if frame.f_globals.get("__name__") == "tqdm.std" and "last_print_n" in frame.f_locals:
                bar = frame.f_locals["self"]
                bar.n = bar.last_print_n = bar.initial = bar.initial + skipped
                frames.assign(frame, {"n": bar.n, "last_print_n": bar.n})
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        behind = set(re.findall(r"\b(enumerate|islice|zip)\(", line.partition("loop(")[0]))
        self._is_counting = True
        for wrapper in gc.get_referrers(self):
            if type(wrapper) is enumerate:
                behind.discard("enumerate")
                for _ in range(skipped):
                    next(wrapper)
            elif type(wrapper) is itertools.islice:
                behind.add("islice")
        self._is_counting = False
        for name in sorted(behind):
            notices.warn(
                f"This {name}() counts from 0 again, although items were skipped. If the count "
                f"matters, write checkpoint.loop({name}(...)): {line}"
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
