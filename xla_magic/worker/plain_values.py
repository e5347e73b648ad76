"""Turns plain values into bytes and back, with no pickle, so that reading them runs no code.

Plain values are None, numbers, texts and bytes, the host's tensors and arrays of numbers, and
lists, tuples and dicts of these. The bytes are the size of a JSON text, the text, and then the raw
data that it refers to.
"""

from __future__ import annotations

import ctypes
import json
import sys
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, str})
_SIZE_BYTES = 8


class NotPlain(TypeError):
    """The value holds something that only a pickle can carry."""


def encode(value: object) -> bytes:
    data = bytearray()
    text = json.dumps(_outline(value, data)).encode()
    return b"".join([len(text).to_bytes(_SIZE_BYTES, "big"), text, data])


def decode(encoded: bytes | bytearray) -> Any:
    """Bytes after the value's end are passed over."""
    end = _SIZE_BYTES + int.from_bytes(encoded[:_SIZE_BYTES], "big")
    return _rebuild(json.loads(encoded[_SIZE_BYTES:end]), memoryview(encoded)[end:])


def _outline(value: Any, data: bytearray) -> Any:
    """Give a scalar as it is, and anything else as a list that begins with its kind."""
    kind, numpy, torch = type(value), sys.modules.get("numpy"), sys.modules["torch"]
    if kind in _SCALARS:
        return value
    if kind is list or kind is tuple:
        return [kind.__name__, *(_outline(part, data) for part in value)]
    if kind is dict:
        return ["dict", *(_outline(entry, data) for entry in value.items())]
    start = len(data)
    if kind is bytes:
        data += value
        return ["bytes", start, len(data)]
    if kind is torch.Tensor and value.is_cpu and _is_dense(value):
        whole = value.detach().resolve_conj().resolve_neg().contiguous()
        data += (ctypes.c_char * whole.nbytes).from_address(whole.data_ptr())
        return ["tensor", start, len(data), str(value.dtype).removeprefix("torch."), value.shape]
    is_numpys = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
    if is_numpys and value.dtype.kind in "biufc":
        data += value.tobytes()
        form = "array" if kind.__name__ == "ndarray" else "element"
        return [form, start, len(data), value.dtype.str, value.shape]
    raise NotPlain


def _is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized)


def _rebuild(outline: Any, data: memoryview) -> Any:
    match outline:
        case ["list", *members]:
            return [_rebuild(member, data) for member in members]
        case ["tuple", *members]:
            return tuple(_rebuild(member, data) for member in members)
        case ["dict", *entries]:
            return dict(_rebuild(entry, data) for entry in entries)
        case ["bytes", start, end]:
            return bytes(data[start:end])
        case ["tensor", start, end, dtype, shape]:
            import torch

            if start == end:
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            return torch.frombuffer(bytearray(data[start:end]), dtype=getattr(torch, dtype)).view(
                shape
            )
        case ["array" | "element" as form, start, end, dtype, shape]:
            import numpy

            array = numpy.frombuffer(bytearray(data[start:end]), dtype).reshape(shape)
            return array if form == "array" else array[()]
    return outline
