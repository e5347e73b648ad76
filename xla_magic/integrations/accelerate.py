"""Accelerate in ranks that are already running, and its notebook_launcher in the kernel."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from xla_magic.integrations.integration import Integration
from xla_magic.machine import tpu
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank

_patch = Library("accelerate", "1.14", "1.16").patch
WITH_DATA_PARALLEL = _patch(
    "say that it needs no --data-parallel", "accelerate", "Accelerator.__init__"
)
LAST_BATCH = _patch(
    "tell Accelerate which batch is the last",
    "accelerate.data_loader",
    "MpDeviceLoaderWrapper.__iter__ GradientState",
    effect="gradient_state of each prepared DataLoader",
    only_if=lambda module: getattr(module, "is_torch_xla_available", lambda: True)(),
)
TORCH_TPU = _patch(
    "give Accelerate the ranks' TPU and their world",
    "accelerate.state",
    "PartialState._prepare_backend DistributedType.MULTI_CPU",
    required=True,
)
LAUNCHER = _patch("take over notebook_launcher", "accelerate.launchers", "notebook_launcher")
KERNEL_LAUNCHER = _patch(
    "start our ranks from notebook_launcher",
    "accelerate.launchers",
    "notebook_launcher PrepareForLaunch",
    adds="_xla_magic_launch",
)


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    patcher.apply(LAST_BATCH, _follow_the_loop)


def adapt_to_torch_tpu(patcher: Patcher, services: CurrentRank) -> None:
    """Accelerate has no mode for TorchTPU, but the one for several CPUs works on any device."""

    def adapt(editor: Editor) -> None:
        def choose(
            original: Original, state: Any, cpu: bool = False, *args: Any, **kwargs: Any
        ) -> Any:
            if not cpu:
                state.device = sys.modules["torch"].device("tpu", 0)
            if services().plan.world_size == 1:
                return original(state, cpu, *args, **kwargs)
            return "tpu_dist", editor.module.DistributedType.MULTI_CPU

        editor.wrap("PartialState._prepare_backend", choose)

    patcher.apply(TORCH_TPU, adapt)


class _Position:
    """What Accelerate asks of the loader that is being read."""

    end_of_dataloader = False
    remainder = -1

    def _add_dataloader(self, _: object) -> None:
        """It also takes the reports of the thread that prefetches, and ignores them."""

    _remove_dataloader = _add_dataloader


def _follow_the_loop(editor: Editor) -> None:
    """Accelerate must know the last batch, to drop its padding and to end an accumulation.

    On XLA it goes by the thread that prefetches, which is several batches ahead.
    """

    def batches(original: Original, wrapper: Any) -> Iterator[Any]:
        import torch_xla

        state = editor.module.GradientState()
        position = _Position()
        end = object()
        wrapper.dataloader.gradient_state = position
        source = original(wrapper)
        state._add_dataloader(position)
        try:
            following = next(source, end)
            while following is not end:
                batch = following
                following = next(source, end)
                position.end_of_dataloader = following is end
                position.remainder = wrapper.dataloader.remainder
                yield batch
            torch_xla.sync()
        finally:
            state._remove_dataloader(position)

    editor.wrap("MpDeviceLoaderWrapper.__iter__", batches)


def _launch_here(
    _: Original, function: Callable[..., object], args: Any = (), *__: Any, **___: Any
) -> None:
    function(*args)


def take_over_launcher(patcher: Patcher, spawn: Callable[..., object]) -> None:
    """Have notebook_launcher in the kernel do everywhere what it does on Kaggle's TPU."""

    def adapt(editor: Editor) -> None:
        def launch(
            function: Any, args: Any = (), num_processes: int | None = None, *_: Any, **__: Any
        ) -> None:
            is_kaggle = any(name.startswith("KAGGLE") for name in os.environ)
            if (is_kaggle or "google.colab" in sys.modules) and tpu.chips()[1]:
                num_processes = None  # There, Accelerate takes all cores whatever it is told.
            if num_processes == 1 and not tpu.chips()[1]:
                function(*args)
            else:
                spawn(editor.module.PrepareForLaunch(function, "XLA"), tuple(args), num_processes)

        # The notebook may have imported the function already, so the function itself is changed.
        launcher = editor.module.notebook_launcher
        editor.replace("_xla_magic_launch", launch)
        editor.on_undo(functools.partial(setattr, launcher, "__code__", launcher.__code__))
        launcher.__code__ = _notebook_launcher.__code__

    patcher.apply(KERNEL_LAUNCHER, adapt)


def _notebook_launcher(*args: Any, **kwargs: Any) -> None:
    """This code runs with the globals of accelerate.launchers."""
    globals()["_xla_magic_launch"](*args, **kwargs)


INTEGRATION = Integration(
    preloads=("accelerate",),
    one_rank_classes=(
        "accelerate.Accelerator",
        "accelerate.PartialState",
        "accelerate.AcceleratorState",
        "accelerate.AcceleratedOptimizer",
        "accelerate.DataLoaderShard",
    ),
    advice=(
        (
            r"gather objects in TPU is not supported",
            "Return the objects with --gather, or use xm.mesh_reduce('tag', value, list).",
        ),
    ),
    adapt=lambda patcher, _: patcher.wrap(LAUNCHER, _launch_here),
    adapt_to_xla=adapt_to_xla,
    adapt_to_torch_tpu=adapt_to_torch_tpu,
)
