"""Sees the notebook's writes that leave its values as they were, such as `epoch = 0` again.

Kept ranks may have moved on from such a value, so the write is a change although nothing differs.
Only running code shows it. So each statement is traced while ranks are kept, up to a limit.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.serialization import process_state, write_sites
from xla_magic.serialization.graph import kinds, parts
from xla_magic.serialization.graph.changes import EVERYTHING
from xla_magic.serialization.graph.parts import Step
from xla_magic.serialization.write_sites import Path, Site

MOST_EVENTS = 200_000
"""Of one statement: its calls, and the instructions of the functions that may write."""
_METHODS = frozenset({"clear", "fill", "update", "pop", "add", "discard", "setattr", "delattr"})


@dataclass
class Writes:
    """Since the last kept cell."""

    names: set[str] = field(default_factory=set)
    places: dict[int, set[Step]] = field(default_factory=dict)
    settings: set[str] = field(default_factory=set)
    environment: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    """The names in the user's code that has run."""
    is_complete: bool = False
    """Whether a watcher sees the code that runs."""

    def add(self, later: Writes) -> None:
        for name in ("names", "settings", "environment", "mentioned"):
            getattr(self, name).update(getattr(later, name))
        for key, steps in later.places.items():
            self.places.setdefault(key, set()).update(steps)

    def may_have_used(self, root: Step) -> bool:
        return root.how == "module" or root.key in self.mentioned or "globals" in self.mentioned

    def surroundings(self) -> dict[str, Any]:
        """The parts of the process's state that otherwise travel only when they differ."""
        names = self.environment & os.environ.keys()
        again: dict[str, Any] = {"environment": {name: os.environ[name] for name in names}}
        return again | ({"directory": os.getcwd()} if "directory" in self.settings else {})


