"""Reads torch_xla's graphs: which have been compiled, and how two of them differ."""

from __future__ import annotations

import gc
import itertools
import os
import re
from typing import Any, NamedTuple

import torch
import torch_xla

from xla_magic import system
from xla_magic.protocol.profiles import Change, Kind, Line

_XLAC = torch_xla._XLAC
_NODE = re.compile(
    r"^  %\d+ = (.+?) (\w+::\w+)\(.*?\)(?:.*location=\S*@(\S+):(\d+))?", re.MULTILINE
)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?\S+ = (.*?)(?:, metadata=\{(.*)\})?$", re.MULTILINE)
_SOURCE = re.compile(r'source_file="(.*?)" source_line=(\d+)')
_NAMES = re.compile(r"%[\w.-]+")
_LEAVES = ("xla::device_data", "prim::Constant")
_NEIGHBOURS = 200
_HASH = re.compile(rb"^Compilation Analysis: +Graph Hash: (\w+)", re.MULTILINE)


class _Node(NamedTuple):
    operation: str
    shape: str
    line: Line


class Graph(NamedTuple):
    nodes: list[_Node]
    program: str
    """As HLO, which alone shows the numbers that are part of an operation."""


def read(tensors: list[Any] | None) -> Graph | None:
    """Without `tensors`, of all that are pending."""
    tensors = _all_pending() if tensors is None else tensors
    nodes = [
        _Node("leaf" if name in _LEAVES else name, _dimensions(shape), (path, int(line or 0)))
        for shape, name, path, line in _NODE.findall(_XLAC._get_xla_tensors_text(tensors))
    ]
    return Graph(nodes, _XLAC._get_xla_tensors_hlo(tensors)) if nodes else None


def _all_pending() -> list[Any]:
    plain, device = (torch.Tensor, torch.nn.Parameter), torch_xla.device()
    on_xla = [held for held in gc.get_objects() if type(held) in plain and held.device == device]
    are_pending = _XLAC._check_tensor_need_materialization(on_xla)
    return sorted(itertools.compress(on_xla, are_pending), key=_XLAC._xla_get_tensor_id)


def compare(old: Graph, new: Graph) -> Change | None:
    for index, (before, now) in enumerate(zip(old.nodes, new.nodes, strict=False)):
        if before.operation != now.operation:
            return _other_path(old, new, index)
        if before.shape != now.shape:
            what = "an input" if now.operation == "leaf" else f"the result of {now.operation}"
            return Change(
                Kind.SHAPE, f"{what} was {before.shape} and is now {now.shape}", _near(new, index)
            )
    if len(old.nodes) != len(new.nodes):
        return _other_path(old, new, min(len(old.nodes), len(new.nodes)) - 1)
    both = (_INSTRUCTION.findall(own.program) for own in (old, new))
    for (before_text, _), (text, metadata) in zip(*both, strict=False):
        if _NAMES.sub("", before_text) != _NAMES.sub("", text):
            lines = tuple((path, int(line)) for path, line in _SOURCE.findall(metadata))
            return Change(
                Kind.NUMBER, "a Python number that is part of the graph has changed", lines
            )
    return None


def _other_path(old: Graph, new: Graph, index: int) -> Change:
    longer = max(old, new, key=lambda own: len(own.nodes))
    counts = f"it had {len(old.nodes):,} operations and now has {len(new.nodes):,}"
    return Change(Kind.PATH, f"the code took another path: {counts}", _near(longer, index))


def _near(graph: Graph, index: int) -> tuple[Line, ...]:
    """An input has the line of whatever first used it, and a library's line is of no use."""
    after, before = graph.nodes[index:][:_NEIGHBOURS], graph.nodes[:index][::-1][:_NEIGHBOURS]
    return tuple(dict.fromkeys(own.line for own in (*after, *before)))


def _dimensions(shape: str) -> str:
    return " and ".join(re.findall(r"\[.*?\]", shape)).replace(",", ", ")


class GraphLog:
    """Make it before the first graph runs. Only a host's first process writes that log."""

    def __init__(self) -> None:
        self._file = None
        if not any(name.startswith("PT_XLA_DEBUG") for name in os.environ):
            self._file = system.SharedFile()
            os.environ.update(PT_XLA_DEBUG_LEVEL="1", PT_XLA_DEBUG_FILE=self._file.path)

    def take(self) -> dict[str, float]:
        """The seconds that each took, by its hash, since the last call."""
        if self._file is None:
            return {}
        file = self._file.file
        file.seek(0)
        hashes = _HASH.findall(file.read())
        file.truncate(0)
        _, _, samples = torch_xla._XLAC._xla_metric_data("CompileTime") or (0, 0, ())
        pairs = zip(reversed(hashes), reversed(samples), strict=False)
        return {name.decode(): nanoseconds / 1e9 for name, (_, nanoseconds) in pairs}

    def close(self) -> None:
        if self._file:
            self._file.close()
