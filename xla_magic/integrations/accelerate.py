"""Accelerate in ranks that are already running, and its notebook_launcher in the kernel."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from xla_magic.integrations.integration import services
from xla_magic.machine import tpu
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher

PRELOADS = ["accelerate"]
ONE_RANK_CLASSES = [
    "accelerate.Accelerator",
    "accelerate.PartialState",
    "accelerate.AcceleratorState",
    "accelerate.AcceleratedOptimizer",
    "accelerate.DataLoaderShard",
]
_GATHERING_FIX = "Return the objects with --gather, or use xm.mesh_reduce('tag', value, list)."
ADVICE = [(r"gather objects in TPU is not supported", _GATHERING_FIX)]

_patch = Library("accelerate", "1.14", "1.16").patch
WITH_DATA_PARALLEL = _patch(
    "say that it needs no --data-parallel", "accelerate", "Accelerator.__init__"
)
_LAST_BATCH = _patch(
    "tell Accelerate which batch is the last",
    "accelerate.data_loader",
    effect="gradient_state of each prepared DataLoader",
    only_if=lambda module: getattr(module, "is_torch_xla_available", lambda: True)(),
    when="torch_xla",
)
_TORCH_TPU = _patch(
    "give Accelerate the ranks' TPU", "accelerate.state", is_required=True, when="torch_tpu"
)
_KERNEL_LAUNCHER = _patch(
    "start our ranks from notebook_launcher",
    "accelerate.launchers",
    "notebook_launcher PrepareForLaunch",
    adds="_xla_magic_launch",
)


@_TORCH_TPU.wraps("PartialState._prepare_backend")
def _choose_backend(original: Original, self: Any, cpu: bool = False, *args: Any, **kw: Any) -> Any:
    """Accelerate has no mode for TorchTPU, but the one for several CPUs works on any device."""
    if not cpu:
        self.device = sys.modules["torch"].device("tpu", 0)
    if services.rank().plan.world_size == 1:
        return original(self, cpu, *args, **kw)
    return "tpu_dist", sys.modules["accelerate.state"].DistributedType.MULTI_CPU


class _Position:
    """What Accelerate asks of the loader that is being read."""

    end_of_dataloader = False
    remainder = -1

    def _add_dataloader(self, _: object) -> None:
        """It also takes the reports of the thread that prefetches, and ignores them."""

    _remove_dataloader = _add_dataloader


@_LAST_BATCH.wraps("MpDeviceLoaderWrapper.__iter__")
def _follow_the_loop(original: Original, wrapper: Any) -> Iterator[Any]:
    """Accelerate must know the last batch, to drop its padding and to end an accumulation.

    On XLA it goes by the thread that prefetches, which is several batches ahead.
    """
    position = wrapper.dataloader.gradient_state = _Position()
    end = object()
    source = original(wrapper)
    state = sys.modules["accelerate.state"].GradientState()
    state._add_dataloader(position)
    try:
        following = next(source, end)
        while following is not end:
            batch = following
            following = next(source, end)
            position.end_of_dataloader = following is end
            position.remainder = wrapper.dataloader.remainder
            yield batch
        sys.modules["torch_xla"].sync()
    finally:
        state._remove_dataloader(position)


@_patch("take over notebook_launcher", "accelerate.launchers").wraps("notebook_launcher")
def _launch_here(_: Original, function: Any, args: Any = (), *__: Any, **___: Any) -> None:
    function(*args)


def take_over_launcher(patcher: Patcher, spawn: Callable[..., object]) -> None:
    """Have notebook_launcher in the kernel do everywhere what it does on Kaggle's TPU."""

    def launch(
        function: Any, args: Any = (), num_processes: int | None = None, *_: Any, **__: Any
    ) -> None:
        is_kaggle = any(name.startswith("KAGGLE") for name in os.environ)
        if (is_kaggle or "google.colab" in sys.modules) and tpu.chips()[1]:
            num_processes = None  # There, Accelerate takes all cores whatever it is told.
        if num_processes == 1 and not tpu.chips()[1]:
            function(*args)
        else:
            prepared = sys.modules["accelerate.launchers"].PrepareForLaunch(function, "XLA")
            spawn(prepared, tuple(args), num_processes)

    def adapt(editor: Editor) -> None:
        # The notebook may have imported the function already, so the function itself is changed.
        launcher = editor.module.notebook_launcher
        editor.replace("_xla_magic_launch", launch)
        editor.on_undo(functools.partial(setattr, launcher, "__code__", launcher.__code__))
        launcher.__code__ = _notebook_launcher.__code__

    patcher.apply(_KERNEL_LAUNCHER, adapt)


def _notebook_launcher(*args: Any, **kwargs: Any) -> None:
    """This code runs with the globals of accelerate.launchers."""
    globals()["_xla_magic_launch"](*args, **kwargs)
