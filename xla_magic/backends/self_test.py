"""What each rank computes for `%xla_doctor --check`."""

from __future__ import annotations

from typing import Any


def exercise(rank: int) -> tuple[int, int, float, float]:
    """Gives the rank, the world size, an all-reduce and a matrix product."""
    import torch

    given: Any = __import__("__main__")
    ones = torch.ones(8, 8, device=given.device)
    total = ones[0, 0] * (rank + 1)
    if given.device.type == "xla":
        import torch_xla.core.xla_model as xm

        total = xm.all_reduce(xm.REDUCE_SUM, total)
    else:
        torch.distributed.all_reduce(total)
    return rank, given.world_size, float(total), float((ones @ ones)[0, 0])