class Watcher:
    """For one statement."""

    def __init__(
        self,
        namespace: dict[str, Any],
        writes: Callable[[], Writes],
        is_tracked: Callable[[object], bool],
    ) -> None:
        self._namespace, self._writes, self._is_tracked = namespace, writes, is_tracked
        self._budget = MOST_EVENTS
        self._unwatched: list[tuple[FrameType, int]] = []

    @contextlib.contextmanager
    def watching(self, statement: CodeType) -> Iterator[None]:
        self._writes().mentioned.update(statement.co_names)
        if sys.gettrace() is not None:  # A debugger's.
            self._writes().names.update(_surely_set(statement))
            yield
            return
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this first.
        sys.settrace(self._called)
        try:
            yield
        finally:
            if sys.gettrace() == self._called:
                sys.settrace(None)

    def note_the_rest(self) -> None:
        """The statement has succeeded, so it has made the writes that no jump goes past."""
        for frame, offset in self._unwatched:
            for place, site in write_sites.find(frame.f_code).items():
                if place >= offset and site.is_sure:
                    self._note(frame, site)

    def _called(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        self._budget -= 1
        if self._budget < 0 or code.co_name == "set_trace":
            return self._stop(frame)
        if self._is_users(frame):
            self._writes().mentioned.update(code.co_names)
        elif origins.is_ours(code.co_filename) or not self._may_write(frame):
            return None
        if not write_sites.find(code):
            return None
        frame.f_trace_lines, frame.f_trace = False, self._stepped
        frame.f_trace_opcodes = True
        return self._stepped

    def _stepped(self, frame: FrameType, event: str, _: object) -> Any:
        self._budget -= 1
        if self._budget < 0:
            return self._stop(frame)
        if event == "opcode" and (site := write_sites.find(frame.f_code).get(frame.f_lasti)):
            self._note(frame, site)
        return self._stepped

    def _stop(self, innermost: FrameType) -> None:
        sys.settrace(None)
        frame: FrameType | None = innermost
        while frame:
            if frame.f_trace == self._stepped:
                frame.f_trace, frame.f_trace_opcodes, frame.f_trace_lines = None, False, True
                if frame.f_locals is self._namespace:
                    self._unwatched.append((frame, frame.f_lasti))
            frame = frame.f_back

    def _is_users(self, frame: FrameType) -> bool:
        path = frame.f_globals.get("__file__")
        is_module = isinstance(path, str) and origins.is_users(path)
        return is_module or frame.f_globals is self._namespace

    def _may_write(self, frame: FrameType) -> bool:
        """A library's function counts if it seeds, or is a method of an object that ranks have."""
        code = frame.f_code
        if not process_state.SETTER_NAMES.isdisjoint(code.co_names):
            return True
        is_method = code.co_argcount and code.co_name != "__setattr__"
        return bool(is_method) and self._is_tracked(frame.f_locals.get(code.co_varnames[0]))

    def _note(self, frame: FrameType, site: Site) -> None:
        with suppress(Exception):  # The statement itself is about to raise, or looks up oddly.
            if site.action == "call":
                self._note_call(frame, site)
            elif site.action != "name":
                key = site.key if site.action == "attribute" else _resolve(frame, site.key)
                self._note_store(frame, _resolve(frame, site.owner), site.action, key)
            elif frame.f_globals is not self._namespace:
                self._write(
                    sys.modules.get(frame.f_globals["__name__"]), Step("attribute", site.key)
                )
            elif frame.f_locals is self._namespace or frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                # Taking an object from itself, as in `model = model.eval()`, is no new start.
                is_own = site.key in self._namespace and self._is_tracked(self._namespace[site.key])
                if not is_own or site.owner:
                    self._writes().names.add(site.key)

    def _note_store(self, frame: FrameType, owner: Any, how: str, key: Any) -> None:
        if owner is os.environ and how == "item" and self._is_users(frame):
            self._writes().environment.add(key)
        elif owner is self._namespace and how == "item":
            self._writes().names.add(key)
        elif how == "item" and (kinds.of(owner) is kinds.Kind.DATA or type(key) is slice):
            if self._is_users(frame):
                self._write(owner, EVERYTHING)
        elif self._is_tracked(owner) and key is not _UNKNOWN:
            step = Step("attribute" if how == "attribute" else "item", key)
            # A library also stores objects where they are, as `model.cpu()` does.
            if self._is_users(frame) or type(_part(owner, step)) in kinds.ATOMS:
                self._write(owner, step)

    def _note_call(self, frame: FrameType, site: Site) -> None:
        name, (arguments, keywords) = site.owner[-1][1], site.key
        if not isinstance(name, str):
            return
        if name in process_state.SETTER_NAMES:
            for path in (site.owner, site.owner[:-1]):
                if path and (setting := process_state.setter_of(_resolve(frame, path))):
                    self._writes().settings.add(setting)
        is_in_place = name.endswith("_") and name not in ("requires_grad_", "share_memory_")
        if not (is_in_place or name in (*_METHODS, "seed", "manual_seed")) or not self._is_users(
            frame
        ):
            return
        values = [_resolve(frame, path) for path in arguments[:2]]
        if name in ("setattr", "delattr"):
            if isinstance(values[1], str):
                self._write(values[0], Step("attribute", values[1]))
            return
        owner = _resolve(frame, site.owner[:-1])
        if name in ("clear", "fill", "seed", "manual_seed") or (is_in_place and name[-2:] != "__"):
            self._write(owner, EVERYTHING)
        elif name == "update" and isinstance(owner, dict):
            given = values[0] if values and isinstance(values[0], dict) else ()
            for key in (*given, *keywords):
                self._write(owner, Step("item", key))
        elif isinstance(owner, dict | set) and values and values[0] is not _UNKNOWN:
            self._write(owner, Step("item", values[0]))

    def _write(self, owner: object, step: Step) -> None:
        if self._is_tracked(owner):
            self._writes().places.setdefault(id(owner), set()).add(step)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Around our own work in the middle of a statement."""
    tracer = sys.gettrace()
    is_ours = isinstance(getattr(tracer, "__self__", None), Watcher)
    if is_ours:
        sys.settrace(None)
    try:
        yield
    finally:
        if is_ours:
            sys.settrace(tracer)


_UNKNOWN = object()


def _surely_set(code: CodeType) -> Iterator[str]:
    sites = write_sites.find(code).values()
    return (site.key for site in sites if site.action == "name" and site.is_sure)


def _resolve(frame: FrameType, path: Path) -> Any:
    """Without running any of the user's code, such as a property."""
    found = _UNKNOWN
    for how, key in path:
        if how == "name":
            spaces = (frame.f_locals, frame.f_globals, frame.f_builtins)
            found = next((space[key] for space in spaces if key in space), _UNKNOWN)
        elif how == "constant":
            found = key
        else:
            found = _part(found, Step(how, _resolve(frame, key) if how == "item" else key))
    return found


def _part(owner: Any, step: Step) -> Any:
    if kinds.is_a(type(owner), "torch", "Tensor") and step.how == "attribute":
        return owner if step.key == "data" else owner.grad if step.key == "grad" else _UNKNOWN
    if step.how == "item" and type(owner) in (dict, list, tuple):
        return owner.get(step.key, _UNKNOWN) if type(owner) is dict else owner[step.key]
    if kinds.is_a(type(owner), "torch.nn", "Module"):
        own = vars(owner)
        if step.how == "item" and isinstance(step.key, int):
            return list(own["_modules"].values())[step.key]
        for table in (own, own["_modules"], own["_parameters"], own["_buffers"]):
            if step.key in table:
                return table[step.key]
    if step.how == "item":
        return parts.read(owner).take(step)
    found = inspect.getattr_static(owner, step.key, _UNKNOWN)
    return getattr(owner, step.key) if inspect.ismemberdescriptor(found) else found
