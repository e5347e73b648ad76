"""Looks at the rank's stack from another thread, to explain the time outside sections."""

import collections
import os
import threading
from types import CodeType

from xla_magic import origins, system
from xla_magic.protocol.profiles import Kind, Line
from xla_magic.worker.context import RankContext
from xla_magic.worker.inspection import frames
from xla_magic.worker.timing.account import Account, CostCause
from xla_magic.worker.timing.fallbacks import SEARCH_PAUSE_SECONDS, FallbackFinder
from xla_magic.worker.timing.lines import NOWHERE, UsersLines

TORCH = os.sep + "torch"
_COLLECTIVES = os.path.join("distributed", "distributed_c10d.py")
_PAUSE_SECONDS = 0.04
_HOST_SECONDS_A_STEP = 0.02


class Samples:
    """Holds the samples of one cell. Make it on the rank's thread."""

    def __init__(self, rank: RankContext, lines: UsersLines) -> None:
        self._rank = rank
        self._lines = lines
        self._ident = threading.get_ident()
        self._native_id = threading.get_native_id()
        self._fallbacks = FallbackFinder(rank.runtime.fallbacks)
        self._seconds: dict[CostCause, float] = collections.defaultdict(float)
        self._loading: dict[Line, collections.Counter[Line]] = {}
        """For each loop that waits for input, the lines at which its data set was seen."""

    def pause(self) -> float:
        """Ranks that share a core take fewer samples each, so that together they cost no more."""
        if self._fallbacks.is_searching:
            return SEARCH_PAUSE_SECONDS
        return _PAUSE_SECONDS * max(self._rank.plan.siblings / system.cores(), 1)

    def take(self, seconds: float, *, has_stepped: bool) -> Line | None:
        """Charge these seconds to what the rank is doing now, and give its line."""
        fallback = self._fallbacks.begun()
        stack = frames.of(self._ident)
        if not stack:
            return None
        line = self._lines.within(stack)
        if fallback:
            self._fallbacks.sighted(stack[0], fallback)
        if operation := self._fallbacks.operations.get(stack[0]):
            cause = CostCause(line, Kind.FALLBACK, operation)
        else:
            code, _ = stack[0]
            cause = CostCause(line, self._kind_of(code, has_stepped=has_stepped))
        self._seconds[cause] += seconds
        return line

    def take_in_section(self, section: CostCause) -> None:
        """A section needs no sample, but a wait for input is explained by the data set's line."""
        self._fallbacks.begun()
        if section.kind is Kind.INPUT:
            lines = set(map(self._lines.within, frames.of_all_threads())) - {NOWHERE, section.line}
            self._loading.setdefault(section.line, collections.Counter()).update(lines)

    def slowest_loading(self, loop: Line) -> Line | None:
        """Give the line at which this loop's data set was seen most often."""
        seen = self._loading.get(loop)
        return seen.copy().most_common(1)[0][0] if seen else None

    @property
    def has_fallbacks(self) -> bool:
        return any(cause.kind is Kind.FALLBACK for cause in self._seconds.copy())

    def share_out(self, seconds: float, account: Account, steps: int) -> None:
        """Add these seconds to the account, in proportion to the samples."""
        samples = self._seconds.copy() or {CostCause(NOWHERE, Kind.PYTHON): 1.0}
        scale = seconds / (sum(samples.values()) or 1)
        for cause, sampled in samples.items():
            share = sampled * scale
            # Work on the host keeps a device waiting only if there is much of it in each step.
            if cause.kind is Kind.HOST and (steps < 3 or share / steps < _HOST_SECONDS_A_STEP):
                cause = CostCause(cause.line, Kind.PYTHON)
            account.add(cause, share, count=0)

    def _kind_of(self, code: CodeType, *, has_stepped: bool) -> Kind:
        if self._rank.plan.world_size > 1 and self._waits_in_gloo(code):
            return Kind.PEERS
        if not has_stepped or not self._rank.runtime.is_lazy:
            return Kind.PYTHON
        is_tracing = TORCH in code.co_filename or origins.is_ours(code.co_filename)
        return Kind.PYTHON if is_tracing else Kind.HOST

    def _waits_in_gloo(self, code: CodeType) -> bool:
        """DDP waits within the backward pass, which else keeps this thread busy on a CPU."""
        is_backward = code.co_name == "_engine_run_backward"
        is_plain = self._rank.plan.device == "cpu" and not self._rank.runtime.is_lazy
        sleeps = is_backward and is_plain and system.is_sleeping(self._native_id)
        return sleeps or code.co_filename.endswith(_COLLECTIVES)
