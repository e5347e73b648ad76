"""Keeps the profiler and the checks, together called the monitor, from changing what a cell does.

An error in the monitor's own code must not reach the cell. But a device raises the error of a
failed step only once, at whichever read comes next, and that read may be ours. If we hid it, the
cell would go on with tensors that have no data, and crash. So the monitor's code runs within
`harmlessly`, and each call that may hear from the device within `asking_device`:

    with harmlessly:
        with asking_device:
            sample = weight.cpu()  # An error here reaches the cell.
        compare(sample)  # An error here goes into the run's debug.log.
"""

import sys
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

from xla_magic import diagnostics


def is_from_device(error: BaseException) -> bool:
    return "is_from_device" in vars(error)


class _Harmlessly(AbstractContextManager[Any]):
    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or is_from_device(error):
            return False
        diagnostics.note_error(error)
        return True


class _AskingDevice(AbstractContextManager[Any]):
    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, RuntimeError | ValueError):  # torch_xla raises either.
            vars(error)["is_from_device"] = True


harmlessly = _Harmlessly()
asking_device = _AskingDevice()


def move(tensor: Any, device: object) -> Any:
    """Do `tensor.to(device)` past the monitor's patch, so that it does not count as the cell's."""
    with asking_device:
        return sys.modules["torch"]._C.TensorBase.to(tensor, device)
