"""Reads from the bytecode of the user's frames what their `for` statements do with variables."""

import ctypes
import dis
import functools
import inspect
import linecache
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from xla_magic import origins

Offsets = Mapping[CodeType, int]
"""Where each frame stood when the Checkpoint was made. Loops begun by then do not count."""


class _For(NamedTuple):
    start: int
    body: int
    end: int


def of_user() -> Iterator[FrameType]:
    """Give the user's frames on the stack, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if origins.is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **frame.f_locals}


def assign(frame: FrameType, values: Mapping[str, Any]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # A function's f_locals is only a copy there.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def offsets() -> Offsets:
    return {frame.f_code: frame.f_lasti for frame in of_user()}


def site(frame: FrameType) -> tuple[int, int, bool]:
    """Give a digest of the frame's cell or file, its line, and whether a loop is around that."""
    source = "".join(linecache.getlines(frame.f_code.co_filename)).encode()
    return (
        zlib.crc32(source or frame.f_code.co_code),
        frame.f_lineno,
        _outermost_start(frame) < frame.f_lasti,
    )


def counters(since: Offsets) -> dict[str, int | str]:
    """Give the variables of the `for` statements around this call, such as {"epoch": 3}."""
    values: dict[str, Any] = {}
    for frame in of_user():
        code = frame.f_code
        for loop in _loops(code):
            if since.get(code, -1) < loop.body <= frame.f_lasti < loop.end:
                names = _stored(code, loop.start, loop.body) - _stored(code, loop.body, loop.end)
                values |= {name: frame.f_locals.get(name) for name in names}
    return {name: value for name, value in values.items() if type(value) in (int, str)}


def set_by_loop(frame: FrameType) -> set[str]:
    """Name the variables that are set within the `for` statement which this frame is beginning."""
    loops = [loop for loop in _loops(frame.f_code) if loop.start <= frame.f_lasti < loop.body]
    return _stored(frame.f_code, loops[0].start, loops[0].end) if loops else set()


def used_by_loop(frame: FrameType) -> set[str]:
    """Name the variables that the `for` statements at this frame's position use."""
    start = _outermost_start(frame)
    end = max((loop.end for loop in _loops(frame.f_code) if loop.start <= frame.f_lasti), default=0)
    return {name for at, name, _ in _uses(frame.f_code) if start <= at < end}


def set_on_the_way(frame: FrameType) -> set[str]:
    """Name the variables that the nearest `for` around this frame's position has set before it."""
    starts = [loop.start for loop in _loops(frame.f_code) if loop.body <= frame.f_lasti < loop.end]
    return _stored(frame.f_code, max(starts, default=0), frame.f_lasti)


def integers_set_around(frame: FrameType, since: Offsets) -> set[str]:
    """Name the integers that the loops around this frame's position have set on the way to it."""
    start = max(_outermost_start(frame), since.get(frame.f_code, 0))
    names = _stored(frame.f_code, start, frame.f_lasti)
    return {name for name in names if type(frame.f_locals.get(name)) is int}


def temporaries(frame: FrameType) -> set[str]:
    """Name the variables that the loops around this frame's position set before they read them."""
    return _set_first(frame.f_code, _outermost_start(frame))


def updated_by(code: CodeType) -> set[str]:
    """Name the variables that a function reads and then sets, as in `step += 1`."""
    return _stored(code, 0, len(code.co_code)) - _set_first(code, 0)


def is_breaking(frame: FrameType | None) -> bool:
    """Say whether this frame drops its iterator for `break` or `return`, and not for an error."""
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return False


def _outermost_start(frame: FrameType) -> int:
    """Give where the outermost `for` or `while` around this frame's position begins."""
    jumps = [step for step in _steps(frame.f_code) if "JUMP" in step.opname]
    starts = [jump.argval for jump in jumps if jump.argval <= frame.f_lasti <= jump.offset]
    return int(min(starts, default=frame.f_lasti))


@functools.lru_cache(maxsize=64)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _set_first(code: CodeType, start: int) -> set[str]:
    first_uses = {name: is_set for at, name, is_set in reversed(_uses(code)) if at >= start}
    return {name for name, is_set in first_uses.items() if is_set}


def _stored(code: CodeType, start: int, end: int) -> set[str]:
    return {name for at, name, is_set in _uses(code) if is_set and start <= at < end}


@functools.lru_cache(maxsize=64)
def _uses(code: CodeType) -> list[tuple[int, str, bool]]:
    """Give each use of a variable: its offset, its name, and whether it is set there."""
    uses = []
    for step in _steps(code):
        if any(kind in step.opname for kind in ("_NAME", "_FAST", "_GLOBAL", "_DEREF")):
            # From Python 3.13 on, one step may use two, as STORE_FAST_LOAD_FAST does.
            verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            uses += [
                (step.offset, name, verb == "STORE")
                for verb, name in zip(verbs, names, strict=False)
            ]
    return uses


@functools.lru_cache(maxsize=64)
def _loops(code: CodeType) -> list[_For]:
    steps = _steps(code)
    loops = []
    for index, step in enumerate(steps):
        if step.opname == "FOR_ITER":
            body = (s for s in steps[index + 1 :] if not s.opname.startswith(("STORE_", "UNPACK_")))
            loops.append(_For(steps[index - 1].offset, next(body).offset, step.argval))
    return loops
