"""Takes small, cheap samples of weights and other values, to compare them.

Samples that differ prove that the values do. A difference outside the samples goes unseen.
"""

import ctypes
import hashlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from xla_magic.state.edits import kinds
from xla_magic.watching import move
from xla_magic.worker.context import RankContext
from xla_magic.worker.inspection import containers

_SAMPLE_BYTES = 1 << 20
_MOST_READ = 64 << 20
_MOST_LEAVES = 2000
_MOST_KEYS = 100_000
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def are_compared(rank: RankContext) -> bool:
    """Say whether the cell runs on several ranks that each have values of their own."""
    return len(rank.active) > 1 and not (rank.plan.spmd or rank.job.data_parallel)


def weights(value: Any) -> dict[str, Any]:
    """Give the tensors of a model or of its state_dict that all ranks should agree on."""
    torch = sys.modules["torch"]
    if kinds.is_model(value):
        named = dict(torch.nn.Module.named_parameters(value))
        return {name: weight for name, weight in named.items() if weight.requires_grad} or named
    entries = containers.entries(value, _MOST_KEYS) if issubclass(type(value), Mapping) else []
    state = {key: part for key, part in entries if type(key) is str}
    if not any(key.endswith("weight") for key in state):
        return {}
    tensors = {key: part for key, part in state.items() if issubclass(type(part), torch.Tensor)}
    return {key: weight for key, weight in tensors.items() if not key.endswith(_STATISTICS)}


def hold_weights(values: Iterable[Any]) -> bool:
    return any(weights(part) for _, part in containers.walk(list(values), most=20, depth=3))


def smallest(weights: Mapping[Any, Any]) -> dict[Any, Any]:
    """Give CPU copies of the smallest few. Slicing a large one would cost a compilation."""
    sample: dict[Any, Any] = {}
    size = 0
    readable = [name for name in weights if _has_data(weights[name])]
    for name in sorted(readable, key=lambda name: weights[name].numel()):
        size += weights[name].nbytes
        if sample and size > _SAMPLE_BYTES:
            break
        sample[name] = move(weights[name].detach(), "cpu").clone()
    return sample


def _has_data(tensor: Any) -> bool:
    """FSDP frees the memory of a parameter that it is not using."""
    if not containers.is_tensor(tensor):
        return False
    return tensor.device.type not in ("cpu", "cuda") or tensor.untyped_storage().size() > 0


def digest(values: Iterable[Any]) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for value in values:
        if containers.is_tensor(value):
            hasher.update(repr(value.shape).encode() + _first_bytes(value))
        elif not hasattr(value, "flat"):
            hasher.update(repr(value).encode())
        elif value.dtype.hasobject:
            hasher.update(repr((value.shape, value.flat[:_MOST_LEAVES].tolist())).encode())
        else:
            hasher.update(value.flat[:_SAMPLE_BYTES].tobytes())
    return hasher.hexdigest()


def _first_bytes(tensor: Any) -> bytes:
    if not tensor.numel() or (not tensor.is_cpu and tensor.nbytes >= _MOST_READ):
        return b""
    start = move(tensor.detach(), "cpu").reshape(-1)[:_SAMPLE_BYTES].contiguous()
    return ctypes.string_at(start.data_ptr(), start.nbytes)


def leaves(value: Any, depth: int = 4) -> list[Any]:
    """Give the first numbers, texts, tensors and arrays within plain containers and frames."""
    kind = type(value)
    if containers.is_table(value):
        return [value.index.to_numpy(), value.head(_MOST_LEAVES).to_numpy()] if len(value) else []
    if kind in (str, bytes, int, float, bool):
        return [value]
    if containers.is_data(value):
        return [] if 0 in value.shape else [value]
    if not depth:
        return []
    collected: list[Any] = []
    for key, part in containers.entries(value, _MOST_LEAVES):
        if issubclass(kind, Mapping) and type(key) in (str, int):
            collected.append(key)
        collected += leaves(part, depth - 1)
        if len(collected) > _MOST_LEAVES:
            break
    return collected


def is_shard(weight: object) -> bool:
    """Say whether FSDP has left only this rank's part of the weight here."""
    marks = vars(weight).keys() & {"_is_shard", "_is_sharded", "_fsdp_flattened"}
    return bool(marks) or type(weight).__name__ in ("DTensor", "FlatParameter")
