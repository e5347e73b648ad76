"""Looks at the rank's stack from another thread, to explain the time outside sections.

This also finds the lines at which operations fall back to the CPU. The device counts each fallback
as it begins, but does not say where. So once a count has grown, we *search*: we look at the rank
much more often for a moment. If a count grows between two looks that are close together, the rank
is still within that operation at the second.
"""

import collections
import os
import re
import threading
import time
from types import CodeType

from xla_magic import origins, system
from xla_magic.protocol.profiles import IN_TRAINING, NOWHERE, Kind, Line
from xla_magic.worker.context import RankContext
from xla_magic.worker.inspection import frames
from xla_magic.worker.timing.account import Account

_COLLECTIVES = os.path.join("distributed", "distributed_c10d.py")
_TRAINING = re.compile("/torch/(optim|autograd|nn/modules)/")
_PAUSE_SECONDS = 0.04
_HOST_SECONDS_A_STEP = 0.02
_SEARCH_PAUSE_SECONDS = 0.0005
_SEARCH_SECONDS = 3.0
_CLOSE_SECONDS = 0.01
_SIGHTINGS = 2
"""A single sighting may be of the line after a fallback that was very quick."""
_ENOUGH_SIGHTINGS = 4


def is_torchs_or_ours(code: CodeType) -> bool:
    return f"{os.sep}torch" in code.co_filename or origins.is_ours(code.co_filename)


class Samples:
    """Holds the samples of one cell. Make it on the rank's thread."""

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._ident = threading.get_ident()
        self._native_id = threading.get_native_id()
        self._account = Account()
        self._loading: dict[Line, collections.Counter[Line]] = {}
        """For each loop that waits for input, the lines at which its data set was seen."""
        self.fallbacks: dict[object, str] = {}
        """The operation that falls back at each innermost line, which may be a library's."""
        self._sightings: collections.Counter[object] = collections.Counter()
        self._counts = rank.runtime.fallbacks()
        self._searched: set[str] = set()
        self._looked_at = self._search_until = self._next_search = 0.0
        self._between_searches = 5.0

    def pause(self) -> float:
        """Ranks that share a core take fewer samples each, so that together they cost no more."""
        if time.monotonic() < self._search_until:
            return _SEARCH_PAUSE_SECONDS
        return _PAUSE_SECONDS * max(self._rank.plan.siblings / system.cores(), 1)

    def take(self, seconds: float, *, has_stepped: bool) -> Line:
        """Charge these seconds to what the rank is doing now, and give its line."""
        begun = self._begun_fallback()
        stack = frames.of(self._ident)
        line = self._rank.cells.users_line(stack)
        if begun:
            self._sightings[stack[0], begun] += 1
            if self._sightings[stack[0], begun] >= _SIGHTINGS:
                self.fallbacks[stack[0]] = begun
            if self._sightings[stack[0], begun] >= _ENOUGH_SIGHTINGS:  # The loop has come round.
                self._search_until = 0
        code, _ = stack[0]
        detail = self.fallbacks.get(stack[0], "")
        kind = Kind.FALLBACK if detail else self._kind_of(code, has_stepped=has_stepped)
        if kind is Kind.PYTHON and _TRAINING.search(code.co_filename):
            detail = IN_TRAINING
        self._account.add((line, kind), seconds, 0, detail)
        return line

    def take_in_section(self, line: Line, kind: Kind) -> None:
        """A section needs no sample, but a wait for input is explained by the data set's line."""
        self._begun_fallback()
        if kind is Kind.INPUT:
            lines = set(map(self._rank.cells.users_line, frames.of_all_threads())) - {NOWHERE, line}
            self._loading.setdefault(line, collections.Counter()).update(lines)

    def slowest_loading(self, loop: Line) -> str:
        """Describe the line at which this loop's data set was seen most often, if there is one."""
        seen = self._loading.get(loop)
        return ": ".join(self._rank.cells.describe(seen.copy().most_common()[0][0])) if seen else ""

    def share_out(self, seconds: float, account: Account, steps: int) -> None:
        """Add these seconds to the account, in proportion to the samples."""
        if not self._account:
            account.add((NOWHERE, Kind.PYTHON), seconds, 0)
            return
        for (line, kind), share in self._account.scaled_to(seconds).items():
            # Work on the host keeps a device waiting only if there is much of it in each step.
            if kind is Kind.HOST and (steps < 3 or share.seconds / steps < _HOST_SECONDS_A_STEP):
                kind = Kind.PYTHON
            account.add((line, kind), *share)

    def _kind_of(self, code: CodeType, *, has_stepped: bool) -> Kind:
        plan = self._rank.plan
        is_lazy = self._rank.runtime.is_lazy
        # DDP waits within the backward pass, which else keeps this thread busy on a CPU.
        may_wait = code.co_name == "_engine_run_backward" and plan.device == "cpu" and not is_lazy
        waits = may_wait and system.is_sleeping(self._native_id)
        if plan.world_size > 1 and (waits or code.co_filename.endswith(_COLLECTIVES)):
            return Kind.PEERS
        return Kind.HOST if has_stepped and is_lazy and not is_torchs_or_ours(code) else Kind.PYTHON

    def _begun_fallback(self) -> str:
        """Name the operation that has only just begun to fall back, if there is one."""
        now = time.monotonic()
        is_close = now - self._looked_at < _CLOSE_SECONDS
        self._looked_at = now
        before = self._counts
        self._counts = self._rank.runtime.fallbacks()
        grown = sorted(name for name, count in self._counts.items() if count != before.get(name))
        if grown and (now > self._next_search or not self._searched.issuperset(grown)):
            self._searched.update(grown)
            self._between_searches *= 4
            self._search_until = now + _SEARCH_SECONDS
            self._next_search = self._search_until + self._between_searches
        return ", ".join(grown) if is_close else ""
