"""Records each rank's batches, and gives them to the plain process joined.

A batch comes from a DataLoader, or is a *slice* that the user's code cuts from a tensor. If two
ranks get eight rows each at `x = shard[:8]`, the plain process gets all sixteen at that line.
What is the same on every rank is given once. Random numbers are joined in the same way.
"""

import collections
import copy
import itertools
import operator
import pickle
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from xla_magic.diagnostics import suppress
from xla_magic.verify.records import Instruction, PassRecord, RankRecord
from xla_magic.worker.inspection import containers

MOST_BEFORE_A_STEP = 1000
_MOST_PASS_BYTES = 256 << 20
_MOST_ROWS = 2048
"""A larger slice is taken for a shard of the data set, from which batches will be cut."""


def recorded(batches: Iterator[Any], loop: PassRecord, record: RankRecord) -> Iterator[Any]:
    """Give the same batches, and note them. End a cell that seems never to train."""
    size = 0
    for number in itertools.count():
        if number == MOST_BEFORE_A_STEP and not record.steps:
            raise SystemExit
        with torch._C.DisableTorchFunction():  # A data set's slices and draws are in its batches.
            batch = next(batches, loop)
        if batch is loop:
            return
        if size < _MOST_PASS_BYTES:
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                loop.batches.append(pickle.dumps(batch))
                size += len(loop.batches[-1])
        yield batch


def slice_of(source: Tensor, index: Any, parts: list[Tensor]) -> tuple[Any, Any, int] | None:
    """Describe `source[index]` for the record, if it may be a batch: some of the source's rows."""
    rows = index[0] if isinstance(index, tuple) and index else index
    is_mask = "bool" in str(getattr(rows, "dtype", ""))
    is_whole = rows is None or rows is ... or (isinstance(rows, slice) and rows == slice(None))
    if is_mask or is_whole or not parts[0].ndim or sum(map(len, parts)) > _MOST_ROWS:
        return None
    kept_index = rows.clone() if isinstance(rows, Tensor) else repr(rows)
    return [part.clone() for part in parts], kept_index, len(source)


class JoinedBatches:
    def __init__(self, records: list[RankRecord]) -> None:
        self._records = records
        self._counts: collections.Counter[object] = collections.Counter()
        self.has_longer_epochs = False
        """Whether a loop over slices may take more steps here than on the ranks."""

    def passes(self, loader: Any, rank: int) -> list[PassRecord]:
        """Data sets are told apart by their size. A rank may have only its share of one."""
        size = operator.length_hint(loader.dataset)
        share = size / len(self._records)
        loops = self._records[rank].passes
        whole = [loop for loop in loops if loop.data_set_length == size]
        return whole or [loop for loop in loops if abs(loop.data_set_length - share) < 1]

    def next_pass(self, loader: Any) -> Iterator[Any] | None:
        """Give the joined batches of the ranks' next pass over this data set, if they made one."""
        number = self._count(operator.length_hint(loader.dataset))
        by_rank = [self.passes(loader, rank)[number:] for rank in range(len(self._records))]
        if not all(loops and loops[0].batches for loops in by_rank):
            return None
        return map(_joined_batch, zip(*(loops[0].batches for loops in by_rank), strict=False))

    def next_slice(self, key: Instruction, source: Tensor, parts: list[Tensor]) -> Any:
        """Give what the ranks got where the plain process got these parts of `source`."""
        number = self._count(key)
        by_rank = [record.slices.get(key, [])[number:] for record in self._records]
        if not all(cuts and cuts[0] for cuts in by_rank):
            return parts
        values, indices, sizes = zip(*(cuts[0] for cuts in by_rank), strict=True)
        is_one_row = parts[0].ndim < source.ndim and _are_same(indices)
        if is_one_row or any(theirs[0].shape[1:] != parts[0].shape[1:] for theirs in values):
            return parts
        is_shared = _are_same(values) and _are_same(indices) and sizes[0] == len(source)
        joined = values[0] if is_shared else list(map(torch.cat, zip(*values, strict=False)))
        self.has_longer_epochs |= len(joined[0]) > len(parts[0])
        return joined

    def repeat_draw(self, key: object, drawn: Tensor) -> bool:
        """Put the ranks' random numbers in place of the plain process's own, if they fit."""
        number = self._count(key)
        by_rank = [record.draws.get(key, [])[number:] for record in self._records]
        if not all(by_rank):
            return False
        values = [draws[0] for draws in by_rank]
        if drawn.shape == values[0].shape and _are_same(values):
            drawn.copy_(values[0])
            return True
        rows = sum(len(value) for value in values if value.ndim)
        fits = all((rows, *value.shape[1:]) == drawn.shape for value in values)
        if fits:
            drawn.copy_(torch.cat(values))
        return fits

    def _count(self, key: object) -> int:
        self._counts[key] += 1
        return self._counts[key] - 1


def _are_same(values: Any) -> bool:
    contents = {tuple(_content(part) for _, part in containers.walk(value)) for value in values}
    return len(contents) == 1


def _content(part: Any) -> object:
    if isinstance(part, Tensor):
        return part.to_dense().flatten().double().numpy(force=True).tobytes()
    return len(part) if containers.entries(part) else repr(part)


def _joined_batch(pickles: Any) -> Any:
    batches = list(map(pickle.loads, pickles))
    return batches[0] if _are_same(batches) else _join(batches)


def _join(parts: Any, padding: int | None = None) -> Any:
    first = parts[0]
    if isinstance(first, MutableMapping):
        joined = copy.copy(first)
        for key in first:
            if "attention_mask" in first:  # Each rank may pad its texts to its own longest.
                padding = -100 if key == "labels" else 0
            joined[key] = _join([part[key] for part in parts], padding)
        return joined
    if isinstance(first, Tensor) and first.ndim == 2 and padding is not None:
        rows = [row for part in parts for row in part]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
    if isinstance(first, Tensor) and first.ndim:
        return torch.cat(list(parts))
    if isinstance(first, list | tuple) and first and isinstance(first[0], str | int | float):
        return [value for part in parts for value in part]
    if isinstance(first, list | tuple):
        make = getattr(type(first), "_make", type(first))
        return make(map(_join, zip(*parts, strict=False)))
    if _are_same(parts):
        return first
    raise TypeError(f"--verify cannot join batches that hold a {type(first).__name__}.")
