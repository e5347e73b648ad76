"""What torch_xla tells the profiler: which graphs it has compiled, and how two of them differ."""

import gc
import importlib
import itertools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_magic import system
from xla_magic.backends.runtime import Runtime
from xla_magic.protocol.profiles import GraphChange, Kind, Line
from xla_magic.watching import asking_device

_XLAC = torch_xla._XLAC
_NODE = re.compile(
    r"^  %\d+ = (.+?) (\w+::\w+)\(.*?\)(?:.*location=\S*@(\S+):(\d+))?", re.MULTILINE
)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?\S+ = (.*?)(?:, metadata=\{(.*)\})?$", re.MULTILINE)
_SOURCE = re.compile(r'source_file="(.*?)" source_line=(\d+)')
_NAMES = re.compile(r"%[\w.-]+")
_LEAVES = ("xla::device_data", "prim::Constant")
_NEIGHBOURS = 200
_READ = "aten::_local_scalar_dense"
_HASH = re.compile(rb"^Compilation Analysis: +Graph Hash: (\w+)", re.MULTILINE)


class _Node(NamedTuple):
    operation: str
    shape: str
    line: Line


class CompiledGraph(NamedTuple):
    nodes: list[_Node]
    program: str
    """The graph as HLO, which alone shows the numbers that are part of an operation."""


class ProfiledRuntime(Runtime):
    """The part of `XlaRuntime` that serves the profiler."""

    _log: system.SharedFile | None = None

    def start_graph_log(self) -> None:
        """Take torch_xla's debug log, unless the user has it on. No graph may have run yet."""
        if not any(name.startswith("PT_XLA_DEBUG") for name in os.environ):
            self._log = system.SharedFile()
            os.environ.update(PT_XLA_DEBUG_LEVEL="1", PT_XLA_DEBUG_FILE=self._log.path)

    def take_compiled(self) -> dict[str, float]:
        if self._log is None:
            return {}
        self._log.file.seek(0)
        hashes = _HASH.findall(self._log.file.read())
        self._log.file.truncate(0)
        _, _, samples = _XLAC._xla_metric_data("CompileTime") or (0, 0, ())
        pairs = zip(reversed(hashes), reversed(samples), strict=False)
        return {name.decode(): nanoseconds / 1e9 for name, (_, nanoseconds) in pairs}

    def compilations(self) -> int:
        return _XLAC._xla_counter_value("UncachedCompile") or 0

    def ended_compilations(self) -> tuple[int, float]:
        count, nanoseconds, _samples = _XLAC._xla_metric_data("CompileTime") or (0, 0, ())
        return count, nanoseconds / 1e9

    def is_compiling(self) -> bool:
        self.compile_seconds()
        return self._ended[0] < self.compilations()

    def fallbacks(self) -> dict[str, int]:
        # The counters have a lock, and torch_xla's list of fallbacks has none.
        names = (name for name in _XLAC._xla_counter_names() if name.startswith("aten::"))
        return {name: _XLAC._xla_counter_value(name) or 0 for name in names if name != _READ}

    def record_lines(self, is_on: bool) -> None:
        if not os.environ.get("XLA_IR_DEBUG"):
            _XLAC._set_ir_debug(is_on)

    def start_trace(self, folder: str) -> Callable[[], object]:
        profiler = importlib.import_module("torch_xla.debug.profiler")
        profiler.start_trace(folder)

        def stop() -> None:
            try:
                with asking_device:
                    xm.wait_device_ops()
            finally:
                profiler.stop_trace()

        return stop

    def read_graph(self, tensors: list[Any] | None) -> CompiledGraph | None:
        if self.plan.spmd:
            # Dumping a graph reads the shards of its inputs, and a step in flight has none yet.
            # The sync or the read that is about to run waits for that step too.
            with asking_device:
                _XLAC._xla_wait_device_ops.__wrapped__([])
        if tensors is None:
            tensors = _all_pending()
        nodes = []
        for shape, name, path, line in _NODE.findall(_XLAC._get_xla_tensors_text(tensors)):
            operation = "leaf" if name in _LEAVES else name
            nodes.append(_Node(operation, _dimensions(shape), (path, int(line or 0))))
        return CompiledGraph(nodes, _XLAC._get_xla_tensors_hlo(tensors)) if nodes else None

    def compare_graphs(self, old: CompiledGraph, new: CompiledGraph) -> GraphChange | None:
        for index, (before, now) in enumerate(zip(old.nodes, new.nodes, strict=False)):
            if before.operation != now.operation:
                return _other_path(old, new, index)
            if before.shape != now.shape:
                what = "an input" if now.operation == "leaf" else f"the result of {now.operation}"
                text = f"{what} was {before.shape} and is now {now.shape}"
                return GraphChange(Kind.SHAPE, text, _near(new, index))
        if len(old.nodes) != len(new.nodes):
            return _other_path(old, new, min(len(old.nodes), len(new.nodes)) - 1)
        old_program = _INSTRUCTION.findall(old.program)
        new_program = _INSTRUCTION.findall(new.program)
        for (old_text, _), (new_text, metadata) in zip(old_program, new_program, strict=False):
            if _NAMES.sub("", old_text) != _NAMES.sub("", new_text):
                lines = tuple((path, int(line)) for path, line in _SOURCE.findall(metadata))
                text = "a Python number that is part of the graph has changed"
                return GraphChange(Kind.NUMBER, text, lines)
        return None


def _all_pending() -> list[Any]:
    plain = (torch.Tensor, torch.nn.Parameter)
    device = torch_xla.device()
    on_xla = [held for held in gc.get_objects() if type(held) in plain and held.device == device]
    are_pending = _XLAC._check_tensor_need_materialization(on_xla)
    return sorted(itertools.compress(on_xla, are_pending), key=_XLAC._xla_get_tensor_id)


def _other_path(old: CompiledGraph, new: CompiledGraph, index: int) -> GraphChange:
    longer = max(old, new, key=lambda graph: len(graph.nodes))
    counts = f"it had {len(old.nodes):,} operations and now has {len(new.nodes):,}"
    return GraphChange(Kind.PATH, f"the code took another path: {counts}", _near(longer, index))


def _near(graph: CompiledGraph, index: int) -> tuple[Line, ...]:
    """List the lines around a node, as its own may be a library's, or only an input's first use."""
    after = graph.nodes[index:][:_NEIGHBOURS]
    before = graph.nodes[:index][-_NEIGHBOURS:]
    return tuple(dict.fromkeys(node.line for node in (*after, *reversed(before))))


def _dimensions(shape: str) -> str:
    return " and ".join(re.findall(r"\[.*?\]", shape)).replace(",", ", ")
