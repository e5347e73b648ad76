"""Adapts training frameworks that expect to launch the ranks themselves. None is imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from xla_magic.backends.runtime import RankDevice
from xla_magic.patching import Original, replace, when_imported, wrap
from xla_magic.worker import context

_FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")


def install() -> None:
    for package in _FABRICS:
        when_imported(f"{package}.accelerators.xla", _count_ranks_as_devices)
        when_imported(f"{package}.strategies.xla_fsdp", lambda m: _launched(m.XLAFSDPStrategy))
    for package in (*_FABRICS, *_TRAINERS):
        when_imported(f"{package}.strategies.xla", lambda module: _launched(module.XLAStrategy))
        when_imported(f"{package}.strategies.single_xla", _warn_of_single_device)
    when_imported("transformers.training_args", _unfuse_optimizer)
    when_imported("transformers.modeling_utils", _skip_hub_kernels)
    when_imported("accelerate.data_loader", _follow_the_loop)
    when_imported("accelerate.launchers", _launch_here)


def enter(rank_device: RankDevice) -> None:
    """Lightning reads its rank as it is imported, which may have been in the fork server."""
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = rank_device.rank


def _count_ranks_as_devices(module: Any) -> None:
    def on_this_host() -> int:
        rank = context.find()
        return rank.backend.plan.siblings * rank.backend.plan.threads if rank else 0

    replace(
        module.XLAAccelerator,
        auto_device_count=staticmethod(on_this_host),
        is_available=staticmethod(lambda: on_this_host() > 0),
    )

    @wrap(module, "_parse_tpu_devices")
    def _(original: Original, devices: Any) -> Any:
        if (
            devices == context.current().unpickle_context.world_size
        ):  # On a pod, Lightning counts one host.
            return on_this_host()
        if isinstance(devices, int) and devices not in (1, on_this_host()):
            raise ValueError(
                f"Lightning was given devices={devices}, but the cell runs on {on_this_host()} "
                f"ranks. Use devices='auto', or %%xla_spawn --nprocs {devices}."
            )
        return original(devices)


def _launched(strategy: Any) -> None:
    """With no launcher, Lightning calls straight through. Its ranks stay true after teardown."""
    replace(
        strategy,
        _configure_launcher=lambda self: None,
        _launched=property(lambda self: True, lambda self, value: None),
    )


def _warn_of_single_device(module: Any) -> None:
    @wrap(module.SingleDeviceXLAStrategy, "__init__")
    def _(original: Original, *args: Any, **kwargs: Any) -> None:
        rank = context.current()
        if len(rank.job.active) > 1:
            rank.warn(
                "Lightning was given devices=1, so every rank trains alone on all the data. "
                "Use devices='auto' to train together."
            )
        original(*args, **kwargs)


def _unfuse_optimizer(module: Any) -> None:
    """The default is fused AdamW, which has no XLA kernel. XLA fuses the plain one by itself."""

    @wrap(module.TrainingArguments, "__post_init__")
    def _(original: Original, arguments: Any) -> None:
        if arguments.optim == "adamw_torch_fused":
            arguments.optim = "adamw_torch"
        original(arguments)


def _skip_hub_kernels(module: Any) -> None:
    """A pretrained model looks for them in `train()` and `eval()`, and raises on XLA."""

    def unless_on_xla(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        return None if model.device.type == "xla" else original(model, *args, **kwargs)

    if hasattr(module, "kernelize"):
        wrap(module, "kernelize")(unless_on_xla)


class _Position:
    """What Accelerate asks of the loader that is being read."""

    end_of_dataloader, remainder = False, -1

    def _add_dataloader(self, _: object) -> None:
        """It also takes the reports of the thread that prefetches, and ignores them."""

    _remove_dataloader = _add_dataloader


def _follow_the_loop(module: Any) -> None:
    """Accelerate must know the last batch, to drop its padding and to end an accumulation.

    On XLA it goes by the thread that prefetches, which is several batches ahead.
    """

    def batches(original: Original, wrapper: Any) -> Iterator[Any]:
        import torch_xla

        state, position, end = module.GradientState(), _Position(), object()
        wrapper.dataloader.gradient_state = position
        source = original(wrapper)
        state._add_dataloader(position)
        try:
            following = next(source, end)
            while (batch := following) is not end:
                following = next(source, end)
                position.end_of_dataloader = following is end
                position.remainder = wrapper.dataloader.remainder
                yield batch
            torch_xla.sync()
        finally:
            state._remove_dataloader(position)

    if hasattr(module, "MpDeviceLoaderWrapper"):
        wrap(module.MpDeviceLoaderWrapper, "__iter__")(batches)


def _launch_here(module: Any) -> None:
    @wrap(module, "notebook_launcher")
    def _(
        _: Original, function: Callable[..., object], args: Any = (), *__: Any, **___: Any
    ) -> None:
        function(*args)
