"""Which libraries a fork server may import ahead of the ranks."""

from __future__ import annotations

from collections.abc import Iterable

_SAFE_TO_FORK_AFTER = (
    "IPython",
    "PIL",
    "accelerate",
    "datasets",
    "einops",
    "lightning",
    "lightning_fabric",
    "matplotlib",
    "numpy",
    "pandas",
    "pytorch_lightning",
    "scipy",
    "sklearn",
    "timm",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch_xla.amp",
    "torch_xla.distributed.fsdp",
    "torch_xla.distributed.zero_redundancy_optimizer",
    "torchmetrics",
    "torchvision",
    "tqdm",
    "transformers",
)
"""Heavy libraries whose import opens no device and leaves no thread that they need."""


def preloadable(modules: Iterable[str]) -> list[str]:
    return sorted(
        name
        for name in set(modules)
        if any(name == safe or name.startswith(f"{safe}.") for safe in _SAFE_TO_FORK_AFTER)
    )
