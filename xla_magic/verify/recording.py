"""The hook of --verify. It imports the rest only in a job that has the flag."""

import os
from collections.abc import Mapping
from typing import Any

from xla_magic.protocol.ranks import Job
from xla_magic.state.payload import Payload
from xla_magic.worker.hooks import Hook

VARIABLE = "_xla_magic_verify"
"""This variable carries the records to the plain process, and each run's report back."""
IS_PLAIN = "_XLA_MAGIC_PLAIN_PROCESS"
"""This environment variable is set in the plain process."""


class StepRecorder(Hook):
    follower: Any = None

    def job_started(self, job: Job) -> None:
        if job.verify:
            from xla_magic.verify import plain_process, steps

            kind = plain_process.PlainProcess if IS_PLAIN in os.environ else steps.RankSteps
            self.follower = kind(self._rank)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        if self.follower:
            self.follower.start(self._rank.namespace.pop(VARIABLE))
            self.follower.__enter__()

    def cell_ended(self) -> None:
        if self.follower:
            self.follower.__exit__(None, None, None)

    def job_ended(self, error: BaseException | None) -> None:
        if self.follower and (report := self.follower.report(error)):
            self._rank.namespace[VARIABLE] = report
