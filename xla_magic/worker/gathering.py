"""xla_magic.gather: joins the ranks' shares of per-sample values."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

from xla_magic.checks import samples
from xla_magic.worker import context
from xla_magic.worker.coordination import peers


def gather(values: Any, loader: Any) -> Any:
    """Give every rank all ranks' values, in the data set's order and without the sampler's padding.

    Call it on every rank, after a whole pass over `loader`.

    Args:
        values: One for each sample that this rank read, in that order: a tensor, an array, a list,
            or a list of batches. Or a dict or tuple of these.
        loader: The DataLoader, bare or within MpDeviceLoader or tqdm.

    Returns:
        The same kind of value, on the CPU. A list of batches becomes one tensor or array.
    """
    rank = context.find()
    if rank:
        rank.runtime.flush(is_users=True)
    loader = _unwrapped(loader)
    batches = _batches(loader)
    indices = [int(index) for batch in batches for index in batch]
    own = _by_sample(values, [len(batch) for batch in batches])
    subset = [int(n) for n in getattr(loader.dataset, "indices", ())]
    every = peers.find("xla_magic.gather").exchange((indices, subset, own)).values()
    # With a Subset of its own on each rank, an index counts within the whole data set.
    is_split = any(other != subset for _, other, _ in every)
    order = [other[n] if is_split else n for local, other, _ in every for n in local]
    first = dict(zip(order[::-1], range(len(order))[::-1], strict=True))
    drops = loader.drop_last or getattr(_sampler(loader), "drop_last", False)
    if drops and not is_split and len(first) < len(loader.dataset):
        raise ValueError(
            f"gather() got {len(first):,} of the data set's {len(loader.dataset):,} samples. "
            "Give the loader and its sampler drop_last=False."
        )
    parts = [part for *_, part in every]
    if len(parts) > 1 and len(first) == len(set(indices)) and len(loader.dataset) > 1:
        if len({samples.digest(samples.leaves(part)) for part in parts}) == 1:
            return _taken(parts, [first[index] for index in sorted(first)])
        raise ValueError(
            "gather() cannot tell the ranks' samples apart, since their loaders have the same "
            "indices. Give the DataLoader sampler=DistributedSampler(data, world_size, rank)."
        )
    return _taken(parts, [first[index] for index in sorted(first)])


def _unwrapped(loader: Any) -> Any:
    from torch.utils.data import DataLoader, IterableDataset

    inner = loader
    while (
        wrapped := vars(inner).keys() & {"_loader", "_cpu_loader", "iterable"}
        if hasattr(inner, "__dict__")
        else None
    ):
        inner = vars(inner)[min(wrapped)]
    if not isinstance(inner, DataLoader) or isinstance(inner.dataset, IterableDataset):
        raise TypeError(
            "gather() needs the DataLoader of a data set with indices, to know their order. "
            "For other values, use --gather."
        )
    return inner


def _sampler(loader: Any) -> Any:
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    return getattr(batches, "sampler", loader.sampler)


def _batches(loader: Any) -> list[list[Any]]:
    from torch.utils import data

    shuffling = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
    if isinstance(_sampler(loader), shuffling):
        raise ValueError(
            "gather() cannot know the order of a loader that shuffles at random. Use "
            "sampler=DistributedSampler(data, world_size, rank), or shuffle=False."
        )
    if loader.batch_sampler is None:
        return [[index] for index in loader.sampler]
    return [list(batch) for batch in loader.batch_sampler]


def _by_sample(values: Any, sizes: list[int]) -> Any:
    """On the CPU, with a row for each sample."""
    if isinstance(values, Mapping):
        return {key: _by_sample(part, sizes) for key, part in values.items()}
    if isinstance(values, tuple):
        return tuple(_by_sample(part, sizes) for part in values)
    if isinstance(values, list):
        values = [_on_cpu(part) for part in values]
        is_batched = [len(part) if getattr(part, "ndim", 0) else None for part in values] == sizes
        are_lists = len(values) != sum(sizes) and all(type(part) is list for part in values)
        values = _joined(values) if values and (is_batched or are_lists) else values
    if not getattr(values, "ndim", isinstance(values, list)) or len(values) != sum(sizes):
        count = f"{len(values):,}" if getattr(values, "ndim", isinstance(values, list)) else "one"
        raise ValueError(
            f"gather() got {count} value(s) for the {sum(sizes):,} samples that the loader gives "
            "this rank. Keep one for each sample of one whole pass."
        )
    return _on_cpu(values)


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "detach") else value


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(parts[0], sys.modules["torch"].Tensor):
        return sys.modules["torch"].cat(parts)
    return sys.modules["numpy"].concatenate(parts)


def _taken(parts: list[Any], rows: list[int]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _taken([part[key] for part in parts], rows) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_taken(list(same), rows) for same in zip(*parts, strict=True))
    whole = _joined([part for part in parts if len(part)] or parts)
    return [whole[row] for row in rows] if isinstance(whole, list) else whole[rows]
