"""One save's tensors, in the format of torch.distributed.checkpoint.

Its own `save` needs a process group, and would copy every rank's tensors through it. So its
planner and writer are called here, and the caller carries the plans between the ranks.
"""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)

Written = tuple[Any, list[Any]]
"""A rank's plan, and where its items went."""


def digest(tensor: Tensor) -> str:
    own = tensor.contiguous()
    found = hashlib.sha256(f"{own.dtype}{list(own.shape)}".encode())
    if own.nbytes:
        found.update((ctypes.c_char * own.nbytes).from_address(own.data_ptr()))
    return found.hexdigest()[:32]


def write(url: str, tensors: dict[str, Tensor], index: int) -> Written:
    """The folder must exist. `index` tells this writer's file from the others'."""
    warnings.filterwarnings("ignore", "TypedStorage", module="torch.distributed.checkpoint")
    writer, planner = _writer(url), DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(dict(tensors))
    plan = writer.prepare_global_plan([planner.create_local_plan()] * (index + 1))[index]
    return plan, writer.write_data(plan, planner).wait()


def finish(url: str, written: Sequence[Written], names: Iterable[str]) -> None:
    """`names` are the objects', under which torch's converters nest the keys."""
    _, metadata = create_default_global_save_plan([plan for plan, _ in written])
    own = set(names)
    paths = {
        key: tuple(key.split(".", 1)) if key.partition(".")[0] in own else (key,)
        for key in metadata.state_dict_metadata
    }
    metadata = dataclasses.replace(metadata, planner_data=paths)
    _writer(url).finish(metadata, [results for _, results in written])


def read(url: str, keys: Iterable[str]) -> dict[str, Tensor]:
    reader = FsspecReader(url)
    metadata: Any = reader.read_metadata()
    stored = {key: metadata.state_dict_metadata[key] for key in keys}
    tensors = {
        key: torch.empty(own.size, dtype=own.properties.dtype, device="cpu")
        for key, own in stored.items()
    }
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.original_state_dict = planner.state_dict = dict(tensors)
    planner.metadata = metadata
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(planner.create_local_plan(), planner).wait()
    return tensors


def _writer(url: str) -> FsspecWriter:
    # For a store's stream, syncing would sync this machine's disks. Copying ahead opens CUDA.
    return FsspecWriter(url, sync_files="://" not in url, per_thread_copy_ahead=0)
