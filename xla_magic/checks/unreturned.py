"""Notices a change in place to a notebook's variable, which the notebook will not see.

After `scores.append(1)` in a rank, the notebook's `scores` is as it was. So we take a *mark* of
each variable that was sent: a small summary that differs after a change. We compare the marks at
a few optimizer steps, and at the cell's end. A model's mark is a copy of its smallest weights.
"""

import ast
import collections
import ctypes
import gc
import itertools
import re
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any

from xla_magic import origins, system
from xla_magic.checks import mistakes, samples
from xla_magic.diagnostics import suppress
from xla_magic.patches.catalog import TORCH
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds, walk
from xla_magic.state.payload import Payload
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_WHOLE_BYTES = 1 << 20
_END_BYTES = 8192
_MOST_PARTS = 64
_DEPTH = 4
_MOST_SEARCHED = 20_000
_STEPS = (1, 16, 256, 4096)
_CHANGES = re.compile(r"append|extend|insert|add|update|setdefault|fill|sort|clear|\w*[^_]_")
"""The names of methods that change their object."""
_AVERAGE = re.compile(r"(?<![a-zA-Z])ema(?![a-z])|Ema(?![a-z])|EMA|Averaged")
"""The names of a model that follows another, with no optimizer of its own."""


class Unreturned(Hook):
    """What a cell changes before its first optimizer step is set-up, such as scaling the data."""

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        rank = self._rank
        self._has_stepped = False
        self._watched: dict[str, tuple[Any, object]] = {}
        self._models: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.exported: set[int] = set()
        """The ids of the models whose state_dict was taken."""
        if rank.job.keep:
            return
        sent = dict(variables)
        for number, argument in enumerate(payload.args):
            if not any(argument is value for value in sent.values()):
                sent[f"args[{number}]"] = argument
        may_be_sharded = rank.plan.spmd and not rank.job.data_parallel
        for name, value in sent.items():
            if name in rank.job.results or type(value) in kinds.ATOMS:
                continue
            if kinds.is_model(value) and rank.number == rank.active[0] and not may_be_sharded:
                self._models[name] = value, samples.smallest(samples.weights(value))
            elif not name.startswith("_") and (mark := self._mark(value)) is not None:
                self._watched[name] = value, mark

    def optimized(self, optimizer: Any, count: int) -> None:
        rank = self._rank
        if not self._has_stepped:
            self._has_stepped = True
            for name, (value, _) in self._watched.items():
                self._watched[name] = value, self._mark(value)
        # A result that the cell has yet to set may come to hold the variable.
        elif count in _STEPS and rank.job.cell and rank.namespace.keys() >= set(rank.job.results):
            self._check_variables()

    def job_ended(self, error: BaseException | None) -> None:
        if not error:
            self._check_models()
            self._check_variables()
        self._watched = {}
        self._models = {}

    def _results(self) -> list[Any]:
        return [self._rank.namespace.get(name) for name in self._rank.job.results]

    def _check_models(self) -> None:
        is_cell = self._rank.job.cell
        entry = mistakes.MODEL_NOT_RETURNED if is_cell else mistakes.ARGUMENT_NOT_RETURNED
        results = self._results()
        for name, (model, before) in self._models.items():
            # A function may save its weights, and a result may be a part of them, like an adapter.
            if id(model) in self.exported and (not is_cell or any(map(samples.weights, results))):
                continue
            parts = containers.walk(results, most=100, depth=4)
            is_returned = any(_stands_for(part, model) for _, part in parts)
            if not is_returned and _was_trained(name, model, before):
                self._rank.warn(entry.warning(name=name))

    def _check_variables(self) -> None:
        watched = self._watched
        changed = [name for name, (value, mark) in watched.items() if self._mark(value) != mark]
        if not changed:
            return
        job = self._rank.job
        search = walk.objects(self._results(), _MOST_SEARCHED)
        returned = set(map(id, search))
        entry = mistakes.LOST_WRITE if job.cell else mistakes.LOST_WRITE_IN_FUNCTION
        if search.is_cut_short:
            entry = mistakes.LOST_WRITE_UNSURE
        for name in changed:
            value, _ = watched.pop(name)
            if id(value) not in returned:
                where = _line_that_changes(name, job.cell.text) if job.cell else ""
                self._rank.warn(entry.warning(name=name, where=where, rank=job.active[0]))

    def _mark(self, value: Any, depth: int = 0) -> object:
        """Give the value's mark, or None if it is of a kind that may change as it is used."""
        kind = type(value)
        if kind in kinds.ATOMS:
            return hash(value)
        if depth > _DEPTH:
            return None
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return _mark_array(value)
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return None if value.requires_grad or value.is_inference() else value._version
        if containers.is_table(value):
            blocks = [
                getattr(block.values, "_ndarray", block.values) for block in value._mgr.blocks
            ]
            return value.shape, self._mark(blocks, depth + 1)
        items = _stored_items(value)
        if items is not None:
            first_items = list(itertools.islice(items, _MOST_PARTS >> depth))
            marks = [self._mark(item, depth + 1) for item in first_items]
            if len(items) > len(marks) and depth < 2:  # Of the rest, notice when one is replaced.
                marks.append(hash(tuple(map(id, items))))
            return len(items), marks
        if not _is_record(kind):
            return None
        fields = list(getattr(value, "__dict__", {}).values())
        if not self._has_stepped:  # With no step to go by, a changed number is taken for a setting.
            fields = [part for part in fields if type(part) not in kinds.ATOMS]
        return [self._mark(part, depth + 1) for part in fields[:_MOST_PARTS]]


