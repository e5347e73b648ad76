"""What a rank notes of its first steps. The plain process notes its own in the same form."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Instruction = tuple[str, int, int]
"""A function's name, a line, and an offset in its code. The file's name differs between runs."""


@dataclass
class StepRecord:
    """One step of one optimizer. The tensors have an entry for each parameter that it trains."""

    number: int
    names: list[str]
    settings: list[dict[str, Any]]
    """The numbers of each parameter group, such as its rate."""
    inputs: float
    """The sum of squares of what the first layer was given since the step before."""
    weight_samples: list[Tensor]
    gradient_samples: list[Tensor]
    gradients: list[Any]
    """Only rank 0 keeps these whole, and the weights after the step."""
    updated: list[Tensor] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [group["lr"] for group in self.settings]


@dataclass
class PassRecord:
    """One loop over a DataLoader. The lengths are 0 for a stream that has none."""

    data_set_length: int
    length: int
    batches: list[bytes] = field(default_factory=list)


@dataclass
class RankRecord:
    is_xla: bool
    generators: dict[str, Any] = field(default_factory=dict)
    steps: list[StepRecord] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    slices: dict[Instruction, list[Any]] = field(default_factory=dict)
    input_shapes: set[tuple[int, ...]] = field(default_factory=set)
    batch_sizes: set[int] = field(default_factory=set)
    divisors: set[float] = field(default_factory=set)
    """The plain numbers that a loss was divided by."""
    draws: dict[object, list[Tensor]] = field(default_factory=dict)
    """The random numbers that each instruction drew."""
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
