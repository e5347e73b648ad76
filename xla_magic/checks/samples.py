"""Small, cheap samples of weights and other values, to compare them."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from xla_magic.state.edits import kinds
from xla_magic.watching import asking_device
from xla_magic.worker.inspection import containers

SAMPLE_BYTES = 1 << 20
_MOST_READ = 64 << 20
_MOST_LEAVES = 2000
_MOST_KEYS = 100_000
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def weights(value: Any) -> dict[str, Any]:
    """The tensors of a model or of its state_dict that all ranks should agree on."""
    import torch

    if issubclass(type(value), torch.nn.Module):
        named = dict(torch.nn.Module.named_parameters(value))
        return {name: weight for name, weight in named.items() if weight.requires_grad} or named
    state = {key: part for key, part in containers.entries(value, _MOST_KEYS) if type(key) is str}
    if not any(key.endswith("weight") for key in state):
        return {}
    tensors = {key: part for key, part in state.items() if issubclass(type(part), torch.Tensor)}
    return {key: weight for key, weight in tensors.items() if not key.endswith(_STATISTICS)}


def smallest(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Give CPU copies of the smallest few. Slicing a large one would cost a compilation."""
    sample, size = dict[str, Any](), 0
    readable = [name for name in weights if _has_data(weights[name])]
    for name in sorted(readable, key=lambda name: weights[name].numel()):
        size += weights[name].nbytes
        if sample and size > SAMPLE_BYTES:
            break
        sample[name] = _on_host(weights[name]).clone()
    return sample


def _has_data(tensor: Any) -> bool:
    """FSDP frees the memory of a parameter that it is not using."""
    if not containers.is_tensor(tensor):
        return False
    return tensor.device.type not in ("cpu", "cuda") or tensor.untyped_storage().size() > 0


def _on_host(tensor: Any) -> Any:
    """It goes past our patch of `Tensor.cpu`, so that it does not count as the cell's own read."""
    import torch

    with asking_device:
        return torch._C.TensorBase.cpu(tensor.detach())


def digest(values: Iterable[Any]) -> str:
    import torch

    found = hashlib.blake2b(digest_size=16)
    for value in values:
        if torch.is_tensor(value):
            found.update(repr(value.shape).encode())
            value = (
                _on_host(value)
                if value.is_cpu or value.nbytes < _MOST_READ
                else value.new_empty(0, device="cpu")
            )
            start = value.reshape(-1)[:SAMPLE_BYTES].contiguous()
            value = ctypes.string_at(start.data_ptr(), start.nbytes) if start.numel() else b""
        elif hasattr(value, "flat"):
            part = value.flat[:SAMPLE_BYTES]
            value = (
                (value.shape, part[:_MOST_LEAVES].tolist())
                if part.dtype.hasobject
                else part.tobytes()
            )
        found.update(value if isinstance(value, bytes) else repr(value).encode())
    return found.hexdigest()


def leaves(value: Any, depth: int = 4) -> list[Any]:
    """The first numbers, texts, tensors and arrays within plain containers and frames."""
    kind = type(value)
    if kinds.is_a(kind, "pandas", "DataFrame") or kinds.is_a(kind, "pandas", "Series"):
        return [value.index.to_numpy(), value.head(_MOST_LEAVES).to_numpy()] if len(value) else []
    if kind in (str, int, float, bool):
        return [value]
    if containers.is_tensor(value) or containers.is_array(value):
        return [] if 0 in value.shape else [value]
    found: list[Any] = []
    for key, part in containers.entries(value, _MOST_LEAVES) if depth else []:
        if issubclass(kind, Mapping) and type(key) in (str, int):
            found.append(key)
        found += leaves(part, depth - 1)
        if len(found) > _MOST_LEAVES:
            break
    return found


def has_weights(value: Any, depth: int = 2) -> bool:
    if weights(value):
        return True
    members = containers.entries(value, 20) if depth and issubclass(type(value), dict) else []
    return any(has_weights(part, depth - 1) for _, part in members)
