"""Lightning expects to launch the ranks itself. Here it finds them running."""

from __future__ import annotations

from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank, OutsideRank


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    def warn_of_one_device(original: Original, *args: Any, **kwargs: Any) -> None:
        if len(services().active) > 1:
            services().warn(
                "Lightning was given devices=1, so every rank trains alone on all the data. "
                "Use devices='auto' to train together."
            )
        original(*args, **kwargs)

    patcher.apply(catalog.LIGHTNING_DEVICES, lambda editor: _count_ranks(editor, services))
    patcher.apply(catalog.LIGHTNING_LAUNCHER, lambda editor: _launched(editor, "XLAStrategy"))
    patcher.apply(
        catalog.LIGHTNING_FSDP_LAUNCHER, lambda editor: _launched(editor, "XLAFSDPStrategy")
    )
    patcher.wrap(catalog.LIGHTNING_ONE_DEVICE, warn_of_one_device)


def set_rank(patcher: Patcher, rank: int) -> None:
    """Lightning reads its rank as it is imported, which may have been in the fork server."""
    patcher.replace(catalog.LIGHTNING_RANK_ZERO, rank)


def _count_ranks(editor: Editor, services: CurrentRank) -> None:
    def on_this_host() -> int:
        try:
            plan = services().plan
        except OutsideRank:
            return 0
        return plan.siblings * plan.threads

    def parse(original: Original, devices: Any) -> Any:
        if devices == services().plan.world_size:  # On a pod, Lightning counts one host.
            return on_this_host()
        if isinstance(devices, int) and devices not in (1, on_this_host()):
            raise ValueError(
                f"Lightning was given devices={devices}, but the cell runs on {on_this_host()} "
                f"ranks. Use devices='auto', or %%xla_spawn --nprocs {devices}."
            )
        return original(devices)

    editor.replace("XLAAccelerator.auto_device_count", staticmethod(on_this_host))
    editor.replace("XLAAccelerator.is_available", staticmethod(lambda: on_this_host() > 0))
    editor.wrap("_parse_tpu_devices", parse)


def _launched(editor: Editor, strategy: str) -> None:
    """With no launcher, Lightning calls straight through. Its ranks stay true after teardown."""
    editor.replace(f"{strategy}._configure_launcher", lambda self: None)
    editor.replace(f"{strategy}._launched", property(lambda self: True, lambda self, value: None))
