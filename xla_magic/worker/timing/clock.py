"""A rank's account of its time.

Waits that pass through our patches are timed exactly, as sections. The rest is shared out by
samples of the rank's stack, so the parts add up to the whole.
"""

from __future__ import annotations

import collections
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar

from xla_magic import origins, system
from xla_magic.checks.mistakes import Mistake
from xla_magic.protocol.profiles import FIXES, Change, Cost, Kind, Line, Profiled
from xla_magic.protocol.ranks import Compiled
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import frames
from xla_magic.worker.inspection.stacks import NOWHERE, Lines, every_stack
from xla_magic.worker.timing.fallbacks import SEARCH_PAUSE_SECONDS, FallbackFinder
from xla_magic.worker.timing.recompiles import Recompiles, Site

T = TypeVar("T")
Key = tuple[Line, Kind, str]
_SAMPLE_SECONDS = 0.04
_LONG_COMPILE_SECONDS = 1.0
_SUSPICIOUS_STREAK = 10
_HOST_SECONDS_A_STEP = 0.02
_MOST_COSTS, _MOST_CUTS = 16, 1000
_PARTS = {Kind.INPUT: "input", Kind.PEERS: "peers", Kind.FALLBACK: "fallback"}
_PARTS |= {Kind.READ: "device", Kind.DEVICE: "device", Kind.PYTHON: "python", Kind.HOST: "python"}
_TORCH = os.sep + "torch"
_COLLECTIVES = os.path.join("distributed", "distributed_c10d.py")


@dataclass(slots=True)
class _Section:
    kind: Kind
    line: Line
    began: float
    compilations: int
    inner: float = 0
    """The seconds of the sections within it."""
    site: Site | None = None
    """Where it runs a graph, if it does."""
    graph: Any = None
    compile_seconds: float = 0
    """The rank's total when it began."""


