"""Notices a change in place to a notebook's variable, which the notebook will not see.

After `scores.append(1)` in a rank, the notebook's `scores` is as it was. So we take a *mark* of
each variable that was sent: a small summary that differs after a change. We compare the marks at
a few optimizer steps, and at the cell's end.
"""

import ast
import collections
import ctypes
import itertools
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any

from xla_magic import origins, system
from xla_magic.checks import mistakes
from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, walk
from xla_magic.state.payload import Payload
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook

_WHOLE_BYTES = 1 << 20
_END_BYTES = 8192
_MOST_PARTS = 64
_DEPTH = 4
_MOST_SEARCHED = 20_000
_STEPS = (1, 16, 256, 4096)
_CHANGES = {"append", "extend", "insert", "add", "update", "setdefault", "fill", "sort", "clear"}


class LostWrites(Hook):
    """What a cell changes before its first optimizer step is set-up, such as scaling the data."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._watched: dict[str, tuple[Any, object]] = {}
        self._has_stepped = False

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._has_stepped = False
        self._watched = {}
        if self._rank.job.keep:
            return
        arguments = {f"args[{number}]": value for number, value in enumerate(payload.args)}
        for name, value in {**arguments, **variables}.items():
            if name in self._rank.job.results or name.startswith("_") or type(value) in kinds.ATOMS:
                continue
            mark = self._mark(value)
            if mark is not None:
                self._watched[name] = value, mark

    def optimized(self, optimizer: Any, count: int) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            for name, (value, _) in self._watched.items():
                self._watched[name] = value, self._mark(value)
            return
        # A result that the cell has yet to set may come to hold the variable.
        rank = self._rank
        if count in _STEPS and rank.job.cell and rank.namespace.keys() >= set(rank.job.results):
            self._check()

    def job_ended(self, error: BaseException | None) -> None:
        if not error:
            self._check()
        self._watched = {}

    def _check(self) -> None:
        watched = self._watched
        changed = [name for name, (value, mark) in watched.items() if self._mark(value) != mark]
        if not changed:
            return
        job = self._rank.job
        results = [self._rank.namespace.get(name) for name in job.results]
        search = walk.objects(results, _MOST_SEARCHED)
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
        if kinds.is_a(kind, "pandas", "DataFrame") or kinds.is_a(kind, "pandas", "Series"):
            blocks = [
                getattr(block.values, "_ndarray", block.values) for block in value._mgr.blocks
            ]
            return value.shape, self._mark(blocks, depth + 1)
        items = _stored_items(value)
        if items is not None:
            return self._mark_items(items, depth)
        if not _is_record(kind):
            return None
        fields = list(getattr(value, "__dict__", {}).values())
        if not self._has_stepped:  # With no step to go by, a changed number is taken for a setting.
            fields = [part for part in fields if type(part) not in kinds.ATOMS]
        return [self._mark(part, depth + 1) for part in fields[:_MOST_PARTS]]

    def _mark_items(self, items: Any, depth: int) -> object:
        """Mark the first few items. Of the rest, notice only when one is replaced."""
        first_items = list(itertools.islice(items, _MOST_PARTS >> depth))
        marks = [self._mark(item, depth + 1) for item in first_items]
        if len(items) > len(marks) and depth < 2:
            marks.append(hash(tuple(map(id, items))))
        return len(items), marks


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
    lines = []
    with suppress(SyntaxError, RecursionError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                    root: Any = node
                case ast.AugAssign(target=root):
                    pass
                case ast.Attribute(attr=method) if method in _CHANGES or method.endswith("_"):
                    root = node
                case _:
                    continue
            while isinstance(root, ast.Subscript | ast.Attribute):
                root = root.value
            if getattr(root, "id", None) == name:
                lines.append(root.lineno)
    if not lines:
        return ""
    return f" (line {max(lines)}: {source.splitlines()[max(lines) - 1].strip()})"
