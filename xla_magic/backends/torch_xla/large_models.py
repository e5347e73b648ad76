"""Makes the two ways to fit a large model work on XLA: torch.utils.checkpoint, and FSDPv2."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch.utils._pytree import tree_leaves

from xla_magic.patches.patcher import Editor, Original

_INNER = "_orig_module."


def adapt_recomputation(editor: Editor) -> None:
    """torch's checkpoint takes XLA for a device without a module, and fails.

    It is told that the tensors are on the CPU, so XLA's generator and autocast are handled here.
    The compiler would also merge the second forward pass with the first, and save no memory. So its
    inputs go through an optimization barrier, together with the gradients that it must wait for.
    """
    editor.wrap("_infer_device_type", _device_type)
    editor.wrap("checkpoint", _checkpoint)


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


def make_fsdp(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Let a model under FSDPv2 return anything, and keep the state dict that it has without."""
    original(wrapper, *args, **kwargs)
    wrapper._register_state_dict_hook(_drop_prefix)
    wrapper._register_load_state_dict_pre_hook(_add_prefix)
    # Their functions refuse all but a few types of output. The user's own function stays.
    package = getattr(wrapper._shard_output, "__module__", "").partition(".")[0]
    if package in ("torch_xla", "transformers"):
        wrapper._shard_output = functools.partial(_shard_output, kwargs.get("extra_data_axis"))


def _shard_output(extra_axis: str | None, output: Any, mesh: Any) -> None:
    """Split the output's first batch over the devices. That guides the compiler, and no more."""
    from torch_xla.distributed import spmd

    axes = (extra_axis, "fsdp") if extra_axis else "fsdp"
    for tensor in _on_xla(output):
        if tensor.dim():
            spmd.mark_sharding(tensor, mesh, (axes,) + (None,) * (tensor.dim() - 1))
            return


def _drop_prefix(_: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for key in list(state):
        if key.startswith(prefix + _INNER):
            state[prefix + key.removeprefix(prefix + _INNER)] = state.pop(key)


def _add_prefix(state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in list(state):
        if key.startswith(prefix) and not key.startswith(prefix + _INNER):
            state[prefix + _INNER + key.removeprefix(prefix)] = state.pop(key)


def _on_xla(values: Any) -> list[torch.Tensor]:
    tensors: list[Any] = list(filter(torch.is_tensor, tree_leaves(values)))
    return [tensor for tensor in tensors if tensor.is_xla]
