"""Makes torch.utils.checkpoint work on XLA, which torch takes for a device without a module.

torch is told that the tensors are on the CPU, so XLA's generator and autocast are handled here.
The compiler would also merge the second forward pass with the first, and save no memory. So its
inputs go through an optimization barrier, together with the gradients that it must wait for.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch.utils._pytree import tree_leaves

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher


def install(patcher: Patcher) -> None:
    def adapt(editor: Editor) -> None:
        editor.wrap("_infer_device_type", _device_type)
        editor.wrap("checkpoint", _checkpoint)

    patcher.apply(catalog.RECOMPUTATION, adapt)


def _device_type(original: Original, *args: Any) -> Any:
    kind = original(*args)
    return "cpu" if kind == "xla" else kind


def _checkpoint(original: Original, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not _on_xla((args, kwargs)):
        return original(function, *args, **kwargs)
    segment = _Segment(function, kwargs.get("preserve_rng_state", True))
    outputs = original(segment, *args, **kwargs)
    for output in _on_xla(outputs):
        if output.requires_grad:
            output.register_hook(segment.gradients.append)
    return outputs


class _Segment:
    """A checkpointed function. Its first call is the forward pass, and later ones recompute."""

    def __init__(self, function: Callable[..., Any], repeats_draws: bool) -> None:
        self._function = function
        self._repeats_draws = repeats_draws
        self._seed: int | None = None
        self._autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")
        self.gradients: list[torch.Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._seed is None:
            self._seed = xm.get_rng_state()
            return self._function(*args, **kwargs)
        owner = getattr(self._function, "func", self._function)
        owner = getattr(owner, "__self__", owner)
        weights = list(owner.parameters()) if isinstance(owner, torch.nn.Module) else []
        xm.optimization_barrier_(_on_xla((args, kwargs, self.gradients, weights)))
        self.gradients.clear()
        with xm.fork_rng(enabled=self._repeats_draws), torch.autocast("xla", *self._autocast):
            if self._repeats_draws:
                xm.set_rng_state(self._seed)
            return self._function(*args, **kwargs)


def _on_xla(values: Any) -> list[torch.Tensor]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.device.type == "xla"]
