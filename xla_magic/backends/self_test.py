"""What the ranks compute for `%xla_doctor --check`. Each function checks its own result."""

import os
import time
from pathlib import Path
from typing import Any

STEPS = 6
_BATCH = 1024
_RATE = 0.1
_MOMENTUM = 0.5
_TOLERANCE = 0.03
"""A TPU multiplies matrices in bfloat16."""
_MEET_SECONDS = 60


def compute(rank: int) -> None:
    import torch

    cell: Any = __import__("__main__")
    ones = torch.ones(8, 8, device=cell.device)
    total = float(_sum_over_ranks(ones[0, 0] * (rank + 1)))
    product = float((ones @ ones)[0, 0])
    if (total, product) != (sum(range(cell.world_size + 1)), 8):
        raise ArithmeticError(f"The all-reduce gave {total}, and the matrix product {product}.")


def meet_other_job(rank: int, folder: str) -> None:
    """Compute, and keep the devices until the other item of --each has computed too."""
    compute(rank)
    job = __import__("__main__").job
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, str(job)).touch()
    deadline = time.monotonic() + _MEET_SECONDS
    while len(os.listdir(folder)) < 2:
        if time.monotonic() > deadline:
            raise TimeoutError("The other job did not run meanwhile.")
        time.sleep(0.05)


def die(rank: int, signal_number: int) -> None:
    compute(rank)
    os.kill(os.getpid(), signal_number)


def train(rank: int, folder: str, last_step: int, is_alone: bool) -> int:
    """Fit a line, compare it with plain arithmetic on the host, and give the number of steps.

    `folder` is for a checkpoint. `is_alone` makes it a loop for one device, for --data-parallel.
    """
    import torch
    from torch.utils.data import DataLoader

    cell: Any = __import__("__main__")
    ranks = 1 if is_alone else cell.world_size
    points: Any = torch.randn(STEPS * _BATCH, 4, generator=torch.Generator().manual_seed(0))
    rows = _BATCH // ranks
    used = points[: STEPS * rows * ranks]
    batches: Any = DataLoader(points, rows, sampler=range(rank % ranks, len(used), ranks))
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.to(cell.device)
    optimizer = torch.optim.SGD(model.parameters(), _RATE, _MOMENTUM)
    if folder:
        checkpoint = __import__("xla_magic").Checkpoint(folder, 1, model=model, optimizer=optimizer)
        batches = checkpoint.loop(batches)
    steps = 0
    for batch in batches:
        if steps == last_step:
            raise InterruptedError("This failure is planned.")
        inputs = batch.to(cell.device)
        optimizer.zero_grad()
        (model(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
        if ranks > 1:
            model.weight.grad = _sum_over_ranks(model.weight.grad) / ranks
        optimizer.step()
        if cell.device.type == "xla" and not is_alone:
            __import__("torch_xla").sync()
        steps += 1
    distance = float((model.weight.detach().cpu()[0] - _expected_weight(used)).abs().max())
    if not distance < _TOLERANCE:
        raise ArithmeticError(f"The trained weights are off by {distance:.2g}.")
    return steps


def _expected_weight(points: Any) -> Any:
    weight = velocity = points.new_zeros(4)
    for batch in points.chunk(STEPS):
        gradient = 2 * (batch @ weight - batch.sum(1)) @ batch / len(batch)
        velocity = _MOMENTUM * velocity + gradient
        weight = weight - _RATE * velocity
    return weight


def _sum_over_ranks(tensor: Any) -> Any:
    import torch

    if tensor.device.type == "xla":
        import torch_xla.core.xla_model as xm

        return xm.all_reduce(xm.REDUCE_SUM, tensor)
    torch.distributed.all_reduce(tensor)
    return tensor