class Clock(Hook):
    _began: float
    _open: list[_Section]
    _step: tuple[float, int]

    def __init__(self, rank: RankContext) -> None:
        self._rank, self._runtime = rank, rank.runtime
        self._running = threading.Event()
        self._sampler: threading.Thread | None = None
        self._lines, rank.timer = Lines(rank.cells), self

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._lines = Lines(self._rank.cells)
        self._began, self._open, self._ident = time.perf_counter(), [], threading.get_ident()
        self._native_id = threading.get_native_id()
        self._timed: dict[Key, float] = collections.defaultdict(float)
        self._counts: dict[Key, int] = collections.defaultdict(int)
        self._sampled: dict[Key, float] = collections.defaultdict(float)
        self._loading: dict[Line, collections.Counter[Line]] = {}
        """For each loop that waits for input, where the data set was seen."""
        self._loose: collections.Counter[Key] = collections.Counter()
        """Where compilations began outside any section, as under torch.compile."""
        self._recompiles = Recompiles(self._runtime)
        self._fallbacks = FallbackFinder(self._runtime.fallbacks)
        self._compiled = self._runtime.compilations()
        self._compile_start = self._runtime.compile_seconds()
        self._steps, self._syncs, self._step = 0, 0, (self._began, -1)
        self._cuts = 0
        """How many graphs have been run since the last sync, reads aside."""
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=50)
        self._running.set()
        if not self._sampler:
            self._sampler = threading.Thread(None, self._sample_on, "xla_magic clock", daemon=True)
            self._sampler.start()

    def optimized(self, optimizer: Any, count: int) -> None:
        if count > self._steps:
            self._steps = count
            self._note_step()

    def stepped(self) -> None:
        self._syncs, self._cuts = self._syncs + 1, 0
        self._recompiles.new_inputs.clear()  # They have been through their graphs.
        if not self._steps:
            self._note_step()

    def cell_ended(self) -> None:
        self._runtime.record_lines(False)

    def job_ended(self, error: BaseException | None) -> None:
        self._running.clear()
        if graphs := self._runtime.take_compiled():
            self._rank.channel.send(Compiled(graphs))

    @property
    def warm_steps(self) -> int:
        """How many steps have passed without a compilation, up to 50."""
        return len(self._step_seconds)

    @property
    def step_seconds(self) -> float:
        return statistics.median(self._step_seconds.copy()) if self.warm_steps > 2 else 0

    def note_input(self, source: Hashable, value: Any, *, is_last: bool = False) -> None:
        if self._counts_here():
            line = self._lines.innermost(sys._getframe(1))
            self._recompiles.note_input(source, line, value, is_last=is_last)

    def note_upload(self, caller: FrameType, tensor: Any) -> None:
        if self._lines.is_users(caller.f_code.co_filename):
            self.note_input((caller.f_code, caller.f_lasti), tensor)

    def time(self, kind: Kind, call: Callable[[], T], tensors: list[Any] | None = None) -> T:
        """A READ runs the graph of `tensors`, and a DEVICE without any runs all that is pending."""
        section = None
        with harmlessly:
            if self._counts_here():
                section = self._begin(kind, tensors)
        if section is None:
            return call()
        try:
            return call()
        finally:
            with harmlessly:
                self._end(section)

    def _begin(self, kind: Kind, tensors: list[Any] | None) -> _Section:
        frame = self._own_frame()
        line, recompiles = self._lines.innermost(frame), self._recompiles
        section = _Section(kind, line, 0, self._note_loose_compilations(line))
        if kind is Kind.READ or (kind is Kind.DEVICE and tensors is None):
            # Collectives between CPUs cut a step into several graphs, perhaps at one place.
            self._cuts += kind is Kind.DEVICE and self._cuts < _MOST_CUTS
            key = line, _caller(frame), kind, self._cuts
            section.site = recompiles.sites.get(key) or recompiles.sites.setdefault(key, Site(line))
            section.compile_seconds = self._runtime.compile_seconds()
            with harmlessly:
                section.graph = recompiles.before(section.site, tensors)
        section.began = time.perf_counter()
        self._open.append(section)
        return section

    def _end(self, section: _Section) -> None:
        whole = time.perf_counter() - section.began
        seconds, key = whole - section.inner, (section.line, section.kind, "")
        try:
            if section.site:
                seconds -= self._note_run(section.site, section, seconds)
        finally:
            self._timed[key] += seconds
            self._counts[key] += 1
            self._open.pop()
            if self._open:
                self._open[-1].inner += whole

    def _own_frame(self) -> FrameType:
        """Give the rank's innermost frame, also in one of autograd's threads."""
        if threading.get_ident() == self._ident:
            return sys._getframe(2)
        return frames.of(self._ident)[0][0]

    def doing(self) -> str:
        section = self._open[-1] if self._open[-1:] else None
        if not section or not self._is_compiling(section):
            return ""
        is_long = time.perf_counter() - section.began > _LONG_COMPILE_SECONDS
        return f"compiling, {self._lines.describe(section.line)[0]}" * is_long

    def report(self) -> tuple[dict[str, float], Profiled]:
        """From any thread. Gives the seconds by part, and the costliest lines."""
        now, seconds, counts = time.perf_counter(), self._timed.copy(), self._counts.copy()
        whole, end = now - self._began, now
        for section in self._open[::-1]:
            kind = Kind.COMPILE if self._is_compiling(section) else section.kind
            seconds[section.line, kind, ""] += max(end - section.began - section.inner, 0)
            end = section.began
        for site in (own for own in list(self._recompiles.sites.values()) if own.count):
            key = self._key_of(site.change or Change(Kind.RECOMPILE), site.line)
            key = next((own for own in seconds if own[:2] == key[:2]), key)
            seconds[key], counts[key] = seconds[key] + site.seconds, counts[key] + site.count
        rest, sampled = max(whole - sum(seconds.values()), 0), self._sampled.copy()
        in_sections = sum(own for (_, kind, _), own in seconds.items() if kind not in _PARTS)
        loose = min(
            max(self._runtime.compile_seconds() - self._compile_start - in_sections, 0), rest
        )
        in_fallbacks = sum(own for (_, kind, _), own in sampled.items() if kind is Kind.FALLBACK)
        loose_at = (
            {} if in_fallbacks else dict(self._loose)
        )  # A fallback is why its inputs compile.
        for key, count in loose_at.items():
            seconds[key], counts[key] = seconds[key] + loose * count / sum(loose_at.values()), count
        scale = (rest - loose * bool(loose_at)) / (sum(sampled.values()) or 1)
        for key, own in (sampled or {(NOWHERE, Kind.PYTHON, ""): 1.0}).items():
            seconds[self._as_python(key, own * scale)] += own * scale
        parts: dict[str, float] = collections.defaultdict(float)
        for (_, kind, _), own in seconds.items():
            parts[_PARTS.get(kind, "compiling")] += own
        top = sorted(seconds, key=lambda key: (key[1] in (Kind.READ, Kind.FALLBACK), seconds[key]))[
            -4:
        ]
        top = list(dict.fromkeys([*sorted(seconds, key=seconds.__getitem__)[-_MOST_COSTS:], *top]))
        costs = [self._cost(key, seconds[key], counts.get(key, 0)) for key in top]
        rounded = {part: round(own, 3) for part, own in parts.items()}
        return rounded, Profiled(round(whole, 3), self._steps or self._syncs, costs)

    def _as_python(self, key: Key, seconds: float) -> Key:
        """Work on the host keeps a device waiting only if there is much of it in each step."""
        is_slight = self._steps < 3 or seconds / self._steps < _HOST_SECONDS_A_STEP
        return (key[0], Kind.PYTHON, "") if key[1] is Kind.HOST and is_slight else key

    def _cost(self, key: Key, seconds: float, count: int) -> Cost:
        line, kind, detail = key
        if kind is Kind.INPUT and (seen := self._loading.get(line)):
            detail = "{}: {}".format(*self._lines.describe(seen.copy().most_common(1)[0][0]))
        return Cost(*self._lines.describe(line), kind.value, round(seconds, 3), count, detail)

    def _key_of(self, change: Change, line: Line) -> Key:
        cause = next(filter(None, map(self._lines.resolved, change.lines)), line)
        return cause, change.kind, change.detail

    def _counts_here(self) -> bool:
        """Autograd's threads work while the rank's waits for them."""
        if not self._running.is_set() or self._rank.is_child:
            return False
        return (
            threading.get_ident() == self._ident
            or sys.modules["torch"]._C._current_graph_task_id() >= 0
        )

    def _is_compiling(self, section: _Section) -> bool:
        has_begun = self._runtime.compilations() > section.compilations
        return (
            section.kind in (Kind.READ, Kind.DEVICE) and has_begun and self._runtime.is_compiling()
        )

    def _note_run(self, site: Site, section: _Section, most: float) -> float:
        """Gives how long it compiled."""
        self._compiled = self._runtime.compilations()
        seconds, generates = 0.0, False
        if self._compiled > section.compilations:
            seconds = min(self._runtime.compile_seconds() - section.compile_seconds, most)
            generates = _generates(self._own_frame())
        if not self._recompiles.after(site, section.graph, seconds, generates=generates):
            if seconds:
                self._timed[site.line, Kind.COMPILE, ""] += seconds
                self._counts[site.line, Kind.COMPILE, ""] += 1
        elif site.streak == _SUSPICIOUS_STREAK:
            line, kind, detail = self._key_of(site.change or Change(Kind.RECOMPILE), site.line)
            where, code = self._lines.describe(line)
            self._rank.warn(
                f"XLA compiles a new graph at every step ({where}: {code}), which is slow"
                f"{f': {detail}' * bool(detail)}. {FIXES[kind]}",
                Mistake.RECOMPILES,
                where,
            )
        return seconds

    def _note_loose_compilations(self, line: Line) -> int:
        before, self._compiled = self._compiled, self._runtime.compilations()
        if self._compiled > before and not self._open:
            change = next(iter(self._recompiles.new_inputs.copy().values()), Change(Kind.COMPILE))
            key = self._key_of(change, line)
            self._loose[next((own for own in self._loose.copy() if own[:2] == key[:2]), key)] += 1
        return self._compiled

    def _note_step(self) -> None:
        (then, compiled), self._step = (
            self._step,
            (time.perf_counter(), self._runtime.compilations()),
        )
        if compiled == self._step[1]:
            self._step_seconds.append(self._step[0] - then)

    def _sample_on(self) -> None:
        """Ranks that share a core take fewer samples each, so that together they cost no more."""
        pause = _SAMPLE_SECONDS * max(self._rank.plan.siblings / system.cores(), 1)
        while self._running.wait():
            before = time.perf_counter()
            time.sleep(SEARCH_PAUSE_SECONDS if self._fallbacks.is_searching else pause)
            if self._running.is_set():
                with harmlessly:
                    self._sample(time.perf_counter() - max(before, self._began))

    def _sample(self, seconds: float) -> None:
        fallback = self._fallbacks.begun()
        waiting = self._open[-1:]
        if waiting and waiting[0].kind is not Kind.INPUT:
            return
        stacks = every_stack(None if waiting else self._ident)
        if waiting and waiting[0].kind is Kind.INPUT:
            lines = set(map(self._lines.first, stacks.values())) - {NOWHERE, waiting[0].line}
            self._loading.setdefault(waiting[0].line, collections.Counter()).update(lines)
        if waiting or not (stack := stacks.get(self._ident)):
            return
        line, code = self._lines.first(stack), stack[0][0]
        path = code.co_filename
        if fallback:
            self._fallbacks.sighted(stack[0], fallback)
        self._note_loose_compilations(line)
        if operation := self._fallbacks.places.get(stack[0], ""):
            kind = Kind.FALLBACK
        elif self._rank.plan.world_size > 1 and self._waits_in_gloo(code):
            kind = Kind.PEERS
        else:
            is_host = (
                self._steps
                and self._runtime.is_lazy
                and _TORCH not in path
                and not origins.is_ours(path)
            )
            kind = Kind.HOST if is_host else Kind.PYTHON
        self._sampled[line, kind, operation] += seconds

    def _waits_in_gloo(self, code: CodeType) -> bool:
        """DDP waits within the backward pass, which else keeps this thread busy on a CPU."""
        is_backward = code.co_name == "_engine_run_backward"
        is_plain = self._rank.plan.device == "cpu" and not self._runtime.is_lazy
        sleeps = is_backward and is_plain and system.is_sleeping(self._native_id)
        return sleeps or code.co_filename.endswith(_COLLECTIVES)


def timed(kind: Kind, call: Callable[[], T]) -> T:
    clock = context.hook(Clock)
    return clock.time(kind, call) if clock else call()


def _caller(frame: FrameType | None) -> object:
    """A library's trainer runs graphs at several places, all below one line of the user's."""
    while frame and (origins.is_ours(path := frame.f_code.co_filename) or _TORCH in path):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)


def _generates(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith("transformers.generation"):
        frame = frame.f_back
    return frame is not None
