"""Times a rank's sections, counts its steps, and reports. This folder's __init__ has the terms.

The rank's thread opens and closes sections, a thread of the clock's takes samples, and the pulse's
thread asks for reports. They share no lock, so readers copy what the rank may be changing.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar

from xla_magic.checks import mistakes
from xla_magic.protocol.profiles import Cost, GraphChange, Kind, Line, Profiled, fix_for
from xla_magic.protocol.ranks import Compiled
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import frames
from xla_magic.worker.timing.account import Account, Cause, StepTimes, Total
from xla_magic.worker.timing.recompiles import Recompiles, Site
from xla_magic.worker.timing.sampling import Samples, is_torchs_or_ours

T = TypeVar("T")
_LONG_COMPILE_SECONDS = 1.0
_SUSPICIOUS_STREAK = 10
_MOST_CUTS = 1000


@dataclass(slots=True)
class _Section:
    line: Line
    kind: Kind
    compilations_before: int
    compile_seconds_before: float = 0
    began: float = 0
    inner_seconds: float = 0
    """The time of the sections within it, which is charged to them."""
    site: Site | None = None
    graph: Any = None


class Clock(Hook):
    def __init__(self, rank: RankContext) -> None:
        super().__init__(rank)
        rank.clock = self
        self._runtime = rank.runtime
        self.running = threading.Event()
        self._sampler = threading.Thread(None, self._sample_on, "xla_magic clock", daemon=True)

    def cell_started(self, *_: object) -> None:
        self._began: float = time.perf_counter()
        self._ident = threading.get_ident()
        self._open: list[_Section] = []
        self._account = Account()
        self._samples: Samples = Samples(self._rank)
        self._recompiles = Recompiles(self._runtime)
        self._compilations = self._runtime.compilations()
        self._compile_seconds_before = self._runtime.compile_seconds()
        self._untimed = Account()
        """The compilations that began outside any section, as under torch.compile.

        Their own times are not known, so each counts as a second until the report scales them.
        """
        self._trainers: set[Line] = set()
        """The lines that call transformers' Trainer."""
        self.steps = self._syncs = 0
        self._cuts = 0
        """How many graphs have been run since the last sync, reads aside."""
        self.step_times = StepTimes()
        self.running.set()
        if self._sampler.ident is None:
            self._sampler.start()

    def optimized(self, optimizer: Any, count: int) -> None:
        if count == 1 and self._is_in_transformers("trainer"):
            self._trainers.add(self.line())
        if count > self.steps:
            self.steps = count
            self.step_times.end_step(self._runtime.compilations())

    def stepped(self) -> None:
        self._syncs += 1
        self._cuts = 0
        self._recompiles.synced()
        if not self.steps:
            self.step_times.end_step(self._runtime.compilations())

    def cell_ended(self) -> None:
        self._runtime.record_lines(False)

    def job_ended(self, error: BaseException | None) -> None:
        self.running.clear()
        if graphs := self._runtime.take_compiled():
            self._rank.channel.send(Compiled(graphs))

    def line(self) -> Line:
        """Give the user's line that the rank is at."""
        return self._rank.cells.users_line(self._stack())

    def note_input(self, source: Hashable, value: Any, *, is_last: bool = False) -> None:
        if self._is_in_cell():
            self._recompiles.note_input(source, self.line(), value, is_last=is_last)

    def note_upload(self, caller: FrameType, tensor: Any) -> None:
        if self._rank.cells.is_users(caller.f_code.co_filename):
            self.note_input((caller.f_code, caller.f_lasti), tensor)

    def time(self, kind: Kind, call: Callable[[], T], tensors: list[Any] | None = None) -> T:
        """Make a call, and time it as a section.

        A READ runs the graph of `tensors`. A DEVICE runs all that is pending if `tensors` is None,
        and else it only waits.
        """
        section = None
        with harmlessly:
            if self._is_in_cell():
                section = self._begin(kind, tensors)
        try:
            return call()
        finally:
            if section:
                with harmlessly:
                    self._end(section)

    def _is_in_cell(self) -> bool:
        """Autograd's threads count too, since the rank's thread waits while they work."""
        if not self.running.is_set() or self._rank.is_child:
            return False
        if self._open and self._open[-1].kind is Kind.PROMPT:  # The user typed it into pdb.
            return False
        is_ranks_thread = threading.get_ident() == self._ident
        return is_ranks_thread or sys.modules["torch"]._C._current_graph_task_id() >= 0

    def _stack(self) -> Iterable[tuple[CodeType, int]]:
        """Give the stack of the rank's thread, also from one of autograd's threads."""
        if threading.get_ident() == self._ident:
            return frames.up_from(sys._getframe(2))
        return frames.of(self._ident)

    def _is_in_transformers(self, module: str) -> bool:
        path = os.path.join(os.sep, "transformers", module)
        return any(path in code.co_filename for code, _ in self._stack())

    def _begin(self, kind: Kind, tensors: list[Any] | None) -> _Section:
        line = self.line()
        section = _Section(line, kind, self._count_compilations(line))
        if kind is Kind.READ or (kind is Kind.DEVICE and tensors is None):
            # Collectives between CPUs cut a step into several graphs, perhaps at one place.
            if kind is Kind.DEVICE and self._cuts < _MOST_CUTS:
                self._cuts += 1
            # The sites in a library's trainer are all below one line of the user's.
            callers = (frame for frame in self._stack() if not is_torchs_or_ours(frame[0]))
            section.site = self._recompiles.sites[line, next(callers, None), kind, self._cuts]
            section.compile_seconds_before = self._runtime.compile_seconds()
            if section.site.watched_runs:
                with harmlessly:
                    section.graph = self._runtime.read_graph(tensors)
        section.began = time.perf_counter()
        self._open.append(section)
        return section

    def _end(self, section: _Section) -> None:
        whole = time.perf_counter() - section.began
        seconds = whole - section.inner_seconds
        try:
            if section.site:
                seconds -= self._charge_compiling(section.site, section, seconds)
        finally:
            self._account.add((section.line, section.kind), seconds)
            self._open.pop()
            if self._open:
                self._open[-1].inner_seconds += whole
        self.step_times.note_section(section.line, section.kind, seconds)

    def _charge_compiling(self, site: Site, section: _Section, most: float) -> float:
        """Charge the time that a section spent compiling to its own cause, and give that time."""
        self._compilations = self._runtime.compilations()
        seconds = 0.0
        if self._compilations > section.compilations_before:
            seconds = min(self._runtime.compile_seconds() - section.compile_seconds_before, most)
        if not seconds:
            self._recompiles.note_cached_run(site, section.graph)
            return 0
        generates = self._is_in_transformers("generation")
        if not self._recompiles.note_compilation(site, section.graph, seconds, generates=generates):
            self._account.add((section.line, Kind.COMPILE), seconds)
        elif site.streak == _SUSPICIOUS_STREAK:
            line, kind = self._blame(site.change, section.line)
            where, code = self._rank.cells.describe(line)
            detail = f": {site.change.detail}" if site.change.detail else ""
            fix = fix_for(kind, is_trainers=line in self._trainers)
            warning = mistakes.RECOMPILES.warning(where=where, code=code, detail=detail, fix=fix)
            self._rank.warn(warning)
        return seconds

    def _count_compilations(self, line: Line) -> int:
        """Give the rank's count of compilations. Blame this line for one that no section saw."""
        before = self._compilations
        self._compilations = self._runtime.compilations()
        if self._compilations > before and not self._open:
            change = self._recompiles.new_shape() or GraphChange(Kind.COMPILE)
            self._untimed.add(self._blame(change, line), seconds=1, detail=change.detail)
        return self._compilations

    def _blame(self, change: GraphChange, otherwise: Line) -> Cause:
        return self._rank.cells.first_users_line(change.lines) or otherwise, change.kind

    def _sample_on(self) -> None:
        while self.running.wait():
            before = time.perf_counter()
            time.sleep(self._samples.pause())
            seconds = time.perf_counter() - max(before, self._began)
            with harmlessly:
                if sections := self._open.copy():
                    self._samples.take_in_section(sections[-1].line, sections[-1].kind)
                elif self.running.is_set():
                    line = self._samples.take(seconds, has_stepped=self.steps > 0)
                    self._count_compilations(line)

    def doing(self) -> str:
        """Describe a long compilation that is going on, or give an empty text."""
        sections = self._open.copy()
        if not sections or time.perf_counter() - sections[-1].began <= _LONG_COMPILE_SECONDS:
            return ""
        where, _ = self._rank.cells.describe(sections[-1].line)
        return f"compiling, {where}" if self._is_compiling(sections[-1]) else ""

    def _is_compiling(self, section: _Section) -> bool:
        may_compile = section.kind in (Kind.READ, Kind.DEVICE)
        has_begun = self._runtime.compilations() > section.compilations_before
        return may_compile and has_begun and self._runtime.is_compiling()

    def report(self) -> tuple[dict[str, float], Profiled]:
        """Give the cell's seconds so far by part, and its costliest lines."""
        now = end = time.perf_counter()
        account = Account(self._account)
        for section in self._open[::-1]:
            kind = Kind.COMPILE if self._is_compiling(section) else section.kind
            so_far = end - section.began - section.inner_seconds
            account.add((section.line, kind), max(so_far, 0), times=0)
            end = section.began
        prompts = [(line, kind) for line, kind in account if kind is Kind.PROMPT]
        at_prompts = sum(account.pop(cause).seconds for cause in prompts)
        seconds = now - self._began - at_prompts
        for (line, *_), site in list(self._recompiles.sites.items()):
            if site.recompilations:
                cause = self._blame(site.change, line)
                account.add(cause, site.recompile_seconds, site.recompilations, site.change.detail)
        if not self._samples.fallbacks:  # A fallback is why its inputs compile.
            compiling = self._runtime.compile_seconds() - self._compile_seconds_before
            untimed = min(compiling - account.by_part()["compiling"], seconds - account.seconds())
            for cause, share in self._untimed.scaled_to(max(untimed, 0)).items():
                account.add(cause, *share)
        self._samples.share_out(max(seconds - account.seconds(), 0), account, self.steps)
        parts = {part: round(spent, 3) for part, spent in account.by_part().items()}
        costs = [self._cost(*cause, account[cause]) for cause in account.costliest()]
        steps = self.steps or self._syncs
        return parts, Profiled(round(seconds, 3), steps, costs, round(at_prompts, 3))

    def _cost(self, line: Line, kind: Kind, total: Total) -> Cost:
        where, code = self._rank.cells.describe(line)
        detail = self._samples.slowest_loading(line) if kind is Kind.INPUT else total.detail
        seconds = round(total.seconds, 3)
        return Cost(where, code, kind.value, seconds, total.times, detail, line in self._trainers)


def monitored_rank() -> RankContext | None:
    """Give the caller's rank while the monitor watches its cell. A fork of the rank has none."""
    rank = context.find_unforked()
    return rank if rank and rank.clock and rank.clock.running.is_set() else None
