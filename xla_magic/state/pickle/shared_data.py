"""Keeps together the variables whose data overlap. In a pickle, each would be a copy."""

import collections
import functools
import itertools
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from xla_magic.integrations.integration import Reduced


def views(sent: Iterable[Any], held: Collection[int] = ()) -> dict[int, Reduced]:
    """Say how to rebuild each array or tensor that is a view of another's data, by its id.

    `held` are the ids of the objects that the other side has already.
    """
    numpy: Any = sys.modules.get("numpy")
    values = list({id(value): value for value in sent}.values())
    arrays = [value for value in values if numpy and type(value) is numpy.ndarray and value.size]
    families = collections.defaultdict(list)
    for array in arrays:
        families[id(_whole(array))].append(array)
    reduced: dict[int, Reduced] = {}
    for family in families.values():
        whole = _whole(family[0])
        is_plain = whole.flags.forc and not whole.dtype.hasobject
        overlaps = itertools.starmap(numpy.may_share_memory, itertools.combinations(family, 2))
        if is_plain and (id(whole) in held or any(overlaps)):
            reduced |= {id(view): reduce_view(view, whole) for view in family if view is not whole}
    by_layout = {(a.ctypes.data, a.shape, a.strides, str(a.dtype)): a for a in arrays}
    for tensor in filter(_is_plain_data, values):
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        layout = tensor.data_ptr(), tensor.shape, strides, str(tensor.dtype).removeprefix("torch.")
        if layout in by_layout:
            reduced[id(tensor)] = sys.modules["torch"].from_numpy, (by_layout[layout],)
    return reduced


class HeldTensors:
    """The tensors that kept ranks have. A new view of one, as in a state dict, views theirs."""

    def __init__(self, nodes: Mapping[int, Any], held: Collection[int]) -> None:
        self._nodes = nodes
        self._held = held

    def reduce(self, value: Any) -> Reduced | None:
        if not (self._held and _is_plain_data(value)):
            return None
        whole = self._by_address.get(value.untyped_storage().data_ptr())
        if whole is None or whole is value or whole.dtype != value.dtype:
            return None
        return _view_of_tensor, (whole, value.shape, value.stride(), value.storage_offset())

    @functools.cached_property
    def _by_address(self) -> dict[int, Any]:
        tensors = filter(_is_plain, (self._nodes[key].value for key in self._held))
        return {tensor.data_ptr(): tensor for tensor in tensors if _is_whole(tensor)}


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


def reduce_view(view: Any, whole: Any) -> Reduced:
    start = view.ctypes.data - whole.ctypes.data
    return part_of, (whole, view.shape, view.dtype, start, view.strides)


def _is_plain(value: Any) -> bool:
    """Say whether it is an ordinary tensor or parameter on the host."""
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_nested:
        return False
    return bool(value.is_cpu and value.layout is torch.strided and value.numel())


def _is_plain_data(value: Any) -> bool:
    is_bare = _is_plain(value) and type(value) is sys.modules["torch"].Tensor
    return is_bare and not value.requires_grad


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


def _view_of_tensor(whole: Any, shape: Any, strides: Any, start: int) -> Any:
    if shape == whole.shape and strides == whole.stride():
        return whole.detach()
    return whole.detach().as_strided(shape, strides, start)
