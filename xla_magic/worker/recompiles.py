"""Watches compilation: a loop that compiles at every step, and what a whole job compiled."""

from __future__ import annotations

from xla_magic.protocol.mistakes import Mistake
from xla_magic.protocol.ranks import Compiled, Job
from xla_magic.worker import stacks
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook

_SUSPICIOUS_STREAK = 10


class RecompileCheck(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._streaks: dict[tuple[str, int], tuple[int, int]] = {}
        """By line: how many of its steps in a row have compiled, and the count at the last."""

    def job_started(self, job: Job) -> None:
        self._streaks.clear()

    def job_ended(self, error: BaseException | None) -> None:
        if graphs := self._rank.runtime.take_compiled():
            self._rank.channel.send(Compiled(graphs))

    def stepped(self) -> None:
        rank = self._rank
        if compilations := rank.runtime.compilations():
            line = stacks.calling_line(rank.cells)
            streak, before = self._streaks.get(line, (0, 0))
            streak = streak + 1 if compilations > before else 0
            self._streaks[line] = streak, compilations
            if streak == _SUSPICIOUS_STREAK:
                rank.warn(
                    f"XLA compiles a new graph at every step ({rank.place()}), which is slow. Keep "
                    "tensor shapes fixed: pad the batches, and avoid indexing by the step number.",
                    Mistake.RECOMPILES,
                )
