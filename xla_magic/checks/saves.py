"""Sees the files that a cell writes: which hold weights, and which ranks overwrite each other's.

A file cannot be read back, since another rank may be writing it just then. So we take a digest
of the values that a function such as `np.save` or `to_parquet` is given along with the path. Of
text and PNG, whose bytes depend on nothing else, we take it on their way into the file.
"""

import collections
import functools
import inspect
import io
import itertools
import os
import pathlib
import sys
import traceback
import zlib
from dataclasses import dataclass
from typing import Any

from xla_magic import origins, phrases
from xla_magic.checks import mistakes, samples
from xla_magic.integrations.data_libraries import PANDAS
from xla_magic.integrations.hub import SAFETENSORS
from xla_magic.patches.catalog import NUMPY, PYTHON, TORCH, XLA
from xla_magic.patches.patcher import Editor, Original
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import Saved, Suspicion
from xla_magic.state.edits import kinds
from xla_magic.watching import harmlessly
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers
from xla_magic.worker.timing.clock import monitored_rank

_PURPOSE = "see what the ranks write to files"
_TORCH_SAVE = TORCH.monitor(_PURPOSE, "torch", "save")
_SAVE_FILE = SAFETENSORS.monitor(_PURPOSE, "safetensors.torch", "save_file")
_XM = "torch_xla.core.xla_model"
_MOST_WRITES = 200
_MOST_ARRAYS = 8
_MOST_PARTS = 10_000


@dataclass
class _Write:
    warning: Notice
    group: str
    digest: str
    checksum: int = 0
    file: io.FileIO | None = None


class Saves(Hook):
    def cell_started(self, *_: object) -> None:
        self._unsent: list[_Write] = []
        self._counts: collections.Counter[str] = collections.Counter()
        self.saved = Saved()

    def stepped(self) -> None:
        for write in self._unsent.copy():
            if write.file is None or write.file.closed:
                self._unsent.remove(write)
                digest = str(write.checksum or write.digest)
                self._rank.channel.send(Suspicion(write.warning, digest, write.group))

    def job_ended(self, error: BaseException | None) -> None:
        self.stepped()

    def note(self, files: dict[str, str], path: str) -> None:
        if path and len(files) < _MOST_WRITES:
            files[phrases.nearby(os.path.abspath(path))] = self._rank.place()

    def begin_write(self, path: str, values: list[Any] | None) -> _Write | None:
        """Without `values`, take those that the user has given to the library that is writing."""
        if not path or self._counts.total() >= _MOST_WRITES or not samples.are_compared(self._rank):
            return None
        given = _given_to_library()
        names = set(map(_path_of, given or [path]))
        if path.startswith("/dev/") or names.isdisjoint((path, os.path.splitext(path)[0])):
            return None  # A library's own files, such as caches, are left out.
        leaves = samples.leaves(values or list(map(_on_host, given)))
        arrays = [leaf for leaf in leaves if hasattr(leaf, "shape")]
        plain = [leaf for leaf in leaves if not hasattr(leaf, "shape")]
        path = phrases.nearby(os.path.abspath(path))
        self._counts[path] += 1  # A host's ranks compare their nth write to each path.
        group = f"host {self._rank.plan.host}, write {self._counts[path]}"
        warning = mistakes.SAME_PATH.warning(path=path, place=self._rank.place())
        self._unsent.append(_Write(warning, group, samples.digest(plain + arrays[:_MOST_ARRAYS])))
        return self._unsent[-1]


def _path_of(value: Any) -> str:
    """Give the path that this is, or that it is open to write afresh. Else give an empty text."""
    if type(value) is io.BufferedWriter and "a" not in value.mode:
        value = value.name
    return os.fspath(value) if issubclass(type(value), str | pathlib.PurePath) else ""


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
            write = rank.hooks.find(Saves).begin_write(_path_of(file.name), None)
            if write and ("b" not in mode or str(file.name).endswith(".png")):
                write.file = raw = (file if "b" in mode else file.buffer).raw
                raw.write = functools.partial(_write_bytes, raw.write, write)
    return file


def _write_bytes(original: Original, write: _Write, data: memoryview) -> Any:
    count = original(data)
    write.checksum = zlib.crc32(data[:count], write.checksum)
    return count


@_TORCH_SAVE.observes()
@_SAVE_FILE.observes()
@PYTHON.monitor(_PURPOSE, "pickle").observes("dump")
@NUMPY.monitor(_PURPOSE, "numpy").observes("savez savez_compressed")
@PANDAS.monitor(_PURPOSE, "pandas").observes("DataFrame.to_parquet")
def _note_save(rank: RankContext, /, *args: Any, **kwargs: Any) -> None:
    if not samples.are_compared(rank):
        return
    saves = rank.hooks.find(Saves)
    arguments = [*args, *kwargs.values()]
    for path in filter(None, map(_path_of, arguments)):
        if os.path.isfile(path) or os.path.isfile(f"{path}.npz"):
            saves.begin_write(path, arguments)
            if samples.hold_weights(arguments):
                saves.note(saves.saved.weights, path)
            break


@_TORCH_SAVE.observes()
@_SAVE_FILE.observes()
def _note_shards(rank: RankContext, /, *args: Any, **kwargs: Any) -> None:
    """torch_xla's FSDP marks the name of each weight of which a rank has only a part."""
    parts = containers.walk([*args, *kwargs.values()], most=200, depth=4)
    for key, part in itertools.islice(parts, _MOST_PARTS):
        # A key may be a tensor, whose text would be read from the device.
        if any(
            type(name) is str and "_fsdp_shard" in name for name in (key, *samples.weights(part))
        ):
            rank.hooks.find(Saves).saved.shards[:] = [rank.place()]
            return


@XLA.monitor("notice an xm.save that writes nothing", _XM).observes("save")
def _note_xm_save(
    rank: RankContext,
    data: Any,
    file_or_path: Any,
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    saves = rank.hooks.find(Saves)
    has_written = not master_only or sys.modules[_XM].is_master_ordinal(local=not global_master)
    files = saves.saved.files if has_written else saves.saved.unwritten
    saves.note(files, _path_of(file_or_path))
