"""Every check for mistakes that runs in a rank. With the profiler, they are the monitor."""

from xla_magic.checks import batches, habits, lost_writes, models, observations, overwrites

ALL = (
    batches.BatchChecks,
    habits.GpuHabits,
    models.ModelChecks,
    lost_writes.LostWrites,
    observations.Observations,
    overwrites.Overwrites,
)
