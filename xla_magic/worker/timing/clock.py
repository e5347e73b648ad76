"""Times a rank's sections, counts its steps, and reports. This folder's __init__ has the terms.

The rank's thread opens and closes sections, a thread of the clock's takes samples, and the pulse's
thread asks for reports. They share no lock, so readers copy what the rank may be changing.
"""

import collections
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from xla_magic import origins
from xla_magic.checks import mistakes
from xla_magic.protocol.profiles import Cost, GraphChange, Kind, Line, Profiled, fix_for
from xla_magic.protocol.ranks import Compiled
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import frames
from xla_magic.worker.timing.account import Account, CostCause
from xla_magic.worker.timing.lines import UsersLines
from xla_magic.worker.timing.recompiles import Recompiles, Site
from xla_magic.worker.timing.sampling import TORCH, Samples
from xla_magic.worker.timing.steps import StepTimes

T = TypeVar("T")
_LONG_COMPILE_SECONDS = 1.0
_SUSPICIOUS_STREAK = 10
_MOST_CUTS = 1000


@dataclass(slots=True)
class _Section:
    cause: CostCause
    compilations_before: int
    compile_seconds_before: float = 0
    began: float = 0
    inner_seconds: float = 0
    """The time of the sections within it, which is charged to them."""
    site: Site | None = None
    graph: Any = None


