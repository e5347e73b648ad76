"""What a rank notes of its first steps, and how the plain process gets the ranks' batches from it.

A batch comes from a DataLoader, or is a *slice* that the user's code cuts from a tensor. If two
ranks get eight rows each at `x = shard[:8]`, the plain process gets all sixteen at that line.
What is the same on every rank is given once. Random numbers are joined in the same way.
"""

import collections
import copy
import operator
import pickle
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xla_magic.worker.inspection import containers


@dataclass
class StepRecord:
    """One step of one optimizer. The tensors have an entry for each parameter that it trains."""

    number: int
    names: list[str]
    settings: list[dict[str, Any]]
    """The numbers of each parameter group."""
    rates: list[float]
    scheduler_steps: int
    host_generators: dict[str, bytes]
    """The states of Python's and NumPy's generators."""
    inputs: float
    """The sum of squares of what the first layer was given since the step before."""
    weight_samples: list[Tensor]
    gradient_samples: list[Tensor]
    gradients: list[Any]
    """Only rank 0 keeps these whole, and the weights after the step."""
    updated: list[Tensor] = field(default_factory=list)


@dataclass
class PassRecord:
    """One loop over a DataLoader. The lengths are 0 for a stream that has none."""

    data_set_length: int
    length: int
    batches: list[bytes] = field(default_factory=list)


@dataclass
class RankRecord:
    """The plain process notes its own steps in this form too."""

    is_xla: bool
    generators: dict[str, Any] = field(default_factory=dict)
    steps: list[StepRecord] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    outputs: dict[object, list[Any]] = field(default_factory=dict)
    """For each instruction that slices or draws random numbers, what it gave each time."""
    input_shapes: set[tuple[int, ...]] = field(default_factory=set)
    batch_sizes: set[int] = field(default_factory=set)
    divisors: set[float] = field(default_factory=set)
    """The plain numbers that a loss was divided by."""
    is_repeated: dict[str, bool] = field(default_factory=dict)
    """For each line that draws, whether the plain process has always got the ranks' numbers."""
    clipped_norms: list[Tensor] = field(default_factory=list)
    noise: dict[str, Tensor] = field(default_factory=dict)
    """The first random numbers that each line drew while training."""
    dropout: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, tuple[Tensor, Tensor, int]] = field(default_factory=dict)
    """The means, variances and rows of the first batch of each line's BatchNorm."""
    sync_batch_norm: str = ""
    """Where a SyncBatchNorm ran that does not sync."""
    has_prepared_plateau: bool = False
    epsilon: float = 2.0**-23
    """The rounding error of the coarsest dtype in use."""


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

    def next_slice(self, key: object, source: Tensor, parts: list[Tensor]) -> Any:
        """Give what the ranks got where the plain process got these parts of `source`."""
        cuts = self._next_outputs(key)
        if not all(cuts):
            return parts
        values, indices, sizes = zip(*cuts, strict=True)
        is_one_row = parts[0].ndim < source.ndim and _are_same(indices)
        if is_one_row or any(theirs[0].shape[1:] != parts[0].shape[1:] for theirs in values):
            return parts
        is_shared = _are_same(values) and _are_same(indices) and sizes[0] == len(source)
        joined = values[0] if is_shared else list(map(torch.cat, zip(*values, strict=False)))
        self.has_longer_epochs |= len(joined[0]) > len(parts[0])
        return joined

    def repeat_draw(self, key: object, drawn: Tensor) -> bool:
        """Put the ranks' random numbers in place of the plain process's own, if they fit."""
        values = self._next_outputs(key)
        if any(value is None for value in values):
            return False
        if drawn.shape == values[0].shape and _are_same(values):
            drawn.copy_(values[0])
            return True
        rows = sum(len(value) for value in values if value.ndim)
        fits = all((rows, *value.shape[1:]) == drawn.shape for value in values)
        if fits:
            drawn.copy_(torch.cat(values))
        return fits

    def _next_outputs(self, key: object) -> list[Any]:
        """Give what each rank got from this instruction's next turn, or None if it had none."""
        number = self._count(key)
        by_rank = [record.outputs.get(key, []) for record in self._records]
        return [outputs[number] if number < len(outputs) else None for outputs in by_rank]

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
