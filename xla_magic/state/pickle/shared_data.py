"""Keeps together the variables whose data overlap. In a pickle, each would be a copy."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from xla_magic.state.pickle.definitions import Reduced


def views(sent: Iterable[Any], is_held: Callable[[object], bool]) -> dict[int, Reduced]:
    """By id, how to rebuild each array that is a view of the same data as another."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    values = list({id(value): value for value in sent}.values())
    arrays = [own for own in values if numpy and type(own) is numpy.ndarray and own.size]
    families = collections.defaultdict(list)
    for array in arrays:
        families[id(_whole(array))].append(array)
    found: dict[int, Reduced] = {}
    for family in families.values():
        whole = _whole(family[0])
        is_plain = whole.flags.forc and not whole.dtype.hasobject
        if is_plain and (is_held(whole) or _overlap(family)):
            found |= {id(own): _reduce_view(own, whole) for own in family if own is not whole}
    by_layout = {(own.ctypes.data, own.shape, own.strides, str(own.dtype)): own for own in arrays}
    for tensor in values if torch and by_layout else ():
        if (
            torch
            and type(tensor) is torch.Tensor
            and _is_plain(tensor)
            and not tensor.requires_grad
        ):
            strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
            key = tensor.data_ptr(), tensor.shape, strides, str(tensor.dtype).removeprefix("torch.")
            if key in by_layout:
                found[id(tensor)] = torch.from_numpy, (by_layout[key],)
    return found


class HeldTensors:
    """Those that kept ranks have. A new view of one, as in a state dict, is a view of theirs."""

    def __init__(self, tensors: Callable[[], Iterable[Any]]) -> None:
        self._tensors = tensors
        self._by_storage: dict[int, Any] | None = None

    def reduce(self, value: Any) -> Reduced | None:
        torch = sys.modules.get("torch")
        if (
            not torch
            or type(value) is not torch.Tensor
            or not _is_plain(value)
            or value.requires_grad
        ):
            return None
        if self._by_storage is None:
            tensors = [own for own in self._tensors() if torch.is_tensor(own) and _is_plain(own)]
            self._by_storage = {own.data_ptr(): own for own in tensors if _is_whole(own)}
        whole = self._by_storage.get(value.untyped_storage().data_ptr())
        if whole is None or whole is value or whole.dtype != value.dtype:
            return None
        return _view_of_tensor, (whole, value.shape, value.stride(), value.storage_offset())


def part_of(whole: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy

    part = numpy.ndarray.__new__(type(whole), shape, dtype, whole.ravel("A"), start, strides)
    if type(whole) is not numpy.ndarray:
        vars(part).update(vars(whole))
    return part


def _whole(array: Any) -> Any:
    while type(array.base) is type(array):
        array = array.base
    return array


def _overlap(arrays: Collection[Any]) -> bool:
    spans = sorted(map(_span, arrays))
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _span(array: Any) -> tuple[int, int]:
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(own, 0) for own in reach)
    return start, start + sum(map(abs, reach)) + array.itemsize


def _reduce_view(view: Any, whole: Any) -> Reduced:
    start = view.ctypes.data - whole.ctypes.data
    return part_of, (whole, view.shape, view.dtype, start, view.strides)


def _is_plain(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return bool(is_ordinary and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel())


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def _view_of_tensor(whole: Any, shape: Any, strides: Any, start: int) -> Any:
    if shape == whole.shape and strides == whole.stride():
        return whole.detach()
    return whole.detach().as_strided(shape, strides, start)
