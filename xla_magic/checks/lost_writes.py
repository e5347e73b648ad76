"""Notices a change in place to a notebook's variable, which the notebook will not see."""

from __future__ import annotations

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
from xla_magic.checks.mistakes import Mistake
from xla_magic.diagnostics import suppress
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.state.edits import kinds, tracking
from xla_magic.state.payload import Payload
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook

_WHOLE_BYTES = 1 << 20
_MOST_PARTS, _DEPTH = 64, 4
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
        job, self._has_stepped = self._rank.job, False
        sent = {f"args[{number}]": own for number, own in enumerate(payload.args)} | {**variables}
        self._watched = {
            name: (value, mark)
            for name, value in ({} if job.keep else sent).items()
            if name not in (*job.outs, *job.gathers) and not name.startswith("_")
            if type(value) not in kinds.ATOMS and (mark := self._mark(value)) is not None
        }

    def optimized(self, optimizer: Any, count: int) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._watched = {
                name: (own, self._mark(own)) for name, (own, _) in self._watched.items()
            }
        elif count in _STEPS and self._rank.job.cell and not self._may_be_returned:
            self._check()

    def job_ended(self, error: BaseException | None) -> None:
        if not error:
            self._check()
        self._watched = {}

    @property
    def _may_be_returned(self) -> bool:
        """Within a result that the cell has yet to set."""
        job = self._rank.job
        return any(name not in self._rank.namespace for name in (*job.outs, *job.gathers))

    def _check(self) -> None:
        rank, job = self._rank, self._rank.job
        changed = [name for name, (own, mark) in self._watched.items() if self._mark(own) != mark]
        results = (
            [rank.namespace.get(name) for name in (*job.outs, *job.gathers)] if changed else []
        )
        returned = set(map(id, tracking.walk(results, _MOST_SEARCHED)))
        for name in changed:
            if id(self._watched.pop(name)[0]) in returned:
                continue
            fix = (
                f"Add --out {name} for rank {job.active[0]}'s, or --gather {name} for every rank's."
            )
            if RETURN_VALUE in job.gathers:
                fix = "Return it from the function."
            where = _line_that_changes(name, job.cell.text) if job.cell else ""
            rank.warn(
                f"The ranks changed their copies of `{name}`{where}, and the notebook's stays as "
                f"it was. {fix}",
                Mistake.LOST_WRITE,
                name,
            )

    def _mark(self, value: Any, depth: int = 0) -> object:
        """A value that differs after a change. None for what may change as it is used."""
        kind = type(value)
        if kind in kinds.ATOMS:
            return hash(value)
        if depth > _DEPTH:
            return None
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return _of_array(value)
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return None if value.requires_grad or value.is_inference() else value._version
        if kinds.is_a(kind, "pandas", "DataFrame") or kinds.is_a(kind, "pandas", "Series"):
            blocks = [getattr(own.values, "_ndarray", own.values) for own in value._mgr.blocks]
            return value.shape, self._mark(blocks, depth + 1)
        if issubclass(kind, dict):
            parts: Any = list(dict.values(value))
        elif issubclass(kind, list | set | collections.deque) or kind is tuple:
            base = next(
                base for base in (list, set, collections.deque, tuple) if issubclass(kind, base)
            )
            parts = value if kind is base else list(base.__iter__(value))
        elif _is_record(kind):
            fields = list(getattr(value, "__dict__", {}).values())
            # Without a step to go by, a number that changed is taken for a setting.
            parts = (
                fields
                if self._has_stepped
                else [part for part in fields if type(part) not in kinds.ATOMS]
            )
            return [self._mark(part, depth + 1) for part in parts[:_MOST_PARTS]]
        else:
            return None
        inner = [
            self._mark(part, depth + 1) for part in itertools.islice(parts, _MOST_PARTS >> depth)
        ]
        is_long = len(parts) > len(inner) and depth < 2
        return len(parts), inner, is_long and hash(tuple(map(id, parts)))


def _is_record(kind: type) -> bool:
    """An object of the user's that holds values, unlike a model, a data set or a transform."""
    is_users = origins.is_users_definition(kind) and kind.__bases__ == (object,)
    is_used = any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "state_dict"))
    return kind is types.SimpleNamespace or (is_users and not is_used)


def _of_array(array: Any) -> object:
    """A large one lies in pages that the ranks share, until one is written to."""
    if not (array.flags.c_contiguous or array.flags.f_contiguous) or not array.nbytes:
        return array.shape
    start, size = array.ctypes.data, array.nbytes
    written = system.written_pages(start, size) if size > _WHOLE_BYTES else None
    edge = size if size <= _WHOLE_BYTES else 8192
    ends = ((ctypes.c_char * edge).from_address(own) for own in {start, start + size - edge})
    return array.shape, written, sorted(map(zlib.crc32, ends))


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
    return f" (line {max(lines)}: {source.splitlines()[max(lines) - 1].strip()})" if lines else ""
