"""The part of --verify that runs in a rank."""

from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook


class StepRecorder(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
