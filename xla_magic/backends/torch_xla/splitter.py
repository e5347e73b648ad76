"""Splits batches over a mesh with one axis. XLA's partitioner then splits the work on them."""

import functools
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from xla_magic.backends.runtime import Splitter
from xla_magic.backends.torch_xla import splittable

_XLAC = torch_xla._XLAC


class XlaSplitter(Splitter):
    def __init__(self) -> None:
        splittable.register()
        self.devices = xr.global_runtime_device_count()
        self._mesh = xs.Mesh(list(range(self.devices)), (self.devices,), ("rows",))
        self._spec_for = functools.cache(functools.partial(xs.ShardingSpec, self._mesh))

    def upload(self, batch: Any, device: Any) -> Any:
        if not self._can_split(batch):
            return batch.to(device)
        spec = self._spec_for(_by_rows(batch)).xla_spec(batch)
        return _XLAC._xla_tensors_from_aten([batch], [str(device)], [spec])[0]

    def replicate(self, weight: Any, device: Any) -> Any:
        # A graph's results get this mark anyway, so without it the second step would compile again.
        moved = weight.to(device)
        if self.devices > 1 and moved.is_xla:
            xs.mark_sharding(moved, self._mesh, (None,) * moved.dim())
        return moved

    def split(self, batch: Any) -> None:
        if self._can_split(batch) and not _is_split(batch):
            xs.mark_sharding(batch, self._mesh, _by_rows(batch))

    def readable(self, tensor: Any) -> Any:
        """torch_xla would compile a new graph to join the shards, at every read."""
        if self.devices == 1 or xr.addressable_runtime_device_count() < self.devices:
            return tensor
        xm.wait_device_ops()  # A tensor of a step in flight has no shards yet.
        if not _is_split(tensor):
            return tensor
        joined = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        shards = _XLAC._get_local_shards([tensor])[0]
        places = _XLAC._get_local_shard_replica_and_indices([tensor])[0]
        for (shard, _), (_, indices) in zip(shards, places, strict=True):
            part = joined[tuple(indices)]
            part.copy_(shard[tuple(map(slice, part.shape))])  # The last shards may be padded.
        return joined

    def take_rows(self, rows: Any, table: Any, start: int) -> None:
        # This replaces only the value, so `rows` is still a view of the table.
        indices = torch.arange(start, start + len(rows), device="cpu").to(table.device)
        _XLAC._replace_xla_tensor(rows, table.index_select(0, indices))

    def sync(self) -> None:
        seed = xm.get_rng_state()
        torch_xla.sync()
        xm.set_rng_state(seed)

    def _can_split(self, batch: Any) -> bool:
        return self.devices > 1 and batch.dim() > 0 and len(batch) >= self.devices


def _by_rows(batch: Any) -> tuple[str | None, ...]:
    return ("rows", *[None] * (batch.dim() - 1))


def _is_split(tensor: Any) -> bool:
    return "devices=" in _XLAC._get_xla_sharding_spec(tensor)
