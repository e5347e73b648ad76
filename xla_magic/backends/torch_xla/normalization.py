"""Computes normalization layers from plain operations, so that the partitioner can split them.

torch_xla lowers each to XLA's batch-norm instruction. The partitioner gathers the whole batch for
that, and then every device computes the next layers in full. That instruction's running variance
also lacks Bessel's correction, which the CPU and a GPU apply.
"""

import functools
from typing import Any

import torch


@functools.cache  # The kernels are in place for as long as the library is held.
def register() -> Any:
    library = torch.library.Library("aten", "IMPL")
    for kernel in (batch_norm, layer_norm, group_norm):
        library.impl(kernel.__name__, kernel, "AutogradXLA")
    return library


def batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    running_mean, running_var, is_training, momentum, eps, _ = rest
    shape = [-1, *[1] * (x.dim() - 2)]
    if not is_training:
        normal = (x - running_mean.view(shape)) * (running_var.view(shape) + eps).rsqrt()
        return _affine(normal, weight, bias, shape).to(x.dtype)
    normal, mean, variance = _standardize(x, [0, *range(2, x.dim())], eps)
    if running_mean is not None:
        count = x.numel() // x.shape[1]
        with torch.no_grad():
            running_mean.add_((mean.flatten() - running_mean) * momentum)
            running_var.add_((variance.flatten() * (count / (count - 1)) - running_var) * momentum)
    return _affine(normal, weight, bias, shape).to(x.dtype)


def layer_norm(
    x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    normal = _standardize(x, list(range(-len(shape), 0)), eps)[0]
    return _affine(normal, weight, bias, shape).to(x.dtype)


def group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    normal = _standardize(x.reshape(len(x), groups, -1), [2], eps)[0].reshape(x.shape)
    return _affine(normal, weight, bias, [-1, *[1] * (x.dim() - 2)]).to(x.dtype)


def _standardize(x: Any, dimensions: list[int], eps: float) -> tuple[Any, Any, Any]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.mean(dimensions, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(dimensions, keepdim=True)
    return centred * (variance + eps).rsqrt(), mean, variance


def _affine(normal: Any, weight: Any, bias: Any, shape: Any) -> Any:
    scaled = normal if weight is None else normal * weight.view(shape)
    return scaled if bias is None else scaled + bias.view(shape)
