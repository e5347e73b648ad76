"""Kernels in place of those of torch_xla's that the partitioner cannot split.

Most are written again from plain operations, whose gradients autograd knows:

- torch_xla lowers each normalization layer to XLA's batch-norm instruction, for which the
  partitioner gathers the whole batch. Its running variance also lacks Bessel's correction.
- `masked_scatter` has a dynamic shape, which does not compile.
- `put`, `index_copy` and `index_fill` are scatters that insist on 64-bit indices.

With such indices, the partitioner aborts the process if a batch does not divide evenly. So all
other scatters get 32 bits. The backward pass of an embedding, `gather`, `max` or indexing is one.
Two lookups get 32 bits too, since they abort on the 64-bit indices that come from a sort.
"""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_WRITTEN_AGAIN = """batch_norm layer_norm group_norm masked_scatter masked_scatter_ put put_
index_copy index_copy_ index_fill.int_Scalar index_fill_.int_Scalar index_fill.int_Tensor
index_fill_.int_Tensor"""
"""Each is served by the function of its name below."""
_SCATTERS = """scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default
scatter_reduce.two index_add.default index_put.default _index_put_impl.default max_unpool2d.default
max_unpool3d.default embedding_dense_backward.default index_select.default embedding.default"""
_BEFORE_XLA = torch._C.DispatchKey.BackendSelect


@functools.cache  # The kernels are in place for as long as the library is held.
def register() -> Any:
    library = torch.library.Library("aten", "IMPL")
    for name in _WRITTEN_AGAIN.split():
        function = name.partition(".")[0]
        kernel = globals()[function.removesuffix("_")]
        if function.endswith("_"):
            kernel = functools.partial(_in_place, kernel)
        library.impl(name, kernel, "AutogradXLA")
    for name in _SCATTERS.split():
        operation = functools.reduce(getattr, name.split("."), torch.ops.aten)
        scatter = functools.partial(_scatter, operation)
        library.impl(operation, scatter, _BEFORE_XLA.name, with_keyset=True)
    return library


def _scatter(operation: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    narrowed = list(args)
    if args[0].is_xla:
        at = 2 if isinstance(args[1], int) else 1  # The indices may follow a dimension.
        narrowed[at] = tree_map_only(torch.Tensor, _narrow, args[at])
    return operation.redispatch(keys.remove(_BEFORE_XLA), *narrowed, **kwargs)


def _narrow(indices: Any) -> Any:
    if indices.dtype is not torch.int64:
        return indices
    # `cummax` only labels its indices as 64-bit, and adding widens them.
    return (indices + 0).int()


def put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


def index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    rows = torch.atleast_1d(x).movedim(dim, 0)
    copied = rows.index_put([index.flatten()], torch.atleast_1d(source).movedim(dim, 0))
    return copied.movedim(0, dim).reshape(x.shape)


def index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    rows = torch.atleast_1d(x).movedim(dim, -1)
    is_filled = x.new_zeros(rows.shape[-1], dtype=torch.bool)
    is_filled = is_filled.index_put([index.flatten()], is_filled.new_ones(()))
    value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    return value.where(is_filled, rows).movedim(-1, dim).reshape(x.shape)


def masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    if not source.numel():
        return x.clone()
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0, dtype=torch.int32) - 1).clamp(min=0)
    return source.flatten().index_select(0, places).view(x.shape).where(mask, x)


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
