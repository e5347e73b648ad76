"""Takes tensors from their devices to the host, and back.

A tensor travels as *pieces*. Most are one piece. One that SPMD has sharded has a piece for each
distinct shard on this host, since joining the shards on the device would compile a graph.
"""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xla_magic.checkpoint import notices
from xla_magic.errors import UsageError

Start = tuple[int, ...]
"""Where a shard begins within its tensor. It is empty for a whole tensor."""
Piece = tuple[str, Start]
"""A tensor's key, and a start."""

_SHARDING = re.compile(
    r"\{devices=\[(?P<tiles>[\d,]+)\]"
    r"(?:(?P<devices>[\d,]+)|<=\[(?P<grid>[\d,]+)\](?:T\((?P<axes>[\d,]+)\))?)"
    r"(?: last_tile_dim_replicate)?\}"
)


def local(tensor: Any) -> Any:
    """Give this rank's part of a DTensor, or the tensor within an XLAShardedTensor."""
    if hasattr(tensor, "global_tensor"):
        return tensor.global_tensor
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def like(saved: Any, live: Any) -> Any:
    """Undo `local` for a DTensor."""
    if not isinstance(saved, Tensor) or not hasattr(live, "to_local") or sharding_of(live):
        return saved
    return type(live).from_local(
        saved.to(live.device),
        live.device_mesh,
        live.placements,
        shape=live.shape,
        stride=live.stride(),
    )


def sharding_of(value: Any) -> str:
    """Give XLA's text for how a tensor is split over devices, or nothing if it is not split."""
    if not isinstance(value, Tensor) or value.device.type != "xla":
        return ""
    text: str = _xla()._get_xla_sharding_spec(local(value))
    return text if _SHARDING.fullmatch(text) else ""


def form_of(key: str, tensor: Tensor, *, for_host: bool) -> dict[str, Any]:
    """Give what `rebuilt` needs besides the pieces. With `for_host`, it stays off the device."""
    form = {
        "key": key,
        "is_on_device": not (tensor.is_cpu or for_host),
        "is_parameter": isinstance(tensor, nn.Parameter),
        "requires_grad": tensor.requires_grad and tensor.is_leaf,
    }
    if sharding := sharding_of(tensor):
        form.update(sharding=sharding, shape=list(local(tensor).shape))
    return form


def rebuilt(
    form: Mapping[str, Any], shards: Mapping[Start, Tensor], device: torch.device
) -> Tensor:
    first = next(iter(shards.values()))
    shape = form.get("shape", first.shape)
    if device.type == "meta":
        return first.new_empty(shape, device=device)
    tensor = _resharded(shards, shape, form["sharding"]) if "sharding" in form else first.clone()
    if form.get("is_on_device"):
        tensor = tensor.to(device)
    if form.get("is_parameter"):
        return nn.Parameter(tensor, form["requires_grad"])
    return tensor.requires_grad_(form.get("requires_grad", False))


def to_host(tensors: Mapping[str, Tensor]) -> dict[Piece, Tensor]:
    """Copy the tensors. The device's pending work must have been flushed."""
    pieces: dict[Piece, Tensor] = {}
    whole = {}
    sharded = {}
    for key, tensor in tensors.items():
        tensor = local(tensor)
        if sharding_of(tensor):
            sharded[key] = tensor.detach()
        elif tensor.device.type == "xla":
            whole[key, ()] = tensor.detach()
        else:
            pieces[key, ()] = tensor.detach().to_dense().to("cpu", copy=True)
    if whole:
        pieces.update(zip(whole, _xla()._xla_get_cpu_tensors(list(whole.values())), strict=True))
    if sharded:
        _xla()._xla_sync_multi(list(sharded.values()), [], wait=True)
        _xla()._xla_wait_device_ops([])
        fetched = _xla()._get_local_shards(list(sharded.values()))
        for (key, tensor), shards in zip(sharded.items(), fetched, strict=True):
            for (shard, _), (start, size) in zip(shards, _local_boxes(tensor), strict=True):
                if list(shard.shape) != size:  # The last shards are padded.
                    shard = shard[tuple(map(slice, size))].clone()
                if shard.numel():
                    pieces[key, start] = shard
    return pieces


def _resharded(shards: Mapping[Start, Tensor], shape: list[int], sharding: str) -> Tensor:
    """Put shards on the devices as they were. With other devices, give the tensor on the host."""
    tensor = next(iter(shards.values())).new_empty(shape)
    for start, shard in shards.items():
        box = tuple(slice(at, at + size) for at, size in zip(start, shard.shape, strict=True))
        tensor[box] = shard
    is_whole = sum(shard.numel() for shard in shards.values()) == tensor.numel()
    parts: Any = _SHARDING.fullmatch(sharding)
    runtime = sys.modules.get("torch_xla.runtime")
    devices = _devices(parts)
    if runtime and runtime.is_spmd() and runtime.global_runtime_device_count() == len(devices):
        import torch_xla.distributed.spmd as xs

        # The mesh has an axis for each dimension, and may have one more for replicas.
        mesh = xs.Mesh(devices, _numbers(parts["tiles"]))
        tensor = tensor.to("xla")
        xs.mark_sharding(tensor, mesh, tuple(range(len(shape))))
        if is_whole or {start for start, size in _local_boxes(tensor) if all(size)} <= set(shards):
            return tensor
    elif is_whole:
        return tensor
    raise UsageError(
        "This host has only the shards that it saved, so the checkpoint needs the hosts and "
        f"devices that it had. {notices.AFRESH}"
    )


def shard_like(saved: Any, live: Tensor) -> Any:
    """Give `saved` the sharding of `live`. It would else be whole on every device."""
    is_alike = isinstance(saved, Tensor) and saved.shape == live.shape
    if not is_alike or sharding_of(live) in ("", sharding_of(saved)):
        return saved
    tensor = saved.cpu().to(live.device)
    _xla()._xla_mark_sharding(tensor, _xla()._get_xla_op_sharding(local(live)))
    return tensor


def overwrite(live: Tensor, saved: Tensor) -> None:
    saved = shard_like(saved, live)
    if sharding_of(saved) and live.device == saved.device:
        local(live).data = saved  # copy_ would compile a graph, and drop the sharding.
    else:
        with torch.no_grad():
            live.copy_(like(saved, live))


def set_gradient(parameter: Tensor, saved: Tensor | None) -> None:
    if saved is None:
        parameter.grad = None
    elif parameter.grad is not None:  # It may be a view of a buffer, as under DDP.
        overwrite(parameter.grad, saved)
    elif saved.shape == local(parameter).shape:
        parameter.grad = like(shard_like(saved, parameter), parameter).to(parameter.device)


def _local_boxes(tensor: Tensor) -> list[tuple[Start, list[int]]]:
    """Give the start and the size of the shard on each of this host's devices."""
    boxes = []
    for _, slices in _xla()._get_local_shard_replica_and_indices([tensor])[0]:
        start = tuple(part.start for part in slices)
        boxes.append((start, [part.stop - part.start for part in slices]))
    return boxes


def _devices(parts: re.Match[str]) -> list[int]:
    """Give the devices of a sharding, which it either lists or describes as a transposed grid."""
    if parts["devices"]:
        return list(_numbers(parts["devices"]))
    grid = torch.arange(math.prod(_numbers(parts["grid"]))).reshape(_numbers(parts["grid"]))
    if parts["axes"]:
        grid = grid.permute(_numbers(parts["axes"]))
    return grid.flatten().tolist()


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def _xla() -> Any:
    return sys.modules["torch_xla"]._XLAC