@TORCH.monitor("see that a model was saved", "torch").observes("nn.Module.state_dict")
def _note_export(rank: RankContext, model: Any, *_: Any, **__: Any) -> None:
    rank.hooks.find(Unreturned).exported.add(id(model))


def _was_trained(name: str, model: Any, before: dict[str, Any]) -> bool:
    """Say whether its weights have changed by training, and not by loading or a cast."""
    weights = samples.weights(model)
    after = samples.smallest({key: weights[key] for key in before.keys() & weights.keys()})
    if all(weight.equal(before[key].to(weight.dtype)) for key, weight in after.items()):
        return False
    if _AVERAGE.search(f"{name} {type(model).__name__}"):
        return True
    optimizer_class = sys.modules["torch"].optim.Optimizer
    optimized: set[int] = set()
    for candidate in gc.get_objects():
        if issubclass(type(candidate), optimizer_class) and "param_groups" in vars(candidate):
            optimized.update(map(id, containers.parameters(candidate)))
    return any(weight.grad is not None or id(weight) in optimized for weight in weights.values())


def _stands_for(result: Any, model: Any) -> bool:
    if kinds.is_model(result):
        shared = set(map(id, model.parameters())) & set(map(id, result.parameters()))
        return type(result) is type(model) or bool(shared)
    names = samples.weights(result).keys()
    return bool(names and names & samples.weights(model).keys())


def _stored_items(value: Any) -> Any:
    """Give the items of a built-in container, past any methods of a subclass. Else give None."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.values(value))
    for base in (list, set, collections.deque):
        if issubclass(kind, base):
            return value if kind is base else list(base.__iter__(value))
    return value if kind is tuple else None


def _is_record(kind: type) -> bool:
    """Say whether it is a class that only holds values, unlike a model or a data set."""
    is_users = origins.is_users_definition(kind) and kind.__bases__ == (object,)
    is_used = any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "state_dict"))
    return kind is types.SimpleNamespace or (is_users and not is_used)


def _mark_array(array: Any) -> object:
    """A large array lies in pages that the ranks share, so the system knows which were written."""
    if not (array.flags.c_contiguous or array.flags.f_contiguous) or not array.nbytes:
        return array.shape
    start = array.ctypes.data
    if array.nbytes <= _WHOLE_BYTES:
        return array.shape, _checksum(start, array.nbytes)
    ends = _checksum(start, _END_BYTES), _checksum(start + array.nbytes - _END_BYTES, _END_BYTES)
    return array.shape, system.written_pages(start, array.nbytes), ends


def _checksum(address: int, size: int) -> int:
    return zlib.crc32((ctypes.c_char * size).from_address(address))


def _line_that_changes(name: str, source: str) -> str:
    number = 0
    with suppress(SyntaxError, RecursionError):
        for node in ast.walk(facts.parsed(source)):
            match node:
                case ast.Subscript(root, _, ast.Store()) | ast.Attribute(root, _, ast.Store()):
                    pass
                case ast.AugAssign(root):
                    pass
                case ast.Call(ast.Attribute(root, method)) if _CHANGES.fullmatch(method):
                    pass
                case _:
                    continue
            while isinstance(root, ast.Subscript | ast.Attribute):
                root = root.value
            if isinstance(root, ast.Name) and root.id == name:
                number = max(number, root.lineno)
    return f" (line {number}: {source.splitlines()[number - 1].strip()})" if number else ""
