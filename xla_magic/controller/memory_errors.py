"""Shortens the TPU's out-of-memory errors, which run to hundreds of lines."""

from __future__ import annotations

import re

_SIZE = r"([\d.]+[BKMGT])i?B?"
_COMPILING = re.compile(rf"Ran out of memory in memory space (\w+)\. Used {_SIZE} of {_SIZE}")
_RUNNING = re.compile(
    rf"Attempting to (?:allocate|reserve) {_SIZE}.*?There are {_SIZE} free", re.DOTALL
)
_TENSOR = re.compile(
    rf"^ *\d+\. Size: {_SIZE}\n(?: *Operator: .*\n)? *Shape: (\w+\[[\d,]*\])", re.MULTILINE
)


def summary(text: str) -> list[str]:
    """Empty for any other error."""
    if found := _COMPILING.search(text):
        space = "the chip" if found[1] == "hbm" else f"the chip's {found[1]}"
        needed, whole = _spelt(found[2]), _spelt(found[3])
        first = f"Out of device memory: the graph needs {needed}, and {space} has {whole}."
    elif found := _RUNNING.search(text):
        needed, free = _spelt(found[1]), _spelt(found[2])
        first = f"Out of device memory: {needed} more is needed, and {free} is free."
    else:
        return []
    largest = [f"{shape} ({_spelt(size)})" for size, shape in _TENSOR.findall(text)[:3]]
    return [first, *[f"The largest tensors: {', '.join(largest)}."] * bool(largest)]


def _spelt(size: str) -> str:
    return f"{size[:-1]} {size[-1]}{'iB' * (size[-1] != 'B')}"
