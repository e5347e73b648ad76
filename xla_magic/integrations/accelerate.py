"""Accelerate in ranks that are already running."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    patcher.apply(catalog.ACCELERATE_LAST_BATCH, _follow_the_loop)
    patcher.wrap(catalog.ACCELERATE_LAUNCHER, _launch_here)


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

    patcher.apply(catalog.ACCELERATE_TORCH_TPU, adapt)
    patcher.wrap(catalog.ACCELERATE_LAUNCHER, _launch_here)


class _Position:
    """What Accelerate asks of the loader that is being read."""

    end_of_dataloader, remainder = False, -1

    def _add_dataloader(self, _: object) -> None:
        """It also takes the reports of the thread that prefetches, and ignores them."""

    _remove_dataloader = _add_dataloader


def _follow_the_loop(editor: Editor) -> None:
    """Accelerate must know the last batch, to drop its padding and to end an accumulation.

    On XLA it goes by the thread that prefetches, which is several batches ahead.
    """

    def batches(original: Original, wrapper: Any) -> Iterator[Any]:
        import torch_xla

        state, position, end = editor.module.GradientState(), _Position(), object()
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

    editor.wrap("MpDeviceLoaderWrapper.__iter__", batches)


def _launch_here(
    _: Original, function: Callable[..., object], args: Any = (), *__: Any, **___: Any
) -> None:
    function(*args)
