"""Every check for mistakes that runs in a rank. With the profiler, they are the monitor."""

from xla_magic.checks import batches, observations, saves, steps, unreturned
from xla_magic.patches.patcher import Patcher
from xla_magic.worker.timing import clock

ALL = (
    batches.BatchChecks,
    steps.StepChecks,
    unreturned.Unreturned,
    observations.Observations,
    saves.Saves,
)


def install(patcher: Patcher) -> None:
    """Apply the patches of these checks, and of those in the libraries' files."""
    patcher.observed_rank = clock.monitored_rank
    patcher.install("monitor")
