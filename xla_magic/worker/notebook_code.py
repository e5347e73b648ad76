"""Lets inspect and spawned workers find the notebook's classes, which are in no importable file."""

import functools
import linecache
import multiprocessing.context
import multiprocessing.reduction
import multiprocessing.util
import os
import re
import sys
from types import FunctionType
from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.state import packing
from xla_magic.state.code.names import Names
from xla_magic.state.loading import Loader
from xla_magic.state.payload import Payload
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.state.planning import PackRequest
from xla_magic.worker import context


def install(patcher: Patcher) -> None:
    patcher.wrap(catalog.CLASS_SOURCE, _file_of)
    patcher.replace(catalog.SPAWNED_WORKERS, _WorkerReducer().reduce)


def _file_of(original: Original, value: Any, /) -> Any:
    rank = context.find()
    if not (rank and isinstance(value, type) and value.__module__ == "__main__"):
        return original(value)
    header = re.compile(rf"\s*class {re.escape(value.__name__)}\b")
    cells = [path for path in rank.cells.labels if any(map(header.match, linecache.getlines(path)))]
    # If several cells define the name, the class's methods tell which of them made this one.
    methods = [member for member in vars(value).values() if type(member) is FunctionType]
    with_methods = {method.__code__.co_filename for method in methods}
    candidates = [path for path in cells if path in with_methods] or cells
    return candidates[-1] if candidates else original(value)


class _WorkerReducer:
    """Pickles the notebook's classes and functions by value, for a worker that was spawned."""

    def __init__(self) -> None:
        self._spawner: int | None = None
        """The pid of this process, once it has spawned a worker."""

    def reduce(self, value: Any) -> Any:
        if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
            return NotImplemented
        if multiprocessing.context.get_spawning_popen() is not None:
            self._spawner = os.getpid()
        if self._spawner != os.getpid():  # A forked worker has them all.
            return NotImplemented
        request = PackRequest(context.current().namespace, Names(), Payload(args=(value,)))
        return _define_in_worker, (b"".join(packing.pack(request).buffers.pieces()),)


def _define_in_worker(data: bytes) -> Any:
    here = _worker_context()
    value: Any = Loader(here).load(PickleBuffers.within(bytearray(data))).payload.args[0]
    here.namespace.setdefault(value.__qualname__, value)
    return value


@functools.cache
def _worker_context() -> UnpickleContext:
    return UnpickleContext(vars(sys.modules["__main__"]))
