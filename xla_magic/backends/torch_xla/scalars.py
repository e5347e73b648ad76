"""Keeps an XLA scalar's value for later, with no extra graph and no wait for the device.

A pending scalar is copied in its graph. A computed one is kept as a second tensor on its buffer.
But a sync may give that buffer away to the result of a change in place, and torch_xla 2.8 aborts
on reading it then. So if the user's tensor has changed, the value is read before the sync.
"""

from collections.abc import Sequence
from typing import Any

import torch_xla
import torch_xla.runtime as xr

from xla_magic.backends.runtime import Scalar, Scalars
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher

_XLAC = torch_xla._XLAC


class XlaScalars(Scalars):
    def __init__(self, patcher: Patcher) -> None:
        self._sources: dict[str, dict[Scalar, Any]] = {}
        """By device, the user's tensor for each scalar that shares its buffer."""
        patcher.wrap(catalog.XLA_SCALARS, self._sync)

    def keep(self, tensor: Any) -> Scalar:
        # Under SPMD, asking for a buffer that is still being computed is a segmentation fault.
        if not tensor.is_xla or not self.are_computed([tensor]) or xr.is_spmd():
            return super().keep(tensor)
        _, shared = _XLAC._get_tensors_xla_device_data_node([tensor])
        if not shared:  # A constant that has not left the host.
            return Scalar(_numbers([tensor])[0])
        scalar = Scalar(shared[0])
        self._sources_of_rank()[scalar] = tensor
        return scalar

    def are_computed(self, tensors: list[Any]) -> bool:
        on_xla = [tensor for tensor in tensors if tensor.is_xla]
        return not any(_XLAC._check_tensor_need_materialization(on_xla))

    def read(self, scalars: Sequence[Scalar]) -> None:
        unread = [scalar for scalar in scalars if not scalar.is_read]
        sources = self._sources_of_rank()
        for scalar in unread:
            sources.pop(scalar, None)
        numbers = _numbers([scalar.value for scalar in unread])
        for scalar, number in zip(unread, numbers, strict=True):
            scalar.value = number

    def _sources_of_rank(self) -> dict[Scalar, Any]:
        # On TPU v2 and v3, another rank has another device in this process.
        return self._sources.setdefault(_XLAC._xla_get_default_device(), {})

    def _sync(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        sources = self._sources_of_rank().copy() if self._sources else {}
        if sources and not self.are_computed(list(sources.values())):
            self.read([scalar for scalar in sources if not self.are_computed([sources[scalar]])])
        return original(*args, **kwargs)


def _numbers(tensors: list[Any]) -> list[float]:
    return [float(tensor) for tensor in _XLAC._xla_get_cpu_tensors(tensors)] if tensors else []
