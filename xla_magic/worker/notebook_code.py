"""Lets inspect and spawned workers find the notebook's classes, which are in no importable file."""

from __future__ import annotations

import inspect
import linecache
import multiprocessing.context
import multiprocessing.reduction
import multiprocessing.util
import os
import re
import sys
from types import FunctionType
from typing import Any

from xla_magic.patching import Original, replace, wrap
from xla_magic.serialization import variables
from xla_magic.serialization.names import Names
from xla_magic.serialization.pickle_buffers import PickleBuffers
from xla_magic.serialization.unpickling import Definitions, UnpickleContext
from xla_magic.worker import context

_spawner: int | None = None
"""The pid of this process, once it has spawned a worker."""
_in_worker = Definitions()


def install() -> None:
    wrap(inspect, "getfile")(_file_of)
    replace(multiprocessing.reduction.ForkingPickler, reducer_override=_reduce_for_worker)


def _file_of(original: Original, value: Any) -> Any:
    rank = context.find()
    if not (rank and isinstance(value, type) and value.__module__ == "__main__"):
        return original(value)
    header = re.compile(rf"\s*class {re.escape(value.__name__)}\b")
    cells = [path for path in rank.cells.labels if any(map(header.match, linecache.getlines(path)))]
    own = {one.__code__.co_filename for one in vars(value).values() if type(one) is FunctionType}
    return ([path for path in cells if path in own] or cells or [original(value)])[-1]


def _reduce_for_worker(_: object, value: Any) -> Any:
    global _spawner
    if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
        return NotImplemented
    if multiprocessing.context.get_spawning_popen() is not None:
        _spawner = os.getpid()
    if _spawner != os.getpid():  # A forked worker has them all.
        return NotImplemented
    order = variables.PackRequest(
        context.current().unpickle_context.namespace, Names(), {"<definition>": value}
    )
    return _define_in_worker, (b"".join(variables.pack(order).buffers.pieces()),)


def _define_in_worker(data: bytes) -> Any:
    namespace = vars(sys.modules["__main__"])
    buffers = PickleBuffers.within(bytearray(data))
    value = dict(variables.unpack(buffers, UnpickleContext(namespace, _in_worker)))["<definition>"]
    namespace.setdefault(value.__qualname__, value)
    return value
