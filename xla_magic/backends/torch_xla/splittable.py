"""Kernels in place of those of torch_xla's that the partitioner cannot split.

Normalization layers are computed from plain operations. torch_xla lowers each to XLA's batch-norm
instruction, for which the partitioner gathers the whole batch. That instruction's running variance
also lacks Bessel's correction, which the CPU and a GPU apply. Plain operations also compute `put`,
which insists on 64-bit indices, and `masked_scatter`, whose dynamic shape does not compile.

Scatters get 32-bit indices. With 64 bits, the partitioner aborts the process if a batch does not
divide evenly. The backward pass of an embedding, `gather`, `max` or indexing is a scatter.
Two lookups get them too, since they abort on the 64-bit indices that come from a sort.
"""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_SCATTERS = """scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default
scatter_reduce.two index_add.default index_put.default _index_put_impl.default max_unpool2d.default
max_unpool3d.default embedding_dense_backward.default index_select.default embedding.default"""
_INDEXED_WRITES = "index_copy.default index_fill.int_Scalar index_fill.int_Tensor"
"""These scatters refuse 32-bit indices, so `index_put` does their work."""
_BEFORE_XLA = torch._C.DispatchKey.BackendSelect


@functools.cache  # The kernels are in place for as long as the library is held.
def register() -> Any:
    library = torch.library.Library("aten", "IMPL")
    for kernel in (batch_norm, layer_norm, group_norm, put, masked_scatter):
        library.impl(kernel.__name__, kernel, "AutogradXLA")
    for kernel in (put, masked_scatter):
        library.impl(f"{kernel.__name__}_", functools.partial(_in_place, kernel), "AutogradXLA")
    for names, replacement in ((_SCATTERS, _scatter), (_INDEXED_WRITES, _index_put)):
        for name in names.split():
            operation = functools.reduce(getattr, name.split("."), torch.ops.aten)
            scatter = functools.partial(replacement, operation)
            library.impl(operation, scatter, _BEFORE_XLA.name, with_keyset=True)
    return library


def _scatter(operation: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    narrowed = list(args)
    if args[0].is_xla:
        at = 2 if isinstance(args[1], int) else 1  # The indices may follow a dimension.
        narrowed[at] = tree_map_only(torch.Tensor, _narrow, args[at])
    return operation.redispatch(keys.remove(_BEFORE_XLA), *narrowed, **kwargs)


def _index_put(operation: Any, keys: Any, x: Any, dim: int, index: Any, values: Any) -> Any:
    if not x.is_xla or not x.dim():
        return operation.redispatch(keys.remove(_BEFORE_XLA), x, dim, index, values)
    indices = [*[None] * (dim % x.dim()), index.reshape(-1)]
    values = torch.as_tensor(values, dtype=x.dtype, device=x.device)
    return torch.ops.aten.index_put(x, indices, values)


def _narrow(indices: Any) -> Any:
    if indices.dtype is not torch.int64:
        return indices
    # `cummax` only labels its indices as 64-bit, and adding widens them.
    return (indices + 0).int()


def put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    written = x.flatten().index_put([index.flatten()], source.flatten(), accumulate)
    return written.view(x.shape).clone()  # Autograd forbids some in-place changes to a view.


def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = mask.flatten().cumsum(0, dtype=torch.int32)  # They count from 1.
    padded = torch.cat([source.new_zeros(1), source.flatten()])
    return padded.index_select(0, places).view(x.shape).where(mask, x)


def _in_place(kernel: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.copy_(kernel(x, *args, **kwargs))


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
