"""Notices ranks that write different contents to one path, where only one rank's can remain.

The file cannot be read back, since another rank may be writing it just then. So we take a digest
of the values that a function such as `np.save` or `to_parquet` is given along with the path. Of
text and PNG, whose bytes depend on nothing else, we take it on their way into the file.
"""

import collections
import functools
import inspect
import io
import os
import pathlib
import sys
import traceback
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xla_magic import origins, phrases
from xla_magic.checks import mistakes, observations, samples
from xla_magic.integrations.data_libraries import PANDAS
from xla_magic.patches.catalog import NUMPY, PYTHON
from xla_magic.patches.patcher import Editor, Original
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import Suspicion
from xla_magic.state.edits import kinds
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers
from xla_magic.worker.timing.clock import monitored_rank

_PURPOSE = "see what ranks write to one file"
_MOST_WRITES = 200
_MOST_ARRAYS = 8


@dataclass
class _Write:
    warning: Notice
    group: str
    digest: str
    checksum: int = 0
    file: io.FileIO | None = None


class Overwrites(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._unsent: list[_Write] = []
        self._counts: collections.Counter[str] = collections.Counter()

    def stepped(self) -> None:
        for write in self._unsent.copy():
            if write.file is None or write.file.closed:
                self._unsent.remove(write)
                digest = str(write.checksum or write.digest)
                self._rank.channel.send(Suspicion(write.warning, digest, write.group))

    def job_ended(self, error: BaseException | None) -> None:
        self.stepped()

    def begin_write(self, path: Any, values: list[Any] | None) -> _Write | None:
        """Without `values`, take those that the user has given to the library that is writing."""
        is_full = self._counts.total() >= _MOST_WRITES
        if is_full or not samples.are_compared(self._rank) or not _is_path(path):
            return None
        path = os.fspath(path)
        given = _given_to_library()
        names = {os.fspath(value) for value in given or [path] if _is_path(value)}
        if path.startswith("/dev/") or names.isdisjoint((path, os.path.splitext(path)[0])):
            return None  # A library's own files, such as caches, are left out.
        leaves = samples.leaves(values or list(map(_on_host, given)))
        arrays = [leaf for leaf in leaves if hasattr(leaf, "shape")]
        plain = [leaf for leaf in leaves if not hasattr(leaf, "shape")]
        digest = samples.digest(plain + arrays[:_MOST_ARRAYS])
        path = phrases.nearby(os.path.abspath(path))
        self._counts[path] += 1  # A host's ranks compare their nth write to each path.
        group = f"host {self._rank.plan.host}, write {self._counts[path]}"
        warning = mistakes.SAME_PATH.warning(path=path, place=self._rank.place())
        self._unsent.append(_Write(warning, group, digest))
        return self._unsent[-1]


def _is_path(value: object) -> bool:
    return issubclass(type(value), str | pathlib.PurePath)


def _given_to_library() -> list[Any]:
    """Give the arguments of the library's function that the user's code has called, if any."""
    called = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if origins.is_users(frame.f_code.co_filename):
            break
        if not origins.is_ours(frame.f_code.co_filename):
            called = frame
    if called is None:
        return []
    names, more, keywords, variables = inspect.getargvalues(called)
    arguments = [variables.get(str(name)) for name in (*names, more, keywords)]
    return [value for _, value in containers.walk(arguments, most=20, depth=2)]


def _on_host(value: Any) -> Any:
    """Give what can be read of an argument without waiting for a device."""
    if kinds.is_a(type(value), "PIL.Image", "Image"):
        return value.tobytes()
    is_on_device = containers.is_tensor(value) and not value.is_cpu
    return None if is_on_device or containers.entries(value, 1) else value


@PYTHON.monitor(_PURPOSE, "builtins", "open").edit
def _watch_open(editor: Editor) -> None:
    # Like the built-in, and unlike a function, a partial can be an attribute of a class.
    watched = functools.partial(_open, editor.module.open)
    editor.replace("open", functools.update_wrapper(watched, editor.module.open))


@PYTHON.monitor(_PURPOSE, "pathlib").wraps("Path.open")
def _open(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if "w" in mode and (rank := monitored_rank()):
        with harmlessly:
            write = rank.hooks.find(Overwrites).begin_write(file.name, None)
            if write and ("b" not in mode or str(file.name).endswith(".png")):
                write.file = raw = (file if "b" in mode else file.buffer).raw
                raw.write = functools.partial(_write_bytes, raw.write, write)
    return file


def _write_bytes(original: Original, write: _Write, data: memoryview) -> Any:
    count = original(data)
    write.checksum = zlib.crc32(data[:count], write.checksum)
    return count


@observations.TORCH_SAVE.observes()
@observations.SAFETENSORS_SAVE.observes()
@PYTHON.monitor(_PURPOSE, "pickle").observes("dump")
@NUMPY.monitor(_PURPOSE, "numpy").observes("savez savez_compressed")
@PANDAS.monitor(_PURPOSE, "pandas").observes("DataFrame.to_parquet")
def _note_save(rank: RankContext, /, *args: Any, **kwargs: Any) -> None:
    arguments = [*args, *kwargs.values()]
    files = [value for value in arguments if type(value) is io.BufferedWriter]
    paths = [file.name for file in files if "a" not in file.mode]
    names = filter(_is_path, arguments)
    paths += [name for name in names if any(map(os.path.isfile, (name, f"{name}.npz")))]
    if paths:
        rank.hooks.find(Overwrites).begin_write(paths[0], arguments)