class Clock(Hook):
    def __init__(self, rank: RankContext) -> None:
        rank.clock = self
        self._rank = rank
        self._runtime = rank.runtime
        self._lines = UsersLines(rank.cells)
        self._running = threading.Event()
        self._sampler = threading.Thread(None, self._sample_on, "xla_magic clock", daemon=True)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._began: float = time.perf_counter()
        self._ident = threading.get_ident()
        self._lines = UsersLines(self._rank.cells)
        self._open: list[_Section] = []
        self._account = Account()
        self._samples: Samples = Samples(self._rank, self._lines)
        self._recompiles = Recompiles(self._runtime)
        self._compilations = self._runtime.compilations()
        self._compile_seconds_before = self._runtime.compile_seconds()
        self._untimed: collections.Counter[CostCause] = collections.Counter()
        """The compilations that began outside any section, as under torch.compile."""
        self._trainers: set[Line] = set()
        """The lines that call transformers' Trainer."""
        self._steps = self._syncs = 0
        self._cuts = 0
        """How many graphs have been run since the last sync, reads aside."""
        self.step_times = StepTimes()
        self._running.set()
        if self._sampler.ident is None:
            self._sampler.start()

    def optimized(self, optimizer: Any, count: int) -> None:
        if count == 1 and _is_within(sys._getframe(), "transformers.trainer"):
            self._trainers.add(self._lines.above(sys._getframe()))
        if count > self._steps:
            self._steps = count
            self.step_times.end_step(self._runtime.compilations())

    def stepped(self) -> None:
        self._syncs += 1
        self._cuts = 0
        self._recompiles.synced()
        if not self._steps:
            self.step_times.end_step(self._runtime.compilations())

    def cell_ended(self) -> None:
        self._runtime.record_lines(False)

    def job_ended(self, error: BaseException | None) -> None:
        self._running.clear()
        if graphs := self._runtime.take_compiled():
            self._rank.channel.send(Compiled(graphs))

    @property
    def step_seconds(self) -> float:
        return self.step_times.seconds()

    def note_input(self, source: Hashable, value: Any, *, is_last: bool = False) -> None:
        if self._is_in_cell():
            line = self._lines.above(sys._getframe(1))
            self._recompiles.inputs.note(source, line, value, is_last=is_last)

    def note_upload(self, caller: FrameType, tensor: Any) -> None:
        if self._lines.is_users(caller.f_code.co_filename):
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
        if section is None:
            return call()
        try:
            return call()
        finally:
            with harmlessly:
                self._end(section)

    def _is_in_cell(self) -> bool:
        """Autograd's threads count too, since the rank's thread waits while they work."""
        if not self._running.is_set() or self._rank.is_child:
            return False
        if self._open and self._open[-1].cause.kind is Kind.PROMPT:  # The user typed it into pdb.
            return False
        if threading.get_ident() == self._ident:
            return True
        return bool(sys.modules["torch"]._C._current_graph_task_id() >= 0)

    def _ranks_frame(self) -> FrameType:
        """Give the innermost frame of the rank's thread, also from one of autograd's threads."""
        if threading.get_ident() == self._ident:
            return sys._getframe(2)
        return frames.of_blocked(self._ident)

    def _begin(self, kind: Kind, tensors: list[Any] | None) -> _Section:
        frame = self._ranks_frame()
        line = self._lines.above(frame)
        section = _Section(CostCause(line, kind), self._count_compilations(line))
        if kind is Kind.READ or (kind is Kind.DEVICE and tensors is None):
            # Collectives between CPUs cut a step into several graphs, perhaps at one place.
            if kind is Kind.DEVICE and self._cuts < _MOST_CUTS:
                self._cuts += 1
            key = line, _caller(frame), kind, self._cuts
            site = self._recompiles.sites.get(key)
            if site is None:
                site = self._recompiles.sites[key] = Site(line)
            section.site = site
            section.compile_seconds_before = self._runtime.compile_seconds()
            if site.watched_runs:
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
            self._account.add(section.cause, seconds)
            self._open.pop()
            if self._open:
                self._open[-1].inner_seconds += whole
        if section.cause.kind is Kind.INPUT:
            self.step_times.note_input(section.cause.line, seconds)
        elif section.cause.kind is Kind.PROMPT:
            self.step_times.skip_step()

    def _charge_compiling(self, site: Site, section: _Section, most: float) -> float:
        """Charge the time that a section spent compiling to its own cause, and give that time."""
        self._compilations = self._runtime.compilations()
        seconds = 0.0
        if self._compilations > section.compilations_before:
            seconds = min(self._runtime.compile_seconds() - section.compile_seconds_before, most)
        if not seconds:
            self._recompiles.note_cached_run(site, section.graph)
            return 0
        generates = _is_within(self._ranks_frame(), "transformers.generation")
        if not self._recompiles.note_compilation(site, section.graph, seconds, generates=generates):
            self._account.add(CostCause(site.line, Kind.COMPILE), seconds)
        elif site.streak == _SUSPICIOUS_STREAK:
            cause = self._blame(site.change or GraphChange(Kind.RECOMPILE), site.line)
            where, code = self._lines.describe(cause.line)
            detail = f": {cause.detail}" if cause.detail else ""
            fix = fix_for(cause.kind, is_trainers=cause.line in self._trainers)
            warning = mistakes.RECOMPILES.warning(where=where, code=code, detail=detail, fix=fix)
            self._rank.warn(warning)
        return seconds

    def _count_compilations(self, line: Line) -> int:
        """Give the rank's count of compilations. Blame this line for one that no section saw."""
        before = self._compilations
        self._compilations = self._runtime.compilations()
        if self._compilations > before and not self._open:
            change = self._recompiles.inputs.first_change() or GraphChange(Kind.COMPILE)
            self._untimed[self._blame(change, line).among(self._untimed.copy())] += 1
        return self._compilations

    def _blame(self, change: GraphChange, otherwise: Line) -> CostCause:
        return CostCause(
            self._lines.first_of(change.lines) or otherwise, change.kind, change.detail
        )

    def _sample_on(self) -> None:
        while self._running.wait():
            before = time.perf_counter()
            time.sleep(self._samples.pause())
            if self._running.is_set():
                with harmlessly:
                    self._sample(time.perf_counter() - max(before, self._began))

    def _sample(self, seconds: float) -> None:
        if sections := self._open.copy():
            self._samples.take_in_section(sections[-1].cause)
        elif line := self._samples.take(seconds, has_stepped=self._steps > 0):
            self._count_compilations(line)

    def doing(self) -> str:
        """Describe a long compilation that is going on, or give an empty text."""
        sections = self._open.copy()
        if not sections or not self._is_compiling(sections[-1]):
            return ""
        if time.perf_counter() - sections[-1].began <= _LONG_COMPILE_SECONDS:
            return ""
        where, _ = self._lines.describe(sections[-1].cause.line)
        return f"compiling, {where}"

    def _is_compiling(self, section: _Section) -> bool:
        may_compile = section.cause.kind in (Kind.READ, Kind.DEVICE)
        has_begun = self._runtime.compilations() > section.compilations_before
        return may_compile and has_begun and self._runtime.is_compiling()

    def report(self) -> tuple[dict[str, float], Profiled]:
        """Give the cell's seconds so far by part, and its costliest lines."""
        now = time.perf_counter()
        account = self._account.copy()
        self._add_open_sections(account, now)
        at_prompts = account.remove(Kind.PROMPT)
        seconds = now - self._began - at_prompts
        for site in list(self._recompiles.sites.values()):
            if site.recompilations:
                cause = self._blame(site.change or GraphChange(Kind.RECOMPILE), site.line)
                cause = cause.among(account.seconds)
                account.add(cause, site.recompile_seconds, site.recompilations)
        rest = max(seconds - sum(account.seconds.values()), 0)
        rest -= self._add_untimed_compilations(account, rest)
        self._samples.share_out(rest, account, self._steps)
        parts = {part: round(spent, 3) for part, spent in account.by_part().items()}
        costs = [self._cost(cause, account) for cause in account.costliest()]
        steps = self._steps or self._syncs
        return parts, Profiled(round(seconds, 3), steps, costs, round(at_prompts, 3))

    def _add_open_sections(self, account: Account, now: float) -> None:
        end = now
        for section in self._open[::-1]:
            cause = section.cause
            if self._is_compiling(section):
                cause = CostCause(cause.line, Kind.COMPILE)
            account.add(cause, max(end - section.began - section.inner_seconds, 0), count=0)
            end = section.began

    def _add_untimed_compilations(self, account: Account, most: float) -> float:
        """Share out the time of the compilations that no section saw, and give that time."""
        counts = dict(self._untimed)
        if not counts or self._samples.has_fallbacks:  # A fallback is why its inputs compile.
            return 0
        total = self._runtime.compile_seconds() - self._compile_seconds_before
        seconds = min(max(total - account.by_part().get("compiling", 0), 0), most)
        for cause, count in counts.items():
            account.seconds[cause] += seconds * count / sum(counts.values())
            account.counts[cause] = count
        return seconds

    def _cost(self, cause: CostCause, account: Account) -> Cost:
        detail = cause.detail
        loading = self._samples.slowest_loading(cause.line)
        if cause.kind is Kind.INPUT and loading:
            detail = ": ".join(self._lines.describe(loading))
        where, code = self._lines.describe(cause.line)
        seconds = round(account.seconds[cause], 3)
        count = account.counts[cause]
        return Cost(
            where, code, cause.kind.value, seconds, count, detail, cause.line in self._trainers
        )


def timed(kind: Kind, call: Callable[[], T]) -> T:
    """Make a call, and time it if the caller is in a rank."""
    rank = context.find()
    return rank.timed(kind, call) if rank else call()


def _caller(frame: FrameType | None) -> object:
    """Tell apart the sites in a library's trainer, which are all below one line of the user's."""
    while frame:
        path = frame.f_code.co_filename
        if TORCH not in path and not origins.is_ours(path):
            return frame.f_code, frame.f_lineno
        frame = frame.f_back
    return None


def _is_within(frame: FrameType | None, module: str) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith(module):
        frame = frame.f_back
    return frame is not None
