"""Keeps an XLA scalar's value for later, with no extra graph and no wait for the device.

A pending scalar is copied in its graph. A computed one is kept as a second tensor on its buffer.
But a sync may give that buffer away to the result of a change in place, and torch_xla 2.8 aborts
on reading it then. So if the user's tensor has changed, the value is read before the sync.
"""

import collections
from typing import Any

import torch_xla
import torch_xla.runtime as xr

from xla_magic.backends.runtime import Scalar
from xla_magic.patches.patcher import Original

_XLAC = torch_xla._XLAC
_sources: dict[str, dict[Scalar, Any]] = collections.defaultdict(dict)
"""The user's tensor for each scalar that shares its buffer, by device: a process may have two."""


def keep(tensor: Any) -> Scalar:
    # Under SPMD, asking for a buffer that is still being computed is a segmentation fault.
    if not tensor.is_xla or not are_computed([tensor]) or xr.is_spmd():
        return Scalar(tensor.clone())
    _, shared = _XLAC._get_tensors_xla_device_data_node([tensor])
    if not shared:  # A constant that has not left the host.
        return Scalar(float(_XLAC._xla_get_cpu_tensors([tensor])[0]))
    scalar = Scalar(shared[0])
    _sources[str(tensor.device)][scalar] = tensor
    return scalar


def are_computed(tensors: list[Any]) -> bool:
    on_xla = [tensor for tensor in tensors if tensor.is_xla]
    return not any(_XLAC._check_tensor_need_materialization(on_xla))


def read(scalars: list[Scalar]) -> None:
    for scalar in scalars:
        _sources[str(scalar.value.device)].pop(scalar, None)
    on_host = _XLAC._xla_get_cpu_tensors([scalar.value for scalar in scalars])
    for scalar, tensor in zip(scalars, on_host, strict=True):
        scalar.value = float(tensor)


def read_before_sync(original: Original, *args: Any, **kwargs: Any) -> Any:
    sources = _sources[_XLAC._xla_get_default_device()].copy() if _sources else {}
    if sources and not are_computed(list(sources.values())):
        read([scalar for scalar in sources if not are_computed([sources[scalar]])])
    return original(*args, **kwargs)
