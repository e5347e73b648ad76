"""Looks into the user's batches and results for the monitor, without running the user's code."""

import collections
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from xla_magic.integrations.integration import is_a


def entries(value: Any, most: int | None = None) -> list[tuple[Any, Any]]:
    """Give the first keys and values of a dict, list or tuple as stored. Else give none."""
    kind = type(value)
    if issubclass(kind, collections.UserDict):  # As a tokenizer's batch is.
        return entries(object.__getattribute__(value, "__dict__").get("data"), most)
    if issubclass(kind, dict):
        return list(itertools.islice(dict.items(value), most))
    for base in (list, tuple):
        if issubclass(kind, base):
            return list(enumerate(itertools.islice(base.__iter__(value), most)))
    return []


def walk(
    value: Any, most: int | None = None, depth: int = 8, key: Any = None
) -> Iterator[tuple[Any, Any]]:
    """Give the value and those within it, each after its key. `most` applies to each container."""
    yield key, value
    if depth:
        for inner_key, part in entries(value, most):
            yield from walk(part, most, depth - 1, inner_key)


def parameters(optimizer: Any) -> Iterator[Any]:
    for group in optimizer.param_groups:
        yield from group["params"]


def is_tensor(value: Any) -> bool:
    """Say whether it is a dense tensor of torch's own class. A subclass may do anything."""
    torch = sys.modules["torch"]
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_meta)


def is_data(value: object) -> bool:
    """Say whether it is such a tensor, or an array or a number of NumPy's own classes."""
    kind = type(value)
    is_numpys = is_a(kind, "numpy", "ndarray") or is_a(kind, "numpy", "generic")
    return (is_numpys and kind.__module__ == "numpy") or is_tensor(value)


def is_table(value: object) -> bool:
    return is_a(type(value), "pandas", "DataFrame") or is_a(type(value), "pandas", "Series")
