"""Notices a request for bfloat16 that came too late to have any effect."""

from __future__ import annotations

import os

import torch
import torch_xla

from xla_magic.protocol.mistakes import Mistake
from xla_magic.protocol.services import CurrentRank

_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


class PrecisionCheck:
    """torch_xla reads these variables once, at its first tensor. Accelerate sets them later."""

    def __init__(self, services: CurrentRank) -> None:
        self._services = services
        self._checked = self._wanted()

    def check(self) -> None:
        if (wanted := self._wanted()) == self._checked:
            return
        self._checked = wanted
        probe = [torch.zeros(2, dtype=torch.float32).to(torch_xla.device())] if wanted else []
        if probe and "bf16" not in torch_xla._XLAC._get_xla_tensors_text(probe):
            self._checked = ""  # So that each later cell is told too.
            self._services().warn(
                f"This computes in float32, although bfloat16 was asked for. torch_xla read "
                f"{wanted} when these ranks got their first XLA tensor, and it was set later, as "
                f"by Accelerator(mixed_precision='bf16'). Add --env {wanted}=1, on fresh "
                "ranks.",
                Mistake.PRECISION,
            )

    @staticmethod
    def _wanted() -> str:
        on = (name for name in _VARIABLES if os.environ.get(name, "0").lower() in ("1", "true"))
        return next(on, "")
