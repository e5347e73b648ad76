"""Small, cheap samples of weights and other values, to compare them."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from xla_magic.diagnostics import suppress

SAMPLE_BYTES = 1 << 20
_MOST_READ = 64 << 20
_MOST_LEAVES = 2000
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def weights(value: Any) -> dict[str, Any]:
    """The tensors of a model or of its state_dict that all ranks should agree on."""
    import torch

    if isinstance(value, torch.nn.Module):
        named = dict(value.named_parameters())
        return {name: weight for name, weight in named.items() if weight.requires_grad} or named
    if isinstance(value, Mapping) and any(str(key).endswith("weight") for key in value):
        tensors = {str(key): weight for key, weight in value.items() if torch.is_tensor(weight)}
        return {key: weight for key, weight in tensors.items() if not key.endswith(_STATISTICS)}
    return {}


def smallest(weights: Mapping[str, Any]) -> dict[str, Any]:
    """CPU copies of the smallest few. Slicing a large one would cost a compilation."""
    sample, size = dict[str, Any](), 0
    with suppress(RuntimeError, ValueError):  # Lazy, meta or freed parameters.
        for name in sorted(weights, key=lambda name: weights[name].numel()):
            size += weights[name].nbytes
            if sample and size > SAMPLE_BYTES:
                break
            sample[name] = weights[name].detach().cpu().clone()
    return sample


def digest(values: Iterable[Any]) -> str:
    import torch

    found = hashlib.blake2b(digest_size=16)
    for value in values:
        if torch.is_tensor(value):
            found.update(repr(value.shape).encode())
            value = (
                value.detach().cpu()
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
    import torch

    if hasattr(value, "to_numpy") and type(value).__module__.startswith("pandas"):
        return [value.index.to_numpy(), value.head(_MOST_LEAVES).to_numpy()] if len(value) else []
    if (
        isinstance(value, str | int | float)
        or torch.is_tensor(value)
        or type(value).__module__ == "numpy"
    ):
        is_dense = getattr(value, "layout", torch.strided) is torch.strided
        return [value] if is_dense and 0 not in getattr(value, "shape", ()) else []
    if not depth or not isinstance(value, Mapping | list | tuple):
        return []
    found: list[Any] = []
    for part in itertools.islice(
        value.items() if isinstance(value, Mapping) else value, _MOST_LEAVES
    ):
        found += leaves(part, depth - 1)
        if len(found) > _MOST_LEAVES:
            break
    return found


def has_weights(value: Any, depth: int = 2) -> bool:
    parts = itertools.islice(value.values(), 20) if depth and isinstance(value, dict) else ()
    return bool(weights(value)) or any(has_weights(part, depth - 1) for part in parts)
