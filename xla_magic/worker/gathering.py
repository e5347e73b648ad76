"""xla_magic.gather: joins the ranks' shares of per-sample values.

To order the values, it must know which indices each rank read. Asking the sampler again may give
others, so a rank records the indices of each pass over a DataLoader.
"""

import array
import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xla_magic.checks import samples
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.worker import context
from xla_magic.worker.coordination.peers import Peers
from xla_magic.worker.mapping import by_column, on_cpu

_Pass = list[Sequence[int]]
"""The indices of each batch."""
_passes: weakref.WeakKeyDictionary[Any, list[_Pass]] = weakref.WeakKeyDictionary()
"""By loader: the latest pass, and the longest before it, since the latest may be just a peek."""
_predicted: dict[int, _Pass] = {}
"""Lightning predicts with a copy of the user's loader, so its pass goes by the data set's id."""


def install(patcher: Patcher) -> None:
    def begin_pass(original: Original, self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(self, loader, *args, **kwargs)
        if type(self).__module__ == "torch.utils.data.dataloader" and _has_indices(loader):
            self._sampler_iter = record(loader, self._sampler_iter)

    patcher.wrap(catalog.RECORDED_PASSES, begin_pass)


def record(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Pass on the indices that a loader's sampler gives, and remember them."""
    recorded: _Pass = []
    _passes[loader] = [recorded, _longest_pass(loader)]
    is_batched = loader.batch_sampler is not None
    _predicted.pop(id(loader.dataset), None)
    if type(loader.batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        _predicted[id(loader.dataset)] = recorded

    def note(batch: Any) -> Any:
        members = batch if is_batched else [batch]
        if hasattr(members, "__len__"):  # Else looking would use it up.
            with contextlib.suppress(TypeError, OverflowError):  # An index may be anything.
                recorded.append(array.array("q", members))
        return batch

    return map(note, batches)


def indices_so_far(loader: Any) -> list[int]:
    """Give the first indices of the latest pass over this loader."""
    latest = _passes.get(loader, [[]])[0]
    return list(itertools.islice(itertools.chain.from_iterable(latest), 64))


def gather(values: Any, loader: Any) -> Any:
    """Give every rank all ranks' values, in the data set's order and without the sampler's padding.

    Call it on every rank, after a whole pass over `loader`.

    Args:
        values: One for each sample that this rank read, in that order: a tensor, an array, a list,
            or a list of batches, as Lightning's `predict` gives. Or a dict or tuple of these.
        loader: The DataLoader, bare or within MpDeviceLoader or tqdm.

    Returns:
        The same kind of value, on the CPU. A list of batches becomes one, and batches of unequal
        width become a list with a row for each sample.
    """
    if rank := context.find():
        rank.runtime.flush(is_users=True)
    loader = _unwrapped(loader)
    batches = _predicted.get(id(loader.dataset)) or _longest_pass(loader) or _ask_sampler(loader)
    indices = list(itertools.chain.from_iterable(batches))
    subset = [int(index) for index in getattr(loader.dataset, "__dict__", {}).get("indices", ())]
    share = indices, subset, len(loader.dataset), _by_sample(values, list(map(len, batches)))
    shares = Peers("xla_magic.gather").exchange(share).values()
    reads, subsets, lengths, parts = map(list, zip(*shares, strict=True))
    wanted = set(range(max(lengths)))
    if any(other != subset for other in subsets):  # Each rank has a Subset of its own.
        reads = [[within[n] for n in read] for read, within in zip(reads, subsets, strict=True)]
        wanted = set().union(*subsets)
    rows: dict[int, int] = {}
    for row, index in enumerate(itertools.chain.from_iterable(reads)):
        rows.setdefault(index, row)
    if len(rows) < len(wanted):
        raise ValueError(
            f"gather() got {len(rows):,} of the data set's {len(wanted):,} samples. Give the "
            "loader and its sampler drop_last=False, and a DistributedSampler this run's "
            "world_size and rank. For a part of the data, give the loader a Subset."
        )
    have_same_indices = len(rows) > 1 and all(set(read) == rows.keys() for read in reads)
    if have_same_indices and not _are_alike(parts, reads):
        raise ValueError(
            "gather() cannot tell the ranks' samples apart, since their loaders have the same "
            "indices. Give the DataLoader sampler=DistributedSampler(data, world_size, rank)."
        )
    return _taken(parts, [rows[index] for index in sorted(rows)])


def _are_alike(parts: list[Any], reads: list[list[int]]) -> bool:
    digests = set()
    for part, read in zip(parts, reads, strict=True):
        in_order = _taken([part], sorted(range(len(read)), key=read.__getitem__))
        digests.add(samples.digest(samples.leaves(in_order)))
    return len(digests) == 1


def _has_indices(loader: Any) -> bool:
    from torch.utils.data import DataLoader, IterableDataset

    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _unwrapped(loader: Any) -> Any:
    for name in ("iterable", "_loader", "_cpu_loader"):
        if name in getattr(loader, "__dict__", {}):
            return _unwrapped(vars(loader)[name])
    if not _has_indices(loader):
        raise TypeError(
            "gather() needs the DataLoader of a data set with indices, to know their order. "
            "For other values, use --gather."
        )
    return loader


def _longest_pass(loader: Any) -> _Pass:
    return max(_passes.get(loader, []), key=lambda batches: sum(map(len, batches)), default=[])


def _ask_sampler(loader: Any) -> _Pass:
    """Give the batches where no pass was recorded, as in an ordinary cell."""
    from torch.utils import data

    def batches() -> _Pass:
        if loader.batch_sampler is None:
            return [[int(index)] for index in loader.sampler]
        return [[int(index) for index in batch] for batch in loader.batch_sampler]

    batch_sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    sampler = getattr(batch_sampler, "sampler", loader.sampler)
    shuffling = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
    order = [] if isinstance(sampler, shuffling) else batches()
    if isinstance(sampler, shuffling) or order != batches():
        raise ValueError(
            "gather() has seen no pass over this loader, which shuffles at random. Use "
            "sampler=DistributedSampler(data, world_size, rank), or shuffle=False."
        )
    return order


def _by_sample(values: Any, sizes: list[int]) -> Any:
    """Give the values on the CPU, with a row for each sample."""
    if isinstance(values, list) and values and _have_columns(values, sizes):
        tables = [tuple(batch) if isinstance(batch, list) else batch for batch in values]
        values = by_column(lambda *batches: _joined(on_cpu(list(batches))), *tables)
    if isinstance(values, Mapping | tuple):
        return by_column(lambda column: _by_sample(column, sizes), values)
    if isinstance(values, list):
        values = on_cpu(values)
        is_batched = [len(part) if getattr(part, "ndim", 0) else None for part in values] == sizes
        are_lists = len(values) != sum(sizes) and all(type(part) is list for part in values)
        if values and (is_batched or are_lists):
            values = _joined(values)
    if _length(values) != sum(sizes):
        count = "one" if _length(values) is None else f"{len(values):,}"
        raise ValueError(
            f"gather() got {count} value(s) for the {sum(sizes):,} samples that the loader gives "
            "this rank. Keep one for each sample of one whole pass."
        )
    return on_cpu(values)


def _have_columns(batches: list[Any], sizes: list[int]) -> bool:
    """Say whether these are batches that each hold several things for their samples."""
    if len(batches) != len(sizes):
        return False
    for batch, size in zip(batches, sizes, strict=True):
        columns = list(batch.values()) if isinstance(batch, Mapping) else batch
        # A list of the batch's own length has an entry for each sample.
        if not isinstance(columns, list | tuple) or (type(batch) is list and len(batch) == size):
            return False
        if any(_length(column) != size for column in columns):
            return False
    return True


def _length(rows: Any) -> int | None:
    return len(rows) if isinstance(rows, list) or getattr(rows, "ndim", 0) > 0 else None


def _joined(parts: list[Any]) -> Any:
    if any(isinstance(part, list) or part.shape[1:] != parts[0].shape[1:] for part in parts):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(parts[0], sys.modules["torch"].Tensor):
        return sys.modules["torch"].cat(parts)
    return sys.modules["numpy"].concatenate(parts)


def _taken(parts: list[Any], rows: list[int]) -> Any:
    """Join the ranks' parts, of which some may have no samples, and give these rows."""

    def take(*columns: Any) -> Any:
        whole = _joined(list(filter(len, columns)) or list(columns))
        return [whole[row] for row in rows] if isinstance(whole, list) else whole[rows]

    return by_column(take, *(list(filter(len, parts)) or parts))
