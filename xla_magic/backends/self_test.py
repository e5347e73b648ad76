"""What each rank computes for `%xla_doctor --check`."""

from typing import Any


def exercise(rank: int) -> tuple[int, int, float, float]:
    """Return the rank, the world size, an all-reduce and a matrix product."""
    import torch

    cell: Any = __import__("__main__")
    ones = torch.ones(8, 8, device=cell.device)
    total = ones[0, 0] * (rank + 1)
    if cell.device.type == "xla":
        import torch_xla.core.xla_model as xm

        total = xm.all_reduce(xm.REDUCE_SUM, total)
    else:
        torch.distributed.all_reduce(total)
    return rank, cell.world_size, float(total), float((ones @ ones)[0, 0])
