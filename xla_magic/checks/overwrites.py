"""Notices ranks that write different contents to one path, where only one rank's can remain.

The file cannot be read back, since another rank may be writing it just then. So we take a digest
of the text on its way into a file, or of the values that a function such as `np.save` is given.
"""

import collections
import functools
import io
import os
import sys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_magic import origins, phrases
from xla_magic.checks import mistakes, samples
from xla_magic.integrations import safetensors
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.ranks import Suspicion
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook

_MOST_WRITES = 200
_MOST_ARRAYS = 8
_WRITING_FOR_USERS = ("pandas.", "torch_xla.")


@dataclass
class _Write:
    path: str
    place: str
    digest: str | int = 0
    file: io.FileIO | None = None


class Overwrites(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._unsent: list[_Write] = []
        self._counts: collections.Counter[str] = collections.Counter()

    @staticmethod
    def install(patcher: Patcher) -> None:
        def watch_text(editor: Editor) -> None:
            # Like the built-in, and unlike a function, a partial can be an attribute of a class.
            watched = functools.partial(_open, editor.module.open)
            editor.replace("open", functools.update_wrapper(watched, editor.module.open))

        patcher.apply(catalog.WRITTEN_TEXT, watch_text)
        for patch in (catalog.WRITTEN_PICKLES, catalog.WRITTEN_PATHS, catalog.WRITTEN_ARRAYS):
            patcher.wrap(patch, _save)
        patcher.wrap(catalog.SAVED_FILES, _save)
        patcher.wrap(safetensors.SAVED_FILES, _save)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._unsent.clear()
        self._counts.clear()

    def stepped(self) -> None:
        """Report the finished writes. A host's ranks compare their nth write to each path."""
        for write in self._unsent.copy():
            if write.file is None or write.file.closed:
                self._unsent.remove(write)
                self._counts[write.path] += 1
                warning = mistakes.SAME_PATH.warning(path=write.path, place=write.place)
                group = f"host {self._rank.plan.host}, write {self._counts[write.path]}"
                self._rank.channel.send(Suspicion(warning, str(write.digest), group))

    def job_ended(self, error: BaseException | None) -> None:
        self.stepped()

    def begin_write(self, path: str | os.PathLike[str]) -> _Write | None:
        is_full = self._counts.total() + len(self._unsent) >= _MOST_WRITES
        if is_full or os.fspath(path).startswith("/dev/") or not samples.are_compared(self._rank):
            return None
        self._unsent.append(_Write(phrases.nearby(os.path.abspath(path)), self._rank.place()))
        return self._unsent[-1]


def _begin_write(path: Any) -> _Write | None:
    """A library's own files, such as caches, are left out."""
    rank = context.find_unforked()
    if rank is None or not isinstance(path, str | os.PathLike):
        return None
    caller = sys._getframe()
    while caller.f_back and origins.is_ours(caller.f_code.co_filename):
        caller = caller.f_back
    is_users = origins.is_users(caller.f_code.co_filename)
    if is_users or caller.f_globals["__name__"].startswith(_WRITING_FOR_USERS):
        return rank.hooks.find(Overwrites).begin_write(path)
    return None


def _open(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    if type(file) is io.TextIOWrapper and file.mode.startswith("w"):
        with harmlessly:
            if write := _begin_write(file.name):
                write.file = raw = file.buffer.raw
                raw.write = functools.partial(_write_bytes, raw.write, write)
    return file


def _write_bytes(original: Original, write: Any, data: memoryview) -> Any:
    count = original(data)
    write.digest = zlib.crc32(data[:count], write.digest)
    return count


def _save(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    with harmlessly:
        _note_save([*args, *kwargs.values()])
    return result


def _note_save(arguments: list[Any]) -> None:
    paths = [value.name for value in arguments if type(value) is io.BufferedWriter]
    paths += [value for value in arguments if issubclass(type(value), str | os.PathLike)]
    is_appended = any(type(file) is io.BufferedWriter and "a" in file.mode for file in arguments)
    if paths and not is_appended and (write := _begin_write(paths[0])):
        leaves = samples.leaves(arguments)
        arrays = [leaf for leaf in leaves if hasattr(leaf, "shape")]
        plain = [leaf for leaf in leaves if not hasattr(leaf, "shape")]
        write.digest = samples.digest(plain + arrays[:_MOST_ARRAYS])
