"""Reads a TorchTPU scalar only once the device has computed it."""

from __future__ import annotations

import weakref
from typing import Any

from xla_magic.backends.scalars import Scalar, Scalars


class TpuScalars(Scalars):
    sync: Any
    """TorchTPU's module of that name, once it is loaded."""

    def __init__(self) -> None:
        self._kept: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def keep(self, tensor: Any) -> Scalar:
        scalar = super().keep(tensor)
        self._kept[id(scalar.value)] = scalar.value
        return scalar

    def is_computed(self, scalar: Scalar) -> bool:
        return scalar.is_read or bool(self.sync.is_materialized(scalar.value))

    def finish(self) -> None:
        """TorchTPU may put off a value that nothing has asked for."""
        if unread := list(self._kept.values()):
            self.sync.synchronize(unread, wait=True)
