"""Every check for mistakes that runs in a rank. With the profiler, they are the monitor."""

from xla_magic.checks import batches, lost_writes, models, observations

ALL = (
    batches.BatchChecks,
    models.ModelChecks,
    lost_writes.LostWrites,
    observations.Observations,
)
